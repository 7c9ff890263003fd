"""The packed layout of codes, which every back end reads as it is. See docs/formats.md.

Each channel is one row, cut into chunks of 32 weights. At 8 bits a chunk is 32 signed bytes.
At 4 bits it is eight uint16 words, and nibble `i` of word `c` holds weight `8 * i + c`, so that
one shift and one mask give eight consecutive weights.
"""

import jax
import jax.numpy as jnp
from jax import lax

CHUNK = 32
WORDS_PER_CHUNK = 8


def weights_per_word(bits: int) -> int:
    return 1 if bits == 8 else CHUNK // WORDS_PER_CHUNK


def pack(levels: jax.Array, bits: int) -> jax.Array:
    """Packs integer `levels[..., depth]`, where `depth` is a multiple of `CHUNK`."""
    if bits == 8:
        return (levels - 128).astype(jnp.int8)
    *rows, depth = levels.shape
    planes = levels.astype(jnp.uint16).reshape(*rows, depth // CHUNK, 4, WORDS_PER_CHUNK)
    words = planes[..., 0, :]
    for nibble in range(1, 4):
        words |= planes[..., nibble, :] << 4 * nibble
    return words.reshape(*rows, depth // 4)


def unpack(codes: jax.Array, bits: int) -> jax.Array:
    """Returns the int32 levels, as `[..., chunks, CHUNK]`."""
    *rows, width = codes.shape
    chunks = width * weights_per_word(bits) // CHUNK
    if bits == 8:
        return codes.astype(jnp.int32).reshape(*rows, chunks, CHUNK) + 128
    words = codes.astype(jnp.int32).reshape(*rows, chunks, 1, WORDS_PER_CHUNK)
    shifts = 4 * lax.broadcasted_iota(jnp.int32, (*[1] * len(rows), 1, 4, 1), len(rows) + 1)
    return ((words >> shifts) & 15).reshape(*rows, chunks, CHUNK)


def unpack_planes(codes: jax.Array, bits: int) -> list[jax.Array]:
    """The int32 levels at each place within a word, each shaped as `codes`."""
    words = codes.astype(jnp.int32)
    return [words + 128] if bits == 8 else [(words >> 4 * nibble) & 15 for nibble in range(4)]


def resize(a: jax.Array, length: int, mode: str = "constant") -> jax.Array:
    """Cuts or pads the last axis to `length`."""
    if a.shape[-1] >= length:
        return a[..., :length]
    padding = [(0, 0)] * (a.ndim - 1) + [(0, length - a.shape[-1])]
    return jnp.pad(a, padding, mode if a.size else "constant")


def split_groups(a: jax.Array, length: int, mode: str = "constant") -> jax.Array:
    """Reshapes the last axis to `[groups, length]`, padding the last group."""
    groups = max(1, -(-a.shape[-1] // length))
    return resize(a, groups * length, mode).reshape(*a.shape[:-1], groups, length)


def merge_groups(a: jax.Array, length: int) -> jax.Array:
    """Flattens the last two axes, and cuts or zero-pads the result to `length`."""
    return resize(lax.collapse(a, a.ndim - 2), length)
