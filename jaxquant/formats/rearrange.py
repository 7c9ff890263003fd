"""Slices and reshapes a `QArray` without changing its codes, and floats to match its axes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.basis import basis_leaves, has_basis
from jaxquant.formats.format import has_byte_scales, with_float32_scales
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import (
    Layout,
    QArray,
    depth_of,
    grouped_axes,
    kept_axes,
    row_leaves,
    stack_ndim,
)
from jaxquant.formats.rotation import with_input_scales
from jaxquant.formats.scales import decode_offsets, decode_scales
from jaxquant.formats.validate import validate

# Takes an array and one of its axes, and selects along that axis.
Selector = Callable[[jax.Array, int], jax.Array]


def to_rows(w: jax.Array, layout: Layout) -> jax.Array:
    """From a float array's own axes to `[*stack, *channels, depth]`."""
    moved = jnp.moveaxis(w, layout.grouped, range(-len(layout.grouped), 0))
    return lax.collapse(moved, w.ndim - len(layout.grouped))


def from_rows(rows: jax.Array, q: QArray) -> jax.Array:
    """From what broadcasts against `[*stack, *channels, depth]` to the axes of `q` itself."""
    grouped = grouped_axes(q)
    sizes = [1 if rows.shape[-1] == 1 else q.shape[axis] for axis in grouped]
    a = rows[..., : math.prod(sizes)].reshape((*rows.shape[:-1], *sizes))
    return a.transpose(np.argsort(kept_axes(q) + grouped).tolist())


def with_plain_scales(q: QArray, positions: jax.Array | None = None) -> QArray:
    """The same values, with scales that are stored as integers decoded. See `decode_scales`."""
    if not has_byte_scales(q.format) and not q.format.scale_bits:
        return q
    return dataclasses.replace(
        q,
        scales=decode_scales(q, positions),
        offsets=decode_offsets(q) if q.format.offset == "float" else q.offsets,
        block_scales=None,
        centre=None,
        format=with_float32_scales(q.format),
    )


def with_unpacked_scales(q: QArray) -> QArray:
    """The same values, with an entry of `scales` for each group."""
    return with_plain_scales(q) if q.format.scale_bits else q


def with_channel_scales(q: QArray) -> QArray:
    """The same values, with every channel holding its own scales and sharing nothing."""
    q = with_plain_scales(q)
    if q.format.group_size != "tensor":
        return q
    scales, offsets = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (*q.codes.shape[:-1], 1)), (q.scales, q.offsets)
    )
    fmt = dataclasses.replace(q.format, group_size="channel")
    return dataclasses.replace(q, scales=scales, offsets=offsets, format=fmt)


def select(q: QArray, axis: int, selector: Selector) -> QArray:
    """Selects along a stack or channel axis. Only the selected scales are decoded."""
    at, stack = kept_axes(q).index(axis), stack_ndim(q)
    if at < stack:
        return jax.tree.map(lambda leaf: selector(leaf, at), q)
    if axis in axes_of_several_bases(q):
        q = _map_basis(lambda leaf: selector(leaf, at), q)
    if q.format.group_size == "tensor":
        return dataclasses.replace(q, codes=selector(q.codes, at))
    part = dataclasses.replace(q, **jax.tree.map(lambda a: selector(a, at), row_leaves(q)))
    if not q.format.double_quant:
        return part
    sizes = q.scales.shape[stack:]
    indices = [jnp.arange(size) for size in sizes]
    indices[at - stack] = selector(indices[at - stack], 0)
    return with_plain_scales(part, jnp.ravel_multi_index(jnp.ix_(*indices), sizes, mode="clip"))


