"""Finds the arguments that a function changes in place, as a Flax NNX module changes itself."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from jaxquant.compat import open_jaxpr
from jaxquant.formats.trees import Path, path_name

_CALLS = ("jit", "remat2")


def replaced_paths(call: Any, inputs: Sequence[Any], results: Sequence[Any]) -> list[Path]:
    """Of the arrays in the arguments `call` that are neither inputs nor results."""
    kept = set(map(id, (*inputs, *results)))
    return [
        path
        for path, leaf in jax.tree.leaves_with_path(call)
        if isinstance(leaf, jax.core.Tracer) and id(leaf) not in kept
    ]


def lost_updates(
    fn: Callable[..., Any], rebuild: Callable[[Any], Any], types: Sequence[Any], paths: list[Path]
) -> list[str]:
    """Those of `paths` whose values change. `nnx.jit` and `nnx.remat` replace the others too."""
    if not paths:
        return []

    def before_and_after(*inputs: Any) -> list[Any]:
        call = rebuild(inputs)
        before = dict(jax.tree.leaves_with_path(call))
        fn(*call["args"], **call["kwargs"])
        after = dict(jax.tree.leaves_with_path(call))
        return [(before.get(path, 0), after[path]) for path in paths]

    sources = _sources(jax.make_jaxpr(before_and_after)(*types))
    pairs = zip(paths, sources[::2], sources[1::2], strict=True)
    return [path_name(path) for path, before, after in pairs if before is None or before != after]


def _sources(closed: Any) -> list[int | None]:
    """For each result of a jaxpr, the input that it only passes on, if any."""
    jaxpr, _ = open_jaxpr(closed)
    known: dict[Any, int | None] = {var: i for i, var in enumerate(jaxpr.invars)}

    def source(atom: Any) -> int | None:
        return None if isinstance(atom, Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _CALLS:
            for var, i in zip(eqn.outvars, _sources(eqn.params["jaxpr"]), strict=True):
                known[var] = None if i is None else source(eqn.invars[i])
    return list(map(source, jaxpr.outvars))
