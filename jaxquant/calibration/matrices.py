"""The weights of a model as numbered matrices, which stay where they are until they are needed."""

import bisect
import dataclasses
import functools
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.calibration.devices import Devices
from jaxquant.calibration.discovery import Use
from jaxquant.formats.trees import Shape
from jaxquant.rounding.calibrated import sampled_columns

_CACHED_BYTES = 1 << 29


@dataclasses.dataclass(frozen=True, eq=False)
class WeightLeaf:
    """A weight among the parameters: one float matrix, or a stack of them."""

    path: str
    places: tuple[int, ...]  # Among the arrays of the parameters. A tied weight has several.
    values: Any
    use: Use

    @property
    def dtype(self) -> np.dtype:
        """As JAX holds it, which may be narrower than in NumPy."""
        return jax.dtypes.canonicalize_dtype(self.values.dtype)

    @property
    def stack(self) -> Shape:
        return self.values.shape[: self.use.batch_dims]

    @property
    def axes(self) -> tuple[int, ...]:
        """The grouped axes of one matrix."""
        return tuple(axis - self.use.batch_dims for axis in self.use.axis)

    @property
    def channel_shape(self) -> Shape:
        sizes = self.values.shape[self.use.batch_dims :]
        return tuple(size for axis, size in enumerate(sizes) if axis not in self.axes)

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    @property
    def depth(self) -> int:
        return math.prod(self.values.shape[axis] for axis in self.use.axis)


class Matrices:
    """Numbers the matrices of the leaves in order, and reads them as `[channels, depth]`."""

    def __init__(self, leaves: Sequence[WeightLeaf], devices: Devices) -> None:
        self.leaves, self.devices = leaves, devices
        counts = (math.prod(leaf.stack) for leaf in leaves)
        self._starts = list(itertools.accumulate(counts, initial=0))
        self._ids = dict(zip(leaves, map(range, self._starts, self._starts[1:]), strict=True))

    def ids_of(self, leaf: WeightLeaf) -> range:
        return self._ids[leaf]

    def leaf_of(self, matrix: int) -> WeightLeaf:
        return self.leaves[bisect.bisect(self._starts, matrix) - 1]

    def rows(self, matrix: int, dtype: Any = None) -> jax.Array:
        """On the devices, by default in the weight's own dtype."""
        leaf = self.leaf_of(matrix)
        values, index = leaf.values, np.unravel_index(matrix - self._ids[leaf].start, leaf.stack)
        if not self.devices.has(values):  # Then only this matrix of the stack travels.
            values, index = np.asarray(values)[index], ()
        position = [np.int32(i) for i in index]
        rows = _as_rows(self.devices.put(values), tuple(position), leaf.axes, dtype or leaf.dtype)
        release_pages(leaf.values, after=rows)
        return rows

    def float_rows(self, matrix: int) -> jax.Array:
        return self.rows(matrix, np.dtype(np.float32))

    def columns(self, matrices: Sequence[int]) -> jax.Array:
        """The mean `column_sizes` of matrices that share an input, and so its rotation."""
        each = (sampled_columns(self.rows(matrix)) / len(matrices) for matrix in matrices)
        return functools.reduce(jnp.add, map(jax.block_until_ready, each))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _as_rows(values: jax.Array, index: Any, axes: tuple[int, ...], dtype: Any) -> jax.Array:
    moved = jnp.moveaxis(values[index], axes, range(-len(axes), 0))
    return lax.collapse(lax.collapse(moved, -len(axes)), 0, -1).astype(dtype)


def release_pages(a: Any, after: Any = None) -> None:
    """If `a` is mapped from a file, takes the file's pages out of this process's memory."""
    is_shared = False
    while isinstance(a, np.ndarray | memoryview):
        is_shared |= getattr(a, "mode", None) in ("r+", "w+")
        a = a.obj if isinstance(a, memoryview) else a.base
    if not (isinstance(a, mmap.mmap) and hasattr(a, "madvise")):
        return
    # A private mapping that can be written to would lose its changes.
    if is_shared or memoryview(a).readonly:
        jax.block_until_ready(after)
        a.madvise(mmap.MADV_DONTNEED)


class MatrixCache:
    """Keeps the latest float32 matrices, since each batch in turn needs the same few."""

    def __init__(self, read: Callable[[int], jax.Array]) -> None:
        self._read = read
        self._held: dict[int, jax.Array] = {}

    def __call__(self, matrix: int) -> jax.Array:
        if matrix not in self._held:
            while sum(rows.nbytes for rows in self._held.values()) > _CACHED_BYTES:
                self._held.popitem()
            self._held[matrix] = self._read(matrix)
        return self._held[matrix]
