"""Chooses a group's scale when GPTQ reaches it, from the weights as earlier errors have left them.

A search gains most by finding a grid on whose levels these very weights happen to lie. GPTQ then
moves them by about a rounding error, so a search that was made beforehand loses that gain.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.block_scales import count_range
from jaxquant.formats.format import Format, element_of, has_byte_scales, with_float32_scales
from jaxquant.formats.levels import divide, nearest_weights
from jaxquant.formats.packing import CHUNK
from jaxquant.rounding.fit import fit, slack, zero_points
from jaxquant.rounding.scales import round_scales
from jaxquant.rounding.search import STEP_PAIRS, Grid, best_grid, best_of

_LONGEST_SPAN = 256
AS_STORED = 0  # In place of a span: the inputs must be rounded in the order of their codes.


def span_of(fmt: Format, depth: int) -> int:
    """How many neighbouring inputs get their scales together, or 1 if scales are fixed first.

    A byte scale depends on the rest of its matrix, and a long group gains next to nothing.
    """
    if element_of(fmt).trellis:
        return AS_STORED
    if not isinstance(fmt.group_size, int) or has_byte_scales(fmt):
        return 1
    span = math.lcm(fmt.group_size, CHUNK)
    return span if span <= _LONGEST_SPAN and span < depth and depth % span == 0 else 1


def refitted(
    weights: jax.Array, importance: jax.Array, given: tuple[jax.Array, Any], fmt: Format
) -> tuple[jax.Array, Any]:
    """The float32 scales and offsets that `fmt` can store, and that round `weights` best.

    Args:
      weights: `[groups, length, channels]`.
      importance: what a squared error in each input costs, `[groups, length, 1]`.
      given: `[groups, channels]` each. Under `scale_bits`, the floats of the groups' blocks.
        Otherwise it is their plain scales and offsets, which say only where those are not finite.
    """
    low, high, floats = weights.min(1), weights.max(1), with_float32_scales(fmt)
    largest = jnp.maximum(-low, high)[:, None]
    low = jnp.minimum(low, 0) if fmt.scale_bits and fmt.offset else low

    def stored(grid: Grid) -> tuple[jax.Array, Any]:
        if fmt.scale_bits:
            return jax.tree.map(
                lambda a, unit: _multiple(a, unit, fmt), (grid.scales, grid.offsets), given
            )
        scales, offsets = jax.tree.map(
            lambda a: round_scales(a, fmt.scale_dtype, slack(fmt)).astype(jnp.float32),
            (grid.scales, grid.offsets),
        )
        return scales, zero_points(grid.low, scales, fmt) if fmt.offset == "int" else offsets

    def error(grid: Grid) -> jax.Array:
        scales, offsets = jax.tree.map(lambda a: a[:, None], stored(grid))
        change = divide(nearest_weights(weights, scales, offsets, fmt) - weights, largest)
        return (importance * jnp.square(change)).sum(1)

    best = best_grid(Grid(*fit(low, high, floats), low), high, error, floats)
    if fmt.offset == "float":
        start, middle = best, jnp.stack(jax.tree.leaves((best.scales, best.offsets)))
        units = jnp.stack(given if fmt.scale_bits else (best.scales / 32, best.scales / 4))

        def moved(steps: jax.Array) -> Grid:
            scales, offsets = middle + steps[:, None, None] * units
            return Grid(scales, offsets, low)

        best = best_of(start, moved, STEP_PAIRS.astype(np.float32), error)
    scales, offsets = stored(best)
    return jnp.where(jnp.isfinite(given[0]), scales, given[0]), offsets


def _multiple(wanted: jax.Array, unit: jax.Array, fmt: Format) -> jax.Array:
    return jnp.clip(jnp.round(divide(wanted, unit)), *count_range(fmt)) * unit
