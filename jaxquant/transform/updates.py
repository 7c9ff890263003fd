"""Finds what a traced function changed in its arguments, and makes the same changes for real.

A Flax NNX module changes itself in this way, in its batch statistics and its dropout's counter.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal
from jax.tree_util import DictKey, GetAttrKey

from jaxquant.compat import open_jaxpr
from jaxquant.formats.trees import Path, PyTree, is_module, is_variable
from jaxquant.transform.jaxprs import Atom

_ABSENT = object()


def parts_of(tree: PyTree) -> dict[Path, Any]:
    """The variables, and the leaves that lie outside any."""
    return dict(jax.tree.leaves_with_path(tree, is_leaf=is_variable))


def can_write(tree: PyTree, path: Path) -> bool:
    return is_variable(_at(tree, path)) or is_module(_at(tree, path[:-1]))


def write(tree: PyTree, path: Path, part: Any) -> None:
    if is_variable(old := _at(tree, path)) and is_variable(part):
        old.update_from_state(part)
    elif isinstance(key := path[-1], GetAttrKey):
        setattr(_at(tree, path[:-1]), key.name, part)
    else:
        _at(tree, path[:-1])[key.key if isinstance(key, DictKey) else key.idx] = part


def _at(tree: PyTree, path: Path) -> Any:
    def child(node: Any, key: Any) -> Any:
        children = jax.tree.leaves_with_path(node, is_leaf=lambda own: own is not node)
        return dict(children).get((key,), _ABSENT)

    return functools.reduce(child, path, tree)


def forwarded_inputs(closed: Jaxpr) -> Sequence[int | None]:
    """For each result of a jaxpr, the input that it only passes on, if any."""
    jaxpr, _ = open_jaxpr(closed)
    known: dict[Any, int | None] = {var: i for i, var in enumerate(jaxpr.invars)}

    def source(atom: Atom) -> int | None:
        return None if isinstance(atom, Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("jit", "remat2"):
            for var, i in zip(eqn.outvars, forwarded_inputs(eqn.params["jaxpr"]), strict=True):
                known[var] = None if i is None else source(eqn.invars[i])
    return list(map(source, jaxpr.outvars))
