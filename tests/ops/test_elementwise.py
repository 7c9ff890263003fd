import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness.programs import moved_bytes, temporary_bytes
from harness.reference import assert_close, decode, f64, scale_per_weight
from jaxquant import Format

CHANNEL = Format("int8", group_size="channel")
TENSOR = Format("int8", group_size="tensor")
ZERO = Format("int8", group_size="channel", offset="int")
TENSOR_ZERO = Format("int8", group_size="tensor", offset="int")
GROUPS = Format("int8", group_size=32, scale_dtype="bfloat16")
OFFSET = Format("int8", group_size=20, offset="float", scale_dtype="float16", double_quant=4)

EXACT = {jq.add: np.add, jq.multiply: np.multiply}
EVERY_CODE = np.arange(-128, 128)


def from_codes(codes, scale, zero_point=None):
    """A vector or matrix with one scale, as other libraries describe it. Its padding is 127."""
    codes = np.asarray(codes, np.int8)
    padded = np.pad(
        codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 32)], constant_values=127
    )
    fmt = TENSOR if zero_point is None else TENSOR_ZERO
    q = jax.eval_shape(lambda w: jq.quantize(w, fmt, axis=-1), codes.astype(np.float32))
    offsets = None if zero_point is None else np.full(q.scales.shape, zero_point + 128, np.uint8)
    scales = np.full(q.scales.shape, scale, np.float32)
    return dataclasses.replace(q, codes=padded, scales=scales, offsets=offsets)


def steps_of(q):
    return np.rint(decode(q) / scale_per_weight(q))


def assert_rounded(q, exact):
    """`q` is within half a step of `exact`, apart from float32 rounding."""
    assert (q.shape, q.format.element, q.codes.dtype) == (exact.shape, "int8", jnp.int8)
    allowed = 0.501 * np.abs(scale_per_weight(q)) + 1e-6 * np.abs(exact)
    assert (np.abs(decode(q) - exact) <= allowed).all()


def assert_fitted(q, exact):
    """Also, no step is wider than the largest magnitude needs."""
    assert_rounded(q, exact)
    assert (scale_per_weight(q) <= np.abs(exact).max(initial=0) / 126.9).all()


def assert_on_grid(q, exact, scale):
    scale = f64(np.float32(scale))
    np.testing.assert_array_equal(scale_per_weight(q), np.broadcast_to(scale, q.shape))
    assert_rounded(q, np.clip(exact, -128 * scale, 127 * scale))


@pytest.mark.parametrize(
    ("function", "scales", "rows"),
    [
        (
            jq.add,
            (0.00357441115193, 0.0037011168897152, 0.00828241),
            """83 10 65 -35 -88 49 63 114 -53 37 -51 -79 -106 127 -88 -103
            96 -10 -78 -80 -9 -116 15 -23 79 -36 -17 -121 55 127 71 28
            79 0 -7 -51 -42 -31 34 39 12 0 -30 -88 -21 112 -6 -32""",
        ),
        (
            jq.multiply,
            (0.00363567, 0.0038354177, 0.001927134),
            """-47 -28 87 -1 123 -42 39 -22 -59 -97 127 -96 -21 -78 -102 85
            -72 114 -89 -4 -84 113 29 -122 -126 -69 127 -49 7 -27 18 -20
            24 -23 -56 0 -75 -34 8 19 54 48 117 34 -1 15 -13 -12""",
        ),
    ],
    ids=["add", "multiply"],
)
def test_nntrainer_vectors(function, scales, rows):
    a, b, want = np.loadtxt(rows.splitlines())
    got = function(from_codes(a, scales[0]), from_codes(b, scales[1]), scale=scales[2])
    np.testing.assert_array_equal(steps_of(got), want)


