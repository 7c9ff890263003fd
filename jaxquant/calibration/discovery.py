"""Finds which arrays a function multiplies by, and along which axes.

It runs the interpreter that `quantized` runs, on shapes alone, so the two cannot disagree.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.extend.core import JaxprEqn
from jax.tree import static

from jaxquant.calibration.lora_factors import declared_factors, factors_in_use
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.trees import PyTree
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.dot import Dot
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.jaxprs import PRODUCTS, Tags, propagate, union
from jaxquant.transform.tracing import Traced, array_paths, is_array, is_in_params
from jaxquant.transform.weight import LOOKUP, FloatWeight, Weight

_INPUT = "input"  # Tags whatever depends on an argument other than the parameters.


class Use(NamedTuple):
    """The arguments of `quantize` that suit one product."""

    axis: tuple[int, ...]
    batch_dims: int


def why_not_a_weight(leaf: Any) -> str | None:
    """What rules this leaf out, whatever function uses it; None if nothing does."""
    if not is_array(leaf):
        return "not an array"
    if jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True) not in FLOAT_DTYPES:
        return "not float32, bfloat16 or float16"
    if len(leaf.shape) < 2:
        return "fewer than two axes"
    return None if leaf.size else "empty"


def possible_weights(traced: Traced, params: PyTree) -> list[int]:
    """The indices of the operands that may be weights. Those of `params` come first."""
    paths, declared = array_paths(params), declared_factors(params)
    matrices = [i for i in range(len(paths)) if why_not_a_weight(traced.arrays[i]) is None]
    factors = factors_in_use(traced, matrices)
    return [i for i in matrices if i not in factors and paths[i] not in declared]


def find_uses(
    traced: Traced, candidates: Mapping[int, Hashable]
) -> tuple[dict[int, Use], dict[int, Use]]:
    """The commonest use of each candidate operand of `traced` that feeds a product.

    Also returns, for those that feed none but have rows looked up, the use that suits a lookup.
    Candidates that are mapped to equal values are one array, so their uses count together.
    """
    meet_inputs = {candidates.get(i) for i in _leaves_that_meet_inputs(traced)}
    by_array = {
        array: _UseLog(traced.arrays[i].shape, array in meet_inputs)
        for i, array in candidates.items()
    }
    logs = {i: by_array[array] for i, array in candidates.items()}

    def follow(arrays: list[Any]) -> None:
        operands = [
            _UseRecordingWeight(a, AxisMap.identity(a.shape), (logs[i],))
            if i in logs
            else dequantize(a)
            for i, a in enumerate(arrays)
        ]
        evaluate(traced.jaxpr, operands)

    jax.eval_shape(follow, traced.arrays)
    products = {i: log.uses.most_common(1)[0][0] for i, log in logs.items() if log.uses}
    tables = {i: log.lookup for i, log in logs.items() if log.lookup and not log.uses}
    return products, tables


def _leaves_that_meet_inputs(traced: Traced) -> set[int]:
    """The leaves that go into a product's operand that depends on no input, while the other does.

    That tells `x @ (w * mask)`, where `w` is a weight, from `(x + positions) @ w`.
    """
    found: set[int] = set()

    def step(eqn: JaxprEqn, operands: list[Tags]) -> Tags:
        is_product = eqn.primitive.name in PRODUCTS
        for own, other in itertools.permutations(operands[:2]) if is_product else ():
            if _INPUT in other and _INPUT not in own:
                found.update(own)
        tags = union(operands)
        if _INPUT in tags:
            return frozenset([_INPUT])
        return frozenset() if is_product else tags

    inputs = [
        frozenset([i if is_in_params(path) else _INPUT]) for i, path in enumerate(traced.paths)
    ]
    propagate(traced.jaxpr, inputs, step)
    return found


class _UseLog:
    """The uses of one array. It is hashed by identity, so no cached trace can hide a use."""

    def __init__(self, shape: tuple[int, ...], meets_inputs: bool) -> None:
        self.shape, self.meets_inputs = shape, meets_inputs
        self.uses: collections.Counter[Use] = collections.Counter()
        self.lookup: Use | None = None

    def add(self, contracted: frozenset[int], stacked: frozenset[int]) -> None:
        ndim = len(self.shape)
        axis = tuple(sorted(a + ndim for a in contracted))
        leading = itertools.takewhile(
            lambda a: a - ndim in stacked or self.shape[a] == 1, range(axis[0])
        )
        self.uses[Use(axis, len(list(leading)))] += 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _UseRecordingWeight(FloatWeight):
    """A float array that reports the products in which it takes part."""

    logs: tuple[_UseLog, ...] = static()  # Of the leaves that it is made of, which have one shape.
    is_computed: bool = static(default=False)

    def source_values(self, use: str) -> jax.Array:
        ndim = len(self.logs[0].shape)
        row = tuple(axis for axis in range(ndim) if axis - ndim not in self.indexed)
        for log in self.logs if use == LOOKUP and row else ():
            log.lookup = Use(row, batch_dims=0)
        return self.source

    def scaled(self, gain: jax.Array) -> Self:
        return dataclasses.replace(self, is_computed=True)

    def combined(self, others: Sequence[Weight]) -> Self | None:
        if not self.logs[0].meets_inputs:
            return None
        logs = list(self.logs)
        for other in others:
            if isinstance(other, _UseRecordingWeight) and other.axes == self.axes:
                logs += [log for log in other.logs if log.shape == logs[0].shape]
        return dataclasses.replace(self, logs=tuple(dict.fromkeys(logs)), is_computed=True)

    def multiplier(self, dot: Dot) -> None:
        contracted = frozenset(factor.axis for factor in dot.contracted)
        for log in self.logs if contracted else ():
            # Learned queries that are normalized and then projected, say, are an activation.
            if not (self.is_computed and isinstance(dot.operand, Weight)) or log.meets_inputs:
                log.add(contracted, self.indexed | {factor.axis for factor in dot.batch})
