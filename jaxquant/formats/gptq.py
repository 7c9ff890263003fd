"""GPTQ (Frantar et al., arXiv 2210.17323): later weights make up for the rounding of earlier ones.

This is its equivalent form LDLQ (Chee et al., arXiv 2307.13304), which inverts no matrix.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.format import Format, group_length
from jaxquant.formats.levels import nearest_levels, to_weights

_BLOCK = 64  # Inputs whose errors reach the rest in one matrix product.

_dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)


def compensated_levels(
    rows: jax.Array, scales: jax.Array, offsets: Any, moments: jax.Array, fmt: Format
) -> jax.Array:
    """The levels of `rows[channels, depth]` that change its products least.

    Args:
      scales, offsets: float32 `[channels or 1, groups]`.
      moments: the inputs' second moments, `[depth, depth]`, which must be positive definite.
    """
    rows, depth = rows.astype(jnp.float32), rows.shape[1]
    group = group_length(fmt, depth)
    order = jnp.argsort(-jnp.diagonal(moments))  # The strongest input has the most left to help it.
    # Flipped twice, the factor is upper triangular. Row i then weighs the errors before the i-th.
    backward = order[::-1]
    factor = jnp.linalg.cholesky(moments[backward][:, backward])[::-1, ::-1]
    feedback = jnp.tril((factor / jnp.diagonal(factor)[None]).T, -1)

    padding = -depth % _BLOCK
    feedback = jnp.pad(feedback, (0, padding))
    visited = jnp.pad(order, (0, padding))
    columns, by_group = rows.T, jax.tree.map(jnp.transpose, (scales, offsets))

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=_BLOCK)
        weights, coefficients = columns[take(visited)], take(feedback)
        grids = jax.tree.map(lambda a: a[take(visited) // group], by_group)

        def round_column(recent: jax.Array, column: Any) -> tuple[jax.Array, jax.Array]:
            i, weight, target, coefficients, (scale, offset) = column
            levels = nearest_levels(target + _dot(coefficients, recent), scale, offset, fmt)
            error = weight - to_weights(levels, scale, offset, fmt)
            # A group that is not finite must not spoil the rest of its channel.
            error = jnp.where(jnp.isfinite(error), error, 0)
            return recent.at[i].set(error), levels.astype(jnp.uint8)

        targets = weights + _dot(coefficients, errors)
        each = jnp.arange(_BLOCK), weights, targets, take(coefficients, axis=1), grids
        recent, levels = lax.scan(round_column, jnp.zeros_like(weights), each)
        return lax.dynamic_update_slice_in_dim(errors, recent, start, 0), levels

    errors = jnp.zeros_like(rows, shape=(depth + padding, len(rows)))
    _, levels = lax.scan(round_block, errors, jnp.arange(0, depth, _BLOCK))
    return lax.collapse(levels, 0, 2)[jnp.argsort(order)].T.astype(jnp.int32)
