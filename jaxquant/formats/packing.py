"""The packed layout of codes, which every back end reads as it is. See docs/formats.md.

Each channel is one row, cut into chunks of 32 weights. By the element's `Packing`, a chunk is:

- `BYTES`: 32 bytes. An integer is stored signed, as `level - 128`.
- `NIBBLES`: eight uint16 words. Nibble `i` of word `c` holds weight `8 * i + c`, so that one shift
  and one mask give eight consecutive weights.
- `BIT_PLANES`: one uint32 for each bit. Bit `k` of word `b` is bit `b` of the level of weight `k`.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.elements import Element, Packing

CHUNK = 32
WORDS_PER_CHUNK = 8  # Of nibbles.
OCTET = 8  # So many codes of any width fill whole bytes.

Size = TypeVar("Size", int, jax.Array)


def ceil_div(a: Size, b: int) -> Size:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def word_dtype(element: Element) -> np.dtype:
    if element.packing is Packing.BYTES:
        return np.dtype(np.int8 if element.is_integer else np.uint8)
    return np.dtype(np.uint16 if element.packing is Packing.NIBBLES else np.uint32)


def words_per_chunk(element: Element) -> int:
    return CHUNK * element.bits // (8 * word_dtype(element).itemsize)


def weights_per_word(element: Element) -> int:
    """For bytes and nibbles, where a word holds whole codes."""
    return 1 if element.packing is Packing.BYTES else CHUNK // WORDS_PER_CHUNK


def pack(levels: jax.Array, element: Element) -> jax.Array:
    """Packs integer `levels[..., depth]`, where `depth` is a multiple of `CHUNK`."""
    if element.packing is Packing.BYTES:
        return (levels - _byte_bias(element)).astype(word_dtype(element))
    *rows, depth = levels.shape
    if element.packing is Packing.BIT_PLANES:
        chunks = levels.astype(jnp.uint32).reshape(*rows, depth // CHUNK, CHUNK)
        bits = ((chunks >> b & 1) << _places(chunks) for b in range(element.bits))
        return lax.collapse(jnp.stack([a.sum(-1, jnp.uint32) for a in bits], -1), len(rows))
    nibbles = levels.astype(jnp.uint16).reshape(*rows, depth // CHUNK, 4, WORDS_PER_CHUNK)
    words = nibbles[..., 0, :]
    for nibble in range(1, 4):
        words |= nibbles[..., nibble, :] << 4 * nibble
    return words.reshape(*rows, depth // 4)


def unpack(codes: jax.Array, element: Element) -> jax.Array:
    """Returns the int32 levels, as `[..., chunks, CHUNK]`."""
    *rows, width = codes.shape
    chunks = width // words_per_chunk(element)
    if element.packing is Packing.BYTES:
        return codes.astype(jnp.int32).reshape(*rows, chunks, CHUNK) + _byte_bias(element)
    # Each word is broadcast over its chunk, so that XLA's inner loop is a whole chunk long.
    stacked = codes.astype(jnp.uint32).reshape(*rows, chunks, words_per_chunk(element))
    if element.packing is Packing.BIT_PLANES:
        return from_planes([stacked[..., i] for i in range(element.bits)])
    place, words = _places(stacked), [stacked[..., i, None] for i in range(stacked.shape[-1])]
    a, b, c, d = (low | (high << 16) for low, high in zip(words[::2], words[1::2], strict=True))
    pair = jnp.where(place & 4, jnp.where(place & 2, d, c), jnp.where(place & 2, b, a))
    return ((pair >> (16 * (place & 1) + 4 * (place >> 3))) & 15).astype(jnp.int32)


def from_planes(planes: Sequence[jax.Array]) -> jax.Array:
    """The int32 numbers `[..., CHUNK]` whose bits are in these uint32 words, the lowest first."""
    words = [plane[..., None] for plane in planes]
    place = _places(words[0])
    bits = (jnp.where(word & (1 << place), 1 << b, 0) for b, word in enumerate(words))
    return functools.reduce(jnp.bitwise_or, bits).astype(jnp.int32)


def unpack_places(codes: jax.Array, element: Element) -> list[jax.Array]:
    """For bytes and nibbles, the int32 levels at each place in a word, each shaped as `codes`."""
    words = codes.astype(jnp.int32)
    if element.packing is Packing.BYTES:
        return [words + _byte_bias(element)]
    return [(words >> 4 * nibble) & 15 for nibble in range(4)]


def _byte_bias(element: Element) -> int:
    return element.middle if element.is_integer else 0


def _places(chunks: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(jnp.arange(CHUNK, dtype=jnp.uint32), chunks.ndim)


def resize(a: jax.Array, length: int, mode: str = "constant") -> jax.Array:
    """Cuts or pads the last axis to `length`."""
    if a.shape[-1] >= length:
        return a[..., :length]
    padding = [(0, 0)] * (a.ndim - 1) + [(0, length - a.shape[-1])]
    return jnp.pad(a, padding, mode if a.size else "constant")


def split_groups(a: jax.Array, length: int, mode: str = "constant") -> jax.Array:
    """Reshapes the last axis to `[groups, length]`, padding the last group."""
    groups = max(1, ceil_div(a.shape[-1], length))
    return resize(a, groups * length, mode).reshape(*a.shape[:-1], groups, length)


def merge_groups(a: jax.Array, length: int) -> jax.Array:
    """Flattens the last two axes, and cuts or zero-pads the result to `length`."""
    return resize(lax.collapse(a, a.ndim - 2), length)
