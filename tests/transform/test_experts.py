"""Mixtures of experts: matrices that are looked up by id, and `lax.ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close
from tests.ops.test_sharding import make_mesh
from tests.transform.checks import (
    as_floats,
    assert_runs,
    assert_scale_gradients,
    assert_trees_close,
    quantize_and_check,
)

SIZES = np.array([4, 0, 1, 3], np.int32)  # One of the nine rows is in no group.


def top_two(x):
    return lax.top_k(x[:, :4], 2)[1]


def routed(w, x, take=lambda w, ids: w[ids]):
    return jnp.einsum("td,tkdf->tkf", x, take(w, top_two(x)))


def along_axis(w, ids):
    return jnp.take_along_axis(w[None], ids[..., None, None], axis=1)


def down(w, x):
    hidden = jnp.stack([x, jnp.tanh(x)], axis=1)
    return jnp.einsum("tkf,tkfd->td", hidden, w[top_two(x)])


def ragged(w, x):
    return lax.ragged_dot(x, w, SIZES)


def each_layer(fn):
    return lambda w, x: lax.map(lambda w: fn(w, x), w)


W, X = (4, 40, 6), (9, 40)
# name: (function, shape of w, shape of x, the axis that must be found, number of products)
EXPERTS = {
    "routed": (routed, W, X, 1, 1),
    "take": (functools.partial(routed, take=lambda w, ids: jnp.take(w, ids, axis=0)), W, X, 1, 1),
    "take_along_axis": (functools.partial(routed, take=along_axis), W, X, 1, 1),
    "one token": (routed, W, (1, 40), 1, 1),
    "down": (down, W, X, 1, 1),
    "outputs first": (lambda w, x: routed(w.mT, x), (4, 6, 40), X, 2, 1),
    "experts in the middle": (lambda w, x: routed(w.swapaxes(0, 1), x), (40, 4, 6), X, 0, 1),
    "matmul": (lambda w, x: x[:, None, None] @ w[top_two(x)], W, X, 1, 1),
    "vmapped routing": (lambda w, x: jax.vmap(lambda v: v @ w[v[:4].argmax()])(x), W, X, 1, 1),
    "layer and ids": (lambda w, x: routed(w, x, lambda w, ids: w[1, ids]), (2, *W), X, 2, 1),
    "routed in a scan": (each_layer(routed), (2, *W), X, 2, 1),
    "gate and up": (
        lambda w, x: [x[:, None, None] @ half for half in jnp.split(w[top_two(x)], 2, -1)],
        *(W, X, 1, 2),
    ),
    "ragged": (ragged, W, X, 1, 1),
    "ragged, outputs first": (lambda w, x: ragged(w.mT, x), (4, 6, 40), X, 2, 1),
    "ragged in a scan": (each_layer(ragged), (2, *W), X, 2, 1),
    "one group": (lambda w, x: lax.ragged_dot(x, w, SIZES[:1]), (1, 40, 6), X, 1, 1),
}


@pytest.mark.parametrize("name", EXPERTS)
@pytest.mark.sweep
def test_each_spelling_reaches_the_kernels(name, backend, normal):
    fn, w_shape, x_shape, axis, kernels = EXPERTS[name]
    w, x = normal(*w_shape) / 6, normal(*x_shape)
    q = quantize_and_check(fn, w, x, format=FORMATS[3], kernels=kernels, backend=backend)
    assert q.axis == axis


@pytest.mark.parametrize("name", ["routed", "down", "ragged", "ragged in a scan"])
@pytest.mark.sweep
def test_the_scales_get_their_gradient(name, normal):
    fn, w_shape, x_shape, axis, _ = EXPERTS[name]
    q = jq.quantize(normal(*w_shape) / 6, jq.Format("int4", group_size=32), axis=axis)
    assert_scale_gradients(fn, q, normal(*x_shape))


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.parametrize("fmt", [FORMATS[0], FORMATS[7], FORMATS[10]], ids=str)
@pytest.mark.sweep
def test_any_group_sizes(fmt, compute, backend, normal):
    """Groups take the GEMV or the GEMM by their size. Sizes may be negative, or sum to too much."""
    x, q = normal(70, 300), jq.quantize(normal(5, 300, 75), fmt)
    matrices = [jax.tree.map(lambda leaf, i=i: leaf[i], q) for i in range(5)]
    sums = [reference.int8_product(x, m) if compute else x @ reference.decode(m) for m in matrices]
    run = jax.jit(jq.quantized(lax.ragged_dot, compute=compute, backend=backend))
    is_member = jax.jit(lambda sizes: lax.ragged_dot(jnp.ones((70, 1)), jnp.eye(5)[:, None], sizes))
    for sizes in [
        [1, 0, 60, 3, 6],
        [0, 0, 0, 0, 70],
        [0, 0, 0, 0, 0],
        [2, 9, 0, 1, 0],
        [50, 50, 50, 0, 1],
        [30, -20, 15, -40, 25],
        [2**31 - 1, 5, 2**31 - 1, 9, -(2**31)],
    ]:
        sizes = np.array(sizes, np.int32)
        assert_close(run(x, q, sizes), np.einsum("rg,grn->rn", is_member(sizes), sums))


@pytest.mark.parametrize("mode", ["index", "fill", "clip", "wrap"])
@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.sweep
def test_ids_out_of_range(mode, tokens, backend, normal):
    def fn(w, x, ids):
        taken = w[ids] if mode == "index" else jnp.take(w, ids, axis=0, mode=mode)
        return jnp.einsum("td,tkdf->tkf", x, taken)

    x, q = normal(tokens, 64), jq.quantize(normal(4, 64, 24), "int4")
    ids = np.resize(np.int32([3, 4, -1, -5, 2**31 - 1, -(2**31), 0]), (tokens, 6))
    got, want = jax.jit(jq.quantized(fn, backend=backend))(q, x, ids), fn(as_floats(q), x, ids)
    np.testing.assert_allclose(got, want, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("fn", [routed, ragged])
def test_a_nan_reaches_only_its_own_rows(fn, backend, normal):
    x, w = normal(*X), normal(*W)
    x[2, 7], w[3, 5, 1] = np.nan, np.inf
    q = jq.quantize(w, "int8")
    got = np.isnan(jax.jit(jq.quantized(fn, backend=backend))(q, x))
    experts = np.asarray(top_two(x)) if fn is routed else np.repeat([0, 1, 2, 3, -1], [*SIZES, 1])
    want = (experts == 3)[..., None] & (np.arange(6) == 1)
    want[2] = True
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("fn", [routed, down, ragged])
@pytest.mark.sweep
def test_temporaries_are_under_a_tenth_of_the_float_stack(fn, backend):
    w, x = jax.ShapeDtypeStruct((4, 2048, 2048), "f4"), jax.ShapeDtypeStruct((9, 2048), "f4")
    q = jax.eval_shape(lambda w: jq.quantize(w, "int4"), w)
    run = jq.quantized(fn, backend=backend)
    for program in run, jax.grad(lambda q, x: jnp.sin(run(q, x)).sum(), 1):
        assert programs.temporary_bytes(program, q, x) < 4 * w.size / 10


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)])
@pytest.mark.parametrize("fn", [routed, ragged])
@pytest.mark.sweep
def test_vmap(fn, axes, normal):
    w, x = normal(2, *W), normal(2, *X)
    q, x = jq.quantize(w[0] if axes[0] is None else w, "int4"), x[0] if axes[1] is None else x
    each = np.broadcast_to(as_floats(q), (2, *W)), np.broadcast_to(x, (2, *X))
    want = [fn(jnp.asarray(w), x) for w, x in zip(*each, strict=True)]
    assert_close(jax.jit(jax.vmap(jq.quantized(fn), axes))(q, x), np.stack(want))


@pytest.mark.parametrize("spec", [P("model"), P(None, "model"), P("data", None, "model")], ids=str)
@pytest.mark.parametrize("fn", [routed, ragged])
@pytest.mark.sweep
def test_sharded_experts_stay_where_they_are(fn, spec, normal):
    mesh, x, q = make_mesh(AxisType.Auto), normal(9, 256), jq.quantize(normal(4, 256, 64), "int4")
    sharded = jax.device_put(q, jq.shardings(q, NamedSharding(mesh, spec)))

    def both_ways(fn, w):
        y, pull_back = jax.vjp(functools.partial(fn, w), x)
        return y, pull_back(y)

    run = functools.partial(both_ways, jq.quantized(fn))
    assert_trees_close(jax.jit(run)(sharded), both_ways(fn, as_floats(q)))
    assert "u16" not in programs.moved_dtypes(run, sharded)


@pytest.mark.parametrize("fn", [routed, ragged])
def test_sharded_tokens(fn, normal):
    x, q = normal(16, 40), jq.quantize(normal(*W), "int4")
    rows = jax.device_put(x, NamedSharding(make_mesh(), P("model")))
    assert_close(jax.jit(jq.quantized(fn))(q, rows), fn(as_floats(q), x))


@pytest.mark.interpreted
@pytest.mark.parametrize("device", ["sm_90", "v5e"])
def test_pallas_takes_an_index_and_refuses_group_sizes(device, interpret, normal):
    backend, x, q = interpret(device), normal(2, 128), jq.quantize(normal(4, 128, 128) / 11, "int4")
    assert_runs(routed, q, x, kernels=1, backend=backend, tolerance=2e-3)
    with pytest.raises(ValueError, match=f"{backend}.*cannot follow the group sizes"):
        jq.quantized(ragged, backend=backend)(q, x)
    assert_runs(ragged, q, x, kernels=1)
