"""Finds which arrays a function multiplies by, and along which axes.

It runs the interpreter that `quantized` runs, on shapes alone, so the two cannot disagree.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxquant.formats.dequantize import dequantize
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.dot import Dot
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.tracing import Traced
from jaxquant.transform.weight import LOOKUP, FloatWeight, static


class Use(NamedTuple):
    """The arguments of `quantize` that suit one product."""

    axis: tuple[int, ...]
    batch_dims: int


def find_uses(traced: Traced, candidates: Sequence[int]) -> tuple[dict[int, Use], dict[int, Use]]:
    """The commonest use of each candidate operand of `traced` that feeds a product.

    Also returns, for those that feed none but have rows looked up, the use that suits a lookup.
    """
    logs = {i: _Log(traced.arrays[i].shape) for i in candidates}

    def follow(arrays: list[Any]) -> None:
        operands = [
            _Probe(a, AxisMap.identity(a.shape), logs[i]) if i in logs else dequantize(a)
            for i, a in enumerate(arrays)
        ]
        evaluate(traced.jaxpr, operands)

    jax.eval_shape(follow, traced.arrays)
    products = {i: log.uses.most_common(1)[0][0] for i, log in logs.items() if log.uses}
    tables = {i: log.lookup for i, log in logs.items() if log.lookup and not log.uses}
    return products, tables


class _Log:
    """The uses of one array. It is hashed by identity, so no cached trace can hide a use."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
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
class _Probe(FloatWeight):
    """A float array that reports the products in which it takes part."""

    log: _Log = static()

    def source_values(self, use: str) -> jax.Array:
        ndim = len(self.log.shape)
        row = tuple(axis for axis in range(ndim) if axis - ndim not in self.indexed)
        if use == LOOKUP and row:
            self.log.lookup = Use(row, batch_dims=0)
        return self.source

    def multiplier(self, dot: Dot) -> None:
        if dot.contracted:
            contracted = frozenset(factor.axis for factor in dot.contracted)
            self.log.add(contracted, self.indexed | {factor.axis for factor in dot.batch})
