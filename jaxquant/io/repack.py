"""Moves another library's codes into the stored layout, a few rows at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.elements import Element
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.packing import CHUNK, pack, resize
from jaxquant.formats.qarray import Layout
from jaxquant.io.tensor import aligned_empty

_PIECE_WEIGHTS = 1 << 19


def by_rows(shape: tuple[int, ...], convert: Callable[[int, int], Sequence[Any]]) -> list[Any]:
    """Joins the `[rows, n]` arrays of `convert(start, stop)` into `[*shape[:-1], n]` arrays.

    Working in pieces keeps the unpacked levels, several times the size of the codes, small.
    """
    rows, step = math.prod(shape[:-1]), max(1, _PIECE_WEIGHTS // max(1, shape[-1]))
    results: list[np.ndarray] = []
    for start in range(0, max(1, rows), step):
        pieces = convert(start, min(rows, start + step))
        results = results or [aligned_empty((rows, a.shape[1]), a.dtype) for a in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result[start : start + step] = piece
    return [jax.device_put(a.reshape(*shape[:-1], a.shape[1])) for a in results]


def codes_of(levels: np.ndarray, fmt: Format) -> jax.Array:
    """Packs `levels[rows, depth]`."""
    return _pack(levels, element_of(fmt))


def row_layout(shape: tuple[int, ...], batch_dims: int) -> Layout:
    """The layout of an array whose groups run along its last axis."""
    return Layout.of(shape, [len(shape) - 1], batch_dims)


@functools.partial(jax.jit, static_argnums=1)
def _pack(levels: jax.Array, element: Element) -> jax.Array:
    depth = levels.shape[-1]
    return pack(resize(levels.astype(jnp.int32), depth + -depth % CHUNK), element)
