"""GGUF's tensor types, and how a tensor of each becomes an array or a `QArray`, and back.

A row of a tensor is a run of blocks. Most fields have the names that ggml gives them:
`qs` or `ql` holds the low bits of the levels `q`, `qh` their high bits, and `d` a scale.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.block_scales import unpack_codes
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.from_codes import from_codes
from jaxquant.formats.packing import unpack
from jaxquant.formats.qarray import QArray, row_leaves
from jaxquant.formats.trees import Shape
from jaxquant.io.gguf.bit_fields import (
    Field,
    Halves,
    InEachByte,
    Negated,
    Packed,
    Plain,
    Signed,
    Split,
)
from jaxquant.io.safetensors_file import DTYPES
from jaxquant.io.unread import Unread, by_rows

_IQ4_NL_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclasses.dataclass(frozen=True)
class BlockType:
    """A type that a `Format` holds exactly, and at the same size."""

    format: Format
    layout: np.dtype  # Of one block.
    # What `from_codes` takes.
    codes: Field
    scales: Field = Plain("d")
    offsets: Field | None = None
    block_scales: Field | None = None

    @property
    def weights(self) -> int:
        """In one block."""
        return int(self.format.group_size) * (self.format.scale_block or 1)

    @property
    def fields(self) -> dict[str, Field]:
        names = ("codes", "scales", "offsets", "block_scales")
        return {name: field for name in names if (field := getattr(self, name))}


def _layout(**fields: str) -> np.dtype:
    """Each field is a count and a type, as in `"16u1"` for sixteen bytes."""
    return np.dtype([(name, f"<{kind[-2:]}", (int(kind[:-2]),)) for name, kind in fields.items()])


_format = functools.partial(Format, group_size=32, scale_dtype="float16")
_FOUR_BITS = Packed("qs", 4, run=16)
_FIVE_BITS = Split(_FOUR_BITS, Packed("qh", 1, run=1))
_SCALE_AND_MINIMUM = Halves(Plain("d"), Negated("dmin"))
# Q4_K and Q5_K have eight scales and eight minima of 6 bits. The first four of each lie in four
# bytes. The last four have their top two bits above those, and their low bits in `rest`.
_SIX_BIT_LAYOUT = {"d": "1f2", "dmin": "1f2", "scales": "4u1", "minima": "4u1", "rest": "4u1"}
_SIX_BIT_SCALES, _SIX_BIT_MINIMA = [
    Halves(InEachByte(name, 6, 0), Split(InEachByte("rest", 4, shift), InEachByte(name, 2, 6)))
    for name, shift in (("scales", 0), ("minima", 4))
]

BLOCK_TYPES = {
    # w = d * (q - 8). 32 weights in 18 bytes: 4.5 bits a weight.
    "Q4_0": BlockType(_format("int4"), _layout(d="1f2", qs="16u1"), _FOUR_BITS),
    # w = d * q + m. 32 weights in 20 bytes: 5 bits a weight.
    "Q4_1": BlockType(
        _format("int4", offset="float"),
        _layout(d="1f2", m="1f2", qs="16u1"),
        _FOUR_BITS,
        offsets=Plain("m"),
    ),
    # w = d * (q - 16). 32 weights in 22 bytes: 5.5 bits a weight.
    "Q5_0": BlockType(_format("int5"), _layout(d="1f2", qh="4u1", qs="16u1"), _FIVE_BITS),
    # w = d * q + m. 32 weights in 24 bytes: 6 bits a weight.
    "Q5_1": BlockType(
        _format("int5", offset="float"),
        _layout(d="1f2", m="1f2", qh="4u1", qs="16u1"),
        _FIVE_BITS,
        offsets=Plain("m"),
    ),
    # w = d * q, where q is signed. 32 weights in 34 bytes: 8.5 bits a weight.
    "Q8_0": BlockType(_format("int8"), _layout(d="1f2", qs="32u1"), Signed("qs")),
    # w = d * values[q]. 32 weights in 18 bytes: 4.5 bits a weight.
    "IQ4_NL": BlockType(_format(_IQ4_NL_VALUES), _layout(d="1f2", qs="16u1"), _FOUR_BITS),
    # w = d * (scale - 32) * values[q], with a 6-bit scale for each 32 weights.
    # 256 weights in 136 bytes: 4.25 bits a weight.
    "IQ4_XS": BlockType(
        _format(_IQ4_NL_VALUES, scale_bits=6),
        _layout(d="1f2", scales_h="2u1", scales_l="4u1", qs="128u1"),
        _FOUR_BITS,
        Split(Packed("scales_l", 4, run=1), Packed("scales_h", 2, run=1)),
        block_scales=Plain("d"),
    ),
    # w = 2^(e - 127) * e2m1(q). 32 weights in 17 bytes: 4.25 bits a weight.
    "MXFP4": BlockType(Format("mxfp4"), _layout(e="1u1", qs="16u1"), _FOUR_BITS, Plain("e")),
    # w = d * scale * q - dmin * minimum, with a 4-bit scale and minimum for each 16 weights.
    # 256 weights in 84 bytes: 2.625 bits a weight.
    "Q2_K": BlockType(
        _format("int2", group_size=16, offset="float", scale_bits=4),
        _layout(scales="16u1", qs="64u1", d="1f2", dmin="1f2"),
        Packed("qs", 2, run=32),
        InEachByte("scales", 4, 0),
        InEachByte("scales", 4, 4),
        _SCALE_AND_MINIMUM,
    ),
    # w = d * (scale - 32) * (q - 4), with a 6-bit scale for each 16 weights.
    # 256 weights in 110 bytes: 3.4375 bits a weight.
    "Q3_K": BlockType(
        _format("int3", group_size=16, scale_bits=6),
        _layout(qh="32u1", qs="64u1", scales_l="8u1", scales_h="4u1", d="1f2"),
        Split(Packed("qs", 2, run=32), Packed("qh", 1, run=32)),
        Split(Packed("scales_l", 4, run=8), Packed("scales_h", 2, run=4)),
        block_scales=Plain("d"),
    ),
    # w = d * scale * q - dmin * minimum, with a 6-bit scale and minimum for each 32 weights.
    # 256 weights in 144 bytes: 4.5 bits a weight.
    "Q4_K": BlockType(
        _format("int4", offset="float", scale_bits=6),
        _layout(**_SIX_BIT_LAYOUT, qs="128u1"),
        Packed("qs", 4, run=32),
        _SIX_BIT_SCALES,
        _SIX_BIT_MINIMA,
        _SCALE_AND_MINIMUM,
    ),
    # The same formula. 256 weights in 176 bytes: 5.5 bits a weight.
    "Q5_K": BlockType(
        _format("int5", offset="float", scale_bits=6),
        _layout(**_SIX_BIT_LAYOUT, qh="32u1", qs="128u1"),
        Split(Packed("qs", 4, run=32), Packed("qh", 1, run=32)),
        _SIX_BIT_SCALES,
        _SIX_BIT_MINIMA,
        _SCALE_AND_MINIMUM,
    ),
    # w = d * scale * (q - 32), with a signed 8-bit scale for each 16 weights.
    # 256 weights in 210 bytes: 6.5625 bits a weight.
    "Q6_K": BlockType(
        _format("int6", group_size=16, scale_bits=8),
        _layout(ql="128u1", qh="64u1", scales="16u1", d="1f2"),
        Split(Packed("ql", 4, run=64), Packed("qh", 2, run=32)),
        Signed("scales"),
        block_scales=Plain("d"),
    ),
}


def type_of(fmt: Format) -> str:
    return next(name for name, kind in BLOCK_TYPES.items() if kind.format == fmt)


def to_blocks(q: QArray) -> np.ndarray:
    """The bytes of a matrix in one of these formats, as `[rows, bytes]`. No value changes."""
    kind, on_host = BLOCK_TYPES[type_of(q.format)], jax.tree.map(np.asarray, q)

    def convert(start: int, stop: int) -> list[np.ndarray]:
        parts = _unpacked(jax.tree.map(lambda leaf: leaf[start:stop], on_host))
        blocks = np.zeros((stop - start) * q.shape[1] // kind.weights, kind.layout)
        for name, field in kind.fields.items():
            field.write(blocks, np.asarray(parts[name]).reshape(len(blocks), -1))
        return [blocks.view(np.uint8).reshape(stop - start, -1)]

    return by_rows(q.shape, convert)[0]


@jax.jit
def _unpacked(q: QArray) -> dict[str, jax.Array]:
    parts = row_leaves(q) | {"codes": unpack(q.codes, element_of(q.format)).astype(jnp.uint8)}
    for name in parts.keys() & {"scales", "offsets"} if q.format.scale_bits else ():
        parts[name] = unpack_codes(parts[name], q.format).astype(jnp.uint8)
    return parts


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor of a GGUF file."""

    type: str
    shape: Shape  # In NumPy's order, which is the reverse of GGUF's.
    data: Unread  # [rows, bytes]
    to_floats: Callable[[np.ndarray], np.ndarray]  # The gguf package's decoder for such rows.

    @property
    def is_expanded(self) -> bool:
        """Whether it is quantized in a way that no `Format` holds, and so becomes floats."""
        return self.type not in BLOCK_TYPES and self.type not in DTYPES

    def weight(self) -> Unread:
        if self.type in DTYPES:  # GGUF names its plain types as safetensors does.
            return self.data.view(self.shape, jnp.dtype(DTYPES[self.type]))
        fmt = None if self.is_expanded else BLOCK_TYPES[self.type].format
        decode = self._repack if fmt else self._expand
        return Unread(self.shape, np.dtype(np.float32), self.data.nbytes, decode, fmt)

    def _expand(self) -> np.ndarray:
        return by_rows(self.shape, lambda *rows: [self.to_floats(self.data.rows(*rows).read())])[0]

    def _repack(self) -> QArray:
        kind = BLOCK_TYPES[self.type]

        def convert(start: int, stop: int) -> list[np.ndarray]:
            blocks = self.data.rows(start, stop).read().view(kind.layout)
            arrays = [field.read(blocks.ravel()) for field in kind.fields.values()]
            return [a.reshape(stop - start, blocks.shape[1] * a.shape[1]) for a in arrays]

        parts: dict[str, Any] = dict(zip(kind.fields, by_rows(self.shape, convert), strict=True))
        return from_codes(format=kind.format, axis=-1, **parts)
