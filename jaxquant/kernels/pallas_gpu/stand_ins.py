"""What the interpreter runs in place of each function of `inline.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.packing import CHUNK
from jaxquant.kernels.pallas_gpu.unpack import Word


class ArrayOps:
    """The instructions of `unpack.Ops`, on NumPy arrays of words."""

    def shift(self, a: Word, bits: int) -> Word:
        return a << bits if bits > 0 else a >> -bits

    def add(self, a: Word, b: Word) -> Word:
        return np.uint32(a) + np.uint32(b)

    def logic(self, fn: Callable[[Any, Any, Any], Any], a: Word, b: Word, c: Word) -> Word:
        return fn(*map(np.uint32, (a, b, c)))

    def permute(self, low: Word, high: Word, selector: Word) -> Word:
        picks = [np.uint32(selector) >> 4 * i for i in range(4)]
        sources = [np.where(pick & 4, np.uint32(high), np.uint32(low)) for pick in picks]
        picked = [(s >> 8 * (pick & 3)) & 0xFF for s, pick in zip(sources, picks, strict=True)]
        return sum(byte << 8 * i for i, byte in enumerate(picked))


def map_words(
    fn: Callable[..., list[Word]],
    panel: jax.Array,
    dtype: np.dtype,
    words: int,
    table: Sequence[jax.Array] = (),
    layout: Any = None,
) -> jax.Array:
    register = np.uint16 if panel.dtype.itemsize < dtype.itemsize else np.uint32

    def on_host(panel: Any, *table: Any) -> np.ndarray:
        quads = np.asarray(panel).view(register).astype(np.uint32).reshape(len(panel), -1, 4)
        results = fn(ArrayOps(), quads, *map(np.asarray, table))
        return np.stack(results, axis=2).reshape(len(panel), -1).view(dtype)

    # XLA would take seconds to compile the bit logic of a table.
    shape = (len(panel), words * panel.shape[1] * max(1, panel.dtype.itemsize // dtype.itemsize))
    return jax.pure_callback(on_host, jax.ShapeDtypeStruct(shape, dtype), panel, *table)


def map_quads(
    fn: Callable[..., list[Word]],
    quads: Sequence[jax.Array],
    dtype: np.dtype,
    table: Sequence[jax.Array] = (),
) -> jax.Array:
    def on_host(*words: Any) -> np.ndarray:
        results = fn(ArrayOps(), *map(np.asarray, words))
        return np.hstack(results).view(dtype)

    result = jax.ShapeDtypeStruct((len(quads[0]), CHUNK), dtype)
    return jax.pure_callback(on_host, result, *quads, *table)


def gather(ref: Any, indices: jax.Array, layout: Any) -> jax.Array:
    return ref[...].at[indices].get(mode="fill", wrap_negative_indices=False)


def column(quads: jax.Array, index: int) -> jax.Array:
    return quads[:, index]


def repeated_column(quads: jax.Array, index: int) -> jax.Array:
    return jnp.broadcast_to(quads[:, index, None], quads.shape)


def mma(sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return sums + jnp.dot(a.astype(sums.dtype), b.astype(sums.dtype), precision="highest")


def synchronize() -> None:
    """The interpreter runs a warpgroup as one thread."""


def store_transposed(ref: Any, panel: jax.Array) -> None:
    ref[...] = panel.T
