"""Finds the axes along which each value of a jaxpr may vary. Along the others it is a broadcast.

That is how a `where` is seen to choose whole rows, and how few of them are new.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

_ELEMENTWISE = (
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("add", "sub", "mul", "rem", "min", "max", "convert_element_type", "copy", "pvary", "reshard"),
)


class Variation:
    def __init__(self, jaxpr: Any, of_inputs: Sequence[set[int]] = ()) -> None:
        self._known = dict(zip(jaxpr.invars, of_inputs, strict=False))
        for eqn in jaxpr.eqns:
            if (axes := self._of_result(eqn)) is not None:
                self._known[eqn.outvars[0]] = axes

    def of(self, atom: Any) -> set[int]:
        longer = {axis for axis, n in enumerate(getattr(atom.aval, "shape", ())) if n != 1}
        return longer if isinstance(atom, Literal) else longer & self._known.get(atom, longer)

    def _of_result(self, eqn: JaxprEqn) -> set[int] | None:
        name, params = eqn.primitive.name, eqn.params
        if name == "iota":
            return {params["dimension"]}
        if name == "broadcast_in_dim":
            return {params["broadcast_dimensions"][axis] for axis in self.of(eqn.invars[0])}
        if name == "transpose":
            return {params["permutation"].index(axis) for axis in self.of(eqn.invars[0])}
        if name in _ELEMENTWISE:
            return set().union(*map(self.of, eqn.invars))
        return None