# Outputs of QLinearAdd in ONNX Runtime 1.32, with an output zero point of 0.
@pytest.mark.parametrize(
    ("a", "b", "scale", "want"),
    [
        (
            (0.02, -7),
            (0.013, 21),
            0.025,
            [[5, 50, 7, 127, 5, 47, 20, 30], [-83, 79, 62, 46, -50, 68, 17, -65]],
        ),
        (
            (0.5, 100),
            (0.25, -128),
            1.0,
            [[-14, 11, -6, 62, -10, 8, -7, -2], [-69, 30, 28, 6, -44, 21, -9, -61]],
        ),
        (
            (0.0031, 0),
            (0.047, 5),
            0.02,
            [[71, 127, -128, 127, -64, 127, 127, 127], [54, 127, -128, 127, -74, 127, 127, 127]],
        ),
    ],
)
def test_within_a_step_of_onnx_runtime(a, b, scale, want):
    qa = from_codes(
        [[-10, 25, 53, 100, 28, 8, -8, -9], [-120, 62, 122, -12, -40, 34, -12, -127]], *a
    )
    qb = from_codes([36, 67, -58, 118, -24, 88, 61, 81], *b)
    np.testing.assert_allclose(steps_of(jq.add(qa, qb, scale=scale)), want, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("function", "sa", "sb", "scale", "divisor"),
    [
        (jq.add, 1, 1, 2, 2),
        (jq.add, 0.1, 0.1, 0.2, 2),
        (jq.add, 7, 7, 98, 14),
        (jq.add, 1, 1, 1, 1),
        (jq.multiply, 0.1, 0.5, 0.1, 2),
        (jq.multiply, 1, 1, 82, 82),
    ],
)
def test_every_pair_of_codes_rounds_ties_away_and_saturates(function, sa, sb, scale, divisor):
    a, b = EVERY_CODE[:, None], EVERY_CODE[None]
    exact = EXACT[function](a, b)
    want = np.clip(np.sign(exact) * ((2 * np.abs(exact) + divisor) // (2 * divisor)), -128, 127)
    qa, qb = from_codes(a, sa), from_codes(b, sb)
    np.testing.assert_array_equal(steps_of(function(qa, qb, scale=scale)), want)


def test_a_tiny_scale_saturates_and_keeps_zeros():
    qa, qb = from_codes([127, -127, 64, 0], 2.0**100), from_codes([1, 1, -64, 0], 2.0**100)
    np.testing.assert_array_equal(steps_of(jq.add(qa, qb, scale=1e-30)), [127, -128, 0, 0])


# The shape, format and axis of each operand, and which of them the result takes after.
OPERANDS = {
    "channels": (((70, 5), CHANNEL, 0), ((70, 5), ZERO, 0), 0),
    "groups": (((70, 5), OFFSET, 0), ((70, 5), GROUPS, 0), 0),
    "crossed": (((70, 37), GROUPS, 0), ((70, 37), OFFSET, 1), 0),
    "bias": (((5,), CHANNEL, 0), ((70, 5), ZERO, 0), 1),
    "outer": (((1, 37), GROUPS, 0), ((5, 1), TENSOR_ZERO, 0), 0),
    "stack": (((3, 1, 5), TENSOR_ZERO, 1), ((40, 1), GROUPS, 0), 0),
    "two-axes": (((3, 1, 4), OFFSET, (2, 1)), ((3, 9, 1), ZERO, (0, 1)), 1),
    "scalar": (((), CHANNEL, None), ((33,), ZERO, 0), 1),
    "scalars": (((), ZERO, None), ((), CHANNEL, None), 0),
    "no-channels": (((8, 0), TENSOR, 0), ((8, 1), CHANNEL, 0), 0),
    "no-depth": (((2, 3, 1), GROUPS, (1, 2)), ((0,), CHANNEL, 0), 0),
}


@pytest.mark.parametrize("case", OPERANDS)
@pytest.mark.sweep
def test_any_operands_agree_with_float64(case, normal):
    *specs, lead = OPERANDS[case]

    @jax.jit  # One program, since compiling takes most of the time.
    def run(*arrays):
        qs = [jq.quantize(w, s[1], axis=s[2]) for w, s in zip(arrays, specs, strict=True)]
        return qs, [(function(*qs), function(*qs, scale=0.02)) for function in EXACT]

    operands, results = run(*(normal(*shape) + np.float32(0.5) for shape, _, _ in specs))
    fmt = operands[lead].format
    for operation, (fitted, given) in zip(EXACT.values(), results, strict=True):
        exact = operation(*map(decode, operands))
        assert_fitted(fitted, exact)
        assert_on_grid(given, exact, 0.02)
        assert fitted.format == Format("int8", group_size=fmt.group_size, offset=fmt.offset)
        assert given.format == Format("int8", group_size=fmt.group_size)
        for q in (fitted, given):
            assert set(np.atleast_1d(q.axis)) == set(np.atleast_1d(operands[lead].axis))
            assert jax.eval_shape(jq.dequantize, q).shape == exact.shape  # Validates the leaves.


@pytest.fixture
def pair(normal):
    return jq.quantize(normal(70, 5), CHANNEL), jq.quantize(normal(70, 5), ZERO)


def test_operators_give_arrays_that_products_take(pair, normal, backend):
    (qa, qb), x = pair, normal(2, 70)
    a, b = map(decode, pair)
    for q, exact in [(qa + qb, a + b), (qa * qb, a * b), (qb * -2.0, b * -2), (3 * qa, 3 * a)]:
        assert_rounded(q, exact)
        assert_close(jq.matmul(x, q, backend=backend), x @ decode(q))


def test_dtypes_promote(pair):
    half, brain = (dataclasses.replace(pair[0], dtype=jnp.dtype(d)) for d in ("f2", "bfloat16"))
    assert jax.eval_shape(operator.add, half, half).dtype == jnp.float16
    assert jax.eval_shape(operator.mul, half, brain).dtype == jnp.float32
    assert (brain * np.float32(2)).dtype == jnp.bfloat16


@pytest.mark.parametrize(("fmt", "axis"), [(TENSOR, 0), (GROUPS, 1)], ids=["columns", "rows"])
def test_a_scale_per_channel(fmt, axis, normal):
    q = jq.quantize(normal(40, 40), fmt, axis=axis)
    scale = np.linspace(0.01, 0.1, 40).reshape((40, 1) if axis else 40)
    assert_on_grid(jq.add(q, q, scale=scale), 2 * decode(q), scale)


def test_the_scale_follows_the_result_and_not_the_padding():
    qa, qb = from_codes([100, -100, 3], 0.1), from_codes([-99, 98, -3], 0.1)
    assert_fitted(qa + qb, decode(qa) + decode(qb))
    qa = from_codes([1, -2, 3], 0.1)
    assert_fitted(qa * qa, decode(qa) ** 2)


def test_opposites_cancel_exactly(pair):
    qa, _ = pair
    np.testing.assert_array_equal(decode(qa + qa * -1), 0)


@pytest.mark.parametrize("fmt", [ZERO, OFFSET], ids=["zero", "offset"])
def test_a_scalar_changes_only_the_scales(fmt, normal):
    q = jq.quantize(normal(70, 5), fmt)
    for factor in (2, -0.3, 0.0, 1e20, np.float32(-4), np.array(0.1), jnp.bfloat16(3)):
        for got in (q * factor, factor * q):
            assert got.codes is q.codes
            assert_close(decode(got), decode(q) * float(factor), 1e-6)
    factors = np.float32([-1.5, 0, 2])
    mapped = jax.jit(jax.vmap(lambda factor: factor * q))(factors)
    assert_close(decode(mapped), decode(q) * factors[:, None, None], 1e-6)
    assert_on_grid(jq.multiply(q, -3, scale=0.05), decode(q) * -3, 0.05)
    assert np.isnan(decode(q * np.nan)).all()


@pytest.mark.parametrize(
    ("fmt", "axis", "spoiled"),
    [(CHANNEL, 0, np.s_[:, 2]), (GROUPS, 0, np.s_[:, 2]), (GROUPS, 1, np.s_[:, :32])],
    ids=["channel", "group", "crossed"],
)
def test_nan_is_carried_in_the_scales_that_cover_it(fmt, axis, spoiled, normal):
    w = normal(70, 40)
    clean = jq.quantize(w, CHANNEL)
    w[50, 2] = np.nan
    want = np.zeros(w.shape, bool)
    want[spoiled] = True
    broken = jq.quantize(w, fmt, axis=axis)
    for q in (clean + broken, jq.multiply(clean, broken, scale=0.1)):
        np.testing.assert_array_equal(np.isnan(scale_per_weight(q)), want)


def test_non_finite_offsets_and_scales_are_carried(normal):
    q = jq.quantize(normal(70, 5), OFFSET)
    broken = dataclasses.replace(q, offsets=q.offsets.at[3, 1].set(jnp.inf))
    got = jq.add(q, broken, scale=0.1)
    np.testing.assert_array_equal(np.isnan(decode(got)), np.isinf(decode(broken)))
    assert np.isnan(decode(jq.add(from_codes([0], np.inf), from_codes([1], 1), scale=1))).all()


def test_a_traced_scale_that_cannot_be_refused_gives_nan(pair):
    scales = np.float32([0.05, 0, -1, np.inf, np.nan])
    got = jax.vmap(lambda scale: jq.add(*pair, scale=scale))(scales)
    assert_on_grid(jax.tree.map(lambda a: a[0], got), decode(pair[0]) + decode(pair[1]), 0.05)
    assert np.isnan(decode(got)[1:]).all()


@pytest.mark.parametrize("scale", [None, 0.05])
def test_vmap_and_scan(scale, normal):
    stack, start = jq.quantize(normal(3, 70, 5), ZERO), jq.quantize(normal(70, 5), CHANNEL)
    add = functools.partial(jq.add, scale=scale)
    assert_rounded(jax.vmap(add, (None, 0))(start, stack), decode(start) + decode(stack))
    _, sums = jax.lax.scan(lambda total, q: (add(total, q),) * 2, start, stack)
    before = np.concatenate([decode(start)[None], decode(sums)[:-1]])
    exact = before + decode(stack)
    assert_rounded(sums, np.clip(exact, -128 * scale, 127 * scale) if scale else exact)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_operands_stay_put(axis_type, normal):
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)
    qa, qb, row = (
        jax.device_put(q, jq.shardings(q, NamedSharding(mesh, spec)))
        for q, spec in [
            (jq.quantize(normal(2048, 8), ZERO), P("model", "data")),
            (jq.quantize(normal(2048, 8), GROUPS), P("model", "data")),
            (jq.quantize(normal(1, 8), CHANNEL), P()),
        ]
    )

    @jax.jit
    def run(qa, qb, row):
        return qa + qb, jq.multiply(row, qb * 2, scale=0.05)

    total, product = run(qa, qb, row)
    assert_fitted(total, decode(qa) + decode(qb))
    assert_on_grid(product, decode(row) * decode(qb) * 2, 0.05)
    for q in (total, product):
        assert q.codes.sharding.is_equivalent_to(qa.codes.sharding, 2)
    assert moved_bytes(run, qa, qb, row) < 256  # The ranges. A shard of codes has 2048 bytes.


def test_shard_map(normal):
    mesh = jax.make_mesh((4,), ("model",), axis_types=(AxisType.Auto,))
    q = jq.quantize(normal(70, 8), CHANNEL)
    specs = jq.shardings(q, P(None, "model"))
    run = jax.shard_map(
        lambda q: (q * q, jq.add(q, q, scale=0.05)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=(specs, specs),
    )
    square, double = jax.jit(run)(q)
    assert_fitted(square, decode(q) ** 2)
    assert_on_grid(double, 2 * decode(q), 0.05)


@pytest.mark.parametrize(
    ("fmt", "shape", "axis"),
    [
        (TENSOR, (1000, 1024), 0),
        (ZERO, (1000, 1024), 0),
        (OFFSET, (1000, 1024), 0),
        (CHANNEL, (1000, 1024), 1),
        (CHANNEL, (1024,), 0),
    ],
    ids=["tensor", "zero", "groups", "crossed", "bias"],
)
def test_no_float_temporary_is_needed(fmt, shape, axis):
    qa, qb = jax.eval_shape(
        lambda: (
            jq.quantize(jnp.zeros((1000, 1024)), fmt),
            jq.quantize(jnp.zeros(shape), fmt, axis=axis),
        )
    )
    assert temporary_bytes(functools.partial(jq.add, scale=0.1), qa, qb) < qa.size
    assert temporary_bytes(jq.add, qa, qb) < 2 * qa.size


@pytest.mark.parametrize(
    "loss",
    [
        lambda q, t: q * t + q,
        lambda q, t: jq.multiply(q, q * t, scale=0.1),
        lambda q, t: jq.multiply(q, t, scale=0.1),
        lambda q, t: jq.add(q, q, scale=t),
    ],
)
def test_rounding_refuses_a_gradient(loss, pair):
    with pytest.raises(TypeError, match=r"`add` and `multiply` cannot be diff.*fake_quantize"):
        jax.grad(lambda t: jq.dequantize(loss(pair[0], t)).sum())(0.5)


def test_gradients_that_cross_no_rounding_are_right(pair):
    qa, qb = pair
    got = jax.jit(jax.grad(lambda t: jq.dequantize((qa + qb) * t).sum()))(0.5)
    assert_close(got, decode(qa + qb).sum())


@pytest.mark.parametrize("function", EXACT, ids=["add", "multiply"])
def test_bad_shapes_and_scales_name_the_cause(function, pair):
    qa, qb = pair
    with pytest.raises(ValueError, match=r"\(70, 5\).*\(5, 70\), do not broadcast"):
        function(qa, qb.T)
    for scale in (0, -0.1, np.inf, np.nan, 1e-40, 1e39, jnp.zeros(()), np.array([1, 1, 0, 1, 1])):
        with pytest.raises(ValueError, match="scale must be positive and finite"):
            function(qa, qb, scale=scale)
    for shape in [(70,), (70, 1), (1, 1, 5)]:
        with pytest.raises(ValueError, match=r"scale has shape.*in shape \(1, 5\)"):
            function(qa, qb, scale=np.ones(shape))
    for scale in ("auto", 1j, True):
        with pytest.raises(TypeError, match="use a real number"):
            function(qa, qb, scale=scale)


@pytest.mark.parametrize("operation", [operator.add, operator.mul])
def test_bad_operands_say_what_to_do(operation, pair):
    q, _ = pair
    scalars = [1.0] if operation is operator.add else []
    for other in (np.ones((70, 5), np.float32), jnp.ones(5), 1j, None, *scalars):
        for operands in ((q, other), (other, q)):
            with pytest.raises(TypeError, match=r"two int8 QArrays.*quantize\(q.*dequantize"):
                operation(*operands)
    narrow = jax.eval_shape(lambda: jq.quantize(jnp.ones((70, 5)), "int4"))
    with pytest.raises(TypeError, match=r"int8 QArrays, but qb is .*'int4'"):
        operation(q, narrow)
    with pytest.raises(ValueError, match="do not belong together"):
        operation(q, dataclasses.replace(q, scales=q.scales[:1]))
