"""Under `shard_map`, each value's type says over which mesh axes it varies."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax


def varying_axes(tree: Any) -> frozenset[str]:
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(t.varying for t in types))


def vary(tree: Any, axes: Iterable[str]) -> Any:
    """Marks every leaf as varying over `axes`. Its gradient is then summed over them."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(set(axes) - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)
