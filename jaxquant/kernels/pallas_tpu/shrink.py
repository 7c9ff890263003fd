"""Shrinks a product for a trial, so that its blocks take every path that the real ones take."""

import jax.numpy as jnp
from jax import lax

from jaxquant.formats.qarray import QArray
from jaxquant.kernels.miniature import Miniature, shortened, shortened_channels, shortened_depth
from jaxquant.kernels.pallas_tpu.plan import Plan, Tile

# The first step starts the sums and the last finishes them, so it takes a third to do neither.
_SUMMED_BLOCKS, _OTHER_BLOCKS = 3, 2


def shrink(rows: int, q: QArray, plan: Plan) -> Miniature:
    """`plan` is the real product's."""
    along_depth = _OTHER_BLOCKS if plan.transposed else _SUMMED_BLOCKS
    along_channels = _SUMMED_BLOCKS if plan.transposed else _OTHER_BLOCKS
    depth = shortened_depth(q, plan.depth, along_depth)
    is_rounded = plan.dtype == jnp.float32 and plan.precision == lax.Precision.DEFAULT
    return Miniature(
        rows=shortened(rows, plan.rows, (_OTHER_BLOCKS - 1) * plan.rows),
        channels=shortened_channels(q, depth, plan.channels, along_channels),
        depth=depth,
        tile=Tile(plan.rows, plan.depth, plan.channels, plan.channels_in_lanes),
        arithmetic=jnp.dtype(jnp.bfloat16) if is_rounded else plan.dtype,
    )
