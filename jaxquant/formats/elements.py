"""The table of element types, which says how the code of one weight is stored and decoded."""

import dataclasses
import enum
import functools
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

E4M3, E5M2 = jnp.dtype("float8_e4m3fn"), jnp.dtype("float8_e5m2")
E8M0 = jnp.dtype("float8_e8m0fnu")

Table = tuple[float, ...]

TRELLIS_ZERO = 64  # A trellis's values are integers, which this makes unsigned in seven bits.


class Packing(enum.Enum):
    """How a chunk of 32 codes lies in memory. `packing.py` has the order of the bits."""

    BYTES = enum.auto()  # A byte holds one code.
    NIBBLES = enum.auto()  # A uint16 holds four codes.
    BIT_PLANES = enum.auto()  # A uint32 holds one bit of every code.


class Codebook(NamedTuple):
    """The two tables that decode a trellis element. See `trellis.py`."""

    coarse: tuple[int, ...]
    fine: tuple[int, ...]
    deviation: float  # The standard deviation of the normal values that it was fitted to.
    error: float  # Its mean square error on those, over their variance.


@dataclasses.dataclass(frozen=True)
class Element:
    """The traits of one element type. A weight's code, or level, is an integer in `[0, 2**bits)`.

    Before scaling, its value is `table[level]`, or the `float8` with those bits, or for an integer
    element `level - middle`. In a `trellis` it depends on the levels before it too.
    """

    bits: int
    packing: Packing
    table: Table | None = None
    float8: np.dtype | None = None
    trellis: Codebook | None = None
    # The defaults of `Format`.
    group_size: int | Literal["channel"] = 64
    scale_dtype: np.dtype = jnp.dtype("float32")

    @property
    def is_integer(self) -> bool:
        return self.table is None and self.float8 is None and self.trellis is None

    @property
    def top(self) -> int:
        """The highest level."""
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The level that stands for zero in a symmetric integer format."""
        return 2 ** (self.bits - 1)

    @functools.cached_property
    def values(self) -> Table:
        """The distinct finite values of the levels, with no scale or offset, in rising order."""
        if self.float8 is not None:
            values = np.arange(256, dtype=np.uint8).view(self.float8).astype(np.float32)
        elif self.trellis:  # Of these, a weight can have only some.
            values = np.arange(-TRELLIS_ZERO, TRELLIS_ZERO, dtype=np.float32)
        else:
            values = np.array(self.table or range(-self.middle, self.middle), np.float32)
        return tuple(np.unique(values[np.isfinite(values)]).tolist())

    @property
    def largest(self) -> float:
        """The largest magnitude among `values`."""
        return max(-self.values[0], self.values[-1])

    @property
    def is_symmetric(self) -> bool:
        return self.values == tuple(-value for value in reversed(self.values))

    @functools.cached_property
    def int8_unit(self) -> float:
        """The step to which int8 compute rounds a table: `largest / n`, for an `n` of at most 127.

        `n` is the greatest that keeps every value exact, or 127 if none does.
        """
        counts = np.arange(127, 0, -1)
        steps = np.outer(counts, self.values) / self.largest
        is_exact = (np.abs(steps - np.round(steps)) < 1e-4).all(axis=1)
        return self.largest / int(counts[is_exact.argmax()])

    @property
    def int8_table(self) -> list[int]:
        return [round(value / self.int8_unit) for value in self.table or ()]


# Quantiles of the normal distribution (QLoRA, arXiv 2305.14314), as bitsandbytes has them.
_NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def _with_sign_bit(*magnitudes: float) -> Table:
    return (*magnitudes, *(-m for m in magnitudes))


_E2M1 = _with_sign_bit(0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BNB_FP4 = _with_sign_bit(*(float(np.float32(v / 12)) for v in (0, 0.0625, 8, 12, 4, 6, 2, 3)))

# They were fitted for the least error of the search on normal values.
_CODEBOOKS = {
    2: Codebook(
        coarse=(1, 3, 5, 8, 10, 13, 15, 18, 21, 24, 27, 31, 36, 41, 49, 63),
        fine=(0,) * 16,
        deviation=26.75,
        error=0.075,
    ),
    3: Codebook(
        coarse=(0, 2, 4, 6, 8, 10, 12, 14, 16, 19, 22, 25, 29, 34, 40, 51),
        fine=(0, 1, 0, 2, 0, 4, 0, 12, 0, 0, 0, 0, 0, 0, 0, 0),
        deviation=21.5,
        error=0.0195,
    ),
    4: Codebook(
        coarse=(-1, 1, 3, 5, 7, 9, 10, 13, 14, 17, 19, 22, 26, 30, 36, 44),
        fine=(0, 1, 1, 2, 0, 1, 2, 3, 0, 1, 3, 5, 0, 3, 9, 18),
        deviation=18.75,
        error=0.005,
    ),
    5: Codebook(
        coarse=(-1, 0, 2, 3, 5, 7, 9, 11, 13, 15, 17, 20, 23, 27, 32, 37),
        fine=(0, 1, 1, 1, 2, 2, 3, 3, 0, 1, 3, 6, 8, 12, 16, 24),
        deviation=16.0,
        error=0.00133,
    ),
}


def _trellis(bits: int) -> Element:
    codebook, dtype = _CODEBOOKS[bits], jnp.dtype("bfloat16")
    return Element(bits, Packing.BIT_PLANES, trellis=codebook, group_size=256, scale_dtype=dtype)


ELEMENTS = {
    "int2": Element(2, Packing.BIT_PLANES),
    "int3": Element(3, Packing.BIT_PLANES),
    "int4": Element(4, Packing.NIBBLES),
    "int5": Element(5, Packing.BIT_PLANES),
    "int6": Element(6, Packing.BIT_PLANES),
    "int7": Element(7, Packing.BIT_PLANES),
    "int8": Element(8, Packing.BYTES),
    "nf4": Element(4, Packing.NIBBLES, table=_NF4),
    "fp4_e2m1": Element(4, Packing.NIBBLES, table=_E2M1),
    "fp4_bnb": Element(4, Packing.NIBBLES, table=_BNB_FP4),
    "fp8_e4m3": Element(8, Packing.BYTES, float8=E4M3, group_size="channel"),
    "fp8_e5m2": Element(8, Packing.BYTES, float8=E5M2, group_size="channel"),
    "mxfp4": Element(4, Packing.NIBBLES, table=_E2M1, group_size=32, scale_dtype=E8M0),
    "mxfp8": Element(8, Packing.BYTES, float8=E4M3, group_size=32, scale_dtype=E8M0),
    "nvfp4": Element(4, Packing.NIBBLES, table=_E2M1, group_size=16, scale_dtype=E4M3),
    **{f"trellis{bits}": _trellis(bits) for bits in _CODEBOOKS},
}


@functools.cache
def find_element(element: str | Table) -> Element:
    if isinstance(element, str):
        return ELEMENTS[element]
    return Element(4, Packing.NIBBLES, table=element)
