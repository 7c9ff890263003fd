"""How scales are stored: as floats, in a byte each, or as the integers of `block_scales.py`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.block_scales import decode_blocks
from jaxquant.formats.elements import E4M3, E8M0
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.levels import decode_float8
from jaxquant.formats.mesh import explicit_mesh, with_result_sharding
from jaxquant.formats.qarray import QArray, group_count_of, stack_ndim


@functools.cache
def dynamic_tree() -> np.ndarray:
    """The 256 sorted values of the signed dynamic tree (Dettmers, arXiv 1511.04561)."""
    decades = [10.0 ** (e - 6) * (0.1 + 0.9 * (np.arange(2**e) + 0.5) / 2**e) for e in range(7)]
    positive = np.concatenate(decades)
    tree = np.concatenate([-positive[::-1], [0.0], positive, [1.0]]).astype(np.float32)
    tree.flags.writeable = False
    return tree


def nan_unless(is_valid: jax.Array, values: jax.Array) -> jax.Array:
    """Marks the other values with NaN, which is the scale of a group that is not finite."""
    # Run op by op, `jax_debug_nans` would raise for the constant, even where it is not chosen.
    with jax.debug_nans(False):
        return jnp.where(is_valid, values, jnp.nan)


def decode_scales(q: QArray, positions: jax.Array | None = None) -> jax.Array:
    """Returns the float32 scales of `q`, with one for each group along the last axis.

    If `q.scales` is only a part of each matrix's scales, `positions` says which part: it holds
    their flat indices, and has their shape less the stack axes.
    """
    if q.format.scale_bits:
        return _from_blocks(q)[0]
    if q.format.scale_dtype == E8M0:
        # The least, 2^-127, comes out as zero, to which XLA would flush it anyway.
        powers = lax.bitcast_convert_type(q.scales.astype(jnp.int32) << 23, jnp.float32)
        return nan_unless(q.scales != 255, powers)
    if q.block_scales is None:
        return q.scales.astype(jnp.float32)
    if q.centre is None:
        unit = lax.expand_dims(q.block_scales, range(stack_ndim(q) + 1, q.scales.ndim))
        return decode_float8(q.scales, E4M3) * unit.astype(jnp.float32)
    if explicit_mesh(q.scales):  # A lookup cannot tell its result's sharding.
        return with_result_sharding(decode_scales, jax.typeof(q.scales).sharding, q, positions)
    if not q.scales.size:
        return jnp.zeros(q.scales.shape, jnp.float32)
    stack, matrix = q.scales.shape[: stack_ndim(q)], q.scales.shape[stack_ndim(q) :]
    if positions is None:
        positions = jnp.arange(math.prod(matrix)).reshape(matrix)
    blocks = positions // min(q.format.double_quant, np.iinfo(np.int32).max)
    unit = jnp.take(q.block_scales.astype(jnp.float32), blocks, axis=-1, mode="clip")
    steps = jnp.take(dynamic_tree(), q.scales.astype(jnp.int32), mode="clip")
    return steps * unit + q.centre.reshape(*stack, *[1] * len(matrix))


def decode_offsets(q: QArray) -> jax.Array | None:
    """The float32 offsets or zero points, shaped as what `decode_scales` returns."""
    if q.offsets is None:
        return None
    return _from_blocks(q)[1] if q.format.scale_bits else q.offsets.astype(jnp.float32)


def _from_blocks(q: QArray) -> tuple[jax.Array, jax.Array | None]:
    if explicit_mesh(q.scales):  # Splitting a sharded axis needs to be told the result's sharding.
        return with_result_sharding(_from_blocks, jax.typeof(q.scales).sharding, q)
    return decode_blocks(q, group_count_of(q))


def byte_scale_values(fmt: Format) -> np.ndarray:
    """What each byte stands for, before any block scale and centre, for kernels that look it up."""
    if fmt.double_quant:
        return dynamic_tree()
    values = np.arange(256, dtype=np.uint8).view(fmt.scale_dtype).astype(np.float32)
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values)


def middle_weights(fmt: Format, scales: jax.Array, offsets: jax.Array) -> jax.Array:
    """The weight that the middle level of each group decodes to, in a format with offsets."""
    middle = element_of(fmt).middle
    return middle * scales + offsets if fmt.offset == "float" else (middle - offsets) * scales
