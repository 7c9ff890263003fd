import functools
import re
from types import SimpleNamespace
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness import reference
from harness.reference import f64, relative_error
from jaxquant.calibration import menu, plan
from jaxquant.calibration.compress import Budget, compressing
from jaxquant.calibration.discovery import Use
from jaxquant.calibration.matrices import WeightLeaf
from jaxquant.calibration.menu import FORMATS, Choices, default_formats, nbytes_in
from jaxquant.calibration.steps import MatrixStep
from jaxquant.formats.elements import ELEMENTS
from jaxquant.formats.format import as_format
from jaxquant.formats.rotation import with_input_scales
from tests.transform.checks import as_floats, is_quantized
from tests.transform.test_convolutions import CONVOLUTIONS
from tests.transform.test_experts import EXPERTS
from tests.transform.test_joined import JOINED
from tests.transform.test_nested import NESTED
from tests.transform.test_products import PRODUCTS

USES = PRODUCTS | EXPERTS | CONVOLUTIONS | JOINED


def chain(params, x):
    return functools.reduce(jnp.matmul, params, x)


def width(q):
    return int(q.bits_per_weight)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def least_bytes(fn, params, batches, **options):
    with pytest.raises(ValueError, match="cannot be met") as caught:
        jq.compress(fn, params, batches, max_bytes=1, **options)
    return int(re.search(r"least that can is (\d+)", str(caught.value))[1])


def error_of(fn, params, qparams, x):
    got, want = (
        np.concatenate([f64(y).ravel() for y in jax.tree.leaves(fn(p, x))])
        for p in (as_floats(qparams), params)
    )
    return relative_error(got, want)


@pytest.fixture
def layers(normal):
    return [normal(128, 128) / 11 for _ in range(3)]


@pytest.fixture
def inputs(normal):
    """Draws rows that are of unequal size, and mostly vary together."""
    mixing, sizes = normal(10, 128), np.exp(normal(1, 128))
    return lambda rows: (normal(rows, 10) @ mixing + normal(rows, 128) / 2) * sizes


