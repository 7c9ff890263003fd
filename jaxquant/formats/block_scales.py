"""Scales and offsets that are small integers, under a float for each block of groups.

A format with `scale_bits` stores them so, as GGUF's K types do. With `b` bits:

    scale = (code - 2**(b - 1)) * block_scale                  # offset=None
    scale = code * block_scale, offset = code * block_offset   # offset="float"

Each channel is padded to whole blocks. Its codes are one little-endian stream of bits, so eight of
them fill `b` bytes. `block_scales` has each block's scale, followed by its offset if it has one.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.format import Format, group_count
from jaxquant.formats.packing import OCTET, ceil_div, resize, round_up, split_groups
from jaxquant.formats.qarray import QArray


def block_count(fmt: Format, depth: int) -> int:
    """The blocks in one channel."""
    return ceil_div(group_count(fmt, depth), fmt.scale_block)


def bytes_in_block(fmt: Format) -> int:
    """Of the codes of its scales. Those of its offsets take as many."""
    return fmt.scale_block * fmt.scale_bits // 8


def floats_in_block(fmt: Format) -> int:
    return 2 if fmt.offset else 1


def zero_code(fmt: Format) -> int:
    return 0 if fmt.offset else 2 ** (fmt.scale_bits - 1)


def count_range(fmt: Format) -> tuple[int, int]:
    """The least and the greatest integer that a block's float is multiplied by."""
    return -zero_code(fmt), 2**fmt.scale_bits - 1 - zero_code(fmt)


def pack_codes(codes: jax.Array, fmt: Format) -> jax.Array:
    """From integers `[..., groups]` to uint8 `[..., bytes]`."""
    whole = resize(codes, round_up(codes.shape[-1], fmt.scale_block))
    octets, width = split_groups(whole.astype(jnp.int32), OCTET), fmt.scale_bits

    def byte(start: int) -> jax.Array:
        shifts = {i: i * width - start for i in range(OCTET) if -width < i * width - start < 8}
        parts = (octets[..., i] << n if n > 0 else octets[..., i] >> -n for i, n in shifts.items())
        return sum(parts, jnp.int32(0)) & 255

    packed = jnp.stack([byte(start) for start in range(0, OCTET * width, 8)], axis=-1)
    return lax.collapse(packed, packed.ndim - 2).astype(jnp.uint8)


def unpack_codes(packed: jax.Array, fmt: Format) -> jax.Array:
    """The int32 codes, as `[..., blocks, groups in a block]`."""
    width = fmt.scale_bits
    octets = split_groups(packed.astype(jnp.int32), width)

    def code(start: int) -> jax.Array:
        low, high = octets[..., start // 8], octets[..., min(start // 8 + 1, width - 1)]
        return (low | high << 8) >> start % 8 & 2**width - 1

    codes = jnp.stack([code(i * width) for i in range(OCTET)], axis=-1)
    return split_groups(lax.collapse(codes, codes.ndim - 2), fmt.scale_block)


def decode_blocks(q: QArray, groups: int) -> tuple[jax.Array, jax.Array | None]:
    """The float32 scales and offsets of the first `groups` of each channel."""
    fmt = q.format
    assert q.block_scales is not None
    floats = split_groups(q.block_scales.astype(jnp.float32), floats_in_block(fmt))

    def decode(packed: jax.Array, units: jax.Array) -> jax.Array:
        values = (unpack_codes(packed, fmt) - zero_code(fmt)).astype(jnp.float32) * units
        return resize(lax.collapse(values, values.ndim - 2), groups)

    offsets = None if q.offsets is None else decode(q.offsets, floats[..., 1:])
    return decode(q.scales, floats[..., :1]), offsets
