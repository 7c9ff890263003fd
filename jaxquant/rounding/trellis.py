"""Rounds to a trellis element: chooses the scales, and has `beam_search.py` find the levels.

A search is too slow to repeat for each scale, so scales come from a model of its error. A block
with the mean square `m`, at a scale meant for the variance `v`, has `error * (v + m**2 / v) / 2`.
That holds for blocks from half as wide as was meant to a quarter wider. Wider ones are clipped.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.elements import TRELLIS_ZERO, Codebook
from jaxquant.formats.format import Format, element_of, group_length
from jaxquant.formats.levels import divide
from jaxquant.formats.packing import CHUNK, ceil_div, resize, round_up, split_groups
from jaxquant.formats.rotation import BLOCK
from jaxquant.formats.scales import nan_unless
from jaxquant.formats.trellis import RUN
from jaxquant.rounding.beam_search import Runs, search

_WIDEST_BLOCK = 1.6  # Its deviation, over that which its scale is meant for.


def trellis_scales(rows: jax.Array, fmt: Format, over: tuple[int, ...]) -> jax.Array:
    """The float32 scales of `rows[..., depth]`. `over` is from `in_groups`."""
    codebook, length = _codebook(fmt), group_length(fmt, rows.shape[-1])
    rows = rows.astype(jnp.float32)

    def by_group(a: jax.Array) -> jax.Array:
        return split_groups(a, length)

    peaks = jnp.abs(by_group(rows)).max(over, keepdims=True, initial=0)
    counts = jnp.maximum(by_group(jnp.ones_like(rows)).sum(over, keepdims=True), 1)
    # Dividing by the peak keeps the fourth powers within range.
    relative = resize(lax.collapse(divide(by_group(rows), peaks), rows.ndim - 1), rows.shape[-1])
    squares = by_group(_block_squares(relative, length))
    best = (jnp.square(squares).sum(over, keepdims=True) / counts) ** 0.25
    widest = jnp.sqrt(squares.max(over, keepdims=True, initial=0)) / _WIDEST_BLOCK
    # Clipping the peak may cost as much as rounding the whole group does, and no more.
    for_peak = 1 / (TRELLIS_ZERO / codebook.deviation + jnp.sqrt(counts * codebook.error))
    deviations = functools.reduce(jnp.maximum, (best, widest, for_peak))
    is_finite = jnp.isfinite(by_group(rows)).all(over, keepdims=True)
    return nan_unless(is_finite, deviations / codebook.deviation * peaks)[..., 0]


def expected_squared_errors(rows: jax.Array, fmt: Format) -> jax.Array:
    """By the model, for each of `rows[channels, depth]`."""
    codebook, depth = _codebook(fmt), rows.shape[1]
    scales = trellis_scales(rows, fmt, (0, 1, 2) if fmt.group_size == "tensor" else (2,))
    deviations = codebook.deviation * _for_each_weight(scales, fmt, depth)
    squares = _block_squares(divide(rows, deviations), group_length(fmt, depth))
    return codebook.error * jnp.square(deviations) * (1 + jnp.square(squares)) / 2


def _block_squares(rows: jax.Array, group: int) -> jax.Array:
    """For each weight, the mean square of the part of its rotation's block that is in its group."""
    depth = rows.shape[-1]
    length = BLOCK if group >= depth else math.gcd(group, BLOCK)
    counts = np.minimum(depth - length * np.arange(max(1, ceil_div(depth, length))), length)
    sums = jnp.square(split_groups(rows, length)).sum(-1)
    means = sums / lax.broadcast_to_rank(np.maximum(counts, 1).astype(np.float32), sums.ndim)
    return resize(jnp.repeat(means, length, axis=-1), depth)


def trellis_levels(rows: jax.Array, scales: jax.Array, fmt: Format) -> jax.Array:
    """The levels of `rows[..., depth]` with the least squared error that the search finds."""
    if not rows.size:
        return jnp.zeros_like(rows, jnp.uint8)
    weights, own_scales, _, length = _in_runs(rows, scales, fmt)
    runs = Runs(
        weights.reshape(-1, length), own_scales.reshape(-1, length), None, jnp.ones(length, "f4")
    )
    return search(runs, element_of(fmt))[0].reshape(weights.shape)[..., : rows.shape[-1]]


def levels_with_feedback(
    rows: jax.Array, scales: jax.Array, feedback: jax.Array, costs: jax.Array, fmt: Format
) -> tuple[jax.Array, jax.Array]:
    """GPTQ for `rows[channels, depth]`, in their own order. Returns the levels and the errors.

    Row `i` of `feedback` weighs the errors before input `i`, whose own error has `costs[i]`.
    """
    depth = rows.shape[1]
    weights, own_scales, units, length = _in_runs(rows, scales, fmt)
    padded = weights.shape[1]
    feedback, costs = jnp.pad(feedback, (0, padded - depth)), resize(costs, padded)

    def round_run(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        own, steps, coefficients = take(weights, axis=1), take(own_scales, axis=1), take(feedback)
        # Until the search takes the rounded weights off, the run's errors are its weights.
        errors = lax.dynamic_update_slice_in_dim(errors, own, start, 1)
        aims = own + jnp.matmul(errors, coefficients.T, precision=lax.Precision.HIGHEST)
        run = Runs(aims, steps, take(coefficients, axis=1).T, take(costs))
        levels, values = search(run, element_of(fmt))
        return lax.dynamic_update_slice_in_dim(errors, own - values * steps, start, 1), levels

    errors, levels = lax.scan(round_run, jnp.zeros_like(weights), jnp.arange(0, padded, length))
    return lax.collapse(levels.swapaxes(0, 1), 1)[:, :depth], errors[:, :depth] * units


def _in_runs(
    rows: jax.Array, scales: jax.Array, fmt: Format
) -> tuple[jax.Array, jax.Array, jax.Array, int]:
    """The weights and their scales in whole runs, the unit of each row, and a run's length."""
    depth = rows.shape[-1]
    length = min(RUN, round_up(depth, CHUNK))
    # A group that is not finite must not spoil the rest of its channel.
    scales = jnp.broadcast_to(_for_each_weight(scales, fmt, depth), rows.shape)
    rows, scales = (jnp.where(jnp.isfinite(scales), a, 0) for a in (rows, scales))
    units = scales.max(-1, keepdims=True)  # Counted in these, squares stay within range.
    weights, scales = (resize(divide(a, units), round_up(depth, length)) for a in (rows, scales))
    return weights, scales, units, length


def _for_each_weight(scales: jax.Array, fmt: Format, depth: int) -> jax.Array:
    return jnp.repeat(scales, group_length(fmt, depth), axis=-1)[..., :depth]


def _codebook(fmt: Format) -> Codebook:
    codebook = element_of(fmt).trellis
    assert codebook
    return codebook
