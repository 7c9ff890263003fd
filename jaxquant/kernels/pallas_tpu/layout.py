"""How XLA lays out an array in a TPU's memory.

It tiles two axes, and picks the two that need the least padding, which may not be the last two in
their order. A kernel takes only row-major operands, so XLA would copy such an array on every call,
unless the kernel asks for the transpose that it already is.
"""

import itertools
from typing import Any

LANES = 128
SUBLANES = 8


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def has_channels_in_lanes(codes: Any) -> bool:
    """Whether `codes[*stack, channels, words]` lies in memory as `[*stack, words, channels]`."""
    return _tiled_axes(codes) == (-1, -2)


def interleaves_matrices(codes: Any) -> bool:
    """Whether an axis of the stack is tiled, so that no matrix is contiguous."""
    return any(axis < -2 and codes.shape[axis] > 1 for axis in _tiled_axes(codes))


def _tiled_axes(a: Any) -> tuple[int, ...]:
    """The axes, counted from the end, that go into sublanes and into lanes."""

    def padded_size(axes: tuple[int, ...]) -> int:
        height, width = (a.shape[axis] for axis in axes)
        # A short axis gets a short tile, but at least one whole 32-bit word.
        tile = min(SUBLANES, max(4 // a.dtype.itemsize, 1 << (height - 1).bit_length()))
        return a.size // (height * width) * round_up(height, tile) * round_up(width, LANES)

    # Of equally good choices the first wins, which is the nearest to row-major.
    pairs = [pair[::-1] for pair in itertools.permutations(range(-1, -a.ndim - 1, -1), 2)]
    return min(pairs, key=padded_size)
