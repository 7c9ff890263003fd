"""Arrays whose rows share no scales, so that some rows can be replaced, as in a KV cache.

A row is the values along the one axis that groups run along. Every leaf of such an array has the
other axes in order, and then a row's codes or scales.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxquant.formats.basis import basis_leaves
from jaxquant.formats.elements import E4M3
from jaxquant.formats.format import element_of
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import Layout, QArray, depth_of, group_length_or_zero, grouped_axes
from jaxquant.formats.rotation import BLOCK


def why_rows_share(q: QArray) -> str | None:
    """What ties the rows of `q` together and how to do without it, or None if nothing does."""
    fmt = q.format
    if element_of(fmt).trellis:
        return "a trellis needs a search for each write, which is too slow. Use an integer element"
    if fmt.group_size == "tensor":
        return "group_size='tensor' gives all rows one scale. Use 'channel' or a number"
    if fmt.double_quant:
        return "double quantization shares a scale between rows. Use double_quant=False"
    if fmt.scale_bits:
        return "scale_bits packs the scales of neighbouring groups together. Leave it out"
    if fmt.scale_dtype == E4M3:
        return "its FP8 scales lie under one scale for all rows. Use scale_dtype='bfloat16'"
    if len(q.layout.grouped) != 1:
        return f"its groups run along axis={q.axis}. Use one axis, such as the last of those"
    if basis_leaves(q):
        return "its rotation or order is that of a weight. Make it with `quantize` or `zeros_like`"
    return None


def have_like_rows(a: QArray, b: QArray) -> bool:
    """Whether rows can be copied from one to the other as they are stored."""
    stored = [(q.format, depth_of(q), q.scales.dtype) for q in (a, b)]
    return stored[0] == stored[1] and not why_rows_share(a) and not why_rows_share(b)


def can_scale_rows(q: QArray) -> bool:
    """Whether `scale_rows` is exact enough. 16-bit scales would round a gain of 0.999 away."""
    return not why_rows_share(q) and q.scales.dtype == jnp.float32


def scale_rows(q: QArray, gain: jax.Array) -> QArray:
    """`q * gain`, for a gain that is the same along each row. No code changes."""
    if gain.ndim:
        gain = jnp.moveaxis(gain, q.layout.grouped[0], -1)
    if q.offsets is not None and q.format.offset == "float":
        q = dataclasses.replace(q, offsets=q.offsets * gain)
    return dataclasses.replace(q, scales=q.scales * gain)


def with_leaves(q: QArray, leaves: Sequence[jax.Array], axis: int) -> QArray:
    """An array in the format of `q` with these leaves, whose rows run along `axis`."""
    shape = list(leaves[0].shape[:-1])
    shape.insert(axis, depth_of(q))
    layout = Layout.of(shape, [axis], batch_dims=max(0, min(axis, len(shape) - 2)))
    return dataclasses.replace(jax.tree.unflatten(jax.tree.structure(q), leaves), layout=layout)


def can_split_rows(q: QArray, depth: int) -> bool:
    unit = math.lcm(group_length_or_zero(q) or 1, BLOCK if q.format.rotate else CHUNK)
    return not why_rows_share(q) and grouped_axes(q) == (q.ndim - 1,) and depth % unit == 0


def split_rows(q: QArray, depth: int) -> QArray:
    """Reshapes the last axis to `[parts, depth]`. No code moves."""
    parts = depth_of(q) // depth

    def split(leaf: jax.Array) -> jax.Array:
        if leaf.shape[-1] == 1:  # One scale for the whole row.
            return jnp.broadcast_to(leaf[..., None], (*leaf.shape[:-1], parts, 1))
        return leaf.reshape(*leaf.shape[:-1], parts, -1)

    layout = dataclasses.replace(q.layout, channel_ndim=q.layout.channel_ndim + 1)
    return dataclasses.replace(jax.tree.map(split, q), layout=layout)
