import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from harness.reference import f64
from jaxquant.optim import keep_precision
from jaxquant.optim.rounding import round_to_nearest
from tests.optim.training import assert_same_bits, run, step

narrow = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@narrow
def test_rounding_to_nearest_is_numpys(dtype, normal):
    values = normal(20_000) * np.float32(10) ** np.resize(np.arange(-9, 7, dtype="f4"), 20_000)
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 65519, 65520, np.inf, -0.0])
    values = np.concatenate([values, ties])
    with np.errstate(over="ignore"):
        want = values.astype(dtype).astype(np.float32)
    assert_same_bits(jax.jit(lambda v: round_to_nearest(v, dtype))(values), want)


@narrow
@pytest.mark.parametrize(
    "inner", [optax.adamw(1e-3, weight_decay=0.1), optax.lion(1e-4), optax.adafactor(1e-3)]
)
def test_the_master_follows_the_float32_trajectory(inner, dtype, normal):
    # Some are subnormal in float16, and many cross zero.
    params = (normal(400) * np.resize([1, 1e-2, 1e-6], 400)).astype(dtype)
    grads = normal(200, 400).astype(dtype)
    want, _ = run(inner, params.astype(np.float32), grads.astype(np.float32))
    got, state = run(keep_precision(inner), params, grads)
    np.testing.assert_allclose(state.master, want, rtol=1e-6, atol=2e-8)  # Fusions may differ.
    assert_same_bits(got, np.asarray(state.master).astype(dtype))


@narrow
def test_a_change_between_steps_is_kept(dtype):
    tx, tiny = keep_precision(optax.sgd(1)), jnp.full(2, 2.0**-14)
    params, state = step(tx, jnp.ones(2, dtype), tx.init(jnp.ones(2, dtype)), tiny)
    params, state = step(tx, params.at[0].set(5), state, tiny)
    np.testing.assert_array_equal(params, [5, 1])
    np.testing.assert_array_equal(state.master, [5 - 2**-14, 1 - 2**-13])


@narrow
@pytest.mark.parametrize("start", [1, -0.3, 1e-6, 0])
def test_stochastic_rounding_is_unbiased(dtype, start):
    params = jnp.full((200, 500), start, dtype)
    origin = float(params[0, 0])
    step_size = float(jnp.nextafter(params[0, 0], dtype(10))) - origin if start else 2**-24
    tx, grads = keep_precision(optax.sgd(1), rounding="stochastic"), -0.3 * step_size
    got = f64(
        jax.jit(step, static_argnums=0)(
            tx, params, tx.init(params), grads + 0 * params.astype("f4")
        )[0]
    )
    assert len(np.unique(got)) == 2
    assert (got.mean() - origin) / step_size == pytest.approx(0.3, abs=0.006)


def test_stochastic_rounding_is_independent_and_reproducible():
    def after(steps, **options):
        tx = keep_precision(optax.sgd(1), rounding="stochastic", **options)
        params = [jnp.ones((64, 64), jnp.bfloat16)] * 2
        return run(tx, params, [jnp.full((steps, 64, 64), -(2.0**-8))] * 2)

    (first, second), state = after(64)
    assert state.master is None
    # Each value has then gone up one step on a binomial count of 64 fair coins.
    counts = (f64(first) - 1) * 2**7
    assert (counts.mean(), counts.var()) == pytest.approx((32, 16), rel=0.08)
    for other in (second, first.T, jnp.roll(first, 1, 0), jnp.roll(first, 1, 1)):
        assert abs(np.corrcoef(f64(first).ravel(), f64(other).ravel())[0, 1]) < 0.07
    assert_same_bits(after(64)[0][0], first)
    assert (after(64, key=jax.random.key(1))[0][0] != first).any()


@narrow
@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_values_that_a_zero_step_must_not_move(dtype, rounding):
    params = jnp.array([0, -0.0, -np.inf, jnp.finfo(dtype).max, 2**-20, 0.1], dtype)
    tx = keep_precision(optax.sgd(1), rounding=rounding)
    assert_same_bits(run(tx, params, jnp.zeros((20, 6)))[0], params)


@pytest.mark.parametrize("rounding", ["master", "stochastic"])
def test_float32_leaves_cost_nothing(rounding, normal):
    params, grads, tx = normal(50), normal(5, 50), keep_precision(optax.sgd(0.1), rounding=rounding)
    got, state = run(tx, params, grads)
    assert_same_bits(got, run(optax.sgd(0.1), params, grads)[0])
    assert all(leaf.size == 1 for leaf in jax.tree.leaves(state))


def test_a_leaf_that_changed_its_dtype_is_named():
    tx, params = keep_precision(optax.sgd(1)), {"w": jnp.ones(2, jnp.bfloat16)}
    with pytest.raises(ValueError, match=r"'w' as float32.*optim\.apply_updates"):
        tx.update(params, tx.init(params), {"w": jnp.ones(2)})
