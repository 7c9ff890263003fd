"""Saves the states of chains halfway through a run, with the parameters at its end.

The committed files came from running this under the release 33d155b.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxquant as jq
from tests.optim.released import FOLDER, floats

STEPS = 12  # In each half.


def optimizers():
    adamw, growing = jq.optim.adamw, jq.optim.DynamicScale(initial=256, growth_interval=7)
    parts = {"narrow": adamw(0.01, rounding="stochastic"), "wide": optax.sgd(0.1)}
    return {
        "accumulated": adamw(0.01, loss_scale=growing, clip_norm=1.0, accumulate_steps=2),
        "chained": optax.chain(optax.clip(1.0), adamw(0.01), optax.identity()),
        "parted": jq.optim.guard(optax.partition(parts, {n: n for n in parts}), loss_scale=64),
    }


def start():
    params = {"narrow": jnp.float16([1, -2, 0.5]), "wide": jnp.float32([3, -1])}
    return {name: (params, tx.init(params)) for name, tx in optimizers().items()}


def half_a_run(tx, params, state):
    """One of its batches is bad."""

    def step(carry, weight):
        params, state = carry

        def loss(params):
            squares = sum(jnp.square(leaf).sum() for leaf in floats(params).values())
            return jq.optim.scale_loss(weight * squares, state)

        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    weights = np.where(np.arange(STEPS) == 2, np.nan, 0.5).astype(np.float32)
    return jax.lax.scan(step, (params, state), weights)[0]


if __name__ == "__main__":
    halfway = {name: half_a_run(tx, *start()[name]) for name, tx in optimizers().items()}
    ends = {name: floats(half_a_run(tx, *halfway[name])[0]) for name, tx in optimizers().items()}
    jq.save(FOLDER / "chains.safetensors", halfway)
    jq.save(FOLDER / "chains_end.safetensors", ends)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "chains_orbax", halfway)
