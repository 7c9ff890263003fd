"""`Weight`: stands in for a float array while the interpreter follows it through a function."""

from __future__ import annotations

import abc
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jax.tree import static

from jaxquant.formats.format import Format
from jaxquant.formats.mesh import explicit_mesh, shard_count
from jaxquant.formats.rearrange import Selector
from jaxquant.formats.trees import PyTree, Shape
from jaxquant.transform.axes import AxisMap, in_source_order, rearrange
from jaxquant.transform.dot import Dot, Fill

# Computes a product, given the weight whose `multiplier` returned it, and the same `Dot`.
Multiplier = Callable[[Any, Dot], jax.Array]

# Starts the name that marks, for `explain`, a use of a weight that is not a product on a kernel.
MARK = "jaxquant.use"
# Any other use dequantizes the weight. ROUNDED is a product that `low_precision` rounds.
LOOKUP, WRITE, REWRITE, ROUNDED = "<lookup>", "<write>", "<rewrite>", "<rounded>"
ATTEND, UNFUSED = "<attend>", "<unfused>"  # The second is followed by the reason.


class SliceLimits(NamedTuple):
    stack_ndim: int  # The number of leading axes along which slicing each leaf slices the source.
    unsliceable: tuple[int, ...]  # The source's axes that cannot be cut, such as grouped ones.


class Origin(NamedTuple):
    """Says that a source is `stack[index]`, so that a kernel can read it without a copy.

    `index[*leading, k]` has the leading axes of the source, and points into `k` axes of `stack`.
    """

    stack: Any
    index: jax.Array  # type: ignore[assignment]  # It hides `tuple.index`.


