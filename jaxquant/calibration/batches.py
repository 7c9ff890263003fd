"""Reads the user's calibration data."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from jaxquant.formats.trees import PyTree
from jaxquant.transform.tracing import is_array, split_arrays

Arguments = tuple[Any, ...]


def read_batches(
    calibration: Any, params: PyTree, needed_by: str, arguments: int | None = None
) -> list[Arguments]:
    """Each item of `calibration` must have so many `arguments`, if that is known."""
    if calibration is not None and not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be an iterable, not {type(calibration).__name__}.")
    _check_concrete(params)
    batches = []
    for i, batch in enumerate(() if calibration is None else calibration):
        is_sequence = isinstance(batch, tuple | list)
        if not is_sequence or arguments not in (None, len(batch)):
            found = f"{len(batch)} items" if is_sequence else type(batch).__name__
            wanted = "arguments" if arguments is None else f"{arguments} argument(s)"
            raise TypeError(
                f"Each item of calibration must be a tuple of fn's {wanted} after "
                f"params, such as (tokens,), but item {i} is {found}."
            )
        _check_concrete(batch)
        is_kept = type(calibration) in (list, tuple)
        batches.append(tuple(batch) if is_kept else copied(tuple(batch)))
    if not batches:
        raise ValueError(
            f"{needed_by} got no calibration data. Pass real inputs, such as "
            "calibration=[(tokens,) for tokens in batches]."
        )
    return batches


def is_abstract(tree: PyTree) -> bool:
    return any(isinstance(a, jax.core.Tracer | jax.ShapeDtypeStruct) for a in jax.tree.leaves(tree))


def _check_concrete(tree: PyTree) -> None:
    if is_abstract(tree):
        raise TypeError("Calibration needs real values, so it cannot run under `jit`.")


def copied(batch: Arguments) -> Arguments:
    """A data loader may refill its buffers, which on a CPU even a JAX array can share."""
    arrays, rebuild = split_arrays(batch)
    copies = jax.tree.map(lambda a: a if isinstance(a, jax.Ref) else a.copy(), arrays)
    return rebuild(jax.block_until_ready(copies))


def signature_of(batch: Arguments) -> Any:
    """Equal for batches that one trace serves."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, [jax.typeof(a) if is_array(a) else (type(a), _Other(a)) for a in leaves]


@dataclasses.dataclass(frozen=True, eq=False)
class _Other:
    """An argument that is no array. It need not be hashable, nor give a bool when compared."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value or (self.value == other.value) is True
