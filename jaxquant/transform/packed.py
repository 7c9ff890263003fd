"""`PackedWeight`: a `Weight` whose source is a `QArray`, and whose products run on the kernels."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.qarray import QArray, kept_axes, stack_ndim
from jaxquant.formats.rearrange import Selector, select, with_plain_scales
from jaxquant.formats.sharding import leaf_specs, mesh_axes
from jaxquant.kernels.interface import Epilogue
from jaxquant.ops.contraction import Contraction, plan
from jaxquant.ops.in_stack import Origin, can_use_origin, product_of_slice
from jaxquant.ops.options import Options
from jaxquant.ops.product import quantized_product
from jaxquant.transform.axes import arrange_inputs, in_source_order, rearrange
from jaxquant.transform.weight import Multiplier, Weight, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeight(Weight):
    source: QArray
    options: Options = static()
    origin: Origin | None = None

    @property
    def quantized_source(self) -> QArray | None:
        return self.source

    def with_source(self, source: Any) -> Self:
        return dataclasses.replace(self, source=source, origin=None)

    def taken_from(self, whole: Self, source_axis: int, selector: Selector) -> Self:
        stack, axis = whole.quantized_source, source_axis + whole.source.ndim
        if stack is None or not can_use_origin(stack, self.options):
            return self
        sizes = stack.shape[: stack_ndim(stack)]
        if axis >= len(sizes) or math.prod(sizes[:axis]) > 1:
            return self
        starts = selector(math.prod(sizes[axis + 1 :]) * jnp.arange(sizes[axis]), 0)
        if starts.size > 1:  # Those may not be neighbours.
            return self
        stack, first = whole.origin or (stack, 0)
        return dataclasses.replace(self, origin=Origin(stack, first + starts.reshape(())))

    def source_values(self) -> jax.Array:
        return dequantize(self.source)

    def can_select(self, source_axis: int) -> bool:
        return source_axis + self.source.ndim in kept_axes(self.source)

    def select_source(self, source_axis: int, selector: Selector) -> Any:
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
        ndim = self.source.ndim
        contraction = self.plan([a + ndim for a in inner], [a + ndim for a in shared])
        return None if contraction is None else functools.partial(_dot_general, contraction)

    def plan(self, contracted: Sequence[int], batch: Sequence[int]) -> Contraction | None:
        return plan(self.source, contracted, batch)

    def product(self, x: jax.Array, contraction: Contraction, dtype: np.dtype) -> jax.Array:
        """From `x[*batch, *rows, inner]` to `[*batch, *rows, outer]`."""
        how = contraction, self.options, Epilogue(dtype)
        if self.origin is None:
            return quantized_product(x, self.source, *how)
        return product_of_slice(x, self.source, self.origin, *how)


def _dot_general(
    contraction: Contraction,
    weight: PackedWeight,
    x: jax.Array,
    dimensions: Any,
    weight_first: bool,
    dtype: np.dtype,
) -> jax.Array:
    (_, contracted), (_, batch) = dimensions
    axes = weight.axes
    stored_batch, inner, outer = (
        [axis - weight.source.ndim for axis in part]
        for part in (contraction.batch, contraction.inner, contraction.outer)
    )
    # Only the activations are rearranged, into the order in which the weight is stored.
    x, rows = arrange_inputs(x, dimensions, axes, stored_batch, inner)
    y = weight.product(x, contraction, dtype)

    free = [axis for axis in range(len(weight.shape)) if axis not in (*contracted, *batch)]
    sides: list[tuple[Any, list[int]]] = [
        (rows, [row.size for row in rows]),
        (axes.of(free), [weight.shape[axis] for axis in free]),
    ]
    (first, first_shape), (second, second_shape) = sides[::-1] if weight_first else sides
    shape = [*(weight.shape[axis] for axis in batch), *first_shape, *second_shape]
    leading, trailing = (in_source_order(axes.all(), part) for part in (stored_batch, outer))
    return rearrange(y, [*leading, *rows, *trailing], [*axes.of(batch), *first, *second], shape)
