"""A small training run for any chain, and what the tests of chains share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from harness.reference import f64
from jaxquant import optim
from tests.optim.training import step

STOPPED = (RuntimeError, ValueError)  # JAX reports an error in a compiled step as either.
START = {"a": np.float32([1, -2, 0.5, 2**-7]), "b": np.float32([1, 3])}


def train(tx, dtype, steps=200, is_scaled=False, spoil=lambda grads, i: grads):
    """Minimizes a loss whose gradient is 1/4 everywhere."""

    def one_step(carry, i):
        params, state = carry

        def loss(params):
            value = sum(leaf.astype("float32").sum() for leaf in params.values()) / 4
            return optim.scale_loss(value, state) if is_scaled else value

        return step(tx, params, state, spoil(jax.grad(loss)(params), i), value=1.0), None

    tx, params = optax.with_extra_args_support(tx), optax.tree.cast(START, dtype)
    return jax.lax.scan(one_step, (params, tx.init(params)), jnp.arange(steps))[0]


def assert_is_rounded(got, want, spacings=0.51):
    for name, leaf in got.items():
        tolerance = spacings * float(jnp.finfo(leaf.dtype).eps)
        np.testing.assert_allclose(f64(leaf), f64(want[name]), tolerance, 1e-5)


def scaled_sgd(loss_scale="dynamic"):
    return optim.guard(optim.keep_precision(optax.sgd(1e-2)), loss_scale=loss_scale)


def nan_on_step_five(grads, i):
    return jax.tree.map(lambda g: jnp.where(i == 5, jnp.nan, g), grads)
