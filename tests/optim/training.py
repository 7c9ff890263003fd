"""Drives an optimizer with given gradients, and compares what comes out."""

import jax
import numpy as np
import optax


def step(tx, params, state, grads, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def run(tx, params, grads, state=None):
    """One step for each entry along the first axis of `grads`, inside `lax.scan`."""
    carry = params, tx.init(params) if state is None else state
    return jax.lax.scan(lambda carry, g: (step(tx, *carry, g), None), carry, grads)[0]


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(*(map(np.asarray, jax.tree.leaves(t)) for t in (got, want)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.ravel().view(np.uint8), b.ravel().view(np.uint8))


def adamw_in_float64(param, grads, rate, b1=0.9, b2=0.999, eps=1e-8, decay=1e-4):
    """Loshchilov and Hutter's step, with the decay scaled by the rate."""
    param, m, v = np.asarray(param).astype(np.float64), 0, 0
    for t, g in enumerate(np.asarray(grads).astype(np.float64), 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        direction = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        param = param - rate * (direction + decay * param)
    return param
