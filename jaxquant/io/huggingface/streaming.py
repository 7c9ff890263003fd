"""Quantizes a tensor along its last axis while it is read, a few rows at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import Format, element_of, group_length
from jaxquant.formats.from_codes import from_codes
from jaxquant.formats.levels import nearest_levels
from jaxquant.formats.packing import merge_groups, split_groups
from jaxquant.formats.qarray import QArray
from jaxquant.formats.rows import why_rows_share
from jaxquant.formats.scales import decode_scales
from jaxquant.io.unread import Unread, by_rows
from jaxquant.rounding.fit import ranges
from jaxquant.rounding.quantize import quantize, zeros_like

Method = Literal["absmax", "search"]

_PIECE_WEIGHTS = 1 << 21


def read_quantized(w: Unread, fmt: Format, method: Method, may_widen: bool = False) -> QArray:
    """With `may_widen`, scales that float16 cannot hold are kept in float32 and not refused."""
    w.verify()
    if fmt.scale_dtype == np.float16 and not element_of(fmt).trellis:  # That is read whole.
        # The whole weight is judged first, since one piece may hold only dead rows.
        ends, of_ends = _group_ranges(w, fmt)
        try:
            quantize(ends, of_ends, axis=-1)  # It can refuse only scales that do not fit.
        except ValueError:
            if not may_widen:
                raise
            fmt = dataclasses.replace(fmt, scale_dtype=np.dtype(np.float32))
    q = _quantize(w, fmt, method)
    check_finite([np.asarray(decode_scales(q))])  # A scale is finite only if its group is.
    return q


def check_finite(pieces: Iterable[np.ndarray], allows_infinity: bool = False) -> None:
    for values in pieces:
        if np.isnan(values).any() if allows_infinity else not np.isfinite(values).all():
            raise ValueError(
                "it holds NaN or infinity. Start from a checkpoint whose weights are all finite."
            )


def _quantize(w: Unread, fmt: Format, method: Method) -> QArray:
    types = jax.eval_shape(lambda: zeros_like(jax.ShapeDtypeStruct(w.shape, w.dtype), fmt, axis=-1))
    if w.is_raw and (fmt.scale_bits or not why_rows_share(types)):
        leaves = _map_rows(w, lambda rows: _leaves(rows, fmt, method))
        return jax.tree.unflatten(jax.tree.structure(types), jax.device_put(leaves))
    if w.is_raw and method == "absmax" and not fmt.rotate and len(w.shape) == 2:
        return _in_two_passes(w, fmt)
    return jax.block_until_ready(quantize(w.load(), fmt, axis=-1, method=method))


def _map_rows(w: Unread, convert: Callable[[np.ndarray], list[jax.Array]]) -> list[np.ndarray]:
    shape = (math.prod(w.shape[:-1]), w.shape[-1])
    if not w.is_raw:
        return [np.reshape(a, (*w.shape[:-1], -1)) for a in convert(w.read().reshape(shape))]
    matrix = w.view(shape, w.dtype)
    return by_rows(w.shape, lambda *rows: convert(matrix.rows(*rows).read()), _PIECE_WEIGHTS)


def _group_ranges(w: Unread, fmt: Format) -> tuple[np.ndarray, Format]:
    """Each group's least and greatest weight, and a format that gives them the scales of `w`."""
    (ends,) = _map_rows(w, lambda rows: [_ends(rows, group_length(fmt, w.shape[-1]))])
    group_size = 2 if isinstance(fmt.group_size, int) else fmt.group_size
    return ends, dataclasses.replace(fmt, group_size=group_size, rotate=False)


def _in_two_passes(w: Unread, fmt: Format) -> QArray:
    """For rows that share scales: the first pass finds the scales, and the second the levels."""
    q = quantize(*_group_ranges(w, fmt), axis=-1)
    per_group = jax.tree.map(
        lambda a: np.broadcast_to(a, (w.shape[0], a.shape[1])), (decode_scales(q), q.offsets)
    )

    def convert(start: int, stop: int) -> list[jax.Array]:
        scales, offsets = jax.tree.map(lambda a: a[start:stop, :, None], per_group)
        return [_levels(w.rows(start, stop).read(), scales, offsets, fmt)]

    (levels,) = by_rows(w.shape, convert, _PIECE_WEIGHTS)
    shared = {"offsets": q.offsets, "block_scales": q.block_scales, "centre": q.centre}
    return from_codes(levels, q.scales, fmt, axis=1, dtype=w.dtype, **shared)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _leaves(rows: jax.Array, fmt: Format, method: Method) -> list[jax.Array]:
    return jax.tree.leaves(quantize(rows, fmt, axis=-1, method=method))


@functools.partial(jax.jit, static_argnums=1)
def _ends(rows: jax.Array, length: int) -> jax.Array:
    groups = split_groups(rows, length, "edge").astype(jnp.float32)
    return jnp.concatenate(ranges(groups, (2,)), axis=-1).reshape(len(rows), -1)


@functools.partial(jax.jit, static_argnums=3)
def _levels(rows: jax.Array, scales: jax.Array, offsets: Any, fmt: Format) -> jax.Array:
    groups = split_groups(rows, group_length(fmt, rows.shape[1]), "edge").astype(jnp.float32)
    offsets = None if offsets is None else offsets.astype(jnp.float32)
    levels = nearest_levels(groups, scales, offsets, fmt)
    return merge_groups(levels, rows.shape[1]).astype(jnp.uint8)
