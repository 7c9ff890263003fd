"""The steps from a float array to a `QArray`: groups, scales, levels and packing."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.elements import E4M3, E8M0
from jaxquant.formats.fit import fit, ranges, slack, zero_points
from jaxquant.formats.format import Format, element_of, group_length, has_byte_scales
from jaxquant.formats.gptq import compensated_levels
from jaxquant.formats.levels import nearest_levels
from jaxquant.formats.packing import merge_groups, pack, resize, split_groups
from jaxquant.formats.qarray import Layout, QArray, stack_ndim
from jaxquant.formats.rotation import choose_input_scales, hadamard, rotated_moments, with_rotation
from jaxquant.formats.scales import (
    decode_scales,
    double_quantize,
    round_scales,
    round_to_e4m3,
    round_to_e8m0,
)
from jaxquant.formats.search import Grid, best_bytes, best_grid, guessed_energy, weighted_error
from jaxquant.formats.sharding import with_whole_rows

Method = Literal["absmax", "search", "gptq"]


def encode(
    w: jax.Array,
    moments: jax.Array | None,
    fmt: Format,
    axes: tuple[int, ...],
    batch_dims: int,
    method: Method,
) -> QArray:
    """`moments` are the inputs' `[*stack, depth, depth]` for GPTQ, and else that diagonal."""
    kept = [a for a in range(w.ndim) if a not in axes]
    depth = math.prod(w.shape[a] for a in axes)
    rows = w.transpose(*kept, *axes).reshape(*(w.shape[a] for a in kept), depth)
    layout = Layout.of(w.shape, axes, batch_dims)
    if fmt.rotate:
        return _encode_rotated(rows, moments, fmt, layout, method)
    return _encode_rows(rows, moments, fmt, layout, method)


def _encode_rotated(
    rows: jax.Array, moments: jax.Array | None, fmt: Format, layout: Layout, method: Method
) -> QArray:
    batch_dims = rows.ndim - 1 - layout.channel_ndim
    # After rotating, the inputs of a block are all about as strong.
    even = jnp.ones((*rows.shape[:batch_dims], rows.shape[-1]), jnp.float32)
    energy = even if moments is None else _diagonal(moments, batch_dims)
    input_scales = choose_input_scales(energy)
    if method == "gptq" and moments is not None:
        moments = rotated_moments(moments, input_scales)
    else:
        moments, method = even, "absmax" if method == "absmax" else "search"
    input_scales = lax.expand_dims(input_scales, range(batch_dims, rows.ndim - 1))
    stored = hadamard(rows.astype(jnp.float32) / input_scales)
    q = _encode_rows(stored, moments, dataclasses.replace(fmt, rotate=False), layout, method)
    return with_rotation(q, input_scales, rows.dtype)


def _diagonal(moments: jax.Array, batch_dims: int) -> jax.Array:
    return jnp.diagonal(moments, 0, -2, -1) if moments.ndim > batch_dims + 1 else moments


def _encode_rows(
    rows: jax.Array, moments: jax.Array | None, fmt: Format, layout: Layout, method: Method
) -> QArray:
    """`rows` is `[*stack, *channels, depth]`."""
    depth, batch_dims = rows.shape[-1], rows.ndim - 1 - layout.channel_ndim
    # Repeating the last weight leaves the range of a short group as it is.
    groups = split_groups(rows, group_length(fmt, depth), "edge").astype(jnp.float32)

    over = tuple(range(batch_dims if fmt.group_size == "tensor" else groups.ndim - 1, groups.ndim))
    low, high = (a[..., 0] for a in ranges(groups, over))
    grid = Grid(*fit(low, high, fmt), low)
    if searches := method != "absmax" and rows.size > 0:
        energy = guessed_energy(rows, batch_dims) if moments is None else moments
        energy = _diagonal(energy, batch_dims)
        error = weighted_error(groups, energy, jnp.maximum(-low, high), over, fmt)
        grid = best_grid(grid, high, error, fmt)
    q = _store_scales(QArray(rows, grid.scales, grid.offsets, None, None, fmt, rows.dtype, layout))
    if searches and has_byte_scales(fmt):
        q = best_bytes(q, grid, error)

    # The codes are chosen last, against the scales as they will be decoded.
    scales = decode_scales(q)
    if fmt.offset == "int":
        q = dataclasses.replace(q, offsets=zero_points(grid.low, scales, fmt).astype(jnp.uint8))
    offsets = None if q.offsets is None else q.offsets.astype(jnp.float32)
    if method == "gptq" and moments is not None:
        levels = resize(_gptq_levels(rows, scales, offsets, moments, fmt), depth + layout.padding)
    else:
        scales, offsets = jax.tree.map(lambda a: a[..., None], (scales, offsets))
        levels = merge_groups(nearest_levels(groups, scales, offsets, fmt), depth + layout.padding)
    if layout.padding:  # As `shardings` has it: under `shard_map`, each shard would seem padded.
        levels = with_whole_rows(levels)
    return dataclasses.replace(q, codes=pack(levels, element_of(fmt)))


def _gptq_levels(
    rows: jax.Array, scales: jax.Array, offsets: Any, moments: jax.Array, fmt: Format
) -> jax.Array:
    """One matrix of the stack at a time."""
    count = math.prod(moments.shape[:-2])
    matrices = jax.tree.map(
        lambda a: a.reshape(count, -1, a.shape[-1]), (rows, scales, offsets, moments)
    )
    per_matrix = functools.partial(compensated_levels, fmt=fmt)
    return lax.map(lambda parts: per_matrix(*parts), matrices).reshape(rows.shape)


def _store_scales(q: QArray) -> QArray:
    """Rounds the float32 scales of `q` as its format says."""
    fmt = q.format
    if not has_byte_scales(fmt):
        return dataclasses.replace(q, scales=round_scales(q.scales, fmt.scale_dtype, slack(fmt)))
    if fmt.scale_dtype == E8M0:
        return dataclasses.replace(q, scales=round_to_e8m0(q.scales, slack(fmt)))
    # The centre is a sum, whose rounding would otherwise depend on the sharding.
    flat = with_whole_rows(lax.collapse(q.scales, stack_ndim(q)))
    if fmt.scale_dtype == E4M3:
        (codes, block_scales), centre = round_to_e4m3(flat, slack(fmt)), None
    else:
        codes, block_scales, centre = double_quantize(flat, fmt, slack(fmt))
    codes, block_scales = codes.reshape(q.scales.shape), with_whole_rows(block_scales)
    return dataclasses.replace(q, scales=codes, block_scales=block_scales, centre=centre)
