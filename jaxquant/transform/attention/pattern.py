"""Recognises attention: a product, some steps on its scores, a softmax, and a second product.

It starts at the second product and works backwards. Every axis is described by factors of that
product's operand, which is called the weights.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxquant.compat import open_jaxpr
from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.trees import Shape
from jaxquant.kernels.attention import MOST_HEAD_SIZE, MOST_STEPS, Kind, Relation
from jaxquant.transform.attention.expressions import (
    Comparison,
    Constant,
    Expression,
    Reader,
    View,
    as_choice,
    cast,
    operation,
)
from jaxquant.transform.attention.graph import Graph, Node, type_of, with_helpers_inlined
from jaxquant.transform.axes import AxisMap, Factor
from jaxquant.transform.jaxprs import CUSTOM_CALLS, MOVES, Atom, called_jaxpr

_MOST_OPERATIONS = 12  # Between the first product and the softmax.
# For each operation, the operands that may be the scores.
_SCORES_AT = {"mul": (0, 1), "add": (0, 1), "div": (0,), "sub": (0,), "tanh": (0,)}
_SCORES_AT |= {"select_n": (2, 1)}


class UnknownPatternError(Exception):
    """Its text says why an attention is not fused."""


class Step(NamedTuple):
    """A `kernels.attention.Step`, before its arrays are computed."""

    kind: Kind
    operand: Expression | None = None
    fill: Expression | None = None
    adds: bool = False
    of_keys: Expression | None = None
    relations: Relation = Relation(0)


class Cache(NamedTuple):
    """The keys or the values."""

    operand: View  # As its product takes it, which is where a packed cache is found.
    source: View  # Before it was transposed or repeated, which is where floats are best read.
    depth: Factor


@dataclasses.dataclass(frozen=True)
class Pattern:
    shape: Shape  # Of the weights.
    key: Factor
    queries: View
    keys: Cache
    values: Cache
    steps: tuple[Step, ...]
    result: AxisMap
    dtype: np.dtype  # Of the result.
    is_bfloat16: bool  # Both products' operands are.


class _Applied(NamedTuple):
    """An operation on the scores."""

    name: str
    operands: list[Node]
    place: int  # That of the scores among them.


class Match:
    """The attention whose weights are operand `side` of the product `last`."""

    def __init__(self, graph: Graph, last: JaxprEqn, side: int) -> None:
        self._graph, self.last = graph, last
        weights, self._values = last.invars[side], last.invars[1 - side]
        self._shape, (summed, batch) = type_of(weights).shape, last.params["dimension_numbers"]
        axes = AxisMap.identity(self._shape)
        if len(keys := axes.of(summed[side])) != 1:
            raise UnknownPatternError("its keys are not one axis that is longer than 1")
        (self._key,) = keys
        paired = zip(
            (*summed[1 - side], *batch[1 - side]), (*summed[side], *batch[side]), strict=True
        )
        value_axes, self._value_depth = self._with_depth(
            type_of(self._values).shape, {own: axes.factors[other] for own, other in paired}, -1
        )
        self._value_node = Node(self._values, value_axes)
        both = (axes, value_axes) if side == 0 else (value_axes, axes)
        free = (
            own.factors[axis]
            for own, *used in zip(both, summed, batch, strict=True)
            for axis in range(len(own.factors))
            if axis not in (*used[0], *used[1])
        )
        self._result = AxisMap((*(axes.factors[axis] for axis in batch[side]), *free))

        scores = softmax_input(graph, Node(weights, axes), self._key)
        if scores is None:
            raise UnknownPatternError(_between(graph, Node(weights, axes), self._key))
        self._product, self._applied = self._back_to_product(scores, _MOST_OPERATIONS)
        first = graph.maker(self._product.atom)
        assert first is not None
        self.first = first

    def _with_depth(
        self, shape: Shape, known: dict[int, tuple[Factor, ...]], offset: int
    ) -> tuple[AxisMap, Factor]:
        """The axes of an operand whose one unknown axis is a head's depth."""
        others = [axis for axis, n in enumerate(shape) if axis not in known and n > 1]
        if len(others) != 1 or shape[others[0]] > MOST_HEAD_SIZE:
            raise UnknownPatternError(f"a head is not one axis of 2 to {MOST_HEAD_SIZE} values")
        depth = Factor(offset - len(self._shape), 1, shape[others[0]])
        known = known | {others[0]: (depth,)}
        return AxisMap(tuple(known.get(axis, ()) for axis in range(len(shape)))), depth

    def _back_to_product(self, scores: Node, left: int) -> tuple[Node, list[_Applied]]:
        scores = self._graph.source(scores, [self._key], may_round=True)
        name = self._graph.operation(scores)
        if name == "dot_general" and self._key in scores.axes.all():
            return scores, []
        reason = "its scores and its softmax are not in the same jitted function or loop"
        if name:
            reason = f"its scores come from `{name}`, which is no scale, cap, bias or mask"
        operands = self._graph.operands(scores) if name in _SCORES_AT and left else []
        places = [i for i in _SCORES_AT.get(str(name), ()) if i < len(operands)]
        reasons = []
        for place in sorted(places, key=lambda i: -self._size(operands[i])):
            try:
                product, before = self._back_to_product(operands[place], left - 1)
                return product, [*before, _Applied(str(name), operands, place)]
            except UnknownPatternError as error:
                reasons.append(str(error))
        raise UnknownPatternError((*reasons, reason)[0])

    def _size(self, node: Node) -> int:
        """Before any broadcast. The largest operand is the likeliest to be the scores."""
        return math.prod(self._graph.source(node, [self._key], may_round=True).axes.shape)

    def pattern(self, inputs: Sequence[Atom]) -> tuple[Pattern, list[Atom]]:
        """Also returns its operands, which start with the `inputs` of the equations it replaces."""
        queries, keys, key_depth, rows = self._first_operands()
        atoms = (*self.first.invars, *self.last.invars, *self.last.outvars)
        if not all(type_of(atom).dtype in FLOAT_DTYPES for atom in atoms):
            raise UnknownPatternError("its products are not of float32, bfloat16 or float16")
        reader = Reader(self._graph, self._key, rows, inputs)

        def cache(node: Node, depth: Factor) -> Cache:
            source = self._graph.source(node, [self._key, depth])
            return Cache(reader.view(node), reader.view(source), depth)

        steps = tuple(step for applied in self._applied for step in _steps(reader, applied))
        if len(steps) > MOST_STEPS:
            raise UnknownPatternError(f"its masks have more than {MOST_STEPS} parts")
        pattern = Pattern(
            self._shape,
            self._key,
            reader.view(self._graph.source(queries, [key_depth])),
            cache(keys, key_depth),
            cache(self._value_node, self._value_depth),
            steps,
            self._result,
            type_of(self.last.outvars[0]).dtype,
            all(type_of(atom).dtype == jnp.bfloat16 for atom in atoms[:4]),
        )
        return pattern, reader.operands

    def _first_operands(self) -> tuple[Node, Node, Factor, list[Factor]]:
        """The queries, the keys, their depth, and the factors that only the queries have."""
        summed, batch = self.first.params["dimension_numbers"]
        remaining = iter(self._product.axes.factors)
        shared = [next(remaining) for _ in batch[0]]
        nodes, own_factors = [], []
        for atom, own_summed, own_batch in zip(self.first.invars, summed, batch, strict=True):
            shape = type_of(atom).shape
            free = {
                a: next(remaining) for a in range(len(shape)) if a not in (*own_summed, *own_batch)
            }
            axes, depth = self._with_depth(
                shape, dict(zip(own_batch, shared, strict=True)) | free, -2
            )
            nodes.append(Node(atom, axes))
            own_factors.append([factor for own in free.values() for factor in own])
        has_key = [self._key in own for own in own_factors]
        if not any(has_key):
            raise UnknownPatternError("each key has a query of its own")
        side = has_key.index(True)
        return nodes[1 - side], nodes[side], depth, own_factors[1 - side]


