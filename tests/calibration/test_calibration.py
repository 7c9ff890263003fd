"""`method="gptq"`, and `method="search"` with calibration."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness import reference
from harness.reference import FORMATS, OTHER_FORMATS, assert_close, f64, relative_error
from jaxquant import Format
from jaxquant.calibration import grams, sensitivity, sequential
from jaxquant.rounding.gptq import gptq_levels, ordered_cholesky
from tests.transform.test_convolutions import CONVOLUTIONS
from tests.transform.test_experts import EXPERTS
from tests.transform.test_joined import JOINED
from tests.transform.test_nested import NESTED, scan_layers
from tests.transform.test_products import PRODUCTS


def linear(w, x):
    return x @ w


@pytest.fixture
def correlated(normal):
    """Draws rows of 100 inputs, which are of unequal size and mostly vary together."""
    mixing, sizes = normal(10, 100), np.exp(normal(100))
    return lambda rows: (normal(rows, 10) @ mixing + normal(rows, 100) / 2) * sizes


def output_error(w, x, fmt, method, data=None):
    batches = None if data is None else [(data,)]
    q = jq.quantize_params(linear, w, x, format=fmt, method=method, calibration=batches)
    return relative_error(f64(x) @ reference.decode(q), f64(x) @ w)


def test_the_levels_are_those_of_the_published_algorithm(correlated, normal):
    w, x = f64(normal(20, 100)), f64(correlated(400))
    moments, scales = x.T @ x + 100 * np.eye(100), np.abs(normal(20, 2)) / 9 + 0.3
    order, want, rest = np.argsort(-np.diag(moments)), np.zeros(w.shape), w.copy()
    inverse = np.linalg.inv(moments)
    for k in order:
        scale = scales[:, k // 64]
        want[:, k] = np.clip(np.round(rest[:, k] / scale), -8, 7)
        rest -= np.outer(rest[:, k] - want[:, k] * scale, inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    w, scales, moments = (jnp.float32(a) for a in (w, scales, moments))
    levels = gptq_levels(w, scales, None, ordered_cholesky(moments), Format("int4")).values
    np.testing.assert_array_equal(levels - 8, want)


def test_channels_make_up_for_one_another_as_gptq_does_on_the_kronecker_product(normal):
    """With runs of 8, each turn takes one channel of a run. The second run is padded."""

    def moments_of(size):
        rows = f64(normal(3 * size, size)) + normal(3 * size, 1)
        return rows.T @ rows

    w, inputs, outputs = f64(normal(13, 32)), moments_of(32), [moments_of(8), np.eye(8)]
    outputs[1][:5, :5] = moments_of(5)
    want = []
    for run, effects in ((w[:8], outputs[0]), (w[8:], outputs[1][:5, :5])):
        order = np.argsort(-np.diag(effects))[:, None] * 32 + np.argsort(-np.diag(inputs))[None]
        rest, inverse = run.ravel() / 0.4, np.linalg.inv(np.kron(effects, inputs))
        for k in order.ravel():
            error = rest[k] - np.clip(np.round(rest[k]), -8, 7)
            rest -= error * inverse[k] / inverse[k, k]
            inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
        want.append(np.round(rest).reshape(run.shape))
    w, inputs, outputs = (jnp.float32(np.array(a)) for a in (w, inputs, outputs))
    inputs, outputs = ordered_cholesky(inputs), jax.vmap(ordered_cholesky)(outputs)
    levels = gptq_levels(w, jnp.full((13, 1), 0.4), None, inputs, Format("int4"), outputs).values
    np.testing.assert_array_equal(levels - 8, np.concatenate(want))


@pytest.mark.parametrize("fmt", [*FORMATS[2:5], FORMATS[7], *OTHER_FORMATS[-2:]], ids=str)
@pytest.mark.sweep
def test_gptq_lowers_the_error_on_new_inputs(fmt, correlated, normal):
    w, data, x = normal(100, 24), correlated(1000), correlated(1000)
    assert output_error(w, x, fmt, "gptq", data) < 0.6 * output_error(w, x, fmt, "absmax")


def test_calibration_steers_the_search(correlated, normal):
    w, data, x = normal(100, 24), correlated(1000), correlated(1000)
    assert output_error(w, x, "nf4", "search", data) < 0.9 * output_error(w, x, "nf4", "search")


@pytest.mark.parametrize("flaw", ["one row", "dead inputs", "all zero", "one input huge", "tiny"])
def test_poor_data_does_no_harm(flaw, normal):
    w, data, x = normal(100, 24), normal(1000, 100), normal(1000, 100)
    data = {
        "one row": data[:1],
        "dead inputs": data * (np.arange(100) % 3 > 0)[None],
        "all zero": 0 * data,
        "one input huge": data * np.float32([[1e6] + [1] * 99]),
        "tiny": data * np.float32(1e-18),
    }[flaw]
    assert output_error(w, x, "nf4", "gptq", data) < 1.15 * output_error(w, x, "nf4", "absmax")


@pytest.fixture
def grams_of(monkeypatch):
    """Gives each matrix as rows, with the plain Gram matrix that it would be rounded for."""
    seen = []

    def round_matrix(rows, fmt, gram, *_):
        seen.append((f64(rows), None if gram is None else f64(gram)))
        return jq.quantize(rows, fmt, axis=1)

    for module in (sequential, sensitivity):
        monkeypatch.setattr(module, "row_weights", lambda effects: np.float32(effects > 0))
    monkeypatch.setattr(grams, "input_moments", lambda sums, size: (sums, 1.0))
    monkeypatch.setattr(sequential, "stored_inputs", lambda gram, *_: gram)
    monkeypatch.setattr(sequential, "round_matrix", round_matrix)

    def grams_of(fn, w, *batches, method="gptq"):
        calibration = [(x,) for x in batches]
        jq.quantize_params(fn, w, batches[0], format="int8", method=method, calibration=calibration)
        return seen

    return grams_of


def assert_grams_give_the_output(found, fn, w, x):
    """For a function that is linear in `w`, `|fn(w)|^2` is the sum of `w.T @ gram @ w`."""
    want = sum(np.square(f64(y)).sum() for y in jax.tree.leaves(jax.jit(fn)(w, x)))
    got = sum((rows @ gram * rows).sum() for rows, gram in found if gram is not None)
    assert_close(got, want, 1e-3)


@pytest.mark.parametrize(
    "name",
    [
        *("plain", "transposed", "weight first", "vmapped", "merged inputs", "shuffled inputs"),
        *("Fortran order", "unit axes", "traced index", "stack of stacks"),
        *("routed", "vmapped routing", "take", "ragged", "ragged in a scan"),
        *("strided", "channels first", "transposed convolution", "fused"),
    ],
)
@pytest.mark.sweep
def test_inputs_are_collected_in_the_stored_order(name, normal, grams_of):
    fn, w_shape, x_shape, *_ = (PRODUCTS | EXPERTS | CONVOLUTIONS | JOINED)[name]
    w, x = normal(*w_shape), normal(*x_shape)
    assert_grams_give_the_output(grams_of(fn, w, x), fn, w, x)


def test_each_expert_has_its_own_inputs(normal, grams_of):
    experts, w, x = (
        functools.partial(jnp.einsum, "ekn,tek->ten"),
        normal(3, 40, 6),
        normal(5, 3, 40),
    )
    assert_grams_give_the_output(grams_of(experts, w, x), experts, w, x)


@pytest.mark.parametrize("method", ["gptq", "search"])
def test_each_scanned_layer_gets_its_inputs_from_the_quantized_layers_before(
    method, normal, grams_of
):
    w, batches = normal(3, 40, 40) / 6, [normal(5, 40), normal(7, 40)]
    x = f64(np.concatenate(batches))
    for (_, gram), matrix in zip(grams_of(scan_layers, w, *batches, method=method), w, strict=True):
        assert_close(gram, x.T @ x if method == "gptq" else (x * x).sum(0))
        x = np.tanh(x @ reference.decode(jq.quantize(matrix, "int8")))


def test_a_wide_gram_matrix_is_put_together_from_its_panels(normal, grams_of):
    x = normal(9, 1201)
    ((_, gram),) = grams_of(linear, normal(1201, 2), x)
    assert_close(gram, f64(x).T @ f64(x))


@pytest.mark.parametrize("name", sorted(NESTED.keys() - {"cond"}))  # That uses it both ways.
@pytest.mark.sweep
def test_inputs_are_collected_inside_control_flow(name, normal, grams_of):
    fn, shape, _ = NESTED[name]
    x = np.abs(normal(3, 40))
    x[0, 0] = 9  # Takes the branch that multiplies.
    assert any(gram is not None for _, gram in grams_of(fn, normal(*shape) / 6, x))


def test_weights_that_share_an_input_share_its_gram_matrix(normal, grams_of, monkeypatch):
    def fn(params, x):
        hidden = jnp.tanh(x).astype(jnp.bfloat16)
        return sum(hidden.astype(jnp.float32) @ w for w in params)

    added, add = [], grams.Gram.add
    monkeypatch.setattr(grams.Gram, "add", lambda *args: added.append(args[1].shape) or add(*args))
    assert len(grams_of(fn, [normal(40, 8) for _ in range(3)], normal(50, 40))) == 3
    assert [shape[-1] for shape in added].count(40) == 1


def test_arguments_that_are_no_arrays_may_differ_between_batches(normal, grams_of):
    def apply(w, batch):
        x, flag = batch
        return (x if flag == "on" else 2 * x) @ w

    x = normal(50, 40)
    ((_, gram),) = grams_of(apply, normal(40, 8), (x, "on"), (x, "off"))
    assert_close(gram, 5 * f64(x).T @ f64(x))


@pytest.mark.parametrize("method", ["gptq", "search"])
def test_masked_padding_counts_for_nothing(method, correlated, normal):
    def masked(params, x, ids, mask):
        hidden = jnp.tanh((x + params["table"][ids]) @ params["up"])
        return jnp.where(mask[:, None], hidden @ params["down"], 0)

    params = {"table": normal(50, 100), "up": normal(100, 24) / 40, "down": normal(24, 8)}
    x, ids, mask = correlated(200), np.arange(200) % 40, np.arange(200) < 120

    def quantize(padding, padding_id):
        batch = (
            np.where(mask[:, None], x, np.float32(padding)),
            np.where(mask, ids, padding_id),
            mask,
        )
        options = {"method": method, "calibration": [batch], "embeddings": True}
        return jq.quantize_params(masked, params, *batch, format="int4", **options)

    chex.assert_trees_all_equal(quantize(0, 0), quantize(1e6, 45), quantize(np.nan, 49))


def pooled_class(y, mask):
    return jax.nn.softmax(jnp.where(mask[:, None], y, 0).reshape(20, 10, 8).sum(1)).argmax(-1)


def chosen_values(y, mask):
    chosen = lax.top_k(y, 2)[1].T[::-1]
    return jnp.arange(8.0)[chosen].sum(0) * mask


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, mask: jnp.where(mask, y.argmax(-1), -1),
        pooled_class,
        chosen_values,
        lambda y, mask: ((jnp.round(y) > 0) & mask[:, None]).sum(),
    ],
    ids=["labels", "pooled", "top_k", "counted"],
)
def test_padding_counts_for_nothing_where_results_become_integers(finish, correlated, normal):
    def fn(params, x, mask):
        return finish(jnp.tanh(x @ params["up"]) @ params["down"], mask)

    params = {"up": normal(100, 24) / 40, "down": normal(24, 8)}
    x, mask = correlated(200), np.arange(200) % 10 < 7

    def quantize(padding):
        batch = np.where(mask[:, None], x, np.float32(padding)), mask
        options = {"format": "nf4", "method": "gptq", "calibration": [batch]}
        return jq.quantize_params(fn, params, *batch, **options)

    chex.assert_trees_all_equal(qparams := quantize(0), quantize(50 * normal(200, 100)))
    error = relative_error(f64(x) @ reference.decode(qparams["up"]), f64(x) @ params["up"])
    assert error < 0.7 * output_error(params["up"], x, "nf4", "absmax")


def test_paths_that_print_alike_keep_their_own_formats(normal):
    params, x = {"a": {"b": normal(64, 8)}, "a/b": normal(64, 16)}, normal(64, 64)
    qparams = jq.quantize_params(
        lambda params, x: (x @ params["a"]["b"], x @ params["a/b"]),
        params,
        x,
        format=lambda path, w: "int4" if w.shape[1] == 8 else "int8",
        method="search",
        calibration=[(x,)],
    )
    assert [q.format.element for q in (qparams["a"]["b"], qparams["a/b"])] == ["int4", "int8"]


@pytest.mark.parametrize(
    "finish",
    [lambda y: y.argmax(-1), lambda y: jnp.where(np.arange(24)[None] > 0, y, -jnp.inf)],
    ids=["integers", "infinities"],
)
def test_gptq_needs_no_gradient_and_no_finite_output(finish, correlated, normal):
    w, data, x = normal(100, 24), correlated(1000), correlated(1000)
    options = {"format": "nf4", "method": "gptq", "calibration": [(data,)]}
    q = jq.quantize_params(lambda w, x: finish(x @ w), w, x, **options)
    error = relative_error(f64(x) @ reference.decode(q), f64(x) @ w)
    assert error < 0.6 * output_error(w, x, "nf4", "absmax")


def test_a_weight_that_never_ran_is_searched_with_a_warning(normal):
    def fn(params, x):
        return jax.lax.cond(x[0, 0] > 99, lambda: x @ params["rare"], lambda: x @ params["usual"])

    params, x = {"rare": normal(100, 24), "usual": normal(100, 24)}, normal(1000, 100)
    with pytest.warns(UserWarning, match="no inputs of 'rare'") as caught:
        q = jq.quantize_params(fn, params, x, format="int4", method="gptq", calibration=[(x,)])
    assert [warning.filename for warning in caught] == [__file__]
    want = jq.quantize(params["rare"], "int4", method="search")
    np.testing.assert_array_equal(reference.decode(q["rare"]), reference.decode(want))


@pytest.mark.parametrize("fmt", [FORMATS[2], FORMATS[3], *OTHER_FORMATS[-3:]], ids=str)
@pytest.mark.sweep
def test_strict_promotion_in_64_bit_mode(fmt, correlated, normal):
    w, x = normal(100, 24), correlated(1000)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        q = jq.quantize_params(linear, w, x, format=fmt, method="gptq", calibration=[(x,)])
        assert relative_error(x @ q, x @ w) < 0.06
        assert relative_error(jq.fake_quantize(w, fmt, method="search"), w) < 0.11


X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gptq"}, "'gptq' got no calibration data"),
        ({"method": "gptq", "calibration": iter(())}, "no calibration data"),
        ({"method": "awq"}, "method='awq'.*'gptq'"),
        ({"calibration": [(X,)]}, "'absmax' has no use for calibration"),
        ({"method": "search", "calibration": 3}, "iterable, not int"),
        ({"method": "gptq", "calibration": [X]}, r"\(tokens,\), but item 0 is ndarray"),
        ({"method": "gptq", "calibration": [(X,), (X, X)]}, "item 1 is 2 items"),
        ({"method": "gptq", "calibration": [(X * np.nan,)]}, "inputs of 'w' hold NaN"),
        ({"method": "gptq", "calibration": [(jax.ShapeDtypeStruct((2, 4), "f4"),)]}, "real values"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.quantize_params(lambda p, x: x @ p["w"], {"w": X.T}, X, format="int4", **options)
