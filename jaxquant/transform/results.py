"""Turns the interpreter's results into arrays, and the new state among them into `QArray`s."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxquant.formats.qarray import grouped_axes
from jaxquant.formats.trees import Path, path_name
from jaxquant.transform.joined import JoinedWeight
from jaxquant.transform.state import StateWeight, is_state, settled_or_floats
from jaxquant.transform.weight import Weight, values_of

# The quantized arrays of one state argument, by their paths within it.
State = Mapping[Path, StateWeight]

_USE = "being returned"


def as_arrays(results: Sequence[Any], paths: Sequence[Path], states: Sequence[State]) -> list[Any]:
    """The new state is the part of the results that has the paths and the shapes of the old."""
    remaining, packed, is_all_found = dict(zip(paths, results, strict=True)), {}, True
    for i, state in enumerate(states):
        places = _likeliest_places(state, remaining)
        if len(places) > len(states) - i and not _packed_count(state, remaining, places[0]):
            warnings.warn(
                f"Any of the results {list(map(path_name, places))} could be the new state, so "
                "they come back as floats. Put the state in a dictionary to tell it apart.",
                stacklevel=4,
            )
            places = []
        is_all_found &= bool(places)
        for path, old in state.items() if places else ():
            packed[places[0] + path] = old.quantized(remaining.pop(places[0] + path))

    def other(value: Any) -> Any:
        if states:
            _check_not_grown_along_groups(value)
        if is_all_found:
            return values_of(value, _USE)
        value = settled_or_floats(value, _USE)  # The state may have been restructured.
        return value.source if is_state(value) else value

    return [packed[path] if path in packed else other(remaining[path]) for path in paths]


def _likeliest_places(state: State, results: Mapping[Path, Any]) -> list[Path]:
    first = next(iter(state))
    starts = (path[: len(path) - len(first)] for path in results)
    places = [
        start
        for start in dict.fromkeys(starts)
        if all(_could_follow(old, results.get(start + path)) for path, old in state.items())
    ]
    most = max((_packed_count(state, results, place) for place in places), default=0)
    return [place for place in places if _packed_count(state, results, place) == most]


def _packed_count(state: State, results: Mapping[Path, Any], place: Path) -> int:
    return sum(is_state(results[place + path]) for path in state)


def _could_follow(old: StateWeight, new: Any) -> bool:
    """A cache may have grown, but its rows keep their length."""
    if new is None or len(new.shape) != len(old.shape):
        return False
    if not isinstance(new, Weight) and jnp.result_type(new) != old.source.dtype:
        return False
    is_as_large = all(n >= m for n, m in zip(new.shape, old.shape, strict=True))
    return is_as_large and all(new.shape[a] == old.shape[a] for a in grouped_axes(old.source))


def _check_not_grown_along_groups(value: Any) -> None:
    if not isinstance(value, JoinedWeight):
        return
    parts = value.source.items
    state, new = next(filter(is_state, parts), None), [a for a in parts if not is_state(a)]
    if state and new:
        raise state.cut_group_error(new[0].shape)
