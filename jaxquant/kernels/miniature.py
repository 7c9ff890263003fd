"""The small product that a trial runs in place of a real one.

It has the real product's tiles and fewer of them. Only whole tiles and whole groups are left out,
so each edge is as ragged as the real one, and no axis is ever longer.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxquant.formats.format import group_count
from jaxquant.formats.qarray import QArray, depth_of, group_length_or_zero


class Miniature(NamedTuple):
    rows: int
    channels: int
    depth: int
    tile: Hashable  # For the back end's `run`, which would choose another for so small a product.
    arithmetic: np.dtype  # What the kernel may round its operands to.


def shortened(size: int, unit: int, more_than: int) -> int:
    """Takes whole units off `size` for as long as it stays over `more_than`."""
    return size - unit * max(0, (size - more_than - 1) // unit)


def depth_unit(q: QArray, tile: int) -> int:
    """The shortest depth that is both whole tiles and whole groups."""
    return math.lcm(tile, group_length_or_zero(q) or tile)


def shortened_depth(q: QArray, tile: int, tiles: int) -> int:
    """The shortest depth that spans `tiles` tiles and several groups or blocks, if `q` does."""
    more_than = max((tiles - 1) * tile, group_length_or_zero(q) * (q.format.scale_block or 1))
    return shortened(depth_of(q), depth_unit(q, tile), more_than)


def shortened_channels(q: QArray, depth: int, tile: int, tiles: int) -> int:
    """The same for the channels, which also span several blocks of double-quantized scales."""
    more_than = max((tiles - 1) * tile, channels_in_a_scale_block(q, depth))
    return shortened(q.shape[-2], tile, more_than)


def channels_in_a_scale_block(q: QArray, depth: int) -> int:
    """How many channels of that depth share a block scale, or 0 unless `q` has several blocks."""
    if q.block_scales is None or q.format.scale_bits or q.block_scales.shape[-1] == 1:
        return 0
    return q.format.double_quant // group_count(q.format, depth)
