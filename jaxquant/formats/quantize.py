"""From a float array to a `QArray`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import (
    Format,
    as_format,
    element_of,
    float_dtype,
    group_length,
    is_integer,
)
from jaxquant.formats.packing import CHUNK, merge_groups, pack, split_groups
from jaxquant.formats.placement import (
    in_device_memory,
    keep_sharding,
    placed_like,
    typed_like,
    with_whole_rows,
)
from jaxquant.formats.qarray import Layout, QArray, stack_ndim
from jaxquant.formats.scales import decode_scales, double_quantize, round_scales, round_to


def quantize(
    w: ArrayLike,
    format: Format | str,
    *,
    axis: int | Sequence[int] | None = None,
    batch_dims: int | None = None,
) -> QArray:
    """Quantizes one array. A NaN or infinity makes its whole group decode as NaN.

    The result is sharded as `w` is, in the way that `shardings` maps it.

    Args:
      w: a float32, bfloat16 or float16 array of any shape.
      format: a `Format`, or a name such as `"int4"`.
      axis: the axis or axes that groups run along. Products are fastest when they contract it.
        By default, the axis that `x @ w` contracts.
      batch_dims: how many leading axes only stack matrices, which then share no scales.
        By default, those before both `axis` and the last two.
    """
    return keep_sharding("w", quantize_anywhere(w, format, axis, batch_dims), w)


def quantize_anywhere(
    w: ArrayLike,
    format: Format | str,
    axis: int | Sequence[int] | None,
    batch_dims: int | None,
) -> QArray:
    """`quantize`, leaving the result wherever the compiler puts it."""
    if isinstance(w, QArray):
        raise TypeError(
            f"w is already quantized: {w}. To change its format, `dequantize` it first."
        )
    if not isinstance(w, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(
            f"w must be an array, not {type(w).__name__}. For a tree, use `quantize_params`."
        )
    fmt = as_format(format)
    float_dtype("w.dtype", jax.dtypes.canonicalize_dtype(jnp.result_type(w)))
    w = jnp.asarray(w)
    axes = _checked_axes(axis, w.shape)
    return _quantize(in_device_memory(w), fmt, axes, _checked_batch_dims(batch_dims, axes, w.shape))


def fake_quantize(
    w: ArrayLike,
    format: Format | str,
    *,
    axis: int | Sequence[int] | None = None,
    batch_dims: int | None = None,
) -> jax.Array:
    """Returns `dequantize(quantize(w, ...))`, with the gradient of the identity."""

    @jax.custom_jvp
    def round_trip(w: ArrayLike) -> jax.Array:
        return placed_like(dequantize(quantize_anywhere(w, format, axis, batch_dims)), w)

    round_trip.defjvp(lambda primals, tangents: (round_trip(*primals), tangents[0]))
    return round_trip(w)


def _checked_axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    ndim = len(shape)
    if axis is None:
        return (max(0, ndim - 2),) if ndim else ()
    given = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if all(is_integer(a) and -ndim <= a < ndim for a in given):
        axes = tuple(int(a) % ndim for a in given)
        if len(set(axes)) == len(axes) and (axes or not ndim):
            # The size of the first is derived by dividing by the others, so a zero goes first.
            return tuple(sorted(axes, key=lambda a: shape[a] > 0))
    raise ValueError(
        f"axis={axis!r} is not allowed for shape {shape}; use an integer from {-ndim} to "
        f"{ndim - 1}, or a tuple of distinct ones."
    )


def _checked_batch_dims(batch_dims: Any, axes: tuple[int, ...], shape: tuple[int, ...]) -> int:
    most = min(axes, default=0)
    if batch_dims is None:
        return max(0, min(most, len(shape) - 2))
    if is_integer(batch_dims) and 0 <= batch_dims <= most:
        return int(batch_dims)
    raise ValueError(
        f"batch_dims={batch_dims!r} is not allowed for shape {shape} and axis={axes}; stacking "
        f"axes come before `axis`, so use an integer from 0 to {most}."
    )


@jax.custom_jvp
def _without_gradient(w: jax.Array) -> jax.Array:
    return w


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "`quantize` cannot be differentiated, since integer codes carry no gradient. Use "
        "`fake_quantize` for a straight-through gradient, or `jax.lax.stop_gradient` on its input."
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(w: jax.Array, fmt: Format, axes: tuple[int, ...], batch_dims: int) -> QArray:
    return typed_like(functools.partial(_encode, fmt=fmt, axes=axes, batch_dims=batch_dims), w)


def _encode(w: jax.Array, fmt: Format, axes: tuple[int, ...], batch_dims: int) -> QArray:
    kept = [a for a in range(w.ndim) if a not in axes]
    depth = math.prod(w.shape[a] for a in axes)
    rows = _without_gradient(w).transpose(*kept, *axes).reshape(*(w.shape[a] for a in kept), depth)
    # Repeating the last weight leaves the range of a short group as it is.
    groups = split_groups(rows, group_length(fmt, depth), "edge").astype(jnp.float32)
    layout = Layout(
        grouped=tuple(a - w.ndim for a in axes),
        inner_sizes=tuple(w.shape[a] for a in axes[1:]),
        channel_ndim=len(kept) - batch_dims,
        padding=-depth % CHUNK,
    )

    low, high = _ranges(groups, fmt, batch_dims)
    wanted, offsets = _fit(low, high, fmt)
    # The codes are chosen last, against the scales as they will be decoded.
    q = _store_scales(QArray(rows, wanted, offsets, None, None, fmt, w.dtype, layout))
    scales = decode_scales(q)
    scales = jnp.where(scales == 0, 1, scales)
    if fmt.offset == "int":
        zero = _nearest_level(-jnp.minimum(low, 0) / scales, fmt)
        q = dataclasses.replace(q, offsets=zero.astype(jnp.uint8))
    levels = merge_groups(_choose_levels(groups, scales, q), depth + layout.padding)
    if layout.padding:  # As `shardings` has it: under `shard_map`, each shard would seem padded.
        levels = with_whole_rows(levels)
    return dataclasses.replace(q, codes=pack(levels, element_of(fmt).bits))


def _ranges(groups: jax.Array, fmt: Format, batch_dims: int) -> tuple[jax.Array, jax.Array]:
    """The least and greatest weight under each scale; NaN if any of them is not finite."""
    over = tuple(range(batch_dims if fmt.group_size == "tensor" else groups.ndim - 1, groups.ndim))
    finite = jnp.isfinite(groups).all(over, keepdims=True)
    low = groups.min(over, keepdims=True, initial=jnp.inf)
    high = groups.max(over, keepdims=True, initial=-jnp.inf)
    return jnp.where(finite, low, jnp.nan)[..., 0], jnp.where(finite, high, jnp.nan)[..., 0]


def _fit(low: jax.Array, high: jax.Array, fmt: Format) -> tuple[jax.Array, jax.Array | None]:
    """The float32 scales that span `[low, high]`, and the float offsets if there are any."""
    element = element_of(fmt)
    if fmt.offset == "float":
        offsets = round_to(low, fmt.scale_dtype)
        floor = jnp.full_like(offsets, jnp.finfo(fmt.scale_dtype).min)
        offsets = jnp.where(offsets.astype(low.dtype) > low, jnp.nextafter(offsets, floor), offsets)
        return _step(offsets.astype(low.dtype), high, element.top), offsets
    if fmt.offset == "int":
        return _step(jnp.minimum(low, 0), jnp.maximum(high, 0), element.top), None
    magnitude = jnp.maximum(-low, high)
    if element.table:
        return magnitude / max(map(abs, element.table)), None
    if element.bits == 8:
        return magnitude / 127, None
    # With so few levels none may go unused: the sign of the scale sends the extreme to the lowest.
    return jnp.where(-low >= high, magnitude, -magnitude) / element.middle, None


def _step(low: jax.Array, high: jax.Array, steps: int) -> jax.Array:
    return (high / 2 - low / 2) / (steps / 2)  # Halved, so that the difference cannot overflow.


def _store_scales(q: QArray) -> QArray:
    """Rounds the float32 scales of `q` as its format says."""
    fmt = q.format
    # A scale that is short by this much clips no weight by more than half a step.
    slack = 0.5 / (element_of(fmt).top if fmt.offset else element_of(fmt).middle)
    if not fmt.double_quant:
        return dataclasses.replace(q, scales=round_scales(q.scales, fmt.scale_dtype, slack))
    # The centre is a sum, whose rounding would otherwise depend on the sharding.
    flat = with_whole_rows(lax.collapse(q.scales, stack_ndim(q)))
    codes, block_scales, centre = double_quantize(flat, fmt.double_quant, fmt.scale_dtype, slack)
    codes, block_scales = codes.reshape(q.scales.shape), with_whole_rows(block_scales)
    return dataclasses.replace(q, scales=codes, block_scales=block_scales, centre=centre)


def _choose_levels(groups: jax.Array, scales: jax.Array, q: QArray) -> jax.Array:
    element = element_of(q.format)
    scales = scales[..., None]
    if element.table:
        ratio = groups / scales
        edges = np.convolve(element.table, [0.5, 0.5], "valid")
        return functools.reduce(jnp.add, ((ratio > float(e)).astype(jnp.int32) for e in edges))
    if q.offsets is None:
        return _nearest_level(jnp.round(groups / scales) + element.middle, q.format)
    offsets = q.offsets.astype(jnp.float32)[..., None]
    if q.format.offset == "int":
        return _nearest_level(jnp.round(groups / scales) + offsets, q.format)
    return _nearest_level((groups / 2 - offsets / 2) / (scales / 2), q.format)


def _nearest_level(position: jax.Array, fmt: Format) -> jax.Array:
    return jnp.clip(jnp.round(position), 0, element_of(fmt).top).astype(jnp.int32)
