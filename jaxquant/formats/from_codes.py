"""From levels and scales that were chosen elsewhere to a `QArray`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant.formats.block_scales import block_count, floats_in_block, pack_codes
from jaxquant.formats.elements import Element
from jaxquant.formats.format import (
    Format,
    as_format,
    element_of,
    float_dtype,
    group_count,
    group_length,
    has_block_scales,
    has_byte_scales,
    is_integer,
)
from jaxquant.formats.packing import CHUNK, pack, resize, round_up
from jaxquant.formats.qarray import PermutedQArray, QArray, checked_layout
from jaxquant.formats.trees import Shape, broadcasts_to
from jaxquant.formats.validate import inconsistency


def from_codes(
    codes: ArrayLike,
    scales: ArrayLike,
    format: Format | str,
    *,
    axis: int | None = None,
    offsets: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    block_scales: ArrayLike | None = None,
    centre: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float32,
    batch_dims: int | None = None,
) -> QArray:
    """Packs weights that another program has quantized, without rounding them again.

    It checks the values, so call it outside `jit`.

    Args:
      codes: one level for each weight, from 0 to `2**bits - 1`. In an integer format with no
        offset, the level `2**(bits - 1)` stands for zero. FP8 codes are floats of that type, or
        their bits.
      scales: shaped as `codes`, but with one entry for each group along `axis`, or anything of that
        rank that broadcasts to it. They are rounded to the format's `scale_dtype`. Scales that the
        format stores in a byte are given as those bytes, and under `scale_bits` as their codes.
      format: a `Format`, or a name such as `"int4"`. It cannot be rotated.
      axis: as in `quantize`, but one axis only.
      offsets: shaped as `scales`, if the format has an offset. A weight is
        `(level - offset) * scale` for `offset="int"`, and `level * scale + offset` for `"float"`.
      groups: the group of each position along `axis`, where a group is not a run of neighbours.
        This is `g_idx` in GPTQ's files. Each group but the last must be full.
      block_scales: `[*stack, blocks]`, for double quantization, or `[*stack, 1]` for FP8 scales.
        Under `scale_bits` it is shaped as `scales`, with each block's scale and then its offset.
      centre: `[*stack, 1]`, for double quantization.
      dtype: that of the float array which the result stands for.
      batch_dims: as in `quantize`.

    Example:
      >>> codes, scales = jnp.array([[8, 9, 0, 15]]), jnp.array([[0.5, 2.0]])
      >>> q = jq.from_codes(codes, scales, jq.Format("int4", group_size=2), axis=1)
      >>> jq.dequantize(q).tolist()
      [[0.0, 0.5, -16.0, 14.0]]
    """
    fmt, levels = as_format(format), np.asarray(codes)
    if fmt.rotate:
        raise ValueError(f"{fmt} is not allowed: only jaxquant itself makes rotated codes.")
    if not levels.ndim or not (axis is None or is_integer(axis)):
        raise ValueError(f"axis={axis!r} must be one axis of codes, whose shape is {levels.shape}.")
    layout = checked_layout(levels.shape, axis, batch_dims)
    axis, stack_ndim = levels.ndim + layout.grouped[0], levels.ndim - 1 - layout.channel_ndim
    _check_given(fmt, offsets=offsets, block_scales=block_scales, centre=centre)

    element = element_of(fmt)
    levels = _checked_levels("codes", levels, element.top, element.float8)
    shape = _scales_shape(levels.shape, axis, stack_ndim, fmt)
    rows = np.moveaxis(levels, axis, -1)
    order = None if groups is None else _order_of(groups, rows.shape[-1], fmt)
    if order is not None:
        rows = np.take(rows, order, axis=-1)

    def along_axis(name: str, values: np.ndarray, shape: Shape) -> jax.Array:
        if values.ndim and (values.ndim != len(shape) or not broadcasts_to(values.shape, shape)):
            raise ValueError(
                f"{name} has shape {values.shape}, but codes of shape {levels.shape} in {fmt} "
                f"with axis={axis} need {shape}."
            )
        return jnp.array(np.moveaxis(np.broadcast_to(values, shape), axis, -1))

    def per_group(name: str, values: np.ndarray) -> jax.Array:
        leaf = along_axis(name, values, shape)
        return _pack_scale_codes(leaf, fmt) if fmt.scale_bits else leaf

    def per_block(name: str, values: Any) -> jax.Array | None:
        if not fmt.scale_bits:
            return per_matrix(name, values, fmt.scale_dtype if fmt.double_quant else np.float32)
        count = block_count(fmt, rows.shape[-1]) * floats_in_block(fmt)
        sizes = (*shape[:axis], count, *shape[axis + 1 :])
        return along_axis(name, _checked_floats(name, values, fmt.scale_dtype), sizes)

    def per_matrix(name: str, values: ArrayLike | None, dtype: DTypeLike) -> jax.Array | None:
        return None if values is None else jnp.array(_checked_floats(name, values, dtype))

    q = QArray(
        # The wait lets the caller change `codes`, whose memory JAX may be reading.
        codes=_pack(rows, element).block_until_ready(),
        scales=per_group("scales", _checked_scales(scales, fmt)),
        offsets=None if offsets is None else per_group("offsets", _checked_offsets(offsets, fmt)),
        block_scales=per_block("block_scales", block_scales),
        centre=per_matrix("centre", centre, np.float32),
        format=fmt,
        dtype=float_dtype("dtype", dtype),
        layout=layout,
    )
    if problem := inconsistency(q):
        raise ValueError(f"The arguments do not fit {fmt}: {problem}.")
    if order is None:
        return q
    shared = (*rows.shape[:stack_ndim], *[1] * layout.channel_ndim, len(order))
    fields = {field.name: getattr(q, field.name) for field in dataclasses.fields(q)}
    return PermutedQArray(**fields, order=jnp.array(np.broadcast_to(order, shared)))


def _check_given(fmt: Format, **given: ArrayLike | None) -> None:
    needed = {
        "offsets": fmt.offset,
        "block_scales": has_block_scales(fmt),
        "centre": fmt.double_quant,
    }
    for name, value in given.items():
        if needed[name] and value is None:
            raise ValueError(f"{fmt} needs {name}=.")
        if not needed[name] and value is not None:
            raise ValueError(f"{fmt} has no {name}. Leave them out, or use a format that has.")


def _scales_shape(shape: Shape, axis: int, stack_ndim: int, fmt: Format) -> Shape:
    if fmt.group_size == "tensor":
        return (*shape[:stack_ndim], *[1] * (len(shape) - stack_ndim))
    return (*shape[:axis], group_count(fmt, shape[axis]), *shape[axis + 1 :])


def _checked_levels(
    name: str, values: ArrayLike, top: int, float8: np.dtype | None = None
) -> np.ndarray:
    levels = np.asarray(values)
    if float8 is not None and levels.dtype == float8:
        return levels.view(np.uint8)
    if not jnp.issubdtype(levels.dtype, jnp.integer):
        allowed = "integers" if float8 is None else f"integers or {float8}"
        raise TypeError(f"{name} must be {allowed}, not {levels.dtype}.")
    low, high = (int(levels.min()), int(levels.max())) if levels.size else (0, 0)
    if low < 0 or high > top:
        advice = f" To signed ones, add {(top + 1) // 2}." if low < 0 else ""
        raise ValueError(f"{name} must be from 0 to {top}, but run from {low} to {high}.{advice}")
    return levels.astype(np.uint8, copy=False)


def _checked_floats(name: str, values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    given = np.asarray(values)
    with np.errstate(over="ignore"):
        rounded = given.astype(dtype, copy=False)
    if (np.isfinite(given) & ~np.isfinite(rounded)).any():
        raise ValueError(f"{name} do not fit in {rounded.dtype}; use a wider scale_dtype.")
    return rounded


def _checked_scales(scales: ArrayLike, fmt: Format) -> np.ndarray:
    if fmt.scale_bits:
        return _checked_levels("scales", scales, 2**fmt.scale_bits - 1)
    if not has_byte_scales(fmt):
        rounded = _checked_floats("scales", scales, fmt.scale_dtype)
        _check_not_flushed(np.asarray(scales), rounded)
        return rounded
    return _checked_levels("scales", scales, 255, None if fmt.double_quant else fmt.scale_dtype)


def _check_not_flushed(given: np.ndarray, rounded: np.ndarray) -> None:
    if given.dtype == rounded.dtype or not given.size:
        return
    with np.errstate(invalid="ignore"):
        wanted = np.abs(given, dtype=np.float64)
        is_lost = np.abs(np.abs(rounded, dtype=np.float64) - wanted).sum() > 0.01 * wanted.sum()
    if is_lost:
        raise ValueError(f"scales are too small for {rounded.dtype}; use a wider scale_dtype.")


def _checked_offsets(offsets: ArrayLike, fmt: Format) -> np.ndarray:
    if fmt.scale_bits:
        return _checked_levels("offsets", offsets, 2**fmt.scale_bits - 1)
    if fmt.offset == "int":
        return _checked_levels("offsets", offsets, element_of(fmt).top)
    return _checked_floats("offsets", offsets, fmt.scale_dtype)


def _order_of(groups: ArrayLike, depth: int, fmt: Format) -> np.ndarray | None:
    """The order that makes each group a run, or None if each is one already."""
    groups, length = np.asarray(groups), group_length(fmt, depth)
    runs = np.arange(depth) // length
    if groups.shape != (depth,) or not np.array_equal(np.sort(groups), runs):
        raise ValueError(
            f"groups must give each of the {depth} positions along the axis a group, counted from "
            f"0, with {length} positions in each group but the last."
        )
    if np.array_equal(groups, runs):
        return None
    return np.argsort(groups, kind="stable").astype(np.int32)


@functools.partial(jax.jit, static_argnums=1)
def _pack(levels: jax.Array, element: Element) -> jax.Array:
    depth = levels.shape[-1]
    return pack(resize(levels.astype(jnp.int32), round_up(depth, CHUNK)), element)


_pack_scale_codes = jax.jit(pack_codes, static_argnums=1)
