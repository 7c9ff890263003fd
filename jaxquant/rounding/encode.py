"""The steps from a float array to a `QArray`: groups, scales, levels and packing."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.block_scales import decode_blocks
from jaxquant.formats.format import (
    Format,
    element_of,
    group_count,
    has_byte_scales,
    with_float32_scales,
)
from jaxquant.formats.levels import nearest_levels
from jaxquant.formats.mesh import with_whole_rows
from jaxquant.formats.packing import merge_groups, pack, resize
from jaxquant.formats.qarray import Layout, QArray
from jaxquant.formats.rearrange import to_rows
from jaxquant.formats.rotation import BLOCK, choose_input_scales, hadamard, with_rotation
from jaxquant.formats.scales import decode_offsets, decode_scales
from jaxquant.rounding.block_scales import store_in_blocks
from jaxquant.rounding.fit import fit, in_groups, nan_on_overflow, ranges, zero_points
from jaxquant.rounding.scales import store_scales
from jaxquant.rounding.search import (
    Grid,
    best_byte_scales,
    best_grid,
    guess_mean_squares,
    weighted_error,
)
from jaxquant.rounding.trellis import trellis_levels, trellis_scales

Method = Literal["absmax", "search"]


def encode(w: jax.Array, fmt: Format, layout: Layout, method: Method) -> QArray:
    if not w.size:
        method = "absmax"
    batch_dims = w.ndim - len(layout.grouped) - layout.channel_ndim
    if batch_dims and w.size and (method != "absmax" or element_of(fmt).trellis):
        # A search takes several times the memory of its weights, so it holds one matrix at a time.
        q = lax.map(lambda one: encode(one, fmt, layout, method), lax.collapse(w, 0, batch_dims))
        return jax.tree.map(lambda a: a.reshape(*w.shape[:batch_dims], *a.shape[1:]), q)
    rows = to_rows(w, layout)
    if not fmt.rotate:
        return encode_rows(rows, fmt, layout, method)
    # After rotating, the inputs of a block all have about the same mean square.
    even = jnp.ones((*rows.shape[:batch_dims], rows.shape[-1]), jnp.float32)
    input_scales = lax.expand_dims(choose_input_scales(even), range(batch_dims, rows.ndim - 1))
    plain = dataclasses.replace(fmt, rotate=False)
    q = encode_rows(rotated_rows(rows, input_scales), plain, layout, method, mean_squares=even)
    return with_rotation(q, input_scales, rows.dtype)


def rotated_rows(rows: jax.Array, input_scales: jax.Array) -> jax.Array:
    """The float32 values that a rotated format stores."""
    scaled = rows.astype(jnp.float32) / input_scales
    # A sum over a block must not overflow, or a finite row would decode as NaN.
    largest = float(jnp.finfo(jnp.float32).max) / BLOCK
    return hadamard(jnp.where(jnp.isinf(rows), scaled, jnp.clip(scaled, -largest, largest)))


def encode_rows(
    rows: jax.Array,
    fmt: Format,
    layout: Layout,
    method: Method,
    known_ranges: tuple[jax.Array, jax.Array] | None = None,
    mean_squares: jax.Array | None = None,
) -> QArray:
    """`rows` is `[*stack, *channels, depth]`. Only `"absmax"` takes a stack."""
    if method == "search" and mean_squares is None:
        mean_squares = guess_mean_squares(rows)
    q = choose_scales(rows, fmt, layout, mean_squares if method == "search" else None, known_ranges)
    # The codes are chosen last, against the scales as they will be decoded.
    grid, padded_depth = decoded_grid(q, rows.shape[-1]), rows.shape[-1] + layout.padding
    if element_of(fmt).trellis:
        levels = resize(trellis_levels(rows, grid[0], fmt), padded_depth)
    else:
        scales, offsets = jax.tree.map(lambda a: a[..., None], grid)
        levels = nearest_levels(in_groups(rows, fmt, layout)[0], scales, offsets, fmt)
        levels = merge_groups(levels, padded_depth)
    if layout.padding:  # A padded row is never sharded: each shard would seem to have the padding.
        levels = with_whole_rows(levels)
    return dataclasses.replace(q, codes=pack(levels, element_of(fmt)))


def choose_scales(
    rows: jax.Array,
    fmt: Format,
    layout: Layout,
    mean_squares: jax.Array | None,
    known_ranges: tuple[jax.Array, jax.Array] | None = None,
    centre: jax.Array | None = None,
) -> QArray:
    """All but the codes, in whose place it has `rows`.

    Given the inputs' `mean_squares`, it searches. `centre` is that of `double_quantize`.
    """
    groups, over = in_groups(rows, fmt, layout)
    if element_of(fmt).trellis:
        scales = trellis_scales(rows, fmt, over)
        scales = nan_on_overflow(scales, scales, fmt)
        return store_scales(QArray(rows, scales, None, None, centre, fmt, rows.dtype, layout))
    low, high = (a[..., 0] for a in known_ranges or ranges(groups, over))
    # Integer scales are chosen as floats first. Their offsets cannot be above zero.
    floats = with_float32_scales(fmt) if fmt.scale_bits else fmt
    low = jnp.minimum(low, 0) if fmt.scale_bits and fmt.offset else low
    scales, offsets = fit(low, high, floats)
    grid, error = Grid(nan_on_overflow(scales, low, floats), offsets, low), None
    if mean_squares is not None:
        error = weighted_error(groups, mean_squares, jnp.maximum(-low, high), over, fmt)
        grid = best_grid(grid, high, error, floats)
    q = QArray(rows, grid.scales, grid.offsets, None, centre, fmt, rows.dtype, layout)
    if fmt.scale_bits:
        return store_in_blocks(q, error)
    q = store_scales(q)
    if error is not None and has_byte_scales(fmt):
        q = best_byte_scales(q, grid, error)
    if fmt.offset != "int":
        return q
    offsets = zero_points(grid.low, decode_scales(q), fmt)
    return dataclasses.replace(q, offsets=offsets.astype(jnp.uint8))


def decoded_grid(q: QArray, depth: int) -> tuple[jax.Array, jax.Array | None]:
    """The float32 scales and offsets of an array that has no codes yet."""
    if q.format.scale_bits:
        return decode_blocks(q, group_count(q.format, depth))
    return decode_scales(q), decode_offsets(q)
