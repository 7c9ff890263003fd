import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import FORMATS, OTHER_FORMATS, TABLE_FORMATS, assert_close


@pytest.mark.parametrize("method", ["absmax", "search"])
def test_it_is_straight_through(method, normal):
    w, g = normal(100, 9), normal(100, 9)
    y, pull_back = jax.vjp(lambda w: jq.fake_quantize(w, "nf4", axis=1, method=method), w)
    assert_close(y, reference.decode(jq.quantize(w, "nf4", axis=1, method=method)))
    np.testing.assert_array_equal(pull_back(g)[0], g)


@pytest.mark.parametrize(
    "fmt", [*FORMATS[:4], FORMATS[7], FORMATS[9], TABLE_FORMATS[0], *OTHER_FORMATS[-4:]], ids=str
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.sweep
def test_jit_keeps_every_rounding(fmt, dtype, normal):
    w = normal(200, 48).astype(dtype)
    got = jax.jit(lambda w: jq.fake_quantize(w, fmt).astype(jnp.float32))(w)
    want = jq.dequantize(jq.quantize(w, fmt)).astype(jnp.float32)
    # XLA may or may not fuse the product and the sum that decode a double-quantized scale.
    np.testing.assert_allclose(got, want, rtol=3e-7 if fmt.double_quant else 0)


def apply(params, x):
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])
    return x @ params["head"].T + params["bias"]


@pytest.fixture
def model(normal):
    params = {"layers": normal(2, 32, 32) / 6, "head": normal(4, 32) / 6, "bias": normal(1, 4)}
    x, fmt = normal(64, 32), jq.Format("int2", group_size="tensor")
    return params, x, lambda params: jq.quantize_params(apply, params, x, format=fmt)


def test_like_takes_each_leafs_format_and_axes(model):
    params, _, quantize = model
    qparams = quantize(params)
    fake = jq.fake_quantize(params, like=jax.eval_shape(quantize, params))
    assert fake["bias"] is params["bias"]
    for name in ("layers", "head"):
        assert_close(fake[name], reference.decode(qparams[name]))


def test_training_through_it_improves_the_quantized_model(model):
    params, x, quantize = model
    target, qparams, optimizer = apply(params, x), quantize(params), optax.adam(3e-3)

    def loss(params):
        return jnp.square(apply(params, x) - target).mean()

    def step(_, carry):
        grads = jax.grad(lambda p: loss(jq.fake_quantize(p, like=qparams)))(carry[0])
        updates, state = optimizer.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    trained, _ = jax.lax.fori_loop(0, 200, step, (params, optimizer.init(params)))
    assert loss(jq.dequantize(quantize(trained))) < 0.6 * loss(jq.dequantize(qparams))


def test_bad_arguments_are_named():
    w = np.ones((4, 4), np.float32)
    like = {"w": jq.quantize(w, "int4")}
    for params, options, message in [
        (w, {}, "needs a format"),
        ({"w": w}, {"like": like, "axis": 0}, "leave those out"),
        ({"w": w}, {"like": {"w": w}}, "no QArray"),
        ({"v": w}, {"like": like}, r"\['w'\], which w lacks"),
        ({"w": w[:2]}, {"like": like}, r"'w', w has shape \(2, 4\)"),
        (like, {"like": like}, "'w', w has QArray"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jq.fake_quantize(params, **options)
