"""Products, lookups and other uses of a weight, in straight-line code."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close
from tests.transform.checks import as_floats, assert_runs, quantize_and_check

DOUBLE = FORMATS[3]

# name: (function, shape of w, shape of x, the axis that must be found, number of products)
PRODUCTS = {
    "plain": (lambda w, x: x @ w, (40, 6), (2, 3, 40), 0, 1),
    "transposed": (lambda w, x: x @ w.T, (6, 40), (3, 40), 1, 1),
    "weight first": (lambda w, x: w @ x, (6, 40), (40, 3), 1, 1),
    "vmapped": (lambda w, x: jax.vmap(lambda v: w @ v)(x), (6, 40), (3, 40), 1, 1),
    "merged heads": (lambda w, x: x @ w.reshape(40, 6), (40, 2, 3), (3, 40), 0, 1),
    "merged inputs": (lambda w, x: x @ w.reshape(40, 6), (4, 10, 6), (3, 40), (0, 1), 1),
    "shuffled inputs": (
        lambda w, x: x @ w.reshape(4, 10, 6).swapaxes(0, 1).reshape(40, 6),
        *((40, 6), (3, 40), 0, 1),
    ),
    "shuffled outputs": (
        lambda w, x: x @ w.reshape(40, 2, 3).swapaxes(1, 2).reshape(40, 6),
        *((40, 6), (3, 40), 0, 1),
    ),
    "Fortran order": (lambda w, x: x @ w.reshape(40, 6, order="F"), (4, 10, 6), (3, 40), (0, 1), 1),
    "unit axes": (lambda w, x: x @ w[0, :, None].squeeze(1), (1, 40, 6), (3, 40), 1, 1),
    "one output": (lambda w, x: x @ w, (40, 1), (3, 40), 0, 1),
    "indexed stack": (lambda w, x: x @ w[0] @ w[-1], (3, 40, 40), (3, 40), 1, 2),
    "iterated stack": (lambda w, x: functools.reduce(jnp.dot, w, x), (2, 40, 40), (3, 40), 1, 2),
    "traced index": (lambda w, x: x @ w[x[0, :3].argmax()], (3, 40, 6), (3, 40), 1, 1),
    "stack of stacks": (lambda w, x: x @ w.reshape(2, 3, 40, 6)[1, 2], (6, 40, 6), (3, 40), 1, 1),
    "inner index": (lambda w, x: x @ w[:, 1], (40, 3, 6), (3, 40), 0, 1),
    "some outputs": (lambda w, x: x @ w[:, 1:8:2], (40, 9), (3, 40), 0, 1),
    "split outputs": (lambda w, x: [x @ p for p in jnp.split(w, 3, 1)], (40, 9), (3, 40), 0, 3),
    "identities": (
        lambda w, x: x @ checkpoint_name(lax.stop_gradient(jax.device_put(w.copy())), "w"),
        *((40, 6), (3, 40), 0, 1),
    ),
    "barrier": (lambda w, x: jnp.dot(*lax.optimization_barrier((x, w))), (40, 6), (3, 40), 0, 1),
    "inner gradient": (
        lambda w, x: jax.grad(lambda x: jnp.tanh(x @ w / 9).sum())(x),
        *((40, 6), (3, 40), 0, 2),
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sweep
def test_products_reach_the_kernels(name, normal):
    fn, w_shape, x_shape, axis, kernels = PRODUCTS[name]
    w, x = normal(*w_shape) / 6, normal(*x_shape)
    assert quantize_and_check(fn, w, x, format=DOUBLE, kernels=kernels).axis == axis


@pytest.mark.parametrize(
    ("equation", "axis"),
    [
        ("btd,dhk->bthk", 0),
        ("btd,hdk->bhtk", 1),
        ("bthk,hkd->btd", (0, 1)),
        ("bkth,hdk->dbt", (0, 2)),
        ("btd,ehdk->ebthk", 2),
        ("ebd,edk->ebk", 1),
        ("bhd,dhk->bhk", 0),
        ("bhed,hedk->ekhb", 2),
    ],
)
@pytest.mark.parametrize("fmt", [DOUBLE, FORMATS[4]], ids=str)
@pytest.mark.sweep
def test_einsum(equation, axis, fmt, normal):
    sizes = {"b": 2, "t": 3, "d": 36, "h": 4, "k": 5, "e": 6}
    x, w = (normal(*map(sizes.get, names)) for names in equation.split("->")[0].split(","))

    def fn(w, x):
        return jnp.einsum(equation, x, w)

    assert quantize_and_check(fn, w / 6, x, format=fmt, kernels=1).axis == axis


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sweep
def test_random_rearrangements_and_products_are_right(seed):
    """Whatever axis a weight was quantized along, and whatever is done to it."""
    rng = np.random.default_rng(seed)
    w = rng.standard_normal(rng.choice([1, 2, 4, 6], rng.integers(2, 5)), np.float32)
    q = jq.quantize(w, FORMATS[seed % len(FORMATS)], axis=int(rng.integers(w.ndim)))

    def fn(w, _):
        rng = np.random.default_rng(seed)
        for _ in range(3):
            w = w.transpose(rng.permutation(w.ndim))
            size = rng.choice([n for n in (1, 2, 3, 4) if w.size % n == 0])
            step = rng.integers(4)
            if step == 0:
                w = w.reshape(size, -1)
            elif step == 1 and w.shape[0] % size == 0:
                w = w.reshape(size, -1, *w.shape[1:])
            elif step == 2:
                w = w[w.shape[0] // 2 :]
        contracted, batch, _ = np.split(rng.permutation(w.ndim), [1, rng.integers(1, 3)])
        x = rng.standard_normal([3, *(w.shape[a] for a in (*batch, *contracted))], np.float32)
        axes = ((contracted.tolist(), [x.ndim - 1]), (batch.tolist(), list(range(1, x.ndim - 1))))
        return w, lax.dot_general(w, x, axes)

    for got, want in zip(jq.quantized(fn)(q, None), fn(as_floats(q), None), strict=True):
        assert_close(got, want)


def test_casts(normal):
    def fn(w, x):
        return jnp.dot(x, w.astype(x.dtype), preferred_element_type=jnp.float32), x @ w.astype(
            x.dtype
        )

    x = normal(3, 40).astype(jnp.bfloat16)
    quantize_and_check(fn, normal(40, 6) / 6, x, kernels=2, tolerance=0.01)
    q = jq.quantize(normal(40, 6), "int8")
    rounded = jq.quantized(lambda w: w.astype(jnp.bfloat16).astype(jnp.float32))(q)
    np.testing.assert_array_equal(
        rounded, jq.dequantize(q).astype(jnp.bfloat16).astype(jnp.float32)
    )


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.sweep
def test_a_weight_used_both_ways(rows, backend, normal):
    def fn(w, x):
        return (x @ w) @ w.T

    quantize_and_check(fn, normal(128, 256) / 16, normal(rows, 128), kernels=2, backend=backend)


def test_int8_compute_applies_where_it_can(normal):
    x, g, q = normal(3, 128), normal(3, 20), jq.quantize(normal(128, 20), "nf4")
    y, dx = jq.quantized(lambda w: (x @ w, g @ w.T), compute="int8")(q)
    assert_close(y, reference.int8_product(x, q))
    assert_close(dx, g @ reference.decode(q).T)


def test_a_product_of_two_weights(normal):
    params = {"a": normal(8, 40), "b": normal(40, 6) / 6}
    quantize_and_check(
        lambda p, x: x @ (p["a"] @ p["b"]), params, normal(3, 8), kernels=1, dequantizes=1
    )


LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "one id": lambda table, ids: table[ids[0, 1]],
    "vmapped": lambda table, ids: jax.vmap(jax.vmap(lambda i: table[i]))(ids),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "fill": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=7.0),
    "columns": lambda table, ids: jnp.take(table.T, ids, axis=1, fill_value=7.0),
    "unsigned": lambda table, ids: table.at[ids.astype(jnp.uint8)].get(mode="fill", fill_value=7),
    "heads": lambda table, ids: table.reshape(-1, 4, 32)[ids],
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("fmt", [DOUBLE, FORMATS[11]], ids=str)
@pytest.mark.sweep
def test_a_lookup_decodes_only_its_rows(name, fmt, normal):
    q = jq.quantize(normal(4000, 128), fmt, axis=1)
    ids = jnp.array([[0, 3999, -2], [17, 17, 4000]])
    run = jq.quantized(LOOKUPS[name])
    assert_close(jax.jit(run)(q, ids), LOOKUPS[name](as_floats(q), ids))
    assert programs.temporary_bytes(run, q, ids) < 4 * 4000 * 2  # Less than all the scales.


def test_a_tied_table_is_stored_once(normal):
    def fn(params, ids):
        return params["table"][ids] @ params["table"].T

    ids = np.array([1, 5, 5])
    qparams = quantize_and_check(
        fn, {"table": normal(50, 64)}, ids, kernels=1, dequantizes=1, grad=False
    )
    assert (qparams["table"].axis, qparams["table"].bits_per_weight) == (1, 4.5)


@pytest.mark.parametrize("name", ["index", "fill", "columns"])
@pytest.mark.sweep
def test_an_untied_table_is_quantized_only_when_asked_for(name, normal):
    def fn(params, ids):
        return LOOKUPS[name](params["table"], ids).sum(), x @ params["head"]

    params = {"table": normal(50, 64), "head": normal(64, 50)}
    x, ids = normal(2, 64), np.array([[1, 49, 50]])
    quantize = functools.partial(jq.quantize_params, fn, params, ids)
    assert quantize(format="int4")["table"] is params["table"]
    qparams = quantize(format="int4", embeddings=True, method="gptq", calibration=[(ids,)])
    table = qparams["table"]
    assert (table.format, table.axis) == (jq.Format("int4"), 1)
    assert reference.relative_error(reference.decode(table), params["table"]) < 0.11
    assert_runs(fn, qparams, ids, kernels=1, dequantizes=1, grad=False)


OTHER_USES = {
    "elementwise": lambda w, x: x @ jnp.tanh(w),
    "lookup along the groups": lambda w, x: x[:, :6] * w[jnp.array([1, 2, 39])],
    "part of the depth": lambda w, x: x[:, :10] @ w[:10],
    "uneven reshape": lambda w, x: x[:, :6] @ w.reshape(6, 40),
    "single elements": lambda w, x: x * w[jnp.array([1]), jnp.array([2])][0],
    "broadcast": lambda w, x: x[:, :, None] * jnp.broadcast_to(w, (3, 40, 6)),
    "integer cast": lambda w, x: x @ w.astype(jnp.int32).astype(jnp.float32),
    "returned": lambda w, x: (w.T, x),
}


@pytest.mark.parametrize("name", OTHER_USES)
@pytest.mark.sweep
def test_any_other_use_dequantizes(name, normal):
    q = jq.quantize(normal(40, 6), DOUBLE)
    assert_runs(OTHER_USES[name], q, normal(3, 40), kernels=0, dequantizes=1)


class TestOuterTransformations(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap_over_inputs_and_over_weights(self):
        rng = np.random.default_rng(0)
        x, w = (rng.standard_normal(s, np.float32) for s in ((2, 3, 40), (2, 40, 6)))
        run, q = jq.quantized(lambda w, x: jnp.dot(x, w)), jq.quantize(w, DOUBLE)
        first, want = jax.tree.map(lambda a: a[0], q), reference.decode(q)
        assert_close(self.variant(jax.vmap(run))(q, x), x @ want)
        assert_close(self.variant(jax.vmap(run, (None, 0)))(first, x), x @ want[0])
