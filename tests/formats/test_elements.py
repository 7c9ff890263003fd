"""Properties of every element and scale type. test_quantize.py goes deeper on the common ones."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from harness import programs, reference
from harness.reference import (
    FORMATS,
    OTHER_FORMATS,
    TABLE_FORMATS,
    assert_close,
    f64,
    relative_error,
)
from jaxquant import Format
from jaxquant.formats.elements import ELEMENTS

NEWER = TABLE_FORMATS + OTHER_FORMATS
every_format = pytest.mark.parametrize("fmt", NEWER, ids=str)
SHAPE = (200, 12)  # One shape, so that each format compiles once.


def round_trip(w, fmt):
    return np.asarray(jq.dequantize(jq.quantize(w, fmt)))


def test_the_formats_under_test_cover_the_table():
    assert {fmt.element for fmt in FORMATS + NEWER + reference.TRELLIS_FORMATS} >= ELEMENTS.keys()


@pytest.mark.parametrize(("seed", "fmt"), list(enumerate(NEWER)), ids=str)
@pytest.mark.sweep
def test_any_shape_packs_and_rounds_to_the_nearest_level(seed, fmt):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 3, 33, 70], rng.integers(2, 4)).tolist())
    axis = int(rng.integers(len(shape)))
    w = rng.standard_t(4, shape).astype(np.float32)
    q = jq.quantize(w, fmt, axis=axis)
    assert (q.shape, q.axis, q.format) == (shape, axis, fmt)
    padded = w.size // shape[axis] * -(-shape[axis] // 32) * 32
    assert 8 * q.codes.nbytes == padded * reference.bits_of(fmt)
    decoded = reference.decode(q)
    assert_close(jq.dequantize(q), decoded, 1e-6)
    assert_close(jq.dequantize(q.T), decoded.T, 1e-6)

    scales, values = np.abs(reference.scale_per_weight(q)), reference.values_of(fmt)
    values = np.unique(values[np.isfinite(values)])
    error = np.abs(decoded - w) - 1e-6 * np.abs(w)
    # Symmetric integers give up one level at the far end, and a zero point moves by half a step.
    is_integer = np.array_equal(np.diff(values), np.ones(len(values) - 1))
    assert (error <= (1.51 if is_integer else 0.501) * np.diff(values).max() * scales).all()
    if not fmt.offset:
        levels = reference.scale_per_weight(q)[..., None] * values
        assert (error <= np.abs(levels - w[..., None]).min(-1)).all()


@pytest.mark.parametrize(
    ("element", "bits"),
    [("int2", 2.5), ("int7", 7.5), ("mxfp4", 4.25), ("mxfp8", 8.25), ("nvfp4", 4.5)],
)
def test_bits_per_weight(element, bits):
    w = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    q = jax.eval_shape(lambda w: jq.quantize(w, element), w)
    assert q.bits_per_weight == pytest.approx(bits, abs=1e-5)


def test_packed_words_of_other_widths_are_these():
    q = jq.quantize(np.float32([-4, -3, -2, -1, 0, 1, 2, 3] * 4), "int3")
    assert q.codes.tolist() == [0xAAAAAAAA, 0xCCCCCCCC, 0xF0F0F0F0]


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn),
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
    ],
)
def test_small_floats_round_as_ml_dtypes_does(element, dtype):
    values = reference.values_of(Format(element))
    values = np.unique(values[np.isfinite(values)]).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    w = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    fmt = Format(element, group_size="channel", scale_dtype="float8_e8m0fnu")  # The scale is 1.
    np.testing.assert_array_equal(round_trip(w, fmt), w.astype(dtype).astype(np.float32))


def test_mx_scales_are_the_least_power_of_two_that_clips_by_half_a_step():
    q = jq.quantize(np.float32([[3.4, 3.6, 6.9, 7.1, 0]]), "mxfp4")
    assert q.scales[:, 0].tolist() == [126, 127, 127, 128, 0]
    assert jq.dequantize(q).tolist() == [[3, 4, 6, 8, 0]]


def test_nvfp4_has_fp8_scales_under_one_for_each_matrix(normal):
    w = normal(2, 64, 8) * np.float32([1, 1e-9])[:, None, None]
    q = jq.quantize(w, "nvfp4")
    unit = np.abs(w).max((1, 2), keepdims=True) / (6 * 448)
    wanted = np.abs(w).reshape(2, 4, 16, 8).max(2).mT / 6 / unit
    want = f64(wanted.astype(ml_dtypes.float8_e4m3fn)) * unit
    np.testing.assert_allclose(reference.scales_of(q), want, rtol=1e-6)


def test_fp4_has_the_mean_error_of_bitsandbytes(normal):
    w = normal(1024, 1024)
    assert np.abs(round_trip(w, "fp4_bnb") - w).mean() == pytest.approx(0.096543, abs=2e-4)


@pytest.mark.parametrize("fmt", [*NEWER, Format(reference.ODD_TABLE, double_quant=True)], ids=str)
@pytest.mark.sweep
def test_zeros_constants_and_extremes(fmt, normal):
    w = normal(*SHAPE)
    usual = relative_error(round_trip(w, fmt), w)
    largest = np.sign(w) * np.finfo(np.float32).max
    if fmt.scale_dtype == jnp.float16:
        for extreme in (w * np.float32(2.0**-100), largest):
            with pytest.raises(ValueError, match="for scales of float16"):
                jq.quantize(extreme, fmt)
    else:
        for magnitude in (2.0**-100, 2.0**100):
            decoded = round_trip(w * np.float32(magnitude), fmt)
            assert relative_error(f64(decoded) / magnitude, w) == pytest.approx(usual, rel=0.05)
        decoded = round_trip(largest, fmt)
        assert np.isfinite(decoded).all()
        assert fmt.offset or np.array_equal(np.sign(decoded), np.sign(w))
    w[:192, 0] = w[:, 1] = 0
    assert not round_trip(w, fmt)[w == 0].any()
    assert not round_trip(0 * w, fmt).any()
    np.testing.assert_allclose(round_trip(np.full_like(w, -0.37), fmt), -0.37, rtol=0.17)


@every_format
@pytest.mark.sweep
def test_non_finite_weights_stay_visible(fmt, normal):
    for bad in (np.nan, np.inf):
        w = normal(*SHAPE)
        w[100, 0] = bad
        decoded = round_trip(w, fmt)
        assert np.isnan(decoded[100, 0])
        assert fmt.group_size == "tensor" or np.isfinite(decoded[:, 2:]).all()


@pytest.mark.parametrize("element", ["int3", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(), (0, 5), (40, 0)], ids=str)
def test_scalars_and_empty_arrays(element, shape):
    assert_close(round_trip(np.full(shape, 0.5, np.float32), element), np.full(shape, 0.5))


@pytest.mark.parametrize("fmt", OTHER_FORMATS, ids=str)
@pytest.mark.sweep
def test_products_agree_with_the_dequantized_weight(fmt, normal):
    q = jq.quantize(normal(600, 75), fmt)  # Several tiles.
    w, x, g = reference.decode(q), normal(5, 600), normal(5, 75)
    one_row, rows, backward = jax.jit(lambda q: (x[0] @ q, x @ q, g @ q.T))(q)
    assert_close(one_row, x[0] @ w)
    assert_close(rows, x @ w)
    assert_close(backward, g @ w.T)
    if fmt.element not in reference.FLOAT8:
        assert_close(jq.matmul(x, q, compute="int8"), reference.int8_product(x, q))


@pytest.mark.parametrize("element", ["int3", "mxfp8", "nvfp4"])
def test_a_product_makes_no_float_copy(element):
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4, 4096), (4096, 4096)))
    q = jax.eval_shape(lambda w: jq.quantize(w, element), w)
    assert programs.temporary_bytes(jq.matmul, x, q) < w.size


def test_int8_compute_does_not_apply_to_fp8(normal):
    x, q = normal(3, 64), jq.quantize(normal(64, 8), "mxfp8")
    with pytest.raises(ValueError, match="mxfp8 codes are not integers"):
        jq.matmul(x, q, compute="int8")
    assert_close(jq.quantized(jnp.dot, compute="int8")(x, q), x @ reference.decode(q))


@pytest.mark.parametrize("element", ["int5", "fp8_e4m3"])
def test_a_named_kernel_refuses_what_it_cannot_decode(element, normal, interpret):
    with pytest.raises(ValueError, match=f"int8 and the 4-bit elements, not {element}"):
        jq.matmul(normal(3, 64), jq.quantize(normal(64, 8), element), backend=interpret("v5e"))


@pytest.mark.parametrize("element", ["int3", "mxfp4", "nvfp4"])
def test_in_a_scanned_and_sharded_model(element, normal):
    def apply(params, ids):
        x = params["table"][ids]
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])
        return x @ params["table"].T

    params, ids = {"table": normal(16, 128), "layers": normal(3, 128, 128) / 11}, np.arange(4)
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    specs = {"table": jax.P("a", "b"), "layers": jax.P(None, "a", "b")}
    params = jax.device_put(params, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
    qparams = jq.quantize_params(apply, params, ids, format=element)
    table, layers = (reference.decode(qparams[name]) for name in ("table", "layers"))
    x = table[ids]
    for w in layers:
        x = np.tanh(x @ w)
    assert_close(jax.jit(jq.quantized(apply))(qparams, ids), x @ table.T)


def test_the_gradient_reaches_nvfp4s_tensor_scale(normal):
    x, q = normal(3, 64), jq.quantize(normal(64, 8), "nvfp4")
    gradient = jax.grad(lambda q: (x @ q).sum(), allow_int=True)(q).block_scales
    assert_close(gradient, (x @ reference.decode(q)).sum() / f64(q.block_scales), 1e-4)
