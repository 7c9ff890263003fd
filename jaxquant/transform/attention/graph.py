"""Reads a jaxpr backwards, keeping track of which axes of the scores each value has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.trees import Shape
from jaxquant.transform.axes import AxisMap, Factor
from jaxquant.transform.inlining import inlined
from jaxquant.transform.jaxprs import PRODUCTS, Atom, equations

_NOT_INLINED = (*PRODUCTS, "scan", "while", "cond", "shard_map", "remat2")


class Node(NamedTuple):
    """A value, with its axes as factors of those of the scores and of a head's depth."""

    atom: Atom
    axes: AxisMap


def type_of(atom: Atom) -> Any:
    return atom.aval


def with_helpers_inlined(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    def is_helper(call: JaxprEqn) -> bool:
        return all(
            eqn.primitive.name not in _NOT_INLINED for eqn in equations(call.params["jaxpr"])
        )

    return inlined(eqns, is_helper)


class Graph:
    def __init__(self, eqns: Sequence[JaxprEqn]) -> None:
        self._makers = {var: eqn for eqn in eqns for var in eqn.outvars}

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._makers.get(atom)

    def operation(self, node: Node) -> str | None:
        eqn = self.maker(node.atom)
        return eqn.primitive.name if eqn else None

    def operands(self, node: Node) -> list[Node]:
        """Of the elementwise operation that makes it. Each may broadcast."""
        eqn = self.maker(node.atom)
        assert eqn is not None
        return [Node(a, _unbroadcast(node.axes.factors, type_of(a).shape)) for a in eqn.invars]

    def source(self, node: Node, whole: Sequence[Factor], may_round: bool = False) -> Node:
        """What it was before it was last moved or widened, or with `may_round`, narrowed too.

        It stops before a reshape that would cut one of the `whole` factors.
        """
        while (eqn := self.maker(node.atom)) and (axes := _before(eqn, node.axes, may_round)):
            if any(f.axis == own.axis and f != own for f in axes.all() for own in whole):
                break
            node = Node(eqn.invars[0], axes)
        # Merging its factors makes equal maps compare equal.
        return node._replace(axes=node.axes.reshape(node.axes.shape) or node.axes)


def _unbroadcast(factors: Sequence[tuple[Factor, ...]], shape: Shape) -> AxisMap:
    return AxisMap(tuple(own if n != 1 else () for own, n in zip(factors, shape, strict=False)))


def _before(eqn: JaxprEqn, axes: AxisMap, may_round: bool) -> AxisMap | None:
    """The axes of the operand, if the equation only moves its values."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("copy", "name", "stop_gradient"):
        return axes
    if name == "transpose":
        return axes.transpose(np.argsort(params["permutation"]).tolist())
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return axes.reshape(type_of(eqn.invars[0]).shape)
    if name == "broadcast_in_dim":
        kept = [axes.factors[axis] for axis in params["broadcast_dimensions"]]
        return _unbroadcast(kept, type_of(eqn.invars[0]).shape)
    if name == "tile":
        pairs = zip(params["reps"], type_of(eqn.invars[0]).shape, strict=True)
        split = axes.reshape([n for pair in pairs for n in pair])
        return split and AxisMap(split.factors[1::2])
    if name == "convert_element_type":
        old, new = type_of(eqn.invars[0]).dtype, params["new_dtype"]
        are_floats = old in FLOAT_DTYPES and new in FLOAT_DTYPES
        return axes if old == new or (are_floats and (may_round or new == jnp.float32)) else None
    return None
