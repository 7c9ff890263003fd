"""The masks, biases and factors of the scores, as formulas of arrays that are far smaller.

A causal mask is as large as the scores, but it only compares an integer of each row with one of
each key. The kernel takes those integers, so XLA never has to make the mask.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxquant.kernels.attention import Relation
from jaxquant.transform.attention.graph import Graph, Node, type_of
from jaxquant.transform.axes import AxisMap, Factor
from jaxquant.transform.jaxprs import Atom

_CAST = "convert_element_type"
_LESS, _EQUAL, _GREATER = Relation.LESS, Relation.EQUAL, Relation.GREATER
_RELATIONS = {"lt": _LESS, "le": _LESS | _EQUAL, "eq": _EQUAL}
_RELATIONS |= {"gt": _GREATER, "ge": _GREATER | _EQUAL, "ne": _GREATER | _LESS}
# Each elementwise primitive, as JAX and as NumPy compute it.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lax.add, np.add),
    "sub": (lax.sub, np.subtract),
    "mul": (lax.mul, np.multiply),
    "neg": (lax.neg, np.negative),
    "and": (lax.bitwise_and, np.bitwise_and),
    "or": (lax.bitwise_or, np.bitwise_or),
    "not": (lax.bitwise_not, np.invert),
    "lt": (lax.lt, np.less),
    "le": (lax.le, np.less_equal),
    "eq": (lax.eq, np.equal),
    "ne": (lax.ne, np.not_equal),
    "ge": (lax.ge, np.greater_equal),
    "gt": (lax.gt, np.greater),
    "select_n": (lax.select_n, lambda which, *cases: cases[int(which)]),
    _CAST: (lambda a: a, lambda a: a),
    "reciprocal": (lax.reciprocal, np.reciprocal),
}
_MOST_DEPTH = 14  # Of operations. A deeper value is taken as the array that XLA makes.


@dataclasses.dataclass(frozen=True)
class Constant:
    value: bool | int | float
    dtype: np.dtype
    factors: tuple[Factor, ...] = ()


@dataclasses.dataclass(frozen=True)
class View:
    """One of the operands of the fused attention."""

    place: int
    axes: AxisMap
    dtype: np.dtype

    @property
    def factors(self) -> tuple[Factor, ...]:
        """As they lie in memory."""
        return tuple(self.axes.all())


@dataclasses.dataclass(frozen=True)
class Iota:
    factors: tuple[Factor, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple[Expression, ...]
    dtype: np.dtype

    @functools.cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(dict.fromkeys(f for operand in self.operands for f in operand.factors))

    def apply(self, operands: Sequence[Any]) -> Any:
        return _FUNCTIONS[self.name][0](*operands).astype(self.dtype)


Expression: TypeAlias = Constant | View | Iota | Operation


def operation(name: str, *operands: Expression, dtype: Any = None) -> Expression:
    """It is worked out at once if all of its operands are constants."""
    dtype = np.dtype(dtype or operands[0].dtype)
    constants = [own for own in operands if isinstance(own, Constant)]
    if len(constants) < len(operands):
        return Operation(name, operands, dtype)
    with np.errstate(all="ignore"):
        value = _FUNCTIONS[name][1](*(np.array(own.value, own.dtype) for own in constants))
        return Constant(np.asarray(value).astype(dtype).item(), dtype)


def cast(a: Expression, dtype: Any) -> Expression:
    return a if a.dtype == dtype else operation(_CAST, a, dtype=dtype)


class Comparison(NamedTuple):
    of_rows: Expression
    of_keys: Expression
    relations: Relation


class Choice(NamedTuple):
    """An array that holds only two values."""

    condition: Expression
    if_false: Any
    if_true: Any


def as_choice(a: Expression) -> Choice | None:
    """If one boolean array decides it, as in `(1 - mask) * -1e9`."""
    if not isinstance(a, Operation):
        return None
    variables = [own for own in a.operands if not isinstance(own, Constant)]
    if len(variables) != 1:
        return None
    (only,) = variables
    inner = Choice(only, False, True) if only.dtype == bool else as_choice(only)
    if inner is None:
        return None

    def value_at(value: Any) -> Any:
        operands = (Constant(value, only.dtype) if own is only else own for own in a.operands)
        result = operation(a.name, *operands, dtype=a.dtype)
        assert isinstance(result, Constant)
        return result.value

    return Choice(inner.condition, value_at(inner.if_false), value_at(inner.if_true))


class Reader:
    """Reads the values that meet one attention's scores, and lists the arrays that they need."""

    def __init__(
        self, graph: Graph, key: Factor, rows: Sequence[Factor], operands: Sequence[Atom]
    ) -> None:
        """`rows` has the factors that only the queries have. New arrays come after `operands`."""
        self._graph, self._key, self._rows = graph, key, rows
        self.operands = list(operands)

    def view(self, node: Node) -> View:
        if not any(atom is node.atom for atom in self.operands):
            self.operands.append(node.atom)
        place = next(i for i, atom in enumerate(self.operands) if atom is node.atom)
        return View(place, node.axes, type_of(node.atom).dtype)

    def read(self, node: Node, depth: int = 0) -> Expression:
        node = self._graph.source(node, [self._key])
        eqn, dtype = self._graph.maker(node.atom), type_of(node.atom).dtype
        if isinstance(node.atom, Literal) and not node.axes.all():
            return Constant(np.asarray(node.atom.val).astype(dtype).item(), dtype)
        if eqn and eqn.primitive.name == "iota":
            return Iota(node.axes.factors[eqn.params["dimension"]], dtype)
        is_worth_reading = not node.axes.all() or self._is_large(node.axes.all())
        if eqn and eqn.primitive.name in _FUNCTIONS and is_worth_reading and depth < _MOST_DEPTH:
            operands = [self.read(own, depth + 1) for own in self._graph.operands(node)]
            # A source may be narrower than the operand that was made from it.
            typed = map(cast, operands, (type_of(atom).dtype for atom in eqn.invars))
            return operation(eqn.primitive.name, *typed, dtype=dtype)
        return self.view(node)

    def conditions(self, mask: Expression, wanted: bool) -> list[Expression | Comparison]:
        """Masks and comparisons that all hold exactly where `mask == wanted`."""
        if isinstance(mask, Constant) and mask.value == wanted:
            return []
        if (choice := as_choice(mask)) and choice.if_false != choice.if_true:
            return self.conditions(choice.condition, choice.if_true == wanted)
        if isinstance(mask, Operation) and mask.name == ("and" if wanted else "or"):
            return [own for part in mask.operands for own in self.conditions(part, wanted)]
        if isinstance(mask, Operation) and (comparison := self._comparison(mask, wanted)):
            return [comparison]
        return [mask if wanted else operation("not", mask)]

    def _comparison(self, mask: Operation, wanted: bool) -> Comparison | None:
        """Moves terms across, so that `row - key < window` becomes `row - window < key`."""
        if mask.name not in _RELATIONS or mask.operands[0].dtype != np.int32:
            return None
        zero = Constant(0, np.dtype(np.int32))
        of_rows: Expression = zero
        of_keys: Expression = zero
        for is_added, term in _terms(mask.operands[0], True) + _terms(mask.operands[1], False):
            if self._is_large(term.factors):
                return None
            if self._key in term.factors:
                of_keys = operation("sub" if is_added else "add", of_keys, term)
            else:
                of_rows = operation("add" if is_added else "sub", of_rows, term)
        relations = _RELATIONS[mask.name] if wanted else ~_RELATIONS[mask.name]
        return Comparison(of_rows, of_keys, relations) if self._is_large(mask.factors) else None

    def _is_large(self, factors: Sequence[Factor]) -> bool:
        """Whether it varies along both the keys and the queries."""
        return self._key in factors and any(_overlap(f, row) for f in factors for row in self._rows)


def _terms(a: Expression, is_added: bool) -> list[tuple[bool, Expression]]:
    if isinstance(a, Operation) and a.name in ("add", "sub"):
        first, second = a.operands
        return _terms(first, is_added) + _terms(second, is_added == (a.name == "add"))
    return [(is_added, a)]


def _overlap(a: Factor, b: Factor) -> bool:
    return a.axis == b.axis and a.stride < b.stride * b.size and b.stride < a.stride * a.size
