"""A weight plus a low-rank update, which products apply without forming the sum."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.qarray import QArray, is_qarray
from jaxquant.formats.rearrange import Selector
from jaxquant.formats.sharding import explicit_mesh, float_type, with_result_sharding
from jaxquant.ops.contraction import Contraction
from jaxquant.transform.packed import PackedWeight
from jaxquant.transform.weight import select_unless_broadcast, specs_unless_broadcast


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """Stands for `base + (a * b).sum(-1)`. Use it through `quantized`.

    Before their last axis, the rank, `a` and `b` have the axes of `base`, or 1 in their place.
    """

    base: QArray | jax.Array
    a: jax.Array
    b: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def size(self) -> int:
        return self.base.size


@jax.jit
def merged(w: Adapted) -> jax.Array:
    def add(w: Adapted) -> jax.Array:
        axes = list(range(w.ndim + 1))
        update = jnp.einsum(w.a, axes, w.b, axes, axes[:-1])
        return (dequantize(w.base).astype(update.dtype) + update).astype(w.base.dtype)

    if explicit_mesh(w):
        return with_result_sharding(add, float_type(w.base).sharding, w)
    return add(w)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedWeight(PackedWeight):
    source: Any  # An `Adapted`.

    @property
    def quantized_source(self) -> QArray | None:
        return self.source.base if is_qarray(self.source.base) else None

    @property
    def _packed(self) -> PackedWeight | None:
        """The base alone, if it is quantized."""
        if (base := self.quantized_source) is None:
            return None
        return PackedWeight(base, self.axes, (), self.options, self.origin)

    @property
    def _factors(self) -> tuple[jax.Array, jax.Array]:
        return self.source.a, self.source.b

    def source_values(self) -> jax.Array:
        return merged(self.source)

    def can_select(self, source_axis: int) -> bool:
        return not self._packed or self._packed.can_select(source_axis)

    def select_source(self, source_axis: int, selector: Selector) -> Adapted:
        axis, packed = source_axis + self.source.ndim, self._packed
        base = (
            packed.select_source(source_axis, selector)
            if packed
            else selector(self.source.base, axis)
        )
        return Adapted(base, *select_unless_broadcast(self._factors, axis, selector))

    def is_stacked(self) -> bool:
        has_own_factors = all(len(factor) == self.source.shape[0] for factor in self._factors)
        return has_own_factors and (not self._packed or self._packed.is_stacked())

    def source_specs(self, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> Any:
        base: Any = (
            self._packed.source_specs(spec, mesh_shape) if self._packed else PartitionSpec(*spec)
        )
        return None if base is None else Adapted(base, *specs_unless_broadcast(self._factors, spec))

    def separable(self, spec: Sequence[Any]) -> Self:
        if not self._packed:
            return self
        return self.with_source(Adapted(self._packed.separable(spec).source, *self._factors))

    def plan(self, contracted: Sequence[int], batch: Sequence[int]) -> Contraction | None:
        if self._packed:
            return self._packed.plan(contracted, batch)
        outer = tuple(a for a in range(self.source.ndim) if a not in (*contracted, *batch))
        return Contraction(tuple(sorted(batch)), tuple(sorted(contracted)), outer, False)

    def product(self, x: jax.Array, contraction: Contraction, dtype: np.dtype) -> jax.Array:
        shape, batch, inner = self.source.shape, contraction.batch, contraction.inner
        axes = list(range(len(shape) + 1))  # The last is the rank.
        leading = [*batch, *range(len(axes), len(axes) + x.ndim - len(batch) - 1)]
        given = x.reshape(*x.shape[:-1], *(shape[axis] for axis in inner)), [*leading, *inner]

        def times(*operands: Any, **options: Any) -> jax.Array:
            result = [*leading, *contraction.outer]
            y = jnp.einsum(*given, *operands, result, preferred_element_type=jnp.float32, **options)
            return y.reshape(*x.shape[:-1], math.prod(shape[axis] for axis in contraction.outer))

        if self._packed:
            y = self._packed.product(x, contraction, np.dtype(np.float32))
        else:
            y = times(self.source.base.astype(x.dtype), axes[:-1])
        # The factor that has the contracted axes goes first, so that the two are never multiplied.
        first, second = sorted(self._factors, key=lambda f: -math.prod(f.shape[i] for i in inner))
        return (y + times(first, axes, second, axes, optimize=[(0, 1), (0, 1)])).astype(dtype)