def join_shards(q: QArray, axis: int, gather: Selector) -> QArray | None:
    """Applies an `all_gather` along `axis` to the leaves. None if they would form no `QArray`."""
    if axis < stack_ndim(q):
        return jax.tree.map(lambda leaf: gather(leaf, axis), q)
    if has_basis(q):
        return None
    q = with_channel_scales(q)
    if axis in kept_axes(q):
        return jax.tree.map(lambda leaf: gather(leaf, kept_axes(q).index(axis)), q)
    group = q.format.group_size
    is_whole = isinstance(group, int) and depth_of(q) % math.lcm(group, CHUNK) == 0
    if not is_whole or axis != grouped_axes(q)[0]:
        return None
    return jax.tree.map(lambda leaf: gather(leaf, leaf.ndim - 1), q)


def is_stack_of(q: QArray, batch: Sequence[int]) -> bool:
    """Whether `batch` lists the axes that stack matrices, leaving aside those of length 1."""
    stack = range(stack_ndim(q))
    return [a for a in batch if q.shape[a] != 1] == [a for a in stack if q.shape[a] != 1]


def as_matrices(q: QArray, batch: Sequence[int]) -> QArray:
    """Flattens `q` to `[*batch, channels, depth]`, the form that the kernels take.

    `batch` lists the axes to keep, in increasing order. The codes move only if those are not the
    leading ones.
    """
    kept = kept_axes(q)
    channels = [axis for axis in kept if axis not in batch]
    if not is_stack_of(q, batch):
        q = _reorder(q, [kept.index(axis) for axis in (*batch, *channels)], len(channels))
        lead = q.codes.shape[: len(batch)]
    else:
        lead = tuple(q.shape[axis] for axis in batch)
    own = stack_ndim(q)
    leaves: dict[str, Any] = {
        name: a.reshape(*lead, math.prod(a.shape[own:-1]), a.shape[-1])
        for name, a in row_leaves(q).items()
    }
    for name in {"block_scales", "centre"} - leaves.keys():
        leaves[name] = jax.tree.map(lambda a: a.reshape(*lead, a.shape[-1]), getattr(q, name))
    layout = Layout.of((*leaves["codes"].shape[:-1], depth_of(q)), [len(lead) + 1], len(lead))

    def per_matrix(leaf: jax.Array) -> jax.Array:
        shared = jnp.broadcast_to(leaf, (*q.codes.shape[:own], *leaf.shape[own:]))
        return shared.reshape(*lead, 1, shared.shape[-1])

    matrices = dataclasses.replace(_map_basis(per_matrix, q), layout=layout, **leaves)
    return with_input_scales(matrices)


def axes_of_several_bases(q: QArray) -> set[int]:
    """The axes along which the rotation or order varies, which cannot be a product's channels."""
    return {
        axis
        for leaf in basis_leaves(q).values()
        for axis, size in zip(kept_axes(q), leaf.shape, strict=False)
        if size > 1
    }


def _map_basis(fn: Callable[[jax.Array], jax.Array], q: QArray) -> QArray:
    return dataclasses.replace(q, **jax.tree.map(fn, basis_leaves(q)))


def reverse_axes(q: QArray) -> QArray:
    grouped = tuple(-1 - axis for axis in grouped_axes(q))
    kept = len(kept_axes(q))
    if kept > 1 or stack_ndim(q):
        validate(q)  # Once its scales are decoded, a mismatch would no longer show.
        q = _reorder(q, range(kept)[::-1], channel_ndim=kept)
    return dataclasses.replace(q, layout=dataclasses.replace(q.layout, grouped=grouped))


def _reorder(q: QArray, order: Sequence[int], channel_ndim: int) -> QArray:
    """Permutes all but the last axis of the leaves."""
    units = [axis for axis in order if q.codes.shape[axis] == 1]
    longer = [axis for axis in order if axis not in units]

    def reordered(a: jax.Array) -> jax.Array:
        # With no axes of length 1 in it, XLA can cancel this transpose against a later one.
        moved = a.squeeze(units).transpose(*map(sorted(longer).index, longer), len(longer))
        return moved.reshape(*(a.shape[axis] for axis in order), a.shape[-1])

    q = jax.tree.map(reordered, with_channel_scales(q))
    return dataclasses.replace(q, layout=dataclasses.replace(q.layout, channel_ndim=channel_ndim))
