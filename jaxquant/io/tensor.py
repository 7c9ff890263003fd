"""`Tensor`: an array that is still in its file, so that it can be checked before it is read."""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import jax
import numpy as np
from jax.sharding import Sharding

_ALIGNMENT = 64  # XLA:CPU adopts a buffer that is aligned so, and copies any other.
_PIECE_BYTES = 1 << 22


@dataclasses.dataclass(frozen=True)
class Tensor:
    """It is read, not mapped: a mapping doubles the resident size, and follows later writes."""

    file: BinaryIO
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int | None = None  # The CRC-32 of its bytes, if the file has one.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, shape: tuple[int, ...], dtype: Any) -> "Tensor":
        return dataclasses.replace(self, shape=shape, dtype=np.dtype(dtype))

    def rows(self, start: int, stop: int) -> "Tensor":
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return Tensor(self.file, offset, (stop - start, *self.shape[1:]), self.dtype)

    def read(self) -> np.ndarray:
        result = aligned_empty(self.shape, self.dtype)
        self.file.seek(self.offset)
        if self.file.readinto(result.reshape(-1).view(np.uint8)) != self.nbytes:  # type: ignore[attr-defined]
            raise ValueError("the file was cut short while it was being read.")
        self._check([result])
        return result

    def verify(self) -> None:
        """Raises unless its bytes match their checksum, if it has one. Little memory is needed."""
        self._check(self._pieces())

    def _pieces(self) -> Iterator[np.ndarray]:
        flat = self.view((self.nbytes,), np.uint8)
        for start in range(0, self.nbytes, _PIECE_BYTES):
            yield flat.rows(start, min(start + _PIECE_BYTES, self.nbytes)).read()

    def _check(self, pieces: Iterable[np.ndarray]) -> None:
        if self.checksum is not None and crc32(pieces) != self.checksum:
            raise ValueError("its values are damaged: they do not match their checksum.")

    def read_shard(self, index: tuple[slice, ...] | None) -> np.ndarray:
        """`read()[index]`, holding little more than the result."""
        spans = [range(size)[part] for size, part in zip(self.shape, index or (), strict=False)]
        if not spans or not index:
            return self.read()
        rows, shape = spans[0], tuple(map(len, spans))
        if shape[1:] == self.shape[1:]:
            return self.rows(rows.start, rows.stop).read()
        result = aligned_empty(shape, self.dtype)
        step = max(1, _PIECE_BYTES // max(1, self.rows(0, 1).nbytes))
        for i in range(0, len(rows), step):
            piece = rows[i : i + step]
            result[i : i + step] = self.rows(piece.start, piece.stop).read()[:, *index[1:]]
        return result

    def load(self, sharding: Sharding | None = None) -> Any:
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            return self.read()  # JAX would cut it to 32 bits.
        if sharding is None:
            return jax.device_put(self.read())
        self.verify()  # No shard has all the bytes.
        return jax.make_array_from_callback(self.shape, sharding, self.read_shard, self.dtype)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def crc32(pieces: Iterable[np.ndarray]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece.reshape(-1).view(np.uint8).data, checksum)
    return checksum
