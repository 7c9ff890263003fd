"""The steps from a float array to a `QArray`: groups, scales, levels and packing."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.elements import E4M3, E8M0
from jaxquant.formats.fit import fit, ranges, slack, zero_points
from jaxquant.formats.format import Format, element_of, group_length, has_byte_scales
from jaxquant.formats.levels import nearest_levels
from jaxquant.formats.packing import CHUNK, merge_groups, pack, split_groups
from jaxquant.formats.placement import with_whole_rows
from jaxquant.formats.qarray import Layout, QArray, stack_ndim
from jaxquant.formats.scales import (
    decode_scales,
    double_quantize,
    round_scales,
    round_to_e4m3,
    round_to_e8m0,
)


def encode(w: jax.Array, fmt: Format, axes: tuple[int, ...], batch_dims: int) -> QArray:
    kept = [a for a in range(w.ndim) if a not in axes]
    depth = math.prod(w.shape[a] for a in axes)
    rows = w.transpose(*kept, *axes).reshape(*(w.shape[a] for a in kept), depth)
    # Repeating the last weight leaves the range of a short group as it is.
    groups = split_groups(rows, group_length(fmt, depth), "edge").astype(jnp.float32)
    layout = Layout(
        grouped=tuple(a - w.ndim for a in axes),
        inner_sizes=tuple(w.shape[a] for a in axes[1:]),
        channel_ndim=len(kept) - batch_dims,
        padding=-depth % CHUNK,
    )

    over = tuple(range(batch_dims if fmt.group_size == "tensor" else groups.ndim - 1, groups.ndim))
    low, high = (a[..., 0] for a in ranges(groups, over))
    wanted, offsets = fit(low, high, fmt)
    # The codes are chosen last, against the scales as they will be decoded.
    q = _store_scales(QArray(rows, wanted, offsets, None, None, fmt, w.dtype, layout))
    scales = decode_scales(q)
    if fmt.offset == "int":
        q = dataclasses.replace(q, offsets=zero_points(low, scales, fmt).astype(jnp.uint8))
    scales, offsets = jax.tree.map(lambda a: a.astype(jnp.float32)[..., None], (scales, q.offsets))
    levels = merge_groups(nearest_levels(groups, scales, offsets, fmt), depth + layout.padding)
    if layout.padding:  # As `shardings` has it: under `shard_map`, each shard would seem padded.
        levels = with_whole_rows(levels)
    return dataclasses.replace(q, codes=pack(levels, element_of(fmt)))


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
