"""`TrainedWeight`: a `Weight` whose source is a float array, and whose products run in 8 bits."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant.formats.format import Format
from jaxquant.formats.rearrange import Selector
from jaxquant.kernels.window import Window
from jaxquant.ops import eight_bit
from jaxquant.ops.spec import Contraction
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.dot import Dot
from jaxquant.transform.packed import from_end
from jaxquant.transform.weight import ROUNDED, Multiplier, Structure, Weight, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainedWeight(Weight):
    source: jax.Array
    recipe: eight_bit.Recipe = static()

    def structure(self) -> Structure:
        return Structure(max(0, self.source.ndim - 2), whole=())

    def source_values(self, use: str) -> jax.Array:
        return self.source

    def select_source(self, source_axis: int, selector: Selector) -> jax.Array:
        return selector(self.source, source_axis + self.source.ndim)

    def shard_source(
        self, spec: Sequence[Any], mesh_shape: Mapping[str, int], alone: bool
    ) -> tuple[jax.Array, PartitionSpec]:
        return self.source, PartitionSpec(*spec)

    def multiplier(self, dot: Dot) -> Multiplier | None:
        if dot.inner_axes is None or dot.batch_axes is None or not dot.contracted:
            return None
        if 0 in dot.shape:
            return None
        ndim = self.source.ndim
        batch, inner = (sorted(a + ndim for a in axes) for axes in (dot.batch_axes, dot.inner_axes))
        outer = [axis for axis in range(ndim) if axis not in (*batch, *inner)]
        contraction = Contraction(tuple(batch), tuple(inner), tuple(outer), transposed=False)
        return functools.partial(_multiply, contraction)

    def fake_quantized(self, values: jax.Array, fmt: Format) -> Weight:
        recipe = dataclasses.replace(self.recipe, format=fmt)
        return TrainedWeight(values, AxisMap.identity(values.shape), recipe, label=self.label)


def _multiply(contraction: Contraction, weight: TrainedWeight, dot: Dot) -> jax.Array:
    axes = from_end(contraction, weight.source.ndim)
    is_transposed = max(contraction.inner) < max(contraction.outer, default=0)
    recipe = dataclasses.replace(weight.recipe, label=weight.label, is_transposed=is_transposed)

    def kernel(x: jax.Array, window: Window | None) -> jax.Array:
        w, bounds = _as_matrices(weight.source, contraction), None
        for dtype in weight.casts:  # Its gradient is rounded as in the float function.
            w = w.astype(dtype)
        if dot.bounds is not None:
            w, bounds = w.reshape(-1, *w.shape[-2:]), dot.bounds_of(axes[0])
            bounds = (bounds * math.prod(x.shape[1:-1])).astype(np.int32)
        rows = lax.collapse(x, w.ndim - 2 if bounds is None else 0, -1)
        y = eight_bit.multiply(rows, w, bounds, recipe)
        return weight.marked(y.reshape(*x.shape[:-1], -1), ROUNDED)

    return dot.compute(kernel, *axes)


def _as_matrices(w: jax.Array, contraction: Contraction) -> jax.Array:
    """As `[*batch, outer, inner]`."""
    batch, outer, inner = contraction.batch, contraction.outer, contraction.inner
    sizes = (math.prod(w.shape[axis] for axis in axes) for axes in (outer, inner))
    return w.transpose(*batch, *outer, *inner).reshape(*(w.shape[a] for a in batch), *sizes)
