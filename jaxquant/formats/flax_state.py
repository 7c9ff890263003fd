"""Lets `flax.serialization`, which does not look at pytrees, save and restore our dataclasses."""

import contextlib
import dataclasses
import functools
import sys
from typing import Any


def register_with_flax(kind: type) -> None:
    """Call it as each instance is made, since the program may import Flax late, or never."""
    if "flax.serialization" in sys.modules:
        _register(kind)


@functools.cache
def _register(kind: Any) -> None:
    names = [field.name for field in dataclasses.fields(kind) if not field.metadata.get("static")]

    def to_state(node: Any) -> dict[str, Any]:
        return {name: getattr(node, name) for name in names}

    def from_state(like: Any, state: dict[str, Any]) -> Any:
        if state.keys() != set(names):
            raise ValueError(f"A {kind.__name__} has the fields {names}, not {list(state)}.")
        return dataclasses.replace(like, **state)

    with contextlib.suppress(ValueError):  # The program has registered it itself.
        sys.modules["flax.serialization"].register_serialization_state(kind, to_state, from_state)
