"""Rounds one matrix for its calibrated inputs, in pieces of a size that any machine can hold.

A model has many pairs of a shape and a format, and compiling for each would take longer than
rounding a small model does. So the search for scales sees only tiles of one shape, and GPTQ sees
only the element.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.elements import E4M3
from jaxquant.formats.format import Format, element_of, group_count, group_length
from jaxquant.formats.levels import nearest_levels
from jaxquant.formats.mesh import with_whole_rows
from jaxquant.formats.packing import CHUNK, ceil_div, pack, resize, round_up, split_groups
from jaxquant.formats.qarray import Layout, QArray, row_leaves
from jaxquant.formats.rotation import choose_input_scales, hadamard, rotated_moments, with_rotation
from jaxquant.rounding.block_scales import block_units, with_grid
from jaxquant.rounding.encode import choose_scales, decoded_grid, rotated_rows
from jaxquant.rounding.gptq import Factor, gptq_levels, ordered_cholesky, solve
from jaxquant.rounding.refit import AS_STORED
from jaxquant.rounding.search import column_sizes, guess_mean_squares
from jaxquant.rounding.trellis import trellis_levels

_WEIGHTS_IN_PIECE = 1 << 24  # Rounding takes some ten times their size in float32.
_WEIGHTS_IN_TILE = 1 << 17
_SAMPLED_CHANNELS = 4096


class Inputs(NamedTuple):
    """What is known of a matrix's inputs, in the coordinates in which its format stores it."""

    scales: jax.Array | None  # The input scales of a rotation.
    mean_squares: jax.Array
    factor: Factor | None
    span: int = 1  # That of the factor's order.


@jax.jit
def sampled_columns(rows: jax.Array) -> jax.Array:
    return column_sizes(rows[:: ceil_div(len(rows), _SAMPLED_CHANNELS)])


def scales_for_gptq(mean_squares: jax.Array, columns: jax.Array) -> jax.Array:
    """A rotation's input scales, `columns**0.3 / mean_squares**0.125`, for `column_sizes`.

    Plain rounding loses least with both exponents at 1/4. If GPTQ made up for all that it can, they
    would be 1/2 and 0. These lie between, and were tuned on layers of SmolLM2-135M.
    """
    return choose_input_scales(jnp.sqrt(mean_squares) / columns**1.2)


def _scales_for_trellis(mean_squares: jax.Array, columns: jax.Array) -> jax.Array:
    """Its search makes up for more than GPTQ alone does, so the exponents are 0.4 and 1/16."""
    return choose_input_scales(mean_squares**0.25 / columns**1.6)


def stored_inputs(moments: jax.Array, columns: jax.Array | None, span: int = 1) -> Inputs:
    """From their second moments, which are positive definite, or only the diagonal of those.

    `columns` has the weights' `column_sizes` for a rotated format, and is None for any other.
    `span` is 1, or the format's `span_of`.
    """
    span = span if moments.ndim == 2 else 1
    return _stored_inputs(moments, columns, span)._replace(span=span)


@functools.partial(jax.jit, static_argnums=2)
def _stored_inputs(moments: jax.Array, columns: jax.Array | None, span: int) -> Inputs:
    if moments.ndim == 1:
        if columns is None:
            return Inputs(None, moments, None)
        return Inputs(choose_input_scales(moments), jnp.ones_like(moments), None)
    choose = _scales_for_trellis if span == AS_STORED else scales_for_gptq
    scales = None if columns is None else choose(jnp.diagonal(moments), columns)
    stored = moments if scales is None else rotated_moments(moments, scales)
    return Inputs(scales, jnp.diagonal(stored), ordered_cholesky(stored, span))


