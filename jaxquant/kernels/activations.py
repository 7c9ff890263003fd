"""How int8 compute quantizes the activations."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.nan_marks import nan_unless
from jaxquant.formats.packing import split_groups

# 16-bit activations often lie exactly between two codes. This nudge sends them away from zero on
# every back end, however it rounds the quotient. The native kernel has the same constant.
_TIE_BREAK = 1 + 2**-18


def round_to_int8(x: jax.Array, group: int) -> tuple[jax.Array, jax.Array]:
    """Float32 codes `[..., groups, group]`, and scales `[..., groups, 1]` that carry any NaN."""
    groups = split_groups(x.astype(jnp.float32), group)
    scales = jnp.abs(groups).max(-1, keepdims=True) * np.float32(1 / 127)
    scales = nan_unless(jnp.isfinite(groups).all(-1, keepdims=True), scales)
    return jnp.round(groups * (_TIE_BREAK / jnp.where(scales > 0, scales, 1))), scales
