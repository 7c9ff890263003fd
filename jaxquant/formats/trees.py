"""Pytrees: their paths, shapes and types, and what Flax needs of them."""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
Path: TypeAlias = jax.tree_util.KeyPath
Shape: TypeAlias = tuple[int, ...]
Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct  # Only its shape and dtype are read.


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def path_name(path: Path) -> str:
    """A leaf's path as users see it, such as `"layers/0/attn/q"`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def types_of(tree: PyTree) -> PyTree:
    """The shape and dtype of each leaf, without its sharding."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


def nbytes_of(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def flatten(
    tree: PyTree, is_leaf: Callable[[Any], bool]
) -> tuple[list[tuple[Path, Any]], Callable[[Iterable[Any]], PyTree]]:
    """The leaves with their paths, and a function that builds the tree around other leaves.

    A Flax NNX variable that is in several places counts at the first, and is one variable again
    in what is built. JAX alone would make a copy for each place.
    """
    nodes, outer = jax.tree.flatten_with_path(tree, lambda a: is_variable(a) or is_leaf(a))
    first_place: dict[int, int] = {}
    owners = [
        first_place.setdefault(id(node), i) if is_variable(node) else i
        for i, (_, node) in enumerate(nodes)
    ]
    distinct = {i: nodes[i][1] for i in owners}
    named, inner = jax.tree.flatten_with_path(distinct, is_leaf)
    leaves = [((*nodes[place.key][0], *path), leaf) for (place, *path), leaf in named]

    def unflatten(new_leaves: Iterable[Any]) -> PyTree:
        built = jax.tree.unflatten(inner, new_leaves)
        return jax.tree.unflatten(outer, [built[i] for i in owners])

    return leaves, unflatten


def with_unchanged_variables(old: PyTree, new: PyTree) -> PyTree:
    """`new`, but with the very Flax NNX variables of `old` where they hold the same arrays."""

    def choose(before: Any, after: Any) -> Any:
        held = (list(map(id, jax.tree.leaves(node))) for node in (before, after))
        return before if is_variable(before) and operator.eq(*held) else after

    return jax.tree.map(choose, old, new, is_leaf=is_variable)


def is_variable(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Without it, there can be none.
    return nnx is not None and isinstance(node, nnx.Variable)


def is_module(node: object) -> bool:
    """Whether it is one of Flax NNX's objects, which change in place."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree)


def register_with_flax(kind: type) -> None:
    """Lets `flax.serialization`, which does not look at pytrees, save and restore a dataclass.

    Call it as each instance is made, since the program may import Flax late, or never.
    """
    if "flax.serialization" in sys.modules:
        _register_with_flax(kind)


@functools.cache
def _register_with_flax(kind: type) -> None:
    names = [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]

    def to_state(node: Any) -> dict[str, Any]:
        return {name: getattr(node, name) for name in names}

    def from_state(like: Any, state: dict[str, Any]) -> Any:
        if state.keys() != set(names):
            raise ValueError(f"A {kind.__name__} has the fields {names}, not {list(state)}.")
        return dataclasses.replace(like, **state)

    with contextlib.suppress(ValueError):  # The program has registered it itself.
        sys.modules["flax.serialization"].register_serialization_state(kind, to_state, from_state)