@dataclasses.dataclass(frozen=True, eq=False)
class Weight(abc.ABC):
    """A source array, and the transposes, reshapes, casts and gains that are pending on it.

    A gain is a factor, such as the 1/8 of `w / 8`. Subclasses are pytrees that say what the source
    is, in the first five methods, which count its axes from the end. A method that returns None
    cannot do what was asked, and the caller then falls back to `values`.
    """

    source: Any
    axes: AxisMap = static()
    _: dataclasses.KW_ONLY
    casts: tuple[np.dtype, ...] = static(default=())
    # Float32 multipliers. Each is a scalar, or has the source's axes or 1 in their place.
    gains: tuple[jax.Array, ...] = ()
    origin: Origin | None = None
    fill: Fill | None = None
    # The source's axes that the function has indexed, and those of them that it indexed by arrays.
    indexed: frozenset[int] = static(default=frozenset())
    looked_up: frozenset[int] = static(default=frozenset())
    label: str | None = static(default=None)  # Its path, if `explain` is following it.

    @abc.abstractmethod
    def slice_limits(self) -> SliceLimits:
        """Which axes of the source can be cut."""

    @abc.abstractmethod
    def source_values(self, use: str) -> jax.Array:
        """The source as a float array, for the operation named `use`."""

    @abc.abstractmethod
    def select_source(self, source_axis: int, selector: Selector) -> Any:
        """A new source, holding what `selector` takes along this axis."""

    def shard_source(
        self, spec: Sequence[Any], mesh_shape: Mapping[str, int], self_contained: bool
    ) -> tuple[Any, PyTree] | None:
        """An equal source and its leaves' specs, given one entry for each of the source's axes.

        If `self_contained`, each shard must need nothing from the others.
        """
        return None

    def multiplier(self, dot: Dot) -> Multiplier | None:
        """A function that computes this product without `values`. Every product calls this."""
        return None

    @property
    def shape(self) -> Shape:
        return self.axes.shape

    @property
    def has_linear_products(self) -> bool:
        """Whether JAX can transpose its products, which have no `custom_vjp` in that case."""
        return False

    def values(self, use: str) -> jax.Array:
        """The float array that this stands for, for the operation named `use`."""
        values = self.source_values(use)
        if self.fill is not None:
            values = jnp.where(self.fill.missing, self.fill.value.astype(values.dtype), values)
        if self.gains:
            wide = functools.reduce(jnp.multiply, self.gains, values.astype(jnp.float32))
            values = wide if self.casts else wide.astype(values.dtype)
        factors = self.axes.all()
        stored = in_source_order(factors, range(-self.source.ndim, 0))
        values = rearrange(values, stored, factors, self.shape)
        for dtype in self.casts:
            values = values.astype(dtype)
        return self.marked(values, use)

    def marked(self, a: jax.Array, use: str) -> jax.Array:
        """Tells `explain`, if it is looking, that `a` comes from this use of the weight."""
        return a if self.label is None else checkpoint_name(a, MARK + json.dumps([self.label, use]))

    def fake_quantized(self, values: jax.Array, fmt: Format) -> Weight | jax.Array:
        """The value to go on with, after `fake_quantize` has rounded this weight to `values`."""
        return values

    def scaled(self, gain: jax.Array) -> Self | None:
        """This value times a float32 `gain`, which is a scalar or broadcasts against it."""
        if gain.size == 1:
            return dataclasses.replace(self, gains=(*self.gains, gain.reshape(())))
        factors = self.axes.of(axis for axis, size in enumerate(gain.shape) if size > 1)
        varying = self.axes.whole_axes(factors)
        if varying is None or any(f.is_repeat for f in factors) or explicit_mesh((self, gain)):
            return None
        axes = range(-self.source.ndim, 0)
        shape = [self.source.shape[axis] if axis in varying else 1 for axis in axes]
        gain = rearrange(gain, factors, in_source_order(factors, axes), shape)
        return dataclasses.replace(self, gains=(*self.gains, gain))

    def combined(self, others: Sequence[Weight]) -> Self | None:
        """The result of other elementwise arithmetic, among the weights `others` of one shape."""
        return None

    def stacked(self, parts: Sequence[Value], axis: int) -> Self | None:
        """`parts`, of which this is the first, joined along `axis` into one source."""
        return None

    def gathered(self, source_axis: int, gather: Selector) -> Any:
        """The source after `gather` has joined all shards along this axis, if that is possible."""
        return None

    @property
    def has_only_scalar_gains(self) -> bool:
        """If so, its gains also fit a source of another shape."""
        return not any(gain.ndim for gain in self.gains)

    def with_source(self, source: Any) -> Self:
        return dataclasses.replace(self, source=source, origin=None)

    def with_axes(self, axes: AxisMap) -> Self:
        return dataclasses.replace(self, axes=axes)

    def transpose(self, order: Sequence[int]) -> Self:
        return self.with_axes(self.axes.transpose(order))

    def reshape(self, shape: Sequence[int]) -> Self | None:
        axes = self.axes.reshape(shape)
        return None if axes is None else self.with_axes(axes)

    def broadcast(self, shape: Sequence[int], placed: Sequence[int]) -> Self | None:
        """By default a weight can only gain axes of length 1."""
        return self.reshape(shape) if math.prod(shape) == math.prod(self.shape) else None

    def as_indexed(self, axis: int, is_lookup: bool = False) -> Self:
        """Notes that `axis` is about to be indexed, as a stack is."""
        indexed = self.indexed | {factor.axis for factor in self.axes.factors[axis]}
        whole = self.axes.source_axes([axis]) if is_lookup else None
        return dataclasses.replace(
            self, indexed=indexed, looked_up=self.looked_up.union(whole or ())
        )

    def is_selectable(self, axis: int) -> bool:
        factors = self.axes.factors[axis]
        if len(factors) != 1 or factors[0].is_repeat:
            return False
        return factors[0].axis not in self.slice_limits().unsliceable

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

        weight = self.as_indexed(axis) if size == 1 else self
        at = factor.axis + self.source.ndim
        select_part = functools.partial(select_unless_broadcast, axis=at, selector=on_source_axis)
        return dataclasses.replace(
            weight,
            source=weight.select_source(factor.axis, on_source_axis),
            axes=self.axes.resize(factor, size),
            origin=self._select_origin(at, on_source_axis),
            fill=self.fill and self.fill._replace(missing=select_part(self.fill.missing)),
            gains=tuple(select_part(gain) if gain.ndim else gain for gain in self.gains),
        )

    def _select_origin(self, at: int, selector: Selector) -> Origin | None:
        if at < self.slice_limits().stack_ndim:
            stack, index = self.origin_over(at + 1)
            return Origin(stack, selector(index, at))
        if self.origin is None or self.origin.stack.size > self.source.size:
            return None
        # Selecting channels copies them, which costs less in the stack than in its larger lookup.
        stack = self.with_source(self.origin.stack).select_source(at - self.source.ndim, selector)
        return self.origin._replace(stack=stack)

    def origin_over(self, leading: int) -> Origin:
        """Its origin, with an index that covers at least the source's first `leading` axes."""
        stack, index = self.origin or (self.source, jnp.zeros(0, jnp.int32))
        return Origin(stack, extend_index(index, self.source.shape[index.ndim - 1 : leading]))

    def shard(
        self, spec: Sequence[Any], mesh_shape: Mapping[str, int], self_contained: bool = False
    ) -> tuple[Any, PyTree, AxisMap] | None:
        """What `shard_source` gives for sharding this value by `spec`, and a shard's axes."""
        if self.fill is not None or not self.has_only_scalar_gains:
            return None
        entries: list[Any] = [None] * self.source.ndim
        local = self.axes
        for axis, entry in enumerate(spec):
            count = shard_count(entry, mesh_shape)
            if not self.axes.factors[axis]:
                continue
            major = self.axes.factors[axis][0]
            extent = major.size * major.stride
            is_outermost = not major.is_repeat and extent == self.source.shape[major.axis]
            if is_outermost and major.size % count == 0:
                entries[major.axis] = entry
                local = local.resize(major, major.size // count)
            elif count > 1:
                return None
        sharded = self.shard_source(entries, mesh_shape, self_contained)
        return None if sharded is None else (*sharded, local)


@dataclasses.dataclass(frozen=True, eq=False)
class FloatWeight(Weight):
    """A `Weight` whose source is a float array, which can be cut along any axis."""

    source: jax.Array

    def slice_limits(self) -> SliceLimits:
        return SliceLimits(max(0, self.source.ndim - 2), unsliceable=())

    def source_values(self, use: str) -> jax.Array:
        return self.source

    def select_source(self, source_axis: int, selector: Selector) -> jax.Array:
        return selector(self.source, source_axis + self.source.ndim)

    def shard_source(
        self, spec: Sequence[Any], mesh_shape: Mapping[str, int], self_contained: bool
    ) -> tuple[jax.Array, PartitionSpec]:
        return self.source, PartitionSpec(*spec)

    def gathered(self, source_axis: int, gather: Selector) -> jax.Array:
        return gather(self.source, source_axis + self.source.ndim)


# What the interpreter holds for one variable of a jaxpr.
Value: TypeAlias = jax.Array | Weight


def values_of(value: Value, use: str) -> jax.Array:
    return value.values(use) if isinstance(value, Weight) else value


def with_float_operand(dot: Dot) -> Dot:
    """Dequantizes the other operand, if it is a `Weight` too."""
    return dataclasses.replace(dot, operand=values_of(dot.operand, "a product with another weight"))


def has_linear_products(value: Value) -> bool:
    return not isinstance(value, Weight) or value.has_linear_products


def extend_index(index: jax.Array, sizes: Sequence[int]) -> jax.Array:
    """From `[*leading, k]` to `[*leading, *sizes, k + len(sizes)]`, taking all of each new axis."""
    for size in sizes:
        shape = (*index.shape[:-1], size)
        repeated = jnp.broadcast_to(index[..., None, :], (*shape, index.shape[-1]))
        every = lax.broadcasted_iota(np.int32, (*shape, 1), len(shape) - 1)
        index = jnp.concatenate([repeated, every], axis=-1)
    return index


def select_unless_broadcast(arrays: PyTree, axis: int, selector: Selector) -> PyTree:
    """Selects along `axis` of each array, except where that axis is a broadcast, of length 1."""
    return jax.tree.map(lambda a: selector(a, axis) if a.shape[axis] > 1 else a, arrays)


def specs_unless_broadcast(arrays: PyTree, spec: Sequence[Any]) -> PyTree:
    """`spec` for each array, except that its axes of length 1 are not sharded."""

    def fit(a: jax.Array) -> PartitionSpec:
        return PartitionSpec(*(e if n > 1 else None for e, n in zip(spec, a.shape, strict=False)))

    return jax.tree.map(fit, arrays)
