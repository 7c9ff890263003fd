"""The table of element types: what the code of one weight stands for."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Element:
    """A code is a level in `[0, 2**bits)`. It indexes `table`, or else counts steps from a zero."""

    bits: int
    table: tuple[float, ...] | None = None

    @property
    def top(self) -> int:
        """The highest level."""
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The level that stands for zero in a symmetric integer format."""
        return 2 ** (self.bits - 1)


# Quantiles of the normal distribution (Dettmers et al., QLoRA), as bitsandbytes has them.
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

ELEMENTS = {
    "int4": Element(bits=4),
    "int8": Element(bits=8),
    "nf4": Element(bits=4, table=_NF4),
}
