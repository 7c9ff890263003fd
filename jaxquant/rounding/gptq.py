"""GPTQ (Frantar et al., arXiv 2210.17323): later weights make up for the rounding of earlier ones.

This is its equivalent form LDLQ (Chee et al., arXiv 2307.13304), which inverts no matrix. Later
channels can make up for earlier ones in the same way, as in YAQA (Tseng et al., arXiv 2505.22988).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from jaxquant.formats.format import Format, element_of, group_length
from jaxquant.formats.levels import nearest_levels, to_weights
from jaxquant.rounding.refit import AS_STORED, refitted
from jaxquant.rounding.trellis import levels_with_feedback

_BLOCK = 64  # Inputs whose errors reach the rest in one matrix product.
# Channels are rounded in this many turns. Errors are fed back only from one turn to later ones.
CHANNEL_TURNS = 8

dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Factor(NamedTuple):
    """Second moments `H`, as an upper triangular `U` with `U @ U.T == H[order][:, order]`."""

    order: Any  # That of rounding.
    upper: Any


class Levels(NamedTuple):
    values: jax.Array  # `[channels, depth]`
    grid: Any  # If they were refitted, the float32 scales and offsets, as `[channels, groups]`.


def gptq_levels(
    rows: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None,
    inputs: Factor,
    fmt: Format,
    outputs: Factor | None = None,
    span: int = 1,
) -> Levels:
    """The levels of `rows[channels, depth]`, chosen greedily to minimize `trace(E H E^T G)`.

    `E` is the rounding error, and `G` is the identity unless `outputs` gives it.

    Args:
      scales, offsets: float32 `[channels or 1, groups]`.
      inputs: of `H`, the inputs' second moments.
      outputs: of `G`, those of the gradients of the products, for runs of consecutive channels, as
        `[runs, length, length]`. `CHANNEL_TURNS` divides the length, and the last run is padded.
      span: that of the order of `inputs`. If it is over 1, the scales and offsets are only what
        `refitted` is given.
    """
    order, factor = inputs
    feedback = jnp.tril((factor / jnp.diagonal(factor)[None]).T, -1)
    left = jnp.square(jnp.diagonal(factor))
    round_rows = functools.partial(
        _round_runs if element_of(fmt).trellis else functools.partial(_round_rows, order, span),
        feedback=feedback,
        left=left / left.max(),
        fmt=fmt,
    )
    rows = rows.astype(jnp.float32)
    if outputs is None:
        return round_rows(rows, scales, offsets)[0]
    return _round_in_turns(round_rows, rows, (scales, offsets), outputs)


def ordered_cholesky(moments: jax.Array, span: int = 1) -> Factor:
    """`moments` must be positive definite. The order keeps each `span` neighbours together."""
    if span == AS_STORED:
        order = jnp.arange(len(moments))
    else:
        # GPTQ's "act-order": the largest input goes first, while most weights can absorb its error.
        spans = jnp.diagonal(moments).reshape(-1, span)
        within = jnp.argsort(-spans) + span * jnp.arange(len(spans))[:, None]
        order = within[jnp.argsort(-spans.sum(1))].ravel()
    backward = order[::-1]
    # Moments are symmetric, and LAPACK takes the transpose without a copy.
    lower = lax.linalg.cholesky(moments[backward][:, backward].T, symmetrize_input=False)
    return Factor(order, lower[::-1, ::-1])


def solve(moments: Factor, rows: jax.Array) -> jax.Array:
    """`rows @ inv(H)`."""
    divide = functools.partial(jax.scipy.linalg.solve_triangular, moments.upper.T, lower=True)
    return divide(divide(rows[:, moments.order].T, trans="T")).T[:, jnp.argsort(moments.order)]


def _round_in_turns(
    round_rows: Callable[..., tuple[Levels, jax.Array]],
    rows: jax.Array,
    grids: tuple[jax.Array, jax.Array | None],
    outputs: Factor,
) -> Levels:
    """Each turn rounds the next few channels of every run, after feeding back earlier errors."""
    order, factors = outputs.order, outputs.upper.astype(jnp.float32)
    runs, length = order.shape
    width, depth = length // CHANNEL_TURNS, rows.shape[1]
    channels = order + length * jnp.arange(runs)[:, None]

    def take_turn(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Levels]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
        own = take(channels, axis=1).ravel()
        weights, own_grids = jax.tree.map(lambda a: a.at[own].get(mode="clip"), (rows, grids))
        columns = take(factors, axis=2)
        feedback = jax.scipy.linalg.solve_triangular(take(columns, axis=1), columns.mT, trans="T")
        change = dot(feedback, errors).reshape(-1, depth)
        rounded, remaining = round_rows(weights + change, *own_grids)
        own_errors = (remaining - change).reshape(runs, width, depth)
        return lax.dynamic_update_slice_in_dim(errors, own_errors, start, 1), rounded

    errors = jnp.zeros_like(rows, shape=(runs, length, depth))
    _, rounded = lax.scan(take_turn, errors, jnp.arange(0, length, width))
    visited = channels.reshape(runs, CHANNEL_TURNS, width).swapaxes(0, 1).ravel()
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[jnp.argsort(visited)[: len(rows)]], rounded)


def _round_runs(
    rows: jax.Array, scales: jax.Array, _: None, feedback: jax.Array, left: jax.Array, fmt: Format
) -> tuple[Levels, jax.Array]:
    """`_round_rows` for a trellis."""
    levels, errors = levels_with_feedback(rows, scales, feedback, left, fmt)
    return Levels(levels, None), errors


def _round_rows(
    order: jax.Array,
    span: int,
    rows: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None,
    feedback: jax.Array,
    left: jax.Array,
    fmt: Format,
) -> tuple[Levels, jax.Array]:
    """Also returns the errors `weight - rounded weight`.

    Row `i` of `feedback` weighs the errors before the `i`-th input in `order`, and `left[i]` is
    what that input's own squared error costs once later ones have made up for it.
    """
    depth, block = rows.shape[1], _BLOCK if span == 1 else span
    group, padding = group_length(fmt, depth), -depth % block
    feedback = jnp.pad(feedback, (0, padding))
    visited = jnp.pad(order, (0, padding))
    columns, by_group = rows.T, jax.tree.map(jnp.transpose, (scales, offsets))

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block)
        inputs, coefficients = take(visited), take(feedback)
        weights = columns[inputs]
        targets = weights + dot(coefficients, errors)
        if span == 1:
            chosen, grids = None, jax.tree.map(lambda a: a[inputs // group], by_group)
        else:
            in_groups = jnp.argsort(inputs).reshape(-1, group)
            given = jax.tree.map(lambda a: a[inputs[in_groups[:, 0]] // group], by_group)
            chosen = refitted(targets[in_groups], take(left)[in_groups, None], given, fmt)
            grids = jax.tree.map(lambda a: a[inputs % span // group], chosen)

        def round_column(recent: jax.Array, column: Any) -> tuple[jax.Array, jax.Array]:
            i, weight, target, coefficients, (scale, offset) = column
            levels = nearest_levels(target + dot(coefficients, recent), scale, offset, fmt)
            error = weight - to_weights(levels, scale, offset, fmt)
            # A group that is not finite must not spoil the rest of its channel.
            error = jnp.where(jnp.isfinite(error), error, 0)
            return recent.at[i].set(error), levels.astype(jnp.uint8)

        each = jnp.arange(block), weights, targets, take(coefficients, axis=1), grids
        recent, levels = lax.scan(round_column, jnp.zeros_like(weights), each)
        return lax.dynamic_update_slice_in_dim(errors, recent, start, 0), (levels, chosen)

    errors = jnp.zeros_like(rows, shape=(depth + padding, len(rows)))
    errors, (levels, chosen) = lax.scan(round_block, errors, jnp.arange(0, depth, block))
    grid = jax.tree.map(lambda a: lax.collapse(a[jnp.argsort(order[::span])], 0, 2).T, chosen)
    places = jnp.argsort(order)
    return Levels(lax.collapse(levels, 0, 2)[places].T.astype(jnp.int32), grid), errors[places].T
