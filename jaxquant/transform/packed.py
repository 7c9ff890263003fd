"""`PackedWeight`: a `Weight` whose source is a `QArray`, and whose products run on the kernels."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.qarray import QArray, kept_axes, stack_ndim
from jaxquant.formats.rearrange import Selector, select, with_plain_scales
from jaxquant.formats.sharding import leaf_specs, mesh_axes
from jaxquant.kernels.interface import Epilogue
from jaxquant.ops.contraction import Contraction, plan
from jaxquant.ops.options import Options
from jaxquant.ops.product import quantized_product
from jaxquant.transform.axes import in_source_order, rearrange
from jaxquant.transform.weight import Multiplier, Weight, static


class _Row(NamedTuple):
    """An axis of the other operand that the product keeps."""

    axis: int
    size: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeight(Weight):
    source: QArray
    options: Options = static()

    def source_values(self) -> jax.Array:
        return dequantize(self.source)

    def can_select(self, source_axis: int) -> bool:
        return source_axis + self.source.ndim in kept_axes(self.source)

    def select_source(self, source_axis: int, selector: Selector) -> QArray:
        return select(self.source, source_axis + self.source.ndim, selector)

    def is_stacked(self) -> bool:
        return stack_ndim(self.source) > 0

    def source_specs(self, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> QArray | None:
        return leaf_specs(self.source, spec, mesh_shape)

    def separable(self, spec: Sequence[Any]) -> Self:
        cut = self.axes.of(axis for axis, entry in enumerate(spec) if mesh_axes(entry))
        within_matrix = any(f.axis + self.source.ndim >= stack_ndim(self.source) for f in cut)
        return self.with_source(with_plain_scales(self.source)) if within_matrix else self

    def multiplier(self, contracted: Sequence[int], batch: Sequence[int]) -> Multiplier | None:
        inner, shared = self.axes.source_axes(contracted), self.axes.source_axes(batch)
        if inner is None or shared is None:
            return None
        q = self.source
        contraction = plan(q, [a + q.ndim for a in inner], [a + q.ndim for a in shared])
        return None if contraction is None else functools.partial(_dot_general, contraction)


def _dot_general(
    contraction: Contraction,
    weight: PackedWeight,
    x: jax.Array,
    dimensions: Any,
    weight_first: bool,
    dtype: np.dtype,
) -> jax.Array:
    (x_contracted, contracted), (x_batch, batch) = dimensions
    q, axes = weight.source, weight.axes
    stored_batch, inner, outer = (
        in_source_order(axes.all(), [axis - q.ndim for axis in part])
        for part in (contraction.batch, contraction.inner, contraction.outer)
    )

    # Only the activations are rearranged, into the order in which the weight is stored.
    paired = dict(zip((*x_contracted, *x_batch), (*contracted, *batch), strict=True))
    rows = [_Row(axis, size) for axis, size in enumerate(x.shape) if axis not in paired]
    given = [
        piece
        for axis, size in enumerate(x.shape)
        for piece in (axes.factors[paired[axis]] if axis in paired else [_Row(axis, size)])
    ]
    row_shape = [row.size for row in rows]
    shape = [*(q.shape[a] for a in contraction.batch), *row_shape, math.prod(f.size for f in inner)]
    x = rearrange(x, given, [*stored_batch, *rows, *inner], shape)
    y = quantized_product(x, q, contraction, weight.options, Epilogue(dtype))

    free = [axis for axis in range(len(weight.shape)) if axis not in paired.values()]
    sides: list[tuple[Any, list[int]]] = [
        (rows, row_shape),
        (axes.of(free), [weight.shape[axis] for axis in free]),
    ]
    (first, first_shape), (second, second_shape) = sides[::-1] if weight_first else sides
    shape = [*(weight.shape[axis] for axis in batch), *first_shape, *second_shape]
    return rearrange(y, [*stored_batch, *rows, *outer], [*axes.of(batch), *first, *second], shape)
