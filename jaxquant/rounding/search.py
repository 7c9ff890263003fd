"""`method="search"`: tries many scales and offsets for each group, and keeps the best."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.format import Format, element_of
from jaxquant.formats.levels import divide, nearest_weights
from jaxquant.formats.packing import split_groups
from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import decode_scales
from jaxquant.rounding.fit import fit, has_signed_scales, zero_points

_SCALE_FACTORS = 11  # For each sign.
_RANGE_FACTORS = 5  # For each end.
_REFINEMENTS = np.array([-0.5, -0.25, 0.25, 0.5])  # Of the step between two factors.
_PRIOR_CHANNELS = 32  # The guess is pulled towards 1, as if this many more channels said so.
_BYTE_STEPS = np.array([1, 2, 254, 255], np.uint8)  # The last two wrap round to -2 and -1.
# The steps of a scale and an offset that lead to their eight neighbours.
STEP_PAIRS = np.array(
    [pair for pair in itertools.product((-1, 0, 1), repeat=2) if any(pair)], np.int32
)


class Grid(NamedTuple):
    """Where the levels of each group lie."""

    scales: jax.Array
    offsets: jax.Array | None  # Float offsets.
    low: jax.Array  # The lower end of the range, from which a zero point follows.


Objective = Callable[[Grid], jax.Array]
T = TypeVar("T")


def guess_mean_squares(rows: jax.Array) -> jax.Array:
    """Guesses each input's relative mean square from the weights, when there is no calibration.

    The guess is `max(r, 1 / r)`, where `r` is from `column_sizes`. In a language model, large
    inputs tend to have small weights in the layers, and large ones in the head.
    """
    ratio = column_sizes(rows)
    return jnp.maximum(ratio, 1 / ratio)


def column_sizes(rows: jax.Array) -> jax.Array:
    """The mean square of each input's weights over that of all. Every channel counts alike."""
    channels = tuple(range(rows.ndim - 1))
    rows = rows.astype(jnp.float32)
    squares = jnp.square(divide(rows, jnp.abs(rows).max(-1, keepdims=True)))
    sums = jnp.nansum(squares / squares.mean(-1, keepdims=True), channels)
    return (sums + _PRIOR_CHANNELS) / (sums.mean(-1, keepdims=True) + _PRIOR_CHANNELS)


def weighted_error(
    groups: jax.Array,
    mean_squares: jax.Array,
    largest: jax.Array,
    over: tuple[int, ...],
    fmt: Format,
) -> Objective:
    """The sum of `importance * (rounded - w)**2` under each scale.

    `importance` is `mean_squares * sqrt(w**2 + mean(w**2))`, with the mean taken under the scale.

    Args:
      groups: float32 `[*channels, groups, length]`.
      mean_squares: of the inputs, `[depth]` or `[*channels, depth]`.
      largest: the magnitude under each scale. Dividing by it keeps the squares within range.
      over: the axes of `groups` that one scale covers.
    """
    unit = largest[..., None]
    squares = jnp.square(divide(groups, unit))
    # An unweighted error would favour clipping large weights, which harms a model.
    importance = jnp.sqrt(squares + squares.mean(over, keepdims=True))
    importance *= lax.broadcast_to_rank(split_groups(mean_squares, groups.shape[-1]), groups.ndim)

    def error(grid: Grid) -> jax.Array:
        offsets = zero_points(grid.low, grid.scales, fmt) if fmt.offset == "int" else grid.offsets
        scales, offsets = jax.tree.map(
            lambda a: a.astype(jnp.float32)[..., None], (grid.scales, offsets)
        )
        change = divide(nearest_weights(groups, scales, offsets, fmt) - groups, unit)
        return (importance * jnp.square(change)).sum(over, keepdims=True)[..., 0]

    return error


def best_grid(start: Grid, high: jax.Array, error: Objective, fmt: Format) -> Grid:
    """Searches around `start`, which spans the weights from its `low` to `high`."""
    element = element_of(fmt)
    clip = 0.2 * (16 / (element.top + 1)) ** 0.75  # The fewer the levels, the more it pays to clip.
    if fmt.offset:
        pivot = start.low / 2 + high / 2 if fmt.offset == "float" else 0

        def narrowed(factors: jax.Array) -> Grid:
            low = pivot + (start.low - pivot) * factors[0]
            return Grid(*fit(low, pivot + (high - pivot) * factors[1], fmt), low)

        ends = np.linspace(1 - 1.25 * clip, 1, _RANGE_FACTORS)
        return best_of(
            start, narrowed, np.array([*itertools.product(ends, ends)][:-1], "f4"), error
        )
    if element.is_symmetric:  # The sign gains nothing, but a float's levels may line up better.
        factors, step = np.linspace(1 - clip, 1.5, 2 * _SCALE_FACTORS, retstep=True)
    else:
        factors, step = np.linspace(1 - clip, 1 + clip / 2, _SCALE_FACTORS, retstep=True)
        factors = np.concatenate([factors, -factors]) if has_signed_scales(fmt) else factors

    def scaled(grid: Grid, factors: np.ndarray) -> Grid:
        return best_of(
            grid, lambda f: grid._replace(scales=grid.scales * f), factors.astype("f4"), error
        )

    return scaled(scaled(start, factors), 1 + step * _REFINEMENTS)


def best_byte_scales(q: QArray, grid: Grid, error: Objective) -> QArray:
    """Tries the neighbours of scales that are stored as bytes, since rounding moved them far."""

    def error_of(scales: jax.Array) -> jax.Array:
        return error(grid._replace(scales=decode_scales(dataclasses.replace(q, scales=scales))))

    best = best_of(q.scales, lambda step: q.scales + step, _BYTE_STEPS, error_of)
    return dataclasses.replace(q, scales=best)


def best_of(
    start: T, vary: Callable[[jax.Array], T], trials: Any, error: Callable[[T], jax.Array]
) -> T:
    """For each group, the best of `start` and each `vary(trial)`. An error of NaN never wins."""

    # `start` has the loop's first turn, so that `error` is compiled only once.
    def attempt(state: tuple[T, jax.Array], turn: Any) -> tuple[tuple[T, jax.Array], None]:
        is_first, trial = turn
        candidate = jax.tree.map(functools.partial(jnp.where, is_first), start, vary(trial))
        outcome = candidate, error(candidate)
        is_better = is_first | (outcome[1] < state[1])
        return jax.tree.map(functools.partial(jnp.where, is_better), outcome, state), None

    turns = np.arange(1 + len(trials)) == 0, np.concatenate([trials[:1], trials])
    no_error = jnp.zeros_like(jax.tree.leaves(start)[0], jnp.float32)
    return lax.scan(attempt, (start, no_error), turns)[0][0]
