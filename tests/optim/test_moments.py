import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import f64, relative_error
from jaxquant.optim import adam, scale_by_adam
from tests.optim.training import adamw_in_float64, run


@pytest.mark.parametrize("options", [{}, {"nesterov": True, "eps_root": 1e-3, "b1": 0.5}])
def test_float16_gradients_get_optaxs_float32_step(options, normal):
    grads = (1e-4 * normal(20, 30)).astype(np.float16)  # Their squares vanish in float16.
    want, _ = run(optax.scale_by_adam(**options), jnp.zeros(30), grads.astype(np.float32))
    tx = scale_by_adam(**options)
    got, _ = run(tx, jnp.zeros(30), grads, tx.init(grads[0]))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7)


SHAPES = [(4096,), (33, 256), (100, 75), (3, 3, 16, 64), (5000, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.sweep
def test_8_bit_moments_are_qarrays_of_roots(shape, normal):
    g, tx = normal(*shape), scale_by_adam(moments="int8")
    update, state = jax.jit(tx.update)(g, tx.init(g))
    np.testing.assert_allclose(update, g / (abs(g) + 1e-8), rtol=1e-4)  # From unrounded moments.
    first, second = map(reference.decode, state.mu + state.nu)
    assert relative_error(first * abs(first), 0.1 * g) < 0.015
    assert relative_error(second**4, 0.001 * g**2) < 0.015
    assert state.mu[0].nbytes + state.nu[0].nbytes < 2.08 * g.size


def test_small_leaves_keep_float32_moments():
    state = scale_by_adam(moments="int8").init([jnp.ones(4095), jnp.ones(4096)])
    assert [isinstance(moment, jq.QArray) for moment in state.nu] == [False, True]


@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
def test_8_bit_moments_follow_float64(magnitude, normal):
    # Sizes differ a hundredfold within a block, and trade places halfway, which `v` must follow.
    sizes = np.resize(np.geomspace(0.01, 1, 64), 4096)
    sizes = np.repeat([sizes, sizes[::-1]], 750, axis=0) * magnitude
    grads = np.float32((normal(1500, 4096) + 0.3) * sizes)
    got, _ = run(adam(1e-3, eps=0, moments="int8"), jnp.zeros(4096), grads)
    want = adamw_in_float64(np.zeros(4096), grads, 1e-3, eps=0, decay=0)
    assert relative_error(got, want) < 0.1
    assert f64(got).mean() == pytest.approx(want.mean(), rel=0.02)


def test_zero_and_tiny_gradients_beside_large_ones():
    tx = scale_by_adam(moments="int8")
    sizes = np.resize(np.float32([1, 0, 1e-3, 1e-4, 3e-5, 1e-5, 1e-6, 1e-12]), 4096)
    grads = np.tile(sizes, (500, 1))
    grads[100:, 8::16] = 0  # These stop, and their momentum must die away.
    updates = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(sizes), grads)[1]
    np.testing.assert_array_equal(updates[:, 1::8], 0)
    np.testing.assert_array_equal(updates[400:, 8::16], 0)
    np.testing.assert_allclose(updates[4:, ::16].mean(1), 1, atol=0.05)  # At first, spikes.
    assert abs(updates).max() < 3


@pytest.mark.parametrize("when", [0, 50])
@pytest.mark.parametrize("spike", [1e6, -1e15])
def test_the_neighbours_of_a_spike_keep_learning(when, spike):
    grads = np.ones((300, 4096), np.float32)
    grads[when, 5] = spike
    got, _ = run(adam(1e-3, moments="int8"), jnp.zeros(4096), grads)
    want = adamw_in_float64(np.zeros(4096), grads, 1e-3, decay=0)
    assert np.delete(f64(got)[:128] / want[:128], 5).mean() == pytest.approx(1, abs=0.15)


def test_large_gradients_that_keep_coming_are_not_clipped(normal):
    # As for a rare word in a softmax: a large gradient now and then cancels many small ones.
    grads = normal(2000, 4096) * np.float32(1e-6)
    grads[:, ::128] = np.where(np.arange(2000) % 50 == 0, -49, 1)[:, None]
    got, _ = run(adam(1e-3, moments="int8"), jnp.zeros(4096), grads)
    want = adamw_in_float64(np.zeros(4096), grads, 1e-3, decay=0)
    # The first is lost. If all were, the weights would drift by 2000 steps.
    assert abs(f64(got) - want)[::128].max() < 100 * 1e-3


def test_8_bit_moments_of_no_trained_leaf_are_empty_lists():
    tx, params = adam(1e-3, moments="int8"), {"count": jnp.int32(3)}
    got, state = run(tx, params, {"count": jnp.zeros(2)})
    assert got["count"] == 3
    assert optax.tree.get(state, "mu") == []
