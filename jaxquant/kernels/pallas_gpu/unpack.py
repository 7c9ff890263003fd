"""The bit logic that turns a register of codes into tensor-core operands.

At 4 bits it holds words `c` and `c + 1` of a chunk, so nibble `i` of each half is weight
`8i + c` or the next. Those are the pairs that a tensor core wants from that thread, for `c` even.
Each function takes the instructions as `ops`, which either emit PTX or model it on arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.elements import E4M3, TRELLIS_ZERO, Codebook
from jaxquant.formats.packing import CHUNK

Word = Any  # 32 bits: a register, an array of them, or an int.


class Ops(Protocol):
    def shift(self, a: Word, bits: int) -> Word:
        """Left for positive `bits`, and right, filling with zeros, for negative."""

    def add(self, a: Word, b: Word) -> Word: ...

    def logic(self, fn: Callable[[Any, Any, Any], Any], a: Word, b: Word, c: Word) -> Word:
        """Any bitwise function of three words: `lop3`."""

    def permute(self, low: Word, high: Word, selector: Word) -> Word:
        """Nibble `i` of `selector` picks byte `i` from the eight: `prmt`.

        A nibble's top bit may be set only where the byte that it picks is all zeros or all ones.
        """


def _and_xor(a: Any, mask: Any, b: Any) -> Any:
    return (a & mask) ^ b


def _merge(a: Any, mask: Any, b: Any) -> Any:
    return (a & mask) | (b & ~mask)


def _all(a: Any, b: Any, c: Any) -> Any:
    return a & b & c


def float_base(dtype: np.dtype) -> int:
    """The power of two at which consecutive floats of this dtype are one apart."""
    return 2 ** int(jnp.finfo(dtype).nmant)


def levels_as_floats(ops: Ops, word: Word, dtype: np.dtype) -> list[Word]:
    """Four pairs of `float_base(dtype) + level`, made by writing the level into the mantissa."""
    base = _pair_bits(float_base(dtype), dtype)
    return [ops.logic(_and_xor, ops.shift(word, -4 * i), 0x000F000F, base) for i in range(4)]


def bytes_as_floats(ops: Ops, word: Word, dtype: np.dtype, mask: int, flip: int = 0) -> list[Word]:
    """The pair `float_base(dtype) + ((byte & mask) ^ flip)`, for the two low bytes of `word`.

    The conversion instruction has an eighth of the throughput of these.
    """
    pair = ops.permute(word, 0, 0x4140)
    return [ops.logic(_and_xor, pair, mask * 0x10001, _pair_bits(float_base(dtype) + flip, dtype))]


def float8_as_floats(ops: Ops, word: Word, float8: np.dtype, dtype: np.dtype) -> list[Word]:
    """The pair `value / float8_unit(float8, dtype)`, for the two low bytes of `word`."""
    pair = ops.permute(word, 0, 0x1404)  # Each byte is now the high one of its half.
    # The exponent moves to the low end of the wider type's, under the sign.
    shift = int(jnp.finfo(dtype).nexp - jnp.finfo(float8).nexp)
    if not shift:
        return [pair]
    signed = ops.logic(_merge, pair, 0x80008000, ops.shift(pair, -shift))
    # The exponent's new top bits are zeros, but ones in a NaN or an infinity, which then stays one.
    top_bits = 0x10001 * (0x8000 - (0x8000 >> shift))
    return [ops.logic(_merge, _non_finite_marks(ops, word, float8), top_bits, signed)]


def _non_finite_marks(ops: Ops, word: Word, float8: np.dtype) -> Word:
    """Bytes 1 and 3 are all ones if bytes 0 and 1 of `word` are not finite, and else zeros."""
    # Such a code has only ones after its sign: for five bits in E5M2, and all seven in E4M3.
    ones = 7 if float8 == E4M3 else 5
    # Fold those into the three bits under the sign, which then pick the last of eight bytes.
    folded = ops.logic(_all, word, ops.shift(word, (ones - 3) // 2), ops.shift(word, ones - 3))
    return ops.permute(0, 0xFF000000, folded)


def float8_unit(float8: np.dtype, dtype: np.dtype) -> float:
    """Makes up for the difference between the biases of the two exponents."""
    return 2.0 ** int(jnp.finfo(float8).minexp - jnp.finfo(dtype).minexp)


# Two words whose bytes `i` are the levels of the weights `8i + c` and `8i + c + 1`.
EvenAndOdd = list[Word]


def planes_as_floats(ops: Ops, *planes: Word, dtype: np.dtype) -> list[Word]:
    """Four pairs of `float_base(dtype) + level`. See `_planes_as_levels`."""
    return _in_pairs(ops, _planes_as_levels(ops, planes, lowest_bit=0), dtype)


def _in_pairs(ops: Ops, levels: EvenAndOdd, dtype: np.dtype) -> list[Word]:
    """It reads seven bits of each level."""
    even, odd = levels
    pairs = [ops.permute(even, odd, 0x0400 + 0x0101 * i) for i in range(4)]
    return [ops.logic(_and_xor, p, 0x007F007F, _pair_bits(float_base(dtype), dtype)) for p in pairs]


def planes_as_bytes(ops: Ops, *planes: Word) -> list[Word]:
    """Two words of int8, with `level - middle` in their top bits, in `match_table`'s order."""
    levels = _planes_as_levels(ops, planes, lowest_bit=8 - len(planes))
    return [ops.logic(_and_xor, word, 0xFFFFFFFF, 0x80808080) for word in levels]


def trellis_as_floats(ops: Ops, *words: Word, dtype: np.dtype) -> list[Word]:
    """Four pairs of `float_base(dtype) + TRELLIS_ZERO + value`. See `_trellis_as_levels`."""
    return _in_pairs(ops, _trellis_as_levels(ops, words), dtype)


