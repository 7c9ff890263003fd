"""Transformations that can skip a step by themselves, so that `guard` needs no conditional.

Undoing a step from outside is costly on a CPU: the updates still depend on the old state, so XLA
cannot overwrite it in place. These choose their new state first, and go on from that.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxquant.formats.trees import PyTree

# The keywords with which `guard` tells `update` whether to take the step, and the squared norm of
# the gradients. Their names must clash with no other.
IS_GOOD, SQUARED_NORM = "jaxquant_is_good", "jaxquant_squared_norm"


class Skipping(optax.GradientTransformationExtraArgs):
    """If its `update` is told that the step is bad, it returns the state bit for bit.

    Its updates then mean nothing.
    """


def chain(*parts: Any) -> Skipping:
    """`optax.chain`, for parts that are `Skipping` or whose state is small."""
    return Skipping(*optax.chain(*(p if isinstance(p, Skipping) else _undone(p) for p in parts)))


def _undone(part: optax.GradientTransformation) -> Skipping:
    inner = optax.with_extra_args_support(part)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        is_good = extra.pop(IS_GOOD, True)
        extra.pop(SQUARED_NORM, None)
        updates, stepped = inner.update(updates, state, params, **extra)
        return updates, select(is_good, stepped, state)

    return Skipping(inner.init, update)


def select(is_good: Any, new: PyTree, old: PyTree) -> PyTree:
    """`new` or `old`, in the old dtypes, which float32 gradients would otherwise widen."""
    return jax.tree.map(functools.partial(_select, is_good), new, old)


def _select(is_good: Any, new: Any, old: Any) -> jax.Array:
    new, old = jnp.asarray(new), jnp.asarray(old)
    return jnp.where(is_good, new if new.dtype == old.dtype else new.astype(old.dtype), old)
