"""Finds which arrays a function multiplies by, and along which axes.

It runs the interpreter that `quantized` runs, on shapes alone, so the two cannot disagree.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import PartitionSpec

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.rearrange import Selector
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.tracing import Traced
from jaxquant.transform.weight import Weight, static


class Use(NamedTuple):
    """The arguments of `quantize` that suit one product."""

    axis: tuple[int, ...]
    batch_dims: int


def find_uses(traced: Traced, candidates: Sequence[int]) -> dict[int, Use]:
    """The commonest use of each candidate operand of `traced` that feeds a product."""
    logs = {i: _Log(traced.arrays[i].shape) for i in candidates}

    def follow(arrays: list[Any]) -> None:
        operands = [
            _Probe(a, AxisMap.identity(a.shape), (), logs[i]) if i in logs else dequantize(a)
            for i, a in enumerate(arrays)
        ]
        evaluate(traced.jaxpr, operands)

    jax.eval_shape(follow, traced.arrays)
    return {i: log.uses.most_common(1)[0][0] for i, log in logs.items() if log.uses}


class _Log:
    """The uses of one array. It is hashed by identity, so no cached trace can hide a use."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.uses: collections.Counter[Use] = collections.Counter()

    def add(self, contracted: frozenset[int], stacked: frozenset[int]) -> None:
        ndim = len(self.shape)
        axis = tuple(sorted(a + ndim for a in contracted))
        leading = itertools.takewhile(
            lambda a: a - ndim in stacked or self.shape[a] == 1, range(axis[0])
        )
        self.uses[Use(axis, len(list(leading)))] += 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Probe(Weight):
    """A float array that reports the products in which it takes part."""

    source: jax.Array
    log: _Log = static()
    stacked: frozenset[int] = static(default=frozenset())

    def source_values(self) -> jax.Array:
        return self.source

    def can_select(self, source_axis: int) -> bool:
        return True

    def select_source(self, source_axis: int, selector: Selector) -> jax.Array:
        return selector(self.source, source_axis + self.source.ndim)

    def is_stacked(self) -> bool:
        return True

    def source_specs(self, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> PartitionSpec:
        return PartitionSpec(*spec)

    def indexed(self, axis: int) -> Self:
        axes = {factor.axis for factor in self.axes.factors[axis]}
        return dataclasses.replace(self, stacked=self.stacked | axes)

    def note_product(self, dimensions: Any, inputs: Callable[[], jax.Array]) -> None:
        (_, contracted), (_, batch) = dimensions
        sources = frozenset(factor.axis for factor in self.axes.of(contracted))
        if sources:
            self.log.add(sources, self.stacked | {factor.axis for factor in self.axes.of(batch)})