def round_matrix(
    rows: jax.Array,
    fmt: Format,
    inputs: Inputs | None,
    outputs: Factor | None = None,
    pull: Callable[[jax.Array], jax.Array] | None = None,
) -> QArray:
    """Quantizes `rows[channels, depth]`. With no `inputs`, it only searches.

    `pull` takes some float32 rows `w`, and gives `t`. They are then rounded towards `w + t inv(H)`,
    where `H` holds the inputs' second moments.
    """
    channels, depth = rows.shape
    if inputs is None and fmt.rotate:
        inputs = stored_inputs(*np.ones((2, depth), np.float32))
    scales, mean_squares, factor, span = inputs or (None, None, None, 1)
    plain, run = dataclasses.replace(fmt, rotate=False), outputs.order.shape[1] if outputs else 1
    length = _piece_length(channels, depth, fmt, run)
    pieces: list[QArray] = []
    for start in range(0, channels, length):
        piece = _cut(rows, start, length).astype(jnp.float32)
        stored = _stored_rows(piece, scales, factor, pull(piece) if pull else None)
        own = outputs and _cut(outputs, start // run, ceil_div(length, run))
        if span > 1:
            q = _with_refitted_scales(stored, factor, own, plain, span)
        else:
            centre = pieces[0].centre if pieces else np.float32([np.nan])
            q = _scales_of(stored, mean_squares, plain, centre if fmt.double_quant else None)
            q = _with_codes(q, stored, factor, own)
        pieces.append(jax.block_until_ready(q))
    q = pieces[0] if len(pieces) == 1 else _joined(pieces, channels)
    if scales is None:
        return dataclasses.replace(q, dtype=rows.dtype)
    return with_rotation(q, scales[None], rows.dtype)


def _piece_length(channels: int, depth: int, fmt: Format, run: int) -> int:
    """A piece holds whole runs of channels, and whole blocks of scales."""
    if _has_scale_for_all(fmt):
        return channels
    block = fmt.double_quant or 1
    unit = math.lcm(run, block // math.gcd(block, group_count(fmt, depth)))
    count = ceil_div(channels * depth, _WEIGHTS_IN_PIECE)
    return min(channels, round_up(ceil_div(channels, count), unit))


def _has_scale_for_all(fmt: Format) -> bool:
    return fmt.group_size == "tensor" or fmt.scale_dtype == E4M3


def _cut(arrays: Any, start: int, length: int) -> Any:
    """The last piece repeats its last row, so that all have one shape."""
    positions = np.arange(start, start + length, dtype=np.int32)
    return jax.tree.map(lambda a: a if len(a) == length else _take(a, positions), arrays)


@jax.jit
def _take(a: jax.Array, positions: jax.Array) -> jax.Array:
    return jnp.take(a, positions, axis=0, mode="clip")


@jax.jit
def _stored_rows(
    rows: jax.Array, scales: jax.Array | None, factor: Factor | None, pull: jax.Array | None
) -> jax.Array:
    stored = rows if scales is None else rotated_rows(rows, scales[None])
    if pull is None or factor is None:
        return stored
    corrected = stored + solve(factor, pull if scales is None else hadamard(pull * scales[None]))
    return jnp.where(jnp.isfinite(corrected), corrected, stored)


def _scales_of(rows: jax.Array, mean_squares: jax.Array | None, fmt: Format, centre: Any) -> QArray:
    """Its codes are None."""
    mean_squares = _guess_mean_squares(rows) if mean_squares is None else mean_squares
    if _has_scale_for_all(fmt) or element_of(fmt).trellis:  # Its scales are quick to compile.
        return _search(rows, mean_squares, centre, fmt)
    channels, depth = rows.shape
    length = min(depth, group_length(fmt, depth) * (fmt.scale_block or 1))
    count, block = channels * ceil_div(depth, length), fmt.double_quant or 1
    in_tile = round_up(ceil_div(_WEIGHTS_IN_TILE, length), block) if block < count else count
    tiles = []
    for start in range(0, count, in_tile):
        tile = _tile(rows, mean_squares, np.int32(start), length, in_tile)
        tiles.append(_search(*tile, centre, fmt))
        centre = tiles[0].centre
    layout = Layout.of(rows.shape, [1], batch_dims=0)
    return dataclasses.replace(_from_tiles(tiles, channels, count), layout=layout)


_guess_mean_squares = jax.jit(guess_mean_squares)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _tile(rows: jax.Array, mean_squares: jax.Array, start: Any, length: int, count: int) -> Any:
    """So many groups or blocks as rows, and their inputs' mean squares. The last is repeated."""
    in_row = ceil_div(rows.shape[1], length)
    groups = jnp.minimum(start + jnp.arange(count, dtype=np.int32), len(rows) * in_row - 1)
    first, in_reach = start // in_row, min(len(rows), count // in_row + 2)
    first = jnp.minimum(first, len(rows) - in_reach)
    near = split_groups(jax.lax.dynamic_slice_in_dim(rows, first, in_reach), length, "edge")
    own = near.reshape(-1, length)[groups - first * in_row]
    return own, split_groups(mean_squares, length)[groups % in_row]


@functools.partial(jax.jit, static_argnums=3)
def _search(rows: jax.Array, mean_squares: jax.Array, centre: Any, fmt: Format) -> QArray:
    layout = Layout.of(rows.shape, [1], batch_dims=0)
    q = choose_scales(rows, fmt, layout, mean_squares, centre=centre)
    return dataclasses.replace(q, codes=None)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_tiles(tiles: list[QArray], channels: int, count: int) -> QArray:
    q = _joined(tiles, count)
    return dataclasses.replace(q, **jax.tree.map(lambda a: a.reshape(channels, -1), row_leaves(q)))


def _with_codes(
    q: QArray, rows: jax.Array, inputs: Factor | None, outputs: Factor | None
) -> QArray:
    length = group_length(q.format, rows.shape[1])
    shortest = length if length % CHUNK else CHUNK
    element = Format(q.format.element, group_size=shortest, offset=q.format.offset)
    grid = _repeated_grid(q, rows.shape[1], shortest)
    return dataclasses.replace(q, codes=_codes(rows, *grid, inputs, outputs, element))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _repeated_grid(q: QArray, depth: int, length: int) -> Any:
    """The scales and offsets for shorter groups of that `length`."""
    whole = dataclasses.replace(q, codes=q.scales)  # Decoding reads the number of their axes.
    repeats, groups = group_length(q.format, depth) // length, ceil_div(depth, length)
    grid = decoded_grid(whole, depth)
    return jax.tree.map(lambda a: jnp.repeat(a, repeats, axis=1)[:, :groups], grid)


@functools.partial(jax.jit, static_argnums=5)
def _codes(
    rows: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None,
    inputs: Factor | None,
    outputs: Factor | None,
    fmt: Format,
) -> jax.Array:
    if inputs is not None:
        levels = gptq_levels(rows, scales, offsets, inputs, fmt, outputs).values
    elif element_of(fmt).trellis:
        levels = trellis_levels(rows, scales, fmt)
    else:
        scales, offsets = jax.tree.map(lambda a: a[..., None], (scales, offsets))
        groups = split_groups(rows, group_length(fmt, rows.shape[1]))
        levels = nearest_levels(groups, scales, offsets, fmt).reshape(len(rows), -1)
    return pack(with_whole_rows(resize(levels, round_up(rows.shape[1], CHUNK))), element_of(fmt))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _with_refitted_scales(
    rows: jax.Array, inputs: Factor, outputs: Factor | None, fmt: Format, span: int
) -> QArray:
    depth = rows.shape[1]
    layout = Layout.of(rows.shape, [1], batch_dims=0)
    # A group's range may grow before GPTQ reaches it. Many bits of scale can spare room for that.
    room = 1 + 2**fmt.scale_bits / 1024 if fmt.scale_bits else 1
    q = choose_scales(room * rows, fmt, layout, mean_squares=None)
    given = block_units(q, group_count(fmt, depth)) if fmt.scale_bits else decoded_grid(q, depth)
    levels, grid = gptq_levels(rows, *given, inputs, fmt, outputs, span)
    q = dataclasses.replace(q, codes=pack(with_whole_rows(levels), element_of(fmt)))
    if fmt.scale_bits:
        return with_grid(q, *grid)
    scales, offsets = jax.tree.map(
        lambda a, like: a.astype(like.dtype), grid, (q.scales, q.offsets)
    )
    return dataclasses.replace(q, scales=scales, offsets=offsets)


@functools.partial(jax.jit, static_argnums=1)
def _joined(pieces: list[QArray], channels: int) -> QArray:
    leaves = jax.tree.map(lambda *a: jnp.concatenate(a)[:channels], *map(row_leaves, pieces))
    q = dataclasses.replace(pieces[0], **leaves)
    if not q.format.double_quant:
        return q
    blocks = jnp.concatenate([piece.block_scales for piece in pieces])  # type: ignore[misc]
    return dataclasses.replace(
        q, block_scales=blocks[: ceil_div(q.scales.size, q.format.double_quant)]
    )
