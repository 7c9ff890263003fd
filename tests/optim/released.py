"""Saves optimizer states, each with the parameters of the step after it.

The committed files came from running this under the first release, 97adfaa.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxquant as jq

FOLDER = Path(__file__).with_name("data")
OPTIONS = {
    "master": {"loss_scale": "dynamic", "clip_norm": 1.0},
    "lean": {"rounding": "stochastic", "moments": "int8"},
}


def setting(name):
    rng = np.random.RandomState(0)  # Its stream never changes.
    size = 4100 if name == "lean" else 50
    params, grads = (
        {"wide": jnp.float32(rng.randn(size)), "narrow": jnp.bfloat16(rng.randn(9))} for _ in "ab"
    )
    return jq.optim.adamw(optax.linear_schedule(0.1, 0, 9), **OPTIONS[name]), params, grads


def floats(params):
    return jax.tree.map(jnp.float32, params)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in OPTIONS:
        tx, params, grads = setting(name)
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update(params, state, params)
            params = optax.apply_updates(params, updates)
        following = floats(optax.apply_updates(params, tx.update(grads, state, params)[0]))
        jq.save(
            FOLDER / f"{name}.safetensors", {"params": params, "state": state, "next": following}
        )
