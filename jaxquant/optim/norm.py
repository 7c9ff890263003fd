"""The norm of a tree of gradients, which `shard_map` may have spread over devices."""

import collections
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax


def squared_norm(tree: Any, axis_name: Hashable | None) -> jax.Array:
    """The float32 sum of squares. Over `axis_name` it is the same, and NaN counts as infinity."""
    names = () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
    # A leaf that every device holds alike must be counted once, and a sharded one in full.
    by_axes = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        varying = jax.typeof(leaf).manual_axis_type.varying
        squares = jnp.square(jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf)
        by_axes[tuple(n for n in names if n in varying)].append(squares.sum(dtype=jnp.float32))
    sums = (lax.psum(jnp.stack(parts).sum(), axes) for axes, parts in by_axes.items())
    total = sum(sums, jnp.zeros((), jnp.float32))
    # Where types do not say what varies, as under `check_vma=False`, this still makes all agree.
    return lax.pmax(jnp.where(jnp.isnan(total), jnp.inf, total), names) if names else total


def clip_by_norm(limit: Any, axis_name: Hashable | None) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, by the norm of the whole gradient and not of a shard."""

    def clip(updates: Any, params: Any) -> Any:
        norm = jnp.sqrt(squared_norm(updates, axis_name))
        factor = jnp.where(norm > limit, limit / norm, 1).astype(jnp.float32)
        return jax.tree.map(lambda g: g * factor, updates)

    return optax.stateless(clip)