def _steps(reader: Reader, applied: _Applied) -> Iterator[Step]:
    name, place = applied.name, applied.place
    others = [reader.read(node) for i, node in enumerate(applied.operands) if i != place]
    if name == "tanh":
        yield Step(Kind.TANH)
    elif name == "mul":
        yield Step(Kind.MULTIPLY, others[0])
    elif name == "div":
        yield Step(Kind.MULTIPLY, operation("reciprocal", cast(others[0], np.float32)))
    elif name == "select_n":
        if len(others) != 2 or others[0].dtype != bool or others[1].factors:
            raise UnknownPatternError("a `where` gives its hidden scores more than one value")
        yield from _masks(reader.conditions(others[0], place == 2), others[1], adds=False)
    else:
        yield from _bias(reader, others[0] if name == "add" else operation("neg", others[0]))


def _bias(reader: Reader, bias: Expression) -> Iterator[Step]:
    """One that is zero or a constant is a mask that was written as a sum."""
    if (choice := as_choice(bias)) and 0 in (choice.if_false, choice.if_true):
        conditions = reader.conditions(choice.condition, choice.if_true == 0)
        fill = choice.if_false if choice.if_true == 0 else choice.if_true
        if len(conditions) <= 1 or fill == -np.inf:  # Each condition that fails adds it again.
            return _masks(conditions, Constant(fill, bias.dtype), adds=True)
    return iter([Step(Kind.ADD, bias)])


