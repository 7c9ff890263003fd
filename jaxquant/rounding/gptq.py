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

from jaxquant.formats.format import Format, group_length
from jaxquant.formats.levels import nearest_levels, to_weights

_BLOCK = 64  # Inputs whose errors reach the rest in one matrix product.
# Channels are rounded in this many turns. Errors are fed back only from one turn to later ones.
CHANNEL_TURNS = 8

dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Factor(NamedTuple):
    """Second moments `H`, as an upper triangular `U` with `U @ U.T == H[order][:, order]`."""

    order: Any  # That of rounding.
    upper: Any


def gptq_levels(
    rows: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None,
    inputs: Factor,
    fmt: Format,
    outputs: Factor | None = None,
) -> jax.Array:
    """The levels of `rows[channels, depth]`, chosen greedily to minimize `trace(E H E^T G)`.

    `E` is the rounding error, and `G` is the identity unless `outputs` gives it.

    Args:
      scales, offsets: float32 `[channels or 1, groups]`.
      inputs: of `H`, the inputs' second moments.
      outputs: of `G`, those of the gradients of the products, for runs of consecutive channels, as
        `[runs, length, length]`. `CHANNEL_TURNS` divides the length, and the last run is padded.
    """
    order, factor = inputs
    feedback = jnp.tril((factor / jnp.diagonal(factor)[None]).T, -1)
    round_rows = functools.partial(_round_rows, order=order, feedback=feedback, fmt=fmt)
    rows = rows.astype(jnp.float32)
    if outputs is None:
        return round_rows(rows, scales, offsets)[0]
    return _round_in_turns(round_rows, rows, (scales, offsets), outputs)


def ordered_cholesky(moments: jax.Array) -> Factor:
    """`moments` must be positive definite."""
    # GPTQ's "act-order": the largest input goes first, while most weights can absorb its error.
    order = jnp.argsort(-jnp.diagonal(moments))
    backward = order[::-1]
    # Moments are symmetric, and LAPACK takes the transpose without a copy.
    lower = lax.linalg.cholesky(moments[backward][:, backward].T, symmetrize_input=False)
    return Factor(order, lower[::-1, ::-1])


def solve(moments: Factor, rows: jax.Array) -> jax.Array:
    """`rows @ inv(H)`."""
    divide = functools.partial(jax.scipy.linalg.solve_triangular, moments.upper.T, lower=True)
    return divide(divide(rows[:, moments.order].T, trans="T")).T[:, jnp.argsort(moments.order)]


def _round_in_turns(
    round_rows: Callable[..., tuple[jax.Array, jax.Array]],
    rows: jax.Array,
    grids: tuple[jax.Array, jax.Array | None],
    outputs: Factor,
) -> jax.Array:
    """Each turn rounds the next few channels of every run, after feeding back earlier errors."""
    order, factors = outputs.order, outputs.upper.astype(jnp.float32)
    runs, length = order.shape
    width, depth = length // CHANNEL_TURNS, rows.shape[1]
    channels = order + length * jnp.arange(runs)[:, None]

    def take_turn(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
        own = take(channels, axis=1).ravel()
        weights, own_grids = jax.tree.map(lambda a: a.at[own].get(mode="clip"), (rows, grids))
        columns = take(factors, axis=2)
        feedback = jax.scipy.linalg.solve_triangular(take(columns, axis=1), columns.mT, trans="T")
        change = dot(feedback, errors).reshape(-1, depth)
        levels, remaining = round_rows(weights + change, *own_grids)
        own_errors = (remaining - change).reshape(runs, width, depth)
        return lax.dynamic_update_slice_in_dim(errors, own_errors, start, 1), levels

    errors = jnp.zeros_like(rows, shape=(runs, length, depth))
    _, levels = lax.scan(take_turn, errors, jnp.arange(0, length, width))
    visited = channels.reshape(runs, CHANNEL_TURNS, width).swapaxes(0, 1).ravel()
    return lax.collapse(levels, 0, 2)[jnp.argsort(visited)[: len(rows)]]


def _round_rows(
    rows: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None,
    order: jax.Array,
    feedback: jax.Array,
    fmt: Format,
) -> tuple[jax.Array, jax.Array]:
    """The levels, and the errors `weight - rounded weight`.

    Row `i` of `feedback` weighs the errors before the `i`-th input in `order`.
    """
    depth = rows.shape[1]
    group, padding = group_length(fmt, depth), -depth % _BLOCK
    feedback = jnp.pad(feedback, (0, padding))
    visited = jnp.pad(order, (0, padding))
    columns, by_group = rows.T, jax.tree.map(jnp.transpose, (scales, offsets))

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=_BLOCK)
        weights, coefficients = columns[take(visited)], take(feedback)
        grids = jax.tree.map(lambda a: a[take(visited) // group], by_group)

        def round_column(recent: jax.Array, column: Any) -> tuple[jax.Array, jax.Array]:
            i, weight, target, coefficients, (scale, offset) = column
            levels = nearest_levels(target + dot(coefficients, recent), scale, offset, fmt)
            error = weight - to_weights(levels, scale, offset, fmt)
            # A group that is not finite must not spoil the rest of its channel.
            error = jnp.where(jnp.isfinite(error), error, 0)
            return recent.at[i].set(error), levels.astype(jnp.uint8)

        targets = weights + dot(coefficients, errors)
        each = jnp.arange(_BLOCK), weights, targets, take(coefficients, axis=1), grids
        recent, levels = lax.scan(round_column, jnp.zeros_like(weights), each)
        return lax.dynamic_update_slice_in_dim(errors, recent, start, 0), levels

    errors = jnp.zeros_like(rows, shape=(depth + padding, len(rows)))
    errors, levels = lax.scan(round_block, errors, jnp.arange(0, depth, _BLOCK))
    places = jnp.argsort(order)
    return lax.collapse(levels, 0, 2)[places].T.astype(jnp.int32), errors[places].T
