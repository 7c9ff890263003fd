"""Flattens a jaxpr into operations, opening each call, loop and branch that holds a weight.

It computes nothing but what decides a branch or ends a loop.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxquant.calibration import shards
from jaxquant.calibration.devices import Devices, with_automatic_axes
from jaxquant.calibration.intercepted import multiply_p, read_p
from jaxquant.calibration.operations import (
    MULTIPLY,
    READ,
    Function,
    Operation,
    ValueType,
    function_of,
    helper,
    is_ref,
)
from jaxquant.calibration.shards import Region
from jaxquant.compat import open_jaxpr, scan_counts
from jaxquant.formats.mesh import mesh_axes
from jaxquant.transform.jaxprs import (
    CALLS,
    CUSTOM_CALLS,
    called_jaxpr,
    inner_jaxprs,
    is_float,
    last_uses,
)

_USES = {multiply_p: MULTIPLY, read_p: READ}
# A `stop_gradient` after one of these shifts a softmax, or passes a gradient straight through a
# rounding. Any other only hides an effect, so it is dropped.
_BEFORE_USEFUL_STOP = ("reduce_max", "max", "sub")

# Runs one operation on arrays.
Compute = Callable[[Function, list[Any], list[ValueType]], Sequence[Any]]


class Walk(NamedTuple):
    operations: list[Operation]
    types: list[ValueType]  # Of each value. The first values are the jaxpr's arguments.
    constants: dict[int, Any]
    results: list[int]
    made_decisions: bool  # If not, it serves all arguments of these types.


@dataclasses.dataclass(eq=False)
class _Value:
    """It holds its array, or what to compute that from. Both are freed with the value."""

    number: int
    made_by: str | None = None
    array: Any = None
    recipe: "_Recipe | None" = None


@dataclasses.dataclass(eq=False)
class _Recipe:
    operation: Operation
    inputs: Sequence[_Value]
    results: Sequence[Any] | None = None


@dataclasses.dataclass(eq=False)
class _Cell:
    """A mutable array."""

    contents: _Value


def walk(jaxpr: Jaxpr, args: Sequence[Any], devices: Devices, compute: Compute) -> Walk:
    walker = _Walker(devices, compute)
    values = [walker.given(a) for a in args]
    walker.constants.clear()  # Another batch may bring other arguments.
    results = [value.number for value in walker.walk(jaxpr, values)]
    return Walk(walker.operations, walker.types, walker.constants, results, walker.made_decisions)


class _Walker:
    def __init__(self, devices: Devices, compute: Compute) -> None:
        self.operations: list[Operation] = []
        self.types: list[ValueType] = []
        self.constants: dict[int, Any] = {}
        self.made_decisions = False
        self._devices, self._compute = devices, compute
        self._regions: list[Region] = []
        self._functions: dict[int, Function] = {}  # By the `id` of the equation.

    def given(self, a: Any) -> Any:
        if isinstance(a, jax.Ref):
            return _Cell(self.given(a[...]))
        a = self._devices.as_operand(a)
        if self._leading_ndim:
            a = a.reshape((1,) * self._leading_ndim + a.shape)
        value = self._new(ValueType(a.shape, a.dtype))
        value.array = self.constants[value.number] = a
        return value

    def walk(self, closed: Jaxpr, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))
        env.update(zip(jaxpr.constvars, map(self.given, consts), strict=True))
        last_use = last_uses(jaxpr)

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self.given(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            return env[atom]

        for i, eqn in enumerate(jaxpr.eqns):
            results = self._equation(eqn, list(map(read, eqn.invars)))
            env.update(zip(eqn.outvars, results, strict=True))
            for var in eqn.invars:
                if not isinstance(var, Literal) and last_use[var] == i:
                    env.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if eqn.primitive in _USES:
            return [self._use(_USES[eqn.primitive], args, eqn.outvars[0].aval)]
        if name in CALLS and (name not in CUSTOM_CALLS or _must_open(eqn)):
            return self.walk(called_jaxpr(eqn), args)
        if name in _OPENERS and _must_open(eqn):
            return _OPENERS[name](self, eqn, args)
        if name == "stop_gradient" and args[0].made_by not in _BEFORE_USEFUL_STOP:
            return args
        if name == "freeze":
            return [args[0].contents]
        aval: Any = eqn.outvars[0].aval if eqn.outvars else None
        if is_ref(aval):
            return [_Cell(args[0] if args else self.given(np.zeros(aval.shape, aval.dtype)))]
        return self._plain(eqn, args)

    def _plain(self, eqn: JaxprEqn, args: list[Any]) -> list[_Value]:
        if id(eqn) not in self._functions:
            self._functions[id(eqn)] = function_of(eqn)
        cells = [
            (a, atom) for a, atom in zip(args, eqn.invars, strict=True) if isinstance(a, _Cell)
        ]
        types = [self._type_of(var.aval) for var in (*eqn.outvars, *(atom for _, atom in cells))]
        operands = [a.contents if isinstance(a, _Cell) else a for a in args]
        results = self._emit(self._functions[id(eqn)], operands, types)
        for (cell, _), contents in zip(cells, results[len(eqn.outvars) :], strict=True):
            cell.contents = contents
        return results[: len(eqn.outvars)]

    def _cond(self, eqn: JaxprEqn, args: list[Any]) -> list[_Value]:
        index, *operands = args
        first, *others = np.unique(self._decide(index)).tolist()
        results = self.walk(eqn.params["branches"][first], operands)
        for branch in others:  # Shards may differ. Each then keeps the results of its own.
            own = self.walk(eqn.params["branches"][branch], operands)
            results = self._where_equal(index, branch, own, results, eqn)
        return results

    def _while(self, eqn: JaxprEqn, args: list[Any]) -> list[_Value]:
        split = eqn.params["cond_nconsts"]
        end = split + eqn.params["body_nconsts"]
        carry = args[end:]
        while True:
            (condition,) = self.walk(eqn.params["cond_jaxpr"], args[:split] + carry)
            if not (goes_on := self._decide(condition)).any():
                return carry
            following = self.walk(eqn.params["body_jaxpr"], args[split:end] + carry)
            # Under `vmap` or `shard_map`, some examples may have ended.
            is_mixed = not goes_on.all()
            carry = (
                self._where_equal(condition, True, following, carry, eqn) if is_mixed else following
            )

    def _scan(self, eqn: JaxprEqn, args: list[Any]) -> list[_Value]:
        (consts, carries), steps = scan_counts(eqn), range(eqn.params["length"])
        carry, scanned, outputs = args[consts : consts + carries], args[consts + carries :], {}
        slice_avals = eqn.params["jaxpr"].in_avals[consts + carries :]
        for i in reversed(steps) if eqn.params["reverse"] else steps:
            slices = [self._slice(xs, i, t) for xs, t in zip(scanned, slice_avals, strict=True)]
            results = self.walk(eqn.params["jaxpr"], args[:consts] + carry + slices)
            carry, outputs[i] = results[:carries], results[carries:]

        def stacked(place: int, aval: Any) -> _Value:
            if not steps:
                return self.given(np.zeros(aval.shape, aval.dtype))
            each = [outputs[i][place] for i in steps]
            return self._emit(helper(_stack), each, [self._type_of(aval)])[0]

        return carry + [stacked(i, var.aval) for i, var in enumerate(eqn.outvars[carries:])]

    def _shard_map(self, eqn: JaxprEqn, args: list[Any]) -> list[_Value]:
        region, body = Region.of(eqn), eqn.params["jaxpr"]

        def enter(value: _Value, spec: Any, var: Any) -> _Value:
            own = frozenset(name for entry in spec for name in mesh_axes(entry)) & set(region.axes)
            inside = ValueType(
                var.aval.shape, var.aval.dtype, self.types[value.number].varying | own
            )
            outside = inside._replace(shape=region.leading_shape(own) + inside.shape)
            return self._emit(region.entry(spec, inside), [value], [outside])[0]

        def leave(value: _Value, spec: Any, var: Any) -> _Value:
            function = region.exit(self.types[value.number], spec)
            return self._emit(function, [value], [self._type_of(var.aval)])[0]

        operands = list(map(enter, args, eqn.params["in_specs"], open_jaxpr(body)[0].invars))
        self._regions.append(region)
        results = self.walk(body, operands)
        self._regions.pop()
        return list(map(leave, results, eqn.params["out_specs"], eqn.outvars))

    def _use(self, function: Function, args: list[_Value], aval: Any) -> _Value:
        result = self._whole_type(self._type_of(aval))
        if not self._regions:
            return self._record(function, args, [result])[0]
        leading = result.shape[: self._leading_ndim]

        def fold(value: _Value) -> _Value:
            shape, dtype, _ = self.types[value.number]
            first, *rest = shape[len(leading) :] or (1,)
            whole = ValueType((math.prod(leading) * first, *rest), dtype)
            return self._record(helper(shards.folded, leading), [value], [whole])[0]

        joined = ValueType((math.prod(leading) * aval.shape[0], *aval.shape[1:]), aval.dtype)
        y = self._record(function, list(map(fold, args)), [joined])
        return self._record(helper(shards.unfolded, leading), y, [result])[0]

    def _slice(self, xs: _Value, i: int, aval: Any) -> _Value:
        if not self._regions and isinstance(self.constants.get(xs.number), np.ndarray):
            return self.given(xs.array[i])
        return self._emit(helper(_index), [xs, self.given(np.int32(i))], [self._type_of(aval)])[0]

    def _where_equal(
        self, a: _Value, wanted: int, chosen: list[_Value], others: list[_Value], eqn: JaxprEqn
    ) -> list[_Value]:
        return [
            self._emit(helper(_select, wanted), [a, new, old], [self._type_of(var.aval)])[0]
            for new, old, var in zip(chosen, others, eqn.outvars, strict=True)
        ]

    @property
    def _leading_ndim(self) -> int:
        return sum(len(region.axes) for region in self._regions)

    def _type_of(self, aval: Any) -> ValueType:
        aval = aval.inner_aval if is_ref(aval) else aval
        varying = frozenset().union(*(region.varying(aval) for region in self._regions))
        return ValueType(
            getattr(aval, "shape", ()), getattr(aval, "dtype", jax.dtypes.float0), varying
        )

    def _whole_type(self, inside: ValueType) -> ValueType:
        leading = (n for region in self._regions for n in region.leading_shape(inside.varying))
        return inside._replace(shape=(*leading, *inside.shape))

    def _emit(
        self, function: Function, operands: Sequence[_Value], types: Sequence[ValueType]
    ) -> list[_Value]:
        """Records an operation that each shard runs, if there are shards."""
        for region in reversed(self._regions):
            inputs = [self.types[value.number] for value in operands]
            function = region.for_each_shard(function, inputs, types)
        return self._record(function, operands, list(map(self._whole_type, types)))

    def _record(
        self, function: Function, operands: Sequence[_Value], types: Sequence[ValueType]
    ) -> list[_Value]:
        results = [self._new(t, function.name) for t in types]
        inputs, outputs = (tuple(value.number for value in side) for side in (operands, results))
        recipe = _Recipe(Operation(function, inputs, outputs), operands)
        self.operations.append(recipe.operation)
        for value in results:
            value.recipe = recipe
        return results

    def _new(self, value_type: ValueType, made_by: str | None = None) -> _Value:
        self.types.append(value_type)
        return _Value(len(self.types) - 1, made_by)

    def _decide(self, value: _Value) -> np.ndarray:
        """Computes a value, and all that it needs, an operation at a time."""
        self.made_decisions = True
        waiting = [value]
        while waiting:
            if (recipe := waiting[-1].recipe) is None:
                waiting.pop()
            elif missing := [operand for operand in recipe.inputs if operand.recipe]:
                waiting.append(missing[0])
            else:
                function, _, outputs = recipe.operation
                if recipe.results is None:
                    arrays = [operand.array for operand in recipe.inputs]
                    recipe.results = self._compute(
                        function, arrays, [self.types[n] for n in outputs]
                    )
                    recipe.inputs = ()
                done = waiting.pop()
                done.array, done.recipe = recipe.results[outputs.index(done.number)], None
        return self._devices.on_host(value.array)


_OPENERS: dict[str, Callable[[_Walker, JaxprEqn, list[Any]], list[_Value]]] = {
    "cond": _Walker._cond,
    "while": _Walker._while,
    "scan": _Walker._scan,
    "shard_map": _Walker._shard_map,
}


def _must_open(eqn: JaxprEqn, for_gradient: bool = True) -> bool:
    """Whether it uses a weight, or holds a `while`, through which JAX finds no gradient."""
    name = eqn.primitive.name
    if eqn.primitive in _USES:
        return True
    if name == "while" and for_gradient and any(map(is_float, eqn.outvars)):
        return True
    if name not in (*CALLS, *_OPENERS) or eqn.params.get("branches_platforms"):
        return False
    inner = (e for jaxpr in inner_jaxprs(eqn) for e in open_jaxpr(jaxpr)[0].eqns)
    return any(_must_open(e, for_gradient and name not in CUSTOM_CALLS) for e in inner)


def _index(xs: jax.Array, i: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(with_automatic_axes(xs), with_automatic_axes(i), keepdims=False)


def _stack(*each: jax.Array) -> jax.Array:
    return jnp.stack(list(map(with_automatic_axes, each)))


def _select(wanted: int, a: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    is_chosen = lax.expand_dims(a == wanted, range(a.ndim, chosen.ndim))
    is_chosen, chosen, other = map(with_automatic_axes, (is_chosen, chosen, other))
    return jnp.where(is_chosen, chosen, other)
