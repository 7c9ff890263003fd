"""NaN as the mark of a group that is not finite."""

import jax
import jax.numpy as jnp


def nan_unless(is_sound: jax.Array, values: jax.Array) -> jax.Array:
    # Run op by op, `jax_debug_nans` would raise for the constant, even where it is not chosen.
    with jax.debug_nans(False):
        return jnp.where(is_sound, values, jnp.nan)