def _masks(
    conditions: Sequence[Expression | Comparison], fill: Expression, adds: bool
) -> Iterator[Step]:
    for own in conditions:
        if isinstance(own, Comparison):
            yield Step(Kind.COMPARE, own.of_rows, fill, adds, own.of_keys, own.relations)
        else:
            yield Step(Kind.MASK, own, fill, adds)


def softmax_input(graph: Graph, weights: Node, key: Factor) -> Node | None:
    """The `s` of `exp(s - s.max(key)) / exp(s - s.max(key)).sum(key)`, if they are that."""

    def source(node: Node) -> Node:
        return graph.source(node, [key], may_round=True)

    def operands(node: Node, name: str) -> list[Node]:
        return list(map(source, graph.operands(node))) if graph.operation(node) == name else []

    def reduces(node: Node, name: str, whole: Node) -> bool:
        eqn, factors = graph.maker(node.atom), node.axes.factors
        if not eqn or eqn.primitive.name != name or len(eqn.params["axes"]) != 1:
            return False
        (axis,) = eqn.params["axes"]
        axes = AxisMap((*factors[:axis], (key,), *factors[axis:]))
        fits = axes.shape == type_of(eqn.invars[0]).shape
        return fits and source(Node(eqn.invars[0], axes)) == whole

    weights = source(weights)
    if (call := graph.maker(weights.atom)) and call.primitive.name in CUSTOM_CALLS:
        body, _ = open_jaxpr(called_jaxpr(call))
        if len(body.outvars) != 1:
            return None
        inner = softmax_input(
            Graph(with_helpers_inlined(body.eqns)), Node(body.outvars[0], weights.axes), key
        )
        given = dict(zip(body.invars, call.invars, strict=True))
        return Node(given[inner.atom], inner.axes) if inner and inner.atom in given else None
    match operands(weights, "div"):
        case [powers, total] if reduces(total, "reduce_sum", powers):
            for shifted in operands(powers, "exp"):
                match operands(shifted, "sub"):
                    case [scores, largest]:
                        # `initial` adds a bound, and any shift gives the same weights.
                        candidates = [largest, *operands(largest, "max")]
                        if any(reduces(own, "reduce_max", scores) for own in candidates):
                            return scores
    return None


def has_softmax(graph: Graph, eqn: JaxprEqn | None, left: int = 8) -> bool:
    """Whether something like a softmax makes it, if only through moves and such as dropout."""
    if eqn is None or eqn.primitive.name not in (*MOVES, *CUSTOM_CALLS, "mul", "div") or not left:
        return False
    if eqn.primitive.name in CUSTOM_CALLS:
        body = with_helpers_inlined(open_jaxpr(called_jaxpr(eqn))[0].eqns)
        if body and has_softmax(Graph(body), body[-1], left):
            return True
    makers = [graph.maker(atom) for atom in eqn.invars]
    if eqn.primitive.name == "div" and makers[0] and makers[0].primitive.name == "exp":
        return True
    return any(has_softmax(graph, maker, left - 1) for maker in makers)


def _between(graph: Graph, weights: Node, key: Factor) -> str:
    name = graph.operation(graph.source(weights, [key], may_round=True))
    if name in ("div", *CUSTOM_CALLS):
        return "its softmax is not a plain one over the keys, with their largest score taken off"
    return f"`{name}` comes between its softmax and its product with the values"
