"""Combines int8 arrays value by value in float32, and rounds the outcome to int8 again."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.format import group_length
from jaxquant.formats.packing import resize, split_groups
from jaxquant.formats.qarray import QArray, depth_of, group_length_of, grouped_axes, kept_axes
from jaxquant.formats.rearrange import from_rows
from jaxquant.formats.scales import decode_scales, nan_unless
from jaxquant.rounding.encode import encode_rows
from jaxquant.rounding.fit import in_groups
from jaxquant.rounding.quantize import without_gradient

Operation = Callable[[jax.Array, jax.Array], jax.Array]

# At most five float32 roundings lie between the codes and the quotient that is rounded.
_RELATIVE_ERROR = 5 * 2.0**-24
# Caps that error, in steps. Where huge terms cancel, it would make ties of values far from one.
_WIDEST_TIE = 2.0**-10


def requantize(
    operation: Operation, result: QArray, operands: Sequence[QArray], scale: jax.Array | None
) -> QArray:
    """Reduces `operands` with `operation`, into a `QArray` whose type is `result`."""
    operands, scale = without_gradient("int8 `add` and `multiply`", (operands, scale))
    if scale is None:
        return _with_fitted_scales(operation, result, operands)

    terms = [_aligned_values(q, result) for q in operands]
    scale = _to_rows(scale, result)
    steps = functools.reduce(operation, terms) / scale
    error = functools.reduce(operation, map(jnp.abs, terms)) / scale * _RELATIVE_ERROR
    codes = jnp.broadcast_to(_nearest_codes(steps, error), result.codes.shape)
    is_nan = ~(jnp.isfinite(scale) & (scale > 0))  # A traced scale could not be refused.
    for q in operands:
        is_nan |= _non_finite_groups(q, result)
    scales = jnp.broadcast_to(nan_unless(~is_nan, scale), result.scales.shape)
    return dataclasses.replace(result, codes=codes, scales=scales)


def _with_fitted_scales(operation: Operation, result: QArray, operands: Sequence[QArray]) -> QArray:
    def outcome(operands: Sequence[QArray]) -> jax.Array:
        terms = [_aligned_values(q, result) for q in operands]
        # The select stops XLA from using a fused multiply-add, with which `q + q * -1` would be
        # rounding noise and not zero. It loses nothing, since an infinity gets a NaN scale anyway.
        terms = [nan_unless(jnp.isfinite(term), term) for term in terms]
        values = jnp.broadcast_to(functools.reduce(operation, terms), result.codes.shape)
        return values[..., : depth_of(result)]  # The padding must not widen the range.

    ranges = _fused_ranges(*in_groups(outcome(operands), result.format, result.layout))
    # The barrier makes XLA compute the floats again, which is far faster than keeping them.
    operands, ranges = lax.optimization_barrier((operands, ranges))
    q = encode_rows(outcome(operands), result.format, result.layout, "absmax", ranges)
    return dataclasses.replace(q, dtype=result.dtype)


def _fused_ranges(groups: jax.Array, over: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """`fit.ranges` as one reduction. For several, XLA:CPU would write `groups` out."""

    def widen(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])

    low, high = lax.reduce((groups, groups), (np.float32(np.inf), np.float32(-np.inf)), widen, over)
    is_finite = (jnp.isfinite(low) & jnp.isfinite(high)) | (groups.size == 0)
    low, high = (lax.expand_dims(nan_unless(is_finite, a), over) for a in (low, high))
    return low, high


def _nearest_codes(steps: jax.Array, error: jax.Array) -> jax.Array:
    """Rounds ties away from zero, and saturates.

    Whatever is within `error` of a tie counts as one. Otherwise float rounding, which varies with
    how XLA fuses and divides, would send the ties of `(a * 0.1 + b * 0.1) / 0.2` either way.
    """
    reach = 0.5 + jnp.minimum(error, _WIDEST_TIE)
    # The cast truncates.
    return jnp.clip(steps + jnp.where(steps < 0, -reach, reach), -128, 127).astype(jnp.int8)


def _aligned_values(q: QArray, result: QArray) -> jax.Array:
    """The float32 values of an int8 `q`, shaped to broadcast against `result.codes`.

    The leaves move before they are decoded, so that anything XLA has to copy is narrow.
    """
    codes = _to_result_rows(q.codes, q, result).astype(jnp.float32)
    scales = _to_result_rows(_per_weight(decode_scales(q), q), q, result)
    if q.offsets is None:
        return codes * scales
    offsets = _to_result_rows(_per_weight(q.offsets, q), q, result).astype(jnp.float32)
    if q.format.offset == "int":
        return (codes - (offsets - 128)) * scales
    return (codes + 128) * scales + offsets


def _non_finite_groups(q: QArray, result: QArray) -> jax.Array:
    """Which scales of `result` cover a value of `q` that is not finite. Reads no codes."""
    is_nan = ~jnp.isfinite(decode_scales(q))
    if q.offsets is not None:
        is_nan |= ~jnp.isfinite(q.offsets)
    if _has_same_rows(q, result) and q.format.group_size == result.format.group_size:
        is_nan = lax.broadcast_to_rank(is_nan, len(result.scales.shape))
    else:
        is_nan = _to_result_rows(_per_weight(is_nan, q), q, result)[..., : depth_of(result)]
        is_nan = split_groups(is_nan, group_length(result.format, is_nan.shape[-1])).any(-1)
    shared = [axis for axis, size in enumerate(result.scales.shape) if size == 1]
    return is_nan.any(shared, keepdims=True)


def _per_weight(per_group: jax.Array, q: QArray) -> jax.Array:
    """Lays out one value per group so that it broadcasts against `q.codes`."""
    if per_group.shape[-1] == 1:
        return per_group
    length = group_length_of(q)
    return resize(jnp.repeat(per_group, length, axis=-1), q.codes.shape[-1])


def _to_rows(a: jax.Array, result: QArray) -> jax.Array:
    """Takes what broadcasts against the float result, and makes it broadcast against its codes."""
    kept, grouped = kept_axes(result), grouped_axes(result)
    a = lax.broadcast_to_rank(a, result.ndim).transpose(kept + grouped)
    channels = a.shape[: len(kept)]
    if all(size == 1 for size in a.shape[len(kept) :]):
        return a.reshape(*channels, 1)
    a = jnp.broadcast_to(a, (*channels, *(result.shape[axis] for axis in grouped)))
    return resize(a.reshape(*channels, depth_of(result)), result.codes.shape[-1])


def _to_result_rows(rows: jax.Array, q: QArray, result: QArray) -> jax.Array:
    """Takes what broadcasts against `q.codes`, and makes it broadcast against `result.codes`."""
    if _has_same_rows(q, result):  # Cutting the padding off and adding it again would be slow.
        return lax.broadcast_to_rank(rows, len(result.codes.shape))
    return _to_rows(from_rows(rows, q), result)


def _has_same_rows(q: QArray, result: QArray) -> bool:
    layout = dataclasses.replace(q.layout, channel_ndim=result.layout.channel_ndim)
    return layout == result.layout and depth_of(q) == depth_of(result)
