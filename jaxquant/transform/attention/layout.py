"""Turns a `Pattern` and its operands into the arrays and strides that the kernel takes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.basis import basis_of, from_stored, to_stored
from jaxquant.formats.format import has_byte_scales
from jaxquant.formats.qarray import QArray, kept_axes
from jaxquant.formats.rows import why_rows_share
from jaxquant.kernels import attention
from jaxquant.kernels.attention import MOST_AXES, Kind, PackedCache, Sizes, Strided, Strides
from jaxquant.kernels.native import group_refusal
from jaxquant.native.library import Unit
from jaxquant.transform.attention.expressions import Constant, Expression, Iota, Operation, View
from jaxquant.transform.attention.pattern import Cache, Pattern, Step, UnknownPatternError
from jaxquant.transform.axes import AxisMap, Factor, in_source_order, rearrange
from jaxquant.transform.packed import PackedWeight
from jaxquant.transform.weight import Weight


class _Stored(NamedTuple):
    """The keys or the values, where the kernel reads them."""

    value: Any  # An array or a `PackedWeight`.
    order: tuple[Factor, ...]  # As it lies in memory. A packed one's has no depth.


class Layout:
    """Making one raises `UnknownPatternError` if the kernel cannot read the operands.

    It cuts the axes of the scores into pieces, so that each operand has all of a piece or none.
    """

    def __init__(self, pattern: Pattern, operands: Sequence[Any] | None = None) -> None:
        """Without `operands`, they are taken to be floats."""
        self._pattern, self._operands = pattern, operands
        self._caches = [self._stored(cache) for cache in (pattern.keys, pattern.values)]
        steps = [
            own for step in pattern.steps for own in (step.operand, step.fill, step.of_keys) if own
        ]
        for view in _views([pattern.queries, *steps]):
            if operands and isinstance(operands[view.place], Weight):
                raise UnknownPatternError("it is not the keys or the values")
        of_heads = [factor for cache in self._caches for factor in cache.order]
        of_heads += [f for step in pattern.steps if step.of_keys for f in step.of_keys.factors]
        others = [f for own in (pattern.queries, *steps) for f in own.factors]
        self._pieces = _pieces(pattern, [*of_heads, *others])
        self._heads = [p for p in self._pieces if p in self._split(of_heads)]
        # Rows at one position then lie together, so a tile of them has more keys that it can skip.
        rows = (p for p in self._pieces if p not in self._heads)
        self._rows = sorted(rows, key=lambda piece: -piece.size)

    @property
    def rows(self) -> int:
        """Of each head."""
        return math.prod(piece.size for piece in self._rows)

    def attend(self, unit: Unit) -> jax.Array:
        pattern, (keys, values) = self._pattern, self._caches
        key_depth, value_depth = pattern.keys.depth, pattern.values.depth
        queries, order = self._array(pattern.queries), self._split(pattern.queries.factors)
        rows = [piece for piece in order if piece != key_depth]
        if (signs := _rotation_of(keys.value)) is not None:
            queries = rearrange(queries, order, [*rows, key_depth], (-1, key_depth.size))
            queries, order = to_stored(queries, signs), [*rows, key_depth]
        # The result is usually brought back to the order of the queries, which then moves nothing.
        result = [*(piece for piece in self._pieces if piece not in rows), *rows, value_depth]
        steps, scale = list(pattern.steps), jnp.float32(1)
        while steps and steps[0].kind == Kind.MULTIPLY and not _factors_of(steps[0]):
            scale *= self._scalar(steps.pop(0).operand)
        y = attention.attend(
            Sizes(
                tuple(piece.size for piece in self._heads),
                tuple(piece.size for piece in self._rows),
                pattern.key.size,
                key_depth.size,
                value_depth.size,
            ),
            Strided(queries, self._strides(order, key_depth)),
            [self._cache(keys, key_depth), self._cache(values, value_depth)],
            scale,
            list(map(self._step, steps)),
            self._strides(result, value_depth),
            unit,
        )
        if (signs := _rotation_of(values.value)) is not None:
            y = from_stored(y.reshape(-1, value_depth.size), signs)
        wanted = self._split(pattern.result.all())
        return rearrange(y.astype(pattern.dtype), result, wanted, pattern.result.shape)

    def _array(self, view: View) -> Any:
        return self._operands and self._operands[view.place]

    def _stored(self, cache: Cache) -> _Stored:
        operand, source = self._array(cache.operand), self._array(cache.source)
        if isinstance(operand, Weight):
            return _packed(operand, cache.operand.axes, self._pattern.key, cache.depth)
        if isinstance(source, Weight):
            return _Stored(operand, cache.operand.factors)
        return _Stored(source, cache.source.factors)

    def _split(self, factors: Iterable[Factor]) -> list[Factor]:
        """With each factor of a leading axis replaced by its pieces."""

        def pieces_of(factor: Factor) -> list[Factor]:
            own = [p for p in self._pieces if p.axis == factor.axis]
            return [p for p in own if factor.stride <= p.stride < factor.stride * factor.size] or [
                factor
            ]

        return [piece for factor in factors for piece in pieces_of(factor)]

    def _strides(self, order: Iterable[Factor], depth: Factor | None = None) -> Strides:
        strides, stride = {}, 1
        for piece in reversed(self._split(order)):
            strides[piece], stride = stride, stride * piece.size
        axes = (*self._heads, *self._rows, self._pattern.key, depth)
        return tuple(strides.get(axis, 0) if axis else 0 for axis in axes)

    def _cache(self, stored: _Stored, depth: Factor) -> Strided | PackedCache:
        key, order = self._pattern.key, self._split(stored.order)
        if not isinstance(stored.value, Weight):
            if order[-1] in (key, depth):
                return Strided(stored.value, self._strides(order, depth))
            last = [*(piece for piece in order if piece != depth), depth]
            return Strided(rearrange(stored.value, order, last, [-1]), self._strides(last, depth))
        matrices = [piece for piece in order if piece != key]
        interleaved = math.prod(piece.size for piece in order[order.index(key) + 1 :])
        q, layer = _stack_and_layer(stored.value)
        count = math.prod(piece.size for piece in matrices)
        return PackedCache(q, self._strides(matrices), interleaved, count, layer)

    def _step(self, step: Step) -> attention.Step:
        return attention.Step(
            step.kind,
            self._strided(step.operand) if step.operand else None,
            self._scalar(step.fill) if step.fill else None,
            step.adds,
            self._strided(step.of_keys) if step.of_keys else None,
            step.relations,
        )

    def _scalar(self, a: Expression | None) -> jax.Array:
        assert a is not None
        return self._computed(a).reshape(()).astype(jnp.float32)

    def _strided(self, a: Expression) -> Strided:
        if isinstance(a, View):
            return Strided(self._array(a), self._strides(a.factors))
        own = self._split(a.factors)
        order = [piece for piece in (*self._pieces, self._pattern.key) if piece in own]
        return Strided(self._computed(a), self._strides(order))

    def _computed(self, a: Expression) -> jax.Array:
        """With an axis for each piece and for the keys. Those that it lacks have length 1."""
        axes, own = [*self._pieces, self._pattern.key], self._split(a.factors)
        shape = [axis.size if axis in own else 1 for axis in axes]
        if isinstance(a, Constant):
            return jnp.full(shape, np.array(a.value, a.dtype))
        if isinstance(a, Operation):
            return a.apply([jnp.broadcast_to(self._computed(part), shape) for part in a.operands])
        array = lax.iota(a.dtype, math.prod(shape)) if isinstance(a, Iota) else self._array(a)
        return rearrange(jnp.asarray(array), own, [axis for axis in axes if axis in own], shape)


def _factors_of(step: Step) -> tuple[Factor, ...]:
    return step.operand.factors if step.operand else ()


def _views(expressions: Iterable[Expression]) -> Iterator[View]:
    for a in expressions:
        if isinstance(a, View):
            yield a
        elif isinstance(a, Operation):
            yield from _views(a.operands)


def _pieces(pattern: Pattern, factors: Sequence[Factor]) -> list[Factor]:
    """Of the leading axes, major first."""
    pieces = []
    for whole in AxisMap.identity(pattern.shape).all():
        own = [whole, *(f for f in factors if f.axis == whole.axis)]
        cuts = sorted({cut for f in own for cut in (f.stride, f.stride * f.size)}, reverse=True)
        if any(high % low for high, low in itertools.pairwise(cuts)):
            raise UnknownPatternError("its operands split an axis in ways that do not nest")
        if whole != pattern.key:
            pieces += [
                Factor(whole.axis, low, high // low) for high, low in itertools.pairwise(cuts)
            ]
    if len(pieces) > MOST_AXES:
        raise UnknownPatternError(f"its heads and rows have more than {MOST_AXES} axes")
    return pieces


def _packed(weight: Weight, axes: AxisMap, key: Factor, depth: Factor) -> _Stored:
    """`axes` are those of `weight`, which may have transposes, reshapes and repeats pending."""
    if not isinstance(weight, PackedWeight) or weight.gains or weight.fill:
        raise UnknownPatternError("it has been scaled, joined or looked up, or has an adapter")
    weight = weight.with_rows_split() or weight
    q, own = weight.source, weight.axes.all()
    if reason := why_rows_share(q) or group_refusal(q):
        raise UnknownPatternError(reason.partition(". ")[0])
    split = axes.reshape([factor.size for factor in own])
    factors_of = dict(zip(own, split.factors, strict=True)) if split else {}

    def stored(axis: int) -> list[Factor]:
        return [f for part in in_source_order(own, [axis]) for f in factors_of.get(part, ())]

    kept = [stored(axis - q.ndim) for axis in kept_axes(q)]
    if stored(q.layout.grouped[0]) != [depth] or [key] not in kept:
        raise UnknownPatternError("its groups do not run along one head's key or value")
    order = tuple(factor for factors in kept for factor in factors)
    if has_byte_scales(q.format) and order[-1] != key:
        raise UnknownPatternError("its scales are bytes, and its heads come after its time")
    return _Stored(weight, order)


def _stack_and_layer(weight: Weight) -> tuple[QArray, jax.Array | None]:
    """If the source is one layer of a stack, the kernel reads the stack, and nothing is copied."""
    if weight.origin is not None:
        stack, index = weight.origin
        layers = stack.shape[: index.shape[-1]]
        if index.size == len(layers) and math.prod(layers) * weight.source.size == stack.size:
            layer = jnp.ravel_multi_index(tuple(index.ravel()), layers, mode="clip")
            return stack, layer.astype(jnp.int32)
    return weight.source, None


def _rotation_of(value: Any) -> jax.Array | None:
    """The `[1, depth]` signs of a rotated cache."""
    if not isinstance(value, Weight) or not value.source.format.rotate:
        return None
    signs = basis_of(value.source)
    return signs.reshape(1, -1)