def trellis_as_bytes(ops: Ops, *words: Word) -> list[Word]:
    """Two words of int8 `2 * value`, in `match_table`'s order."""
    levels = _trellis_as_levels(ops, words)
    return [ops.logic(_and_xor, ops.shift(word, 1), 0xFEFEFEFE, 0x80808080) for word in levels]


def trellis_words(codebook: Codebook) -> np.ndarray:
    """The coarse values plus `TRELLIS_ZERO` as four words, and then the fine ones."""
    values = [*np.add(codebook.coarse, TRELLIS_ZERO), *codebook.fine]
    return np.array(values, np.uint8).view(np.uint32)


def _trellis_as_levels(ops: Ops, words: Sequence[Word]) -> EvenAndOdd:
    """`words` are the planes of its `Indices`, shifted right by `c`, and then `trellis_words`."""
    *planes, is_positive = words[:-8]

    def look_up(index_planes: Sequence[Word], table: Sequence[Word]) -> list[Word]:
        even, odd = _planes_as_levels(ops, index_planes, lowest_bit=0)
        nibbles = ops.logic(_merge, even, 0x0F0F0F0F, ops.shift(odd, 4))
        return [half for (half,) in _look_up(ops, nibbles, [table])]

    halves = look_up(planes[:4], words[-8:-4])
    if planes[4:]:
        halves = list(map(ops.add, halves, look_up(planes[4:], words[-4:])))
    low, high = halves
    signs = _planes_as_levels(ops, [is_positive], lowest_bit=0)
    levels = []
    for selector, bits in zip((0x6420, 0x7531), signs, strict=True):
        # A byte's seven low bits are then all ones where the value is negative.
        flips = ops.add(bits, 0x7F7F7F7F)
        levels.append(ops.logic(_and_xor, ops.permute(low, high, selector), 0xFFFFFFFF, flips))
    return levels


def _planes_as_levels(ops: Ops, planes: Sequence[Word], lowest_bit: int) -> EvenAndOdd:
    """Each of `planes` has one bit of a chunk's levels, and has been shifted right by `c`."""
    words: list[Word] = [0, 0]
    for bit, plane in enumerate(planes, lowest_bit):
        for place, word in enumerate(words):
            words[place] = ops.logic(
                _and_xor, ops.shift(plane, bit - place), 0x01010101 << bit, word
            )
    return words


def _pair_bits(value: int, dtype: np.dtype) -> int:
    return int(np.full(2, value, dtype).view(np.uint32)[0])


def table_as_floats(ops: Ops, word: Word, *table: Word) -> list[Word]:
    """Four pairs of a 16-bit table's values. `table` is as `table_words` gives it."""
    # Trading nibbles between the halves puts the two levels of each pair in one byte.
    word = ops.logic(
        _merge,
        ops.shift(word, 12),
        0x0F0F0000,
        ops.logic(_merge, ops.shift(word, -12), 0x0000F0F0, word),
    )
    halves = _look_up(ops, word, [table[:4], table[4:]])
    return [ops.permute(low, high, pair) for pair in (0x5140, 0x7362) for low, high in halves]


def levels_as_bytes(ops: Ops, word: Word) -> list[Word]:
    """Two words of int8 `16 * (level - 8)`, in the order of `match_levels`."""
    return [ops.logic(_and_xor, ops.shift(word, n), 0xF0F0F0F0, 0x80808080) for n in (4, 0)]


def table_as_bytes(ops: Ops, word: Word, *table: Word) -> list[Word]:
    """Two words of an int8 table's values, in the order of `match_table`."""
    return [values for (values,) in _look_up(ops, word, [table])]


def table_words(values: np.ndarray) -> np.ndarray:
    """The low bytes of 16 values as four words, and then their high bytes if they have any."""
    return np.ascontiguousarray(values.view(np.uint8).reshape(16, -1).T).view(np.uint32).ravel()


def _look_up(ops: Ops, word: Word, tables: Sequence[Sequence[Word]]) -> list[list[Word]]:
    """For each half of `word` and each table of 16 bytes, the four bytes that its nibbles index."""
    index = ops.logic(_and_xor, word, 0x77777777, 0)
    # `permute` reaches eight bytes, so a nibble's top bit chooses between two look-ups.
    side = ops.logic(_and_xor, ops.shift(word, -1), 0x44444444, 0x32103210)

    def in_table(table: Sequence[Word], index: Word, side: Word) -> Word:
        a, b, c, d = table
        return ops.permute(ops.permute(a, b, index), ops.permute(c, d, index), side)

    halves = [(ops.shift(index, n), ops.shift(side, n)) for n in (0, -16)]
    return [[in_table(table, *half) for table in tables] for half in halves]


# Byte `b` of register `r` of thread `t` is column `16r + 4t + b` to an int8 tensor core. The codes
# come in another order within each chunk, and it is cheaper to give the activations that order too.


def match_levels(x: jax.Array) -> jax.Array:
    """Byte `2h + p` of that register holds weight `16p + 8r + 2t + h`."""
    return _reorder_chunks(x, (2, 2, 4, 2), (1, 2, 3, 0))


def match_table(x: jax.Array) -> jax.Array:
    """Byte `b` of that register holds weight `8b + 2t + r`."""
    return _reorder_chunks(x, (4, 4, 2), (2, 1, 0))


def _reorder_chunks(x: jax.Array, digits: tuple[int, ...], order: tuple[int, ...]) -> jax.Array:
    chunks = x.reshape(x.size // CHUNK, *digits)
    return chunks.transpose(0, *(1 + axis for axis in order)).reshape(x.shape)
