"""How the leaves of a tree are named."""

from typing import Any

import jax


def path_name(path: Any) -> str:
    """A leaf's path as users see it, such as `"layers/0/attn/q"`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")
