"""Names for trees, for the places of their leaves, and for shapes."""

from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
Path: TypeAlias = jax.tree_util.KeyPath
Shape: TypeAlias = tuple[int, ...]


def path_name(path: Path) -> str:
    """A leaf's path as users see it, such as `"layers/0/attn/q"`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")
