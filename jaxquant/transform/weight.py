"""`Weight`: stands in for a float array while the interpreter follows it through a function."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant.formats.rearrange import Selector
from jaxquant.formats.sharding import shard_count
from jaxquant.transform.axes import AxisMap, in_source_order, rearrange

# (weight, x, dimensions, weight_first): a float32 `dot_general`, with the axes of `x` named first.
Multiplier = Callable[..., jax.Array]


def static(**kwargs: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclasses.dataclass(frozen=True, eq=False)
class Weight(abc.ABC):
    """A source array, and the transposes, reshapes and casts that are pending on it.

    Subclasses are pytrees that say what the source is. Their methods count its axes from the end.
    A method that returns None cannot do what was asked, and the caller then uses `values`.
    """

    source: Any
    axes: AxisMap = static()
    casts: tuple[np.dtype, ...] = static()

    @abc.abstractmethod
    def source_values(self) -> jax.Array:
        """The source, as a float array."""

    @abc.abstractmethod
    def can_select(self, source_axis: int) -> bool:
        """Whether `select_source` works along this axis."""

    @abc.abstractmethod
    def select_source(self, source_axis: int, selector: Selector) -> Any:
        """A new source, holding what `selector` takes along this axis."""

    @abc.abstractmethod
    def is_stacked(self) -> bool:
        """Whether slicing the first axis of every leaf slices the source."""

    @abc.abstractmethod
    def source_specs(self, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> Any:
        """A `PartitionSpec` for each leaf, given one entry for each axis of the source."""

    def multiplier(self, contracted: Sequence[int], batch: Sequence[int]) -> Multiplier | None:
        """What computes a product over these axes without `values`."""
        return None

    def note_product(self, dimensions: Any, inputs: Callable[[], jax.Array]) -> None:
        """Is told of each product or convolution, as a `dot_general` of `inputs()` and this."""
        return None

    def indexed(self, axis: int) -> Self:
        """Is told that `axis` is about to be indexed, as a stack is."""
        return self

    def taken_from(self, whole: Self, source_axis: int, selector: Selector) -> Self:
        """Is told that its source is what `selector` takes along this axis of `whole`'s."""
        return self

    def separable(self, spec: Sequence[Any]) -> Self:
        """An equal weight whose shards under `spec` need nothing from each other."""
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.axes.shape

    def values(self) -> jax.Array:
        """The float array that this stands for."""
        factors = self.axes.all()
        stored = in_source_order(factors, range(-self.source.ndim, 0))
        values = rearrange(self.source_values(), stored, factors, self.shape)
        for dtype in self.casts:
            values = values.astype(dtype)
        return values

    def with_source(self, source: Any) -> Self:
        return dataclasses.replace(self, source=source)

    def with_axes(self, axes: AxisMap) -> Self:
        return dataclasses.replace(self, axes=axes)

    def transpose(self, order: Sequence[int]) -> Self:
        return self.with_axes(self.axes.transpose(order))

    def reshape(self, shape: Sequence[int]) -> Self | None:
        axes = self.axes.reshape(shape)
        return None if axes is None else self.with_axes(axes)

    def is_selectable(self, axis: int) -> bool:
        factors = self.axes.factors[axis]
        return len(factors) == 1 and self.can_select(factors[0].axis)

    def select(self, axis: int, selector: Selector, size: int) -> Self | None:
        """Keeps the `size` positions of `axis` that `selector` takes."""
        if not size or not self.is_selectable(axis):
            return None
        (factor,) = self.axes.factors[axis]

        def on_source_axis(a: jax.Array, at: int) -> jax.Array:
            if a.shape[at] == factor.size:
                return selector(a, at)
            a = a.reshape(*a.shape[:at], -1, factor.size, factor.stride, *a.shape[at + 1 :])
            return lax.collapse(selector(a, at + 1), at, at + 3)

        weight = self.indexed(axis) if size == 1 else self
        source = weight.select_source(factor.axis, on_source_axis)
        part = weight.with_source(source).with_axes(self.axes.resize(factor, size))
        return part.taken_from(weight, factor.axis, on_source_axis) if size == 1 else part

    def shard(
        self, spec: Sequence[Any], mesh_shape: Mapping[str, int]
    ) -> tuple[Any, AxisMap] | None:
        """The specs of the source's leaves that shard this value by `spec`, and a shard's axes."""
        entries: list[Any] = [None] * self.source.ndim
        local = self.axes
        for axis, entry in enumerate(spec):
            count = shard_count(entry, mesh_shape)
            if not self.axes.factors[axis]:
                continue
            major = self.axes.factors[axis][0]
            leads = major.size * major.stride == self.source.shape[major.axis]
            if leads and major.size % count == 0:
                entries[major.axis] = entry
                local = local.resize(major, major.size // count)
            elif count > 1:
                return None
        specs = self.source_specs(entries, mesh_shape)
        return None if specs is None else (specs, local)


def values_of(value: Any) -> Any:
    return value.values() if isinstance(value, Weight) else value


def select_unless_broadcast(arrays: Any, axis: int, selector: Selector) -> Any:
    """Selects from each array, but those whose `axis` is 1 because they are the same along it."""
    return jax.tree.map(lambda a: selector(a, axis) if a.shape[axis] > 1 else a, arrays)


def specs_unless_broadcast(arrays: Any, spec: Sequence[Any]) -> Any:
    def fit(a: jax.Array) -> PartitionSpec:
        return PartitionSpec(*(e if n > 1 else None for e, n in zip(spec, a.shape, strict=False)))

    return jax.tree.map(fit, arrays)
