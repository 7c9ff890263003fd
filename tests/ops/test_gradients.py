import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close, f64

FLOAT_LEAVES = ("scales", "offsets", "block_scales", "centre")


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.sweep
def test_gradient_to_x(dtype, compute, backend, normal):
    x, g = normal(2, 3, 100).astype(dtype), normal(2, 3, 20).astype(dtype)
    q = jq.quantize(normal(100, 20), FORMATS[7])
    (dx,) = jax.vjp(lambda x: jq.matmul(x, q, compute=compute, backend=backend), x)[1](g)
    assert dx.dtype == dtype
    assert_close(dx, f64(g) @ reference.decode(q).T, 1e-5 if dtype == jnp.float32 else 1e-2)


def assert_leaf_gradients(q, dq, loss):
    """The weights are linear in each float leaf, so a finite difference is exact."""
    rng = np.random.default_rng(1)
    names = [
        n for n in FLOAT_LEAVES if getattr(q, n) is not None and getattr(q, n).dtype != "uint8"
    ]
    assert names
    for name in names:
        leaf, gradient = getattr(q, name), getattr(dq, name)
        direction = rng.standard_normal(leaf.shape)
        moved = dataclasses.replace(q, **{name: f64(leaf) + direction})
        want = loss(reference.decode(moved)) - loss(reference.decode(q))
        tolerance = 10 * float(jnp.finfo(leaf.dtype).eps) * np.linalg.norm(f64(gradient).ravel())
        assert gradient.dtype == leaf.dtype
        assert (f64(gradient) * direction).sum() == pytest.approx(want, rel=1e-4, abs=tolerance / 3)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.sweep
def test_gradient_to_the_scales(fmt, normal):
    x, g, q = normal(3, 700), normal(3, 75), jq.quantize(normal(700, 75), fmt)
    dq = jax.grad(lambda q: ((x @ q) * g).sum(), allow_int=True)(q)
    assert dq.codes.dtype == jax.dtypes.float0
    assert_leaf_gradients(q, dq, lambda w: ((x @ w) * g).sum())


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.sweep
def test_gradients_through_a_stack(axis, backend, normal):
    x, g = normal(2, 3, 70), normal(2, 3, 40)
    q = jq.quantize(normal(2, 70, 40), FORMATS[3], axis=axis)

    def loss(x, q):
        return (jax.vmap(lambda x, q: jq.matmul(x, q, backend=backend))(x, q) * g).sum()

    dx, dq = jax.jit(jax.grad(jax.checkpoint(loss), (0, 1), allow_int=True))(x, q)
    assert_close(dx, g @ reference.decode(q).mT)
    assert_leaf_gradients(q, dq, lambda w: ((x @ w) * g).sum())


def test_gradient_through_dequantize(normal):
    g, q = normal(70, 40), jq.quantize(normal(70, 40), FORMATS[10])
    dq = jax.grad(lambda q: (jq.dequantize(q) * g).sum(), allow_int=True)(q)
    assert_leaf_gradients(q, dq, lambda w: (w * g).sum())


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.sweep
def test_zeros_give_zeros_and_finite_gradients(fmt):
    x, q = jnp.zeros((2, 64)), jq.quantize(jnp.zeros((64, 8)), fmt)
    loss = jax.value_and_grad(
        lambda x, q: jq.matmul(x, q, compute="int8").sum(), (0, 1), allow_int=True
    )
    for leaf in jax.tree.leaves(loss(x, q)):
        assert leaf.dtype == jax.dtypes.float0 or not f64(leaf).any()


def test_per_example_and_second_gradients(backend, normal):
    x, q = normal(5, 40), jq.quantize(normal(40, 6), "int4")
    w = reference.decode(q)
    gradient = jax.grad(lambda x: (jq.matmul(x, q, backend=backend) ** 2).sum() / 2)
    assert_close(jax.vmap(gradient)(x), x @ w @ w.T)
    assert_close(jax.jacrev(gradient)(x[0]), w @ w.T)


def test_the_backward_pass_keeps_only_the_packed_weight(backend, normal):
    x, q = normal(3, 128), jq.quantize(normal(128, 64), "int4")
    kept = programs.residuals(lambda x: jq.matmul(x, q, backend=backend), x)
    assert sum(a.size * a.dtype.itemsize for a in kept) == q.nbytes
    calls = programs.count_calls(jax.grad(lambda x: jq.matmul(x, q, backend=backend).sum()), x)
    assert calls["quantized_product"] == 2
    assert not calls["dot_general"]  # Nothing is spent on the scales' gradient.


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.sweep
def test_forward_mode(compute, backend, normal):
    x, dx, q = normal(3, 40), normal(3, 40), jq.quantize(normal(40, 6), FORMATS[3])
    product = functools.partial(jq.matmul, q=q, compute=compute, backend=backend)
    w = reference.decode(q)
    assert_close(jax.jvp(product, (x,), (dx,))[1], dx @ w)
    assert_close(jax.jacfwd(product)(x[0]), w.T)


def test_forward_mode_along_the_scales(backend, normal):
    x, q = normal(3, 128), jq.quantize(normal(128, 6), FORMATS[1])
    direction = normal(*q.scales.shape).astype(q.scales.dtype)

    def product(scales):
        return jq.matmul(x, dataclasses.replace(q, scales=scales), backend=backend)

    want = x @ reference.decode(dataclasses.replace(q, scales=direction))
    assert_close(jax.jvp(product, (q.scales,), (direction,))[1], want)


def test_the_hessian_of_a_layer(backend, normal):
    x, bias, q = normal(40), normal(6), jq.quantize(normal(40, 6) / 6, "nf4")
    w = reference.decode(q)
    y = np.tanh(x @ w + bias)

    def loss(x):
        return jq.dense(x, q, bias, activation=jnp.tanh, backend=backend).sum()

    assert_close(jax.hessian(loss)(x), (w * (2 * y * (y**2 - 1))) @ w.T)
