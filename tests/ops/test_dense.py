"""`dense`, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import programs, reference
from harness.reference import ACTIVATIONS, FORMATS, assert_close, f64

HALF = 1e-3  # Float16's rounding of a result.

# nntrainer's own test shapes, then a dot product, and one with many ragged tiles.
SHAPES = [
    (3, 10, 5),
    (1, 10, 4),
    (1, 768, 2048),
    (2048, 768, 1),
    (50, 768, 1024),
    (50, 768, 2048),
    (1, 333, 1),
    (140, 200, 264),
]


@pytest.fixture
def layer(normal):
    def make(rows, depth, features, dtype=np.float16):
        arrays = normal(rows, depth), normal(depth, features) / depth**0.5, normal(features)
        return [a.astype(dtype) for a in arrays]

    return make


def slope(activation, z):
    return (ACTIVATIONS[activation](z + 1e-6) - ACTIVATIONS[activation](z - 1e-6)) / 2e-6


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float16_shapes(shape, float_kernel, layer):
    x, w, bias = layer(*shape)
    y = jq.dense(x, w, bias, backend=float_kernel)
    assert y.dtype == jnp.float16
    assert_close(y, f64(x) @ f64(w) + bias, HALF)


@pytest.mark.parametrize(("transpose_x", "transpose_w"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("depth", [72, 75])
def test_either_operand_transposed(transpose_x, transpose_w, depth, float_kernel, layer):
    x, w, _ = layer(9, depth, 80, jnp.bfloat16)
    y = jq.dense(
        x.T if transpose_x else x,
        w.T if transpose_w else w,
        transpose_x=transpose_x,
        transpose_w=transpose_w,
        backend=float_kernel,
        preferred_element_type=jnp.float32,
    )
    assert_close(y, f64(x) @ f64(w))


@pytest.mark.parametrize("quantized", [False, True])
def test_vectors_and_leading_axes(quantized, normal):
    x, w = normal(2, 3, 40), normal(40, 6)
    for x_part, w_part, bias in [(x, w, 1), (x[0, 0], w, w[0]), (x, w[:, 0], 0.5)]:
        operand = jq.quantize(w_part, "int8") if quantized else w_part
        want = f64(x_part) @ (reference.decode(operand) if quantized else w_part) + bias
        assert_close(jq.dense(x_part, operand, bias), want)
        flipped = x_part.mT if x_part.ndim > 1 else x_part
        assert_close(jq.dense(flipped, operand.T, bias, transpose_x=True, transpose_w=True), want)


@pytest.mark.parametrize("activation", [a for a in ACTIVATIONS if a], ids=lambda a: a.__name__)
def test_known_activations(activation, float_kernel, layer):
    x, w, bias = layer(5, 40, 24)
    x[1, 0] = np.nan
    y = jq.dense(x, w, bias, activation=activation, backend=float_kernel)
    np.testing.assert_allclose(y, ACTIVATIONS[activation](f64(x) @ f64(w) + bias), HALF, 1e-5)


def test_any_other_activation_runs_afterwards(float_kernel, layer):
    x, w, bias = layer(5, 40, 200)
    y = jq.dense(x, w, bias, activation=jax.nn.softmax, backend=float_kernel)
    powers = np.exp(f64(x) @ f64(w) + bias)
    assert y.dtype == jnp.float16
    assert_close(y, powers / powers.sum(1, keepdims=True), HALF)


@pytest.mark.parametrize("depth", [192, 3072], ids=["whole", "split"])
def test_float16_sums_may_pass_its_range(depth, float_kernel):
    x = np.repeat(np.float16([[60000, -60000, 1]]), depth // 3, axis=1)
    w = np.ones((depth, 8), np.float16)
    dense = functools.partial(jq.dense, backend=float_kernel)
    np.testing.assert_array_equal(dense(x, w), depth // 3)
    # So may the whole sum, when the bias or the activation brings it back.
    np.testing.assert_array_equal(dense(x[:, :2], w[:2], np.float32([-119_990] * 8)), 10)
    np.testing.assert_array_equal(dense(x[:, :2], w[:2], activation=lambda y: y / 4), 30000)


@pytest.mark.parametrize(("rows", "depth"), [(3, 2200), (40, 200)])
@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.sweep
def test_a_quantized_layer(rows, depth, compute, kernel, layer):
    x, w, bias = layer(rows, depth, 70)
    q = jq.quantize(w, FORMATS[1])
    y = jq.dense(x, q, bias, activation=jax.nn.gelu, compute=compute, backend=kernel)
    sums = reference.int8_product(x, q, kernel) if compute else f64(x) @ reference.decode(q)
    assert_close(y, ACTIVATIONS[jax.nn.gelu](sums + bias), 2 * HALF)


@pytest.mark.parametrize("activation", [None, jax.nn.gelu])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_gradients(activation, transpose_w, float_kernel, layer, normal):
    (x, w, bias), g = layer(12, 72, 20), normal(12, 20).astype(np.float16)
    options = {"activation": activation, "transpose_w": transpose_w, "backend": float_kernel}
    operands = x.reshape(3, 4, 72), w.T if transpose_w else w, bias.astype(np.float32)
    y, pull_back = jax.vjp(functools.partial(jq.dense, **options), *operands)
    dx, dw, dbias = grads = pull_back(g.reshape(y.shape))
    assert [a.dtype for a in grads] == [a.dtype for a in operands]
    sums = f64(x) @ f64(w) + bias
    dsums = g * slope(activation, sums)
    assert_close(y.reshape(12, 20), ACTIVATIONS[activation](sums), HALF)
    assert_close(dx.reshape(12, 72), dsums @ f64(w).T, 2 * HALF)
    assert_close(dw.T if transpose_w else dw, f64(x).T @ dsums, 2 * HALF)
    assert_close(dbias, dsums.sum(0), HALF)


def test_a_wide_cotangent_is_not_narrowed(float_kernel, layer):
    x, w, _ = layer(4, 16, 8)
    dense = functools.partial(jq.dense, backend=float_kernel, preferred_element_type=jnp.float32)
    dx = jax.grad(lambda x: 1e5 * dense(x, w / 64).sum())(x)
    assert_close(dx, np.tile(1e5 * f64(w / 64).sum(1), (4, 1)), HALF)


def test_gradients_through_a_quantized_layer(kernel, layer, normal):
    (x, w, bias), g = layer(5, 128, 20, np.float32), normal(5, 20)
    q = jq.quantize(w, "int4")

    def loss(x, q, bias):
        return (jq.dense(x, q, bias, activation=jax.nn.silu, backend=kernel) * g).sum()

    dx, dq, dbias = jax.grad(loss, (0, 1, 2), allow_int=True)(x, q, bias)
    values, tolerance = reference.decode(q), 2 * reference.tolerance(kernel, x.dtype)
    dsums = g * slope(jax.nn.silu, x @ values + bias)
    assert_close(dx, dsums @ values.T, tolerance)
    assert_close(dbias, dsums.sum(0), tolerance)
    per_weight = (x.T @ dsums) * values / reference.scale_per_weight(q)
    assert_close(dq.scales, per_weight.reshape(2, 64, 20).sum(1).T, tolerance)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, None, 0)], ids=str)
def test_vmap(axes, float_kernel, layer):
    stacks = [np.stack(parts) for parts in zip(layer(3, 24, 8), layer(3, 24, 8), strict=True)]
    x, w, bias = (a[0] if axis is None else a for a, axis in zip(stacks, axes, strict=True))
    dense = functools.partial(jq.dense, activation=jnp.tanh, backend=float_kernel)
    want = np.tanh(f64(x) @ f64(w) + bias[..., None, :])
    assert_close(jax.vmap(dense, axes)(x, w, bias), want, HALF)


def test_mixed_dtypes(layer):
    x, w, bias = layer(3, 24, 8, np.float32)
    narrow_x, narrow_w = x.astype(jnp.bfloat16), w.astype(np.float16)
    assert_close(jq.dense(x, narrow_w, bias), x @ f64(narrow_w) + bias)
    y = jq.dense(narrow_x, narrow_w, preferred_element_type=jnp.float32)
    assert_close(y, f64(narrow_x) @ f64(narrow_w))
    assert jq.dense(narrow_x, w).dtype == jnp.bfloat16


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)], ids=str)
def test_empty_operands(shape):
    x, w, bias = np.ones(shape[:2], "f4"), np.ones(shape[1:], "f4"), np.ones(shape[2], "f4")
    y, pull_back = jax.vjp(functools.partial(jq.dense, activation=jnp.tanh), x, w, bias)
    assert_close(y, np.tanh(x @ w + bias))
    assert [a.shape for a in pull_back(y)] == [x.shape, w.shape, bias.shape]


def test_a_model_built_on_dense_can_be_quantized(layer):
    x, w, bias = layer(3, 128, 64, np.float32)

    def model(params, x):
        return jq.dense(x, params["w"], params["bias"], activation=jax.nn.relu)

    qparams = jq.quantize_params(model, {"w": w, "bias": bias}, x, format="int4")
    values = reference.decode(qparams["w"])
    assert_close(jq.quantized(model)(qparams, x), np.maximum(x @ values + bias, 0))
    gradient = jax.grad(lambda x: jq.quantized(model)(qparams, x).sum())
    assert_close(gradient(x), (x @ values + bias > 0) @ values.T)
    assert programs.count_calls(gradient, x)["_dequantize"] == 0


Q = jax.eval_shape(lambda: jq.quantize(jnp.ones((4, 3)), "int4"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((2, 5))}, r"\(2, 5\) and \(4, 3\).*axis 1 of x \(5\).*axis 0 of w \(4\)"),
        ({"transpose_w": True}, r"transpose_w=True.*axis 1 of w \(3\)"),
        ({"w": np.ones((2, 4, 3))}, "w one or two"),
        ({"w": np.ones((4, 3), np.int8)}, "w.dtype=int8"),
        ({"x": Q}, "x must be an array, not a QArray"),
        ({"bias": np.ones(4)}, r"bias has shape \(4,\); use \(3,\)"),
        ({"bias": [1, 2, 3]}, "bias must be an array, not list"),
        ({"activation": "gelu"}, "activation='gelu' is not a function"),
        ({"compute": "int8"}, "needs a quantized weight"),
        ({"preferred_element_type": jnp.int32}, "preferred_element_type=int32"),
        ({"backend": "native"}, "only quantized weights"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.dense(**{"x": np.ones((2, 4)), "w": np.ones((4, 3))} | changes)
