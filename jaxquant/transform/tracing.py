"""Traces a function on the arrays among its arguments, and hands it everything else as it is."""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import DictKey, SequenceKey

from jaxquant.compat import open_jaxpr, replaced
from jaxquant.formats.mesh import float_type
from jaxquant.formats.qarray import QArray, is_qarray
from jaxquant.formats.trees import Path, PyTree, flatten, path_name
from jaxquant.formats.validate import validate
from jaxquant.transform import updates
from jaxquant.transform.adapted import Adapted

IsLeaf = Callable[[Any], bool]


def stands_for_array(value: Any) -> bool:
    return isinstance(value, QArray | Adapted)


def is_quantized(array: Any) -> bool:
    return is_qarray(array.base if isinstance(array, Adapted) else array)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUmM"
    return isinstance(leaf, jax.Array | QArray | Adapted | jax.ShapeDtypeStruct | jax.Ref)


def array_paths(tree: PyTree, is_leaf: IsLeaf = stands_for_array) -> list[Path]:
    """The paths of the arrays that `split_arrays` gives."""
    return [path for path, leaf in flatten(tree, is_leaf)[0] if is_array(leaf)]


def split_arrays(
    tree: PyTree, is_leaf: IsLeaf = stands_for_array
) -> tuple[list[Any], Callable[[Any], Any]]:
    """The arrays of a tree, and a function that rebuilds the tree around other arrays."""
    named, unflatten = flatten(tree, is_leaf)
    leaves = [leaf for _, leaf in named]
    count = len(leaves)
    others = {i: leaf for i, leaf in enumerate(leaves) if not is_array(leaf)}

    def rebuild(arrays: Any) -> Any:
        remaining = iter(arrays)
        merged = [others[i] if i in others else next(remaining) for i in range(count)]
        return unflatten(merged)

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: Jaxpr
    # The jaxpr's operands, with a QArray or `Adapted` where it takes a float array.
    arrays: list[Any]
    paths: list[Path]  # The path of each of those, which starts with "args" or "kwargs".
    result_paths: list[Path]
    rebuild_result: Callable[[Any], Any]


def is_in_params(path: Path) -> bool:
    """Whether one of a `Traced`'s paths leads into the first argument."""
    return path[:2] == (DictKey("args"), SequenceKey(0))


class _Change(NamedTuple):
    """A variable or a leaf of the arguments that the function has replaced."""

    path: Path
    inputs: list[int | None]  # Which arguments of the jaxpr its arrays were.
    outputs: list[int]  # Which of the jaxpr's results they are now.
    rebuild: Callable[[Any], Any]


def trace(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """What the function changes in its arguments is dropped."""
    traced, count, _ = _trace(fn, {"args": args, "kwargs": kwargs}, stands_for_array)
    return _with_results(traced, range(count))


def trace_with_updates(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: str,
    *,
    opens_qarrays: bool = False,
    state: Container[Path] = (),
) -> Traced:
    """Its `rebuild_result` also changes the Flax NNX modules among the arguments, as `fn` does.

    With `opens_qarrays`, the function gets a `QArray` as it is, and not a float array in its place.
    `state` has the paths of the arguments whose `QArray`s may change.
    """
    arguments = {"args": args, "kwargs": kwargs}
    is_leaf = (lambda _: False) if opens_qarrays else stands_for_array
    traced, count, changes = _trace(fn, arguments, is_leaf)
    # `nnx.jit` and `nnx.remat` replace every variable, most of them with what they held.
    sources = updates.forwarded_inputs(traced.jaxpr) if changes else []
    written = []
    for change in changes:
        if [sources[i] for i in change.outputs] == change.inputs and None not in change.inputs:
            continue
        old = [traced.arrays[i] for i in change.inputs if i is not None]
        if any(map(stands_for_array, old)) and change.path[:2] not in state:
            advice = "If it is a cache, name its argument in `state_argnums`. Otherwise return"
        elif updates.can_write(arguments, change.path):
            written.append(change)
            continue
        else:
            advice = "Return"
        if any(i >= count for i in change.outputs):
            raise ValueError(
                f"The function changed its argument at {path_name(change.path)!r}, and `{caller}` "
                f"would lose that change. {advice} the new value instead."
            )
    kept = sorted({*range(count), *(i for change in written for i in change.outputs)})

    def rebuild_result(arrays: Sequence[Any]) -> Any:
        by_place = dict(zip(kept, arrays, strict=True))
        for change in written:
            updates.write(arguments, change.path, change.rebuild(map(by_place.get, change.outputs)))
        return traced.rebuild_result(arrays[:count])

    return dataclasses.replace(_with_results(traced, kept), rebuild_result=rebuild_result)


def _trace(
    fn: Callable[..., Any], arguments: dict[str, Any], is_leaf: IsLeaf
) -> tuple[Traced, int, list[_Change]]:
    """The jaxpr's results are so many of the function's own, and then those of the changes."""
    arrays, rebuild = split_arrays(arguments, is_leaf)
    bases: list[Any] = [a.base if isinstance(a, Adapted) else a for a in arrays]
    for q in filter(is_qarray, bases):
        validate(q)
    found: dict[str, Any] = {}
    changes: list[_Change] = []

    def on_arrays(*tracers: Any) -> list[Any]:
        call, place_of = rebuild(tracers), {id(a): i for i, a in enumerate(tracers)}

        def inputs_in(part: Any) -> list[int | None]:
            return [place_of.get(id(a)) for a in jax.tree.leaves(part) if is_array(a)]

        before = {path: inputs_in(part) for path, part in updates.parts_of(call).items()}
        result = fn(*call["args"], **call["kwargs"])
        results, found["rebuild_result"] = split_arrays(result, is_leaf)
        found["paths"], found["count"] = array_paths(result, is_leaf), len(results)
        for path, part in updates.parts_of(call).items():
            if inputs_in(part) == before.get(path, []):
                continue
            own, rebuild_part = split_arrays(part, is_leaf)
            for a, inner in zip(own, array_paths(part, is_leaf), strict=True):
                if id(a) not in map(id, results):
                    results.append(a)
                    found["paths"].append((*path, *inner))
            outputs = [list(map(id, results)).index(id(a)) for a in own]
            changes.append(_Change(path, before.get(path, []), outputs, rebuild_part))
        return results

    jaxpr = jax.make_jaxpr(on_arrays)(*[float_type(a) if is_qarray(a) else a for a in bases])
    paths = array_paths(arguments, is_leaf)
    traced = Traced(jaxpr, arrays, paths, found["paths"], found["rebuild_result"])
    return traced, found["count"], changes


def _with_results(traced: Traced, kept: Sequence[int]) -> Traced:
    if len(kept) == len(traced.result_paths):
        return traced
    results = [open_jaxpr(traced.jaxpr)[0].outvars[i] for i in kept]
    paths = [traced.result_paths[i] for i in kept]
    return dataclasses.replace(
        traced, jaxpr=replaced(traced.jaxpr, outvars=results), result_paths=paths
    )
