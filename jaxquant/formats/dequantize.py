"""From a `QArray` back to floats."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.basis import basis_of, from_stored, has_basis
from jaxquant.formats.format import element_of
from jaxquant.formats.levels import to_weights
from jaxquant.formats.mesh import explicit_mesh, float_type, with_result_sharding
from jaxquant.formats.packing import CHUNK, merge_groups, resize, unpack
from jaxquant.formats.qarray import QArray, depth_of, group_length_of, is_qarray, padded_depth_of
from jaxquant.formats.rearrange import from_rows
from jaxquant.formats.scales import decode_offsets, decode_scales
from jaxquant.formats.trees import flatten
from jaxquant.formats.trellis import decode_values
from jaxquant.formats.validate import validate


def dequantize(tree: Any) -> Any:
    """Returns the float array that a `QArray` stands for, in its original shape and dtype.

    Given a tree, replaces each `QArray` in it and leaves the other leaves as they are.

    Example:
      >>> jq.dequantize(jq.quantize(jnp.array([-8.0, 0.9, 3.2]), "int4")).tolist()
      [-8.0, 1.0, 3.0]
    """
    leaves, unflatten = flatten(tree, is_qarray)
    return unflatten([_dequantize(a) if is_qarray(a) else a for _, a in leaves])


# An empty array's leaves are never read, but `jit` needs them to choose the devices.
@functools.partial(jax.jit, keep_unused=True)
def _dequantize(q: QArray) -> jax.Array:
    validate(q)
    if explicit_mesh(q):
        return with_result_sharding(_to_floats, float_type(q).sharding, q)
    return _to_floats(q)


def _to_floats(q: QArray) -> jax.Array:
    # A weight near the dtype's limit may round past it. So clip it, unless its scale is not finite.
    largest = float(jnp.finfo(q.dtype).max)
    if has_basis(q):
        rows = decode_rows(q)
        rows = jnp.where(jnp.isfinite(rows), jnp.clip(rows, -largest, largest), rows)
        return from_rows(rows.astype(q.dtype), q)
    values = decode(q)
    is_finite = jnp.isfinite(decode_scales(q))
    if (offsets := decode_offsets(q)) is not None:
        is_finite &= jnp.isfinite(offsets)
    values = jnp.where(spread(is_finite, q), jnp.clip(values, -largest, largest), values)
    return from_rows(merge_groups(values.astype(q.dtype), depth_of(q)), q)


def decode_rows(q: QArray) -> jax.Array:
    """The float32 weights, as `[*stack, *channels, depth]`."""
    # Fused with the reshape, decoding would divide each index and not be vectorized.
    rows = merge_groups(lax.optimization_barrier(decode(q)), depth_of(q))
    return from_stored(rows, basis_of(q)) if has_basis(q) else rows


def decode(q: QArray) -> jax.Array:
    """The stored float32 values, as `[*stack, *channels, chunks, CHUNK]`, padding included."""
    if element_of(q.format).trellis:
        return decode_values(q.codes, element_of(q.format)) * spread(decode_scales(q), q)
    offsets = jax.tree.map(lambda a: spread(a, q), decode_offsets(q))
    levels = unpack(q.codes, element_of(q.format))
    return to_weights(levels, spread(decode_scales(q), q), offsets, q.format)


def spread(per_group: jax.Array, q: QArray) -> jax.Array:
    """Lays out one value per group so that it broadcasts against `[..., chunks, CHUNK]`."""
    if per_group.shape[-1] == 1:
        return per_group[..., None]
    length, chunks = group_length_of(q), padded_depth_of(q) // CHUNK
    if length % CHUNK == 0:
        return resize(jnp.repeat(per_group, length // CHUNK, axis=-1), chunks)[..., None]
    per_weight = resize(jnp.repeat(per_group, length, axis=-1), chunks * CHUNK)
    return per_weight.reshape(*per_group.shape[:-1], chunks, CHUNK)