def plain_gptq(w, x):
    """NF4 in groups of 64, as Frantar et al. round it, for the float model's inputs."""
    table, moments, rest = np.array(ELEMENTS["nf4"].values), x.T @ x, f64(w).copy()
    scales = np.abs(rest).reshape(-1, 64, w.shape[1]).max(1)
    inverse = np.linalg.inv(moments + 0.01 * np.diag(moments).mean() * np.eye(len(w)))
    for k in np.argsort(-np.diag(moments)):
        levels = np.abs(rest[k] / scales[k // 64] - table[:, None]).argmin(0)
        rest -= np.outer(inverse[k] / inverse[k, k], rest[k] - table[levels] * scales[k // 64])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    return rest


def test_it_beats_plain_gptq_of_the_same_size_on_new_inputs(layers, inputs):
    data, x, fmt = inputs(512), inputs(512), jq.Format("nf4", double_quant=True)
    by_hand = [plain_gptq(w, f64(chain(layers[:i], data))) for i, w in enumerate(layers)]
    size = nbytes([jq.quantize(w, fmt) for w in layers])
    qparams = jq.compress(chain, layers, [(data,)], max_bytes=size + 800)
    assert error_of(chain, layers, qparams, x) < 0.9 * error_of(chain, layers, by_hand, x)


def test_a_report_does_not_spell_a_table_out(layers):
    qparams = [jq.quantize(w, jq.Format(menu.NORMAL_LEVELS)) for w in layers]
    assert "Format(a table of 16 values, group_size=" in jq.report(layers, qparams)


def test_a_layer_makes_up_for_the_one_before(normal):
    """The first is far the larger, so it gets 4 bits. The second can undo most of its error."""
    params, x = [normal(128, 1024) / 11, normal(1024, 8) / 32], normal(8192, 128)
    first, second = jq.compress(chain, params, [(x,)], bits=4.6)
    assert (width(first), width(second)) == (4, 8)
    uncorrected = error_of(chain, params, [first, params[1]], x := normal(512, 128))
    assert error_of(chain, params, [first, second], x) < 0.5 * uncorrected


def test_the_bits_go_where_they_count_and_the_budget_holds(layers, inputs):
    def fn(params, x):
        return x @ params[0] / 100 + x @ params[1] + x @ params[2] / 100 + params[3][None]

    params, batches = [*layers, np.ones(128, np.float32)], [(inputs(512),)]
    *weights, bias = jq.compress(fn, params, batches, bits=5.7)
    assert list(map(width, weights)) == [4, 8, 4]
    assert 8 * nbytes(weights) <= 5.7 * 3 * 128 * 128
    assert bias is params[3]
    least = least_bytes(fn, params, batches)
    assert nbytes(jq.compress(fn, params, batches, max_bytes=least)) == least


def test_a_weight_stays_in_float_if_the_budget_has_room(layers, inputs):
    (w,) = jq.compress(chain, [f64(layers[0])], [(inputs(512),)], max_bytes=4 * 128 * 128)
    assert w.nbytes == 4 * 128 * 128
    np.testing.assert_array_equal(w, layers[0])


def test_rows_that_cannot_affect_the_output_count_for_nothing(layers, inputs):
    def masked(params, x, mask):
        return jnp.where(mask[:, None], chain(params, x), 0)

    x, mask = inputs(512), np.arange(512) < 300
    results = [
        jq.compress(masked, layers, [(np.where(mask[:, None], x, np.float32(padding)), mask)])
        for padding in (0, 1e6, np.nan)
    ]
    chex.assert_trees_all_equal(*results)  # So the same input gives the same bytes, too.


def test_errors_are_steered_to_where_the_output_does_not_feel_them(layers, normal):
    """The inputs are independent, so GPTQ can do nothing. The output has 8 directions of 128."""
    narrow = normal(128, 8)

    def fn(w, x):
        return x @ w @ narrow

    x, rounded = normal(512, 128), jq.quantize(layers[0], "nf4", method="search")
    q = jq.compress(fn, layers[0], [(normal(4096, 128),)], bits=4.2)
    assert error_of(fn, layers[0], q, x) < 0.7 * error_of(fn, layers[0], rounded, x)


def test_a_table_is_rounded_for_what_reads_its_rows(normal):
    narrow, table, ids = normal(128, 8), normal(4096, 128), np.arange(4096)

    def fn(table, ids):
        return table[ids] @ narrow

    rounded = jq.quantize(table, "nf4", axis=1, method="search")
    q = jq.compress(fn, table, [(ids[::2],)], bits=4.2)
    assert error_of(fn, table, q, ids[1::2]) < 0.7 * error_of(fn, table, rounded, ids[1::2])


@pytest.mark.parametrize("device", ["cpu", "sm_90", "v5e"])
def test_the_devices_kernels_take_every_format_that_it_may_choose(device, native, interpret):
    kernel = "native" if device == "cpu" else interpret(device)
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 576), (576, 256)))
    for fmt in default_formats():
        if device == "v5e" and fmt in menu.TRELLISES:  # It chooses those only if nothing else fits.
            continue
        q = jax.eval_shape(functools.partial(jq.quantize, format=fmt), w)
        assert jq.explain(x, q, compute="int8", backend=kernel).startswith(kernel)


def test_on_a_cpu_it_takes_the_widths_between_and_below(layers, inputs, native):
    results = [jq.compress(chain, layers[:1], [(inputs(512),)], bits=b) for b in (3.4, 5.4, 6.4)]
    assert [width(q) for (q,) in results] == [3, 5, 6]
    x = inputs(512)
    errors = [error_of(chain, layers[:1], result, x) for result in results]
    assert errors[0] > 2.5 * errors[1] > 3 * errors[2]


def elements_at(bits, layers, batches):
    return {str(q.format.element) for q in jq.compress(chain, layers, batches, bits=bits)}


@pytest.mark.parametrize("instructions", ["AVX2", "AVX-512 VNNI"])
def test_it_takes_a_trellis_below_4_bits_or_if_that_is_fast(instructions, layers, inputs, native):
    fast = SimpleNamespace(load_failure=lambda: None, instructions=lambda: instructions)
    batches = [(inputs(512),)]
    with mock.patch.object(menu, "library", fast):
        assert elements_at(2.3, layers[:1], batches) == {"trellis2"}
        assert elements_at(3.3, layers[:1], batches) == {"trellis3"}
        assert ("trellis4" in elements_at(4.3, layers[:1], batches)) == ("VNNI" in instructions)


def test_a_generator_of_batches_of_different_lengths(layers, inputs):
    batches, x = ((inputs(rows),) for rows in (512, 1)), inputs(512)
    assert error_of(chain, layers, jq.compress(chain, layers, batches), x) < 0.06


@pytest.mark.parametrize(
    "distance", ["kl", lambda a, b: jnp.abs(a - b)[:, :64].mean()], ids=["kl", "function"]
)
@pytest.mark.sweep
def test_a_weight_that_the_distance_ignores_gets_the_fewest_bits(distance, layers, inputs):
    def logits(params, x):
        ruled_out = 100 * x @ params[1] - 1e5
        return jnp.concatenate([(x @ params[0] / 10)[:, :64], ruled_out], axis=1)

    batches = [(inputs(512),)]
    for chosen, widths in ((distance, [8, 4]), ("mse", [4, 8])):
        qparams = jq.compress(logits, layers[:2], batches, bits=6.5, distance=chosen)
        assert list(map(width, qparams)) == widths


def test_tables_are_weights_unless_where_leaves_them_out(layers):
    def fn(params, ids):
        return (params["table"][ids] + params["positions"][:64]) @ params["table"].T

    params, ids = {"table": layers[0], "positions": layers[1]}, np.arange(64) * 2
    qparams = jq.compress(fn, params, [(ids,)], where=lambda path, w: path == "table")
    assert qparams["positions"] is params["positions"]
    assert error_of(fn, params, qparams, ids + 1) < 0.15
    assert is_quantized(jq.compress(lambda w, ids: w[ids], layers[0], [(ids,)]))


@pytest.mark.parametrize("name", [*USES, *NESTED])
@pytest.mark.sweep
def test_every_use_of_a_weight_is_calibrated(name, normal, monkeypatch):
    fn, w_shape, x_shape = USES[name][:3] if name in USES else (*NESTED[name][:2], (3, 40))
    w, x, had_inputs = normal(*w_shape) / 7, normal(*x_shape), []
    x.flat[0] = 9  # Takes the branch that multiplies.

    def round_matrix(rows, fmt, inputs, *_):
        had_inputs.append(inputs is not None)
        return jq.quantize(rows, fmt, axis=1)

    monkeypatch.setattr("jaxquant.calibration.sequential.round_matrix", round_matrix)
    q = jq.compress(fn, w, [(x,)], bits=1000, formats=["int8"])
    assert any(had_inputs)
    assert relative_error(reference.decode(q), w) < 0.02
    assert error_of(fn, jnp.asarray(w), q, x) < 0.05


def test_each_expert_is_rounded_for_its_own_rows(normal, inputs):
    def fn(w, x):
        return lax.ragged_dot(x, w, np.int32([256, 0, 256]))

    def draw():
        return np.concatenate([inputs(256), inputs(256)[:, ::-1]])

    w, x = normal(3, 128, 128), draw()
    q = jq.compress(fn, w, [(draw(),), (draw(),)])
    swapped = error_of(fn, w, q, x[::-1])
    assert error_of(fn, w, q, x) < 0.5 * swapped


def test_experts_that_are_leaves_of_their_own_take_one_product(normal, inputs, monkeypatch):
    def fn(experts, x):
        return lax.ragged_dot(x, jnp.stack([w.T for w in experts]), np.int32([256, 0, 256]))

    def draw():
        return np.concatenate([inputs(256), inputs(256)[:, ::-1]])

    matrices, forward = set(), MatrixStep.forward

    def noting_matrices(step, args, uses, rows_of):
        matrices.add(tuple(use.matrix for use in uses))
        return forward(step, args, uses, rows_of)

    monkeypatch.setattr(MatrixStep, "forward", noting_matrices)
    experts, x = list(normal(3, 128, 128)), draw()
    q = jq.compress(fn, experts, [(draw(),), (draw(),)])
    assert matrices == {(0, 2)}
    assert error_of(fn, experts, q, x) < 0.5 * error_of(fn, experts, q, x[::-1])


def test_formats_is_the_menu(layers, inputs):
    def fn(params, x):
        return x @ params[0] / 100 + x @ params[1]

    batches, narrow = [(inputs(512),)], jq.Format("int3", offset="float", scale_dtype="bfloat16")
    qparams = jq.compress(fn, layers[:2], batches, bits=6, formats=[narrow, "mxfp8", "mxfp4"])
    assert [q.format for q in qparams] == [narrow, jq.Format("mxfp8")]
    assert all(map(is_quantized, jq.compress(fn, layers[:2], batches, bits=32, formats=["mxfp8"])))
    _, kept = jq.compress(fn, layers[:2], batches, bits=21, formats=["mxfp8", None])
    assert kept is layers[1]


def test_a_writer_can_have_weights_share_a_format(layers, inputs):
    def fn(params, x):
        return x @ params[0] / 100 + x @ params[1] + x @ params[2] / 100

    def widths(shared):
        menu, batches = (jq.Format("int4"), jq.Format("int8")), [(inputs(512),)]
        options = Budget(bits=7.2), "mse", Choices(lambda *_: menu, shared), None
        with compressing(fn, layers, batches, *options) as calibrated:
            return [width(q) for _, q in calibrated.arrays()]

    assert widths([["0", "2"]]) == [4, 8, 4]
    assert widths([["1", "2"]]) == [4, 8, 8]
    assert widths([["0", "1"], ["1", "2"]]) == [4, 4, 4]


@pytest.mark.parametrize(("distance", "is_used"), [(0.85, False), (0.75, True)])
def test_a_slow_format_must_gain_more_than_its_time_costs(distance, is_used):
    fast, slow = jq.Format("int4"), jq.Format("nf4")
    options = {"w": [plan.Option(fast, 8, 1.0, time=4), plan.Option(slow, 8, distance, time=5)]}
    assert plan.choose(options, 8) == {"w": slow if is_used else fast}


def test_a_generator_may_refill_one_buffer(layers, inputs):
    data, buffer = [inputs(512), inputs(512)[:, ::-1]], np.empty((512, 128), np.float32)

    def refilled():
        for x in data:
            buffer[...] = x
            yield (buffer,)

    want = jq.compress(chain, layers[:1], [(x,) for x in data])
    chex.assert_trees_all_equal(jq.compress(chain, layers[:1], refilled()), want)


@pytest.mark.parametrize("how", ["compress", "absmax", "gptq"])
def test_one_array_in_two_places_stays_tied(how, layers):
    def fn(params, ids):
        return jnp.tanh(params["table"][ids] @ params["layer"]) @ params["head"].T

    params, ids = {"table": layers[0], "layer": layers[1], "head": layers[0]}, np.arange(128)
    if how == "compress":
        qparams = jq.compress(fn, params, [(ids,)], max_bytes=30_000)
        assert nbytes(qparams) <= 30_000
    else:
        batches = [(ids,)] if how == "gptq" else None
        qparams = jq.quantize_params(
            fn, params, ids, format="int4", method=how, calibration=batches
        )
    assert qparams["table"] is qparams["head"]
    assert error_of(fn, params, qparams, ids) < 0.2


def test_rows_of_a_table_that_no_output_feels_do_not_draw_bits(layers, normal):
    def fn(params, ids):
        return params["table"][ids] / 100 + jax.nn.one_hot(ids, 128) @ params["w"]

    table = normal(128, 128) / 11
    table[100:] *= 1000
    qparams = jq.compress(fn, {"table": table, "w": layers[0]}, [(np.arange(100),)], bits=6.5)
    assert (width(qparams["table"]), width(qparams["w"])) == (4, 8)


def test_a_distance_that_weighs_outputs_is_not_squared(layers, inputs):
    """The first output counts 100 times as much, but its errors are 1,000 times smaller."""

    def fn(params, x):
        return x @ params[0] / 32, x @ params[1]

    def distance(a, b):
        return 100 * jnp.square(a[0] - b[0]).mean() + jnp.square(a[1] - b[1]).mean()

    options = {"bits": 6.5, "distance": distance, "formats": ["int4", "int8"]}
    assert list(map(width, jq.compress(fn, layers[:2], [(inputs(512),)], **options))) == [4, 8]


@pytest.mark.parametrize(
    "fmt",
    [*reference.FORMATS, *reference.OTHER_FORMATS, *reference.BLOCK_FORMATS, *FORMATS[::3]],
    ids=str,
)
@pytest.mark.sweep
def test_the_bytes_that_it_plans_with_are_those_of_the_result(fmt):
    w = jax.ShapeDtypeStruct((3, 150, 7, 11), np.float32)
    q = jax.eval_shape(lambda w: with_input_scales(jq.quantize(w, fmt, axis=1, batch_dims=1)), w)
    assert nbytes_in(as_format(fmt), WeightLeaf("w", (0,), w, Use((1,), 1))) == q.nbytes


X = np.ones((2, 128), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, r"bits=2 cannot be met. The least that can is [23]\.\d+"),
        ({"bits": 5, "max_bytes": 10**6}, "not both"),
        ({"bits": "4"}, "bits='4'"),
        ({"max_bytes": np.nan}, "max_bytes=nan"),
        ({"calibration": iter(())}, "compress got no calibration data"),
        ({"calibration": [X]}, "item 0 is ndarray"),
        ({"calibration": [(X * np.nan,)]}, "output on item 0 of calibration holds NaN"),
        ({"distance": "l1"}, "distance='l1'"),
        ({"distance": jnp.subtract}, "must return one float"),
        ({"distance": "kl", "fn": lambda w, x: (x @ w).sum()}, "one array of logits"),
        ({"distance": "kl", "fn": lambda w, x: jax.nn.softmax(x @ w)}, "returns probabilities"),
        ({"fn": lambda w, x: (x @ w).argmax()}, "no float array"),
        ({"fn": lambda w, x: x * w[0, 0]}, "No leaf of `params` reaches"),
        ({"where": lambda path, w: False}, "`where` chose none"),
        ({"where": "w"}, "where must be a function"),
        ({"formats": "int4"}, "formats must be a list"),
        ({"formats": [None]}, "formats holds no format"),
        ({"formats": ["int9"]}, "In formats, format='int9'"),
        ({"formats": ["int8"]}, "bits=4.5 cannot be met. The least that can is 8.5"),
    ],
)
def test_bad_arguments_are_named(options, message, layers):
    given = {"fn": lambda w, x: x @ w, "params": layers[0], "calibration": [(X,)]} | options
    with pytest.raises((TypeError, ValueError), match=message):
        jq.compress(**given)
