"""Moves magnitude between the operands of a product, so that rounding them loses less.

`sum(a * b)` is `sum((a * s) * (b / s))` for any `s` along the summed axis. Values that share a
scale then have sizes that follow their effect on the sum, and not whatever units they came in.
"""

import jax
import jax.numpy as jnp


def even_weight(w: jax.Array, is_transposed: bool) -> tuple[jax.Array, jax.Array]:
    """Divides each input of `w[*batch, outer, inner]` by its typical size, and returns those too.

    That is the squared mean of `sqrt(|w|)` over its non-zero weights, which neither pruning nor
    one large output moves far. The other operand has no say, so its rows stay independent.
    """
    # XLA:CPU would copy the weight to work on it in another order than the one in memory.
    stored, axis = (w.mT, -1) if is_transposed else (w, -2)
    roots = jnp.sqrt(jnp.abs(stored.astype(jnp.float32)))
    count = (roots > 0).sum(axis, jnp.float32, keepdims=True)
    sizes = _finite(jnp.square(roots.sum(axis, keepdims=True) * _inverse(count)))
    even = stored * _inverse(sizes)
    return (even.mT, sizes.mT) if is_transposed else (even, sizes)


def balanced_rows(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives each row the same mean magnitude in both, and keeps `a.mT @ b`.

    A row that is zero in one, as a masked token's gradient is, becomes zero in the other too.
    """
    root_a, root_b = (
        jnp.sqrt(_finite(jnp.abs(m).mean(-1, jnp.float32, keepdims=True))) for m in (a, b)
    )
    return a * (root_b * _inverse(root_a)), b * (root_a * _inverse(root_b))


def _finite(sizes: jax.Array) -> jax.Array:
    """A NaN or an infinity is left where it is, and spoils only the sums that it is part of."""
    return jnp.where(jnp.isfinite(sizes), sizes, 1)


def _inverse(sizes: jax.Array) -> jax.Array:
    return 1 / jnp.where(sizes > 0, sizes, 1)
