"""Lays the operands of an elementwise operation out as the codes of its result."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.format import Format, group_length
from jaxquant.formats.packing import resize, split_groups
from jaxquant.formats.qarray import Layout, QArray, depth_of, grouped_axes, kept_axes, stack_ndim
from jaxquant.formats.scales import decode_scales


def result_type(lead: QArray, shape: tuple[int, ...], fmt: Format, dtype: np.dtype) -> QArray:
    """An int8 `QArray` of `ShapeDtypeStruct`s, with the axes of `lead` stretched to `shape`."""
    # The size of the first is derived by dividing by the others, so a zero goes first.
    grouped = tuple(sorted(grouped_axes(lead), key=lambda axis: shape[axis] > 0))
    kept = [shape[axis] for axis in kept_axes(lead)]
    depth = math.prod(shape[axis] for axis in grouped)
    layout = Layout.of(shape, grouped, stack_ndim(lead))

    stack, channels = kept[: stack_ndim(lead)], kept[stack_ndim(lead) :]
    if fmt.group_size == "tensor":
        channels = [1] * len(channels)
    per_group = (*stack, *channels, max(1, -(-depth // group_length(fmt, depth))))
    codes: Any = jax.ShapeDtypeStruct((*kept, depth + layout.padding), jnp.int8)
    scales: Any = jax.ShapeDtypeStruct(per_group, jnp.float32)
    offsets: Any = jax.ShapeDtypeStruct(per_group, jnp.uint8) if fmt.offset == "int" else scales
    return QArray(codes, scales, offsets if fmt.offset else None, None, None, fmt, dtype, layout)


def aligned_values(q: QArray, result: QArray) -> jax.Array:
    """The float32 values of an int8 `q`, shaped to broadcast against `result.codes`.

    The leaves move before they are decoded, so that anything XLA has to copy is narrow.
    """
    codes = _moved(q.codes, q, result).astype(jnp.float32)
    scales = _moved(_per_weight(decode_scales(q), q), q, result)
    if q.offsets is None:
        return codes * scales
    offsets = _moved(_per_weight(q.offsets, q), q, result).astype(jnp.float32)
    if q.format.offset == "int":
        return (codes - (offsets - 128)) * scales
    return (codes + 128) * scales + offsets


def non_finite_groups(q: QArray, result: QArray) -> jax.Array:
    """Which scales of `result` cover a value of `q` that is not finite. Reads no codes."""
    broken = ~jnp.isfinite(decode_scales(q))
    if q.offsets is not None:
        broken |= ~jnp.isfinite(q.offsets)
    if _has_same_rows(q, result) and q.format.group_size == result.format.group_size:
        broken = lax.broadcast_to_rank(broken, len(result.scales.shape))
    else:
        broken = _moved(_per_weight(broken, q), q, result)[..., : depth_of(result)]
        broken = split_groups(broken, group_length(result.format, broken.shape[-1])).any(-1)
    shared = [axis for axis, size in enumerate(result.scales.shape) if size == 1]
    return broken.any(shared, keepdims=True)


def _per_weight(per_group: jax.Array, q: QArray) -> jax.Array:
    """Lays out one value per group so that it broadcasts against `q.codes`."""
    if per_group.shape[-1] == 1:
        return per_group
    length = group_length(q.format, depth_of(q))
    return resize(jnp.repeat(per_group, length, axis=-1), q.codes.shape[-1])


def to_rows(a: jax.Array, result: QArray) -> jax.Array:
    """Takes what broadcasts against the float result, and makes it broadcast against its codes."""
    kept, grouped = kept_axes(result), grouped_axes(result)
    a = lax.broadcast_to_rank(a, result.ndim).transpose(kept + grouped)
    channels = a.shape[: len(kept)]
    if all(size == 1 for size in a.shape[len(kept) :]):
        return a.reshape(*channels, 1)
    a = jnp.broadcast_to(a, (*channels, *(result.shape[axis] for axis in grouped)))
    return resize(a.reshape(*channels, depth_of(result)), result.codes.shape[-1])


def _from_rows(rows: jax.Array, q: QArray) -> jax.Array:
    """The inverse of `to_rows`."""
    grouped = grouped_axes(q)
    sizes = [1 if rows.shape[-1] == 1 else q.shape[axis] for axis in grouped]
    a = rows[..., : math.prod(sizes)].reshape((*rows.shape[:-1], *sizes))
    return a.transpose(np.argsort(kept_axes(q) + grouped).tolist())


def _moved(rows: jax.Array, q: QArray, result: QArray) -> jax.Array:
    """Takes what broadcasts against `q.codes`, and makes it broadcast against `result.codes`."""
    if _has_same_rows(q, result):  # Cutting the padding off and adding it again would be slow.
        return lax.broadcast_to_rank(rows, len(result.codes.shape))
    return to_rows(_from_rows(rows, q), result)


def _has_same_rows(q: QArray, result: QArray) -> bool:
    layout = dataclasses.replace(q.layout, channel_ndim=result.layout.channel_ndim)
    return layout == result.layout and depth_of(q) == depth_of(result)
