"""Decodes the trellis elements, in which a weight's value depends on the codes before it.

It is trellis-coded quantization (Marcellin and Fischer, 1990) with a hashed state, as in QTIP
(Tseng et al., arXiv 2406.11235). Three bits of dither are hashed from the lowest bits of the last
levels, and `8 * level + dither` is a weight's position among the codebook's values. So rounding
one weight up or down moves the grids of those after it, and a search can find the moves that fit.

Everything works on bit planes, so that one instruction serves a whole chunk. docs/formats.md has
the same formulas for a single weight.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.elements import Element
from jaxquant.formats.levels import look_up
from jaxquant.formats.packing import CHUNK, from_planes

RUN = 256  # So many weights decode without those before them. kTrellisRun in trellis_hash.h
# One for each bit of the dither, from the lowest. They are even, so that no bit hashes itself.
_MULTIPLIERS = (0xC274, 0x6F24, 0xA252)
DITHERS = 2 ** len(_MULTIPLIERS)

Plane = Any  # An array of uint32 words, or of single bits.


class Indices(NamedTuple):
    """A value is `m = coarse[i] + fine[j]` if it is positive, and else `-1 - m`."""

    coarse: list[Plane]  # The bits of `i`, from the lowest.
    fine: list[Plane]  # Those of `j`. At 2 bits there are none.
    is_positive: Plane


def dither_planes(lowest: Plane, before: Plane) -> list[Plane]:
    """From a chunk's lowest plane and that of the chunk before, which is zero at a run's start."""
    recent = before >> 16
    *others, top = (lowest * m + (recent * m >> 16) for m in map(np.uint32, _MULTIPLIERS))
    return [*others, ~top]  # A run then starts with a middling dither, whose values are balanced.


def indices_of(position: Sequence[Plane]) -> Indices:
    """From the planes of the dither, followed by those of the level."""
    *others, is_positive = position
    *last, i0, i1, i2, i3 = (~(plane ^ is_positive) for plane in others)
    # Values lie further apart towards the ends, so `j` also says how far out `i` is.
    is_outer = i3 & i2 & i1
    if len(last) == 3:
        region = [is_outer & i0]
    else:
        region = [(is_outer & i0) | (~is_outer & i3), is_outer] if last else []
    return Indices([i0, i1, i2, i3], [*last, *region], is_positive)


@functools.cache
def value_table(element: Element) -> np.ndarray:
    """The integer for each `[level, dither]`. It rises with the level."""
    assert element.trellis
    positions = np.arange(2**element.bits * DITHERS)
    bits = [positions >> b & 1 == 1 for b in range(element.bits + len(_MULTIPLIERS))]
    *indices, is_positive = indices_of(bits)
    i, j = (sum(plane * 2**b for b, plane in enumerate(planes)) for planes in indices)
    magnitudes = np.array(element.trellis.coarse)[i] + np.array(element.trellis.fine)[j]
    return np.where(is_positive, magnitudes, -1 - magnitudes).reshape(-1, DITHERS)


def decode_values(codes: jax.Array, element: Element) -> jax.Array:
    """The float32 values before scaling, as `[..., chunks, CHUNK]`."""
    assert element.trellis
    *rows, words = codes.shape
    chunks = words // element.bits
    planes = jnp.unstack(codes.reshape(*rows, chunks, element.bits), axis=-1)
    continues = np.arange(chunks).reshape(*[1] * len(rows), chunks) % (RUN // CHUNK) > 0
    before = jnp.where(continues, jnp.roll(planes[0], 1, axis=-1), 0)
    coarse, fine, is_positive = indices_of([*dither_planes(planes[0], before), *planes])
    magnitudes = look_up(element.trellis.coarse, from_planes(coarse))
    if fine:
        magnitudes += look_up(element.trellis.fine[: 2 ** len(fine)], from_planes(fine))
    return jnp.where(from_planes([is_positive]), magnitudes, -1 - magnitudes)
