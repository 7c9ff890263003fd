"""Reads llama.cpp's GGUF files."""

import contextlib
import importlib.util
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.qarray import QArray
from jaxquant.io import repack
from jaxquant.io.errors import naming
from jaxquant.io.gguf_blocks import BLOCK_TYPES

if TYPE_CHECKING:
    from jaxquant.io.gguf_file import Entry

_PLAIN_TYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


def load_gguf(path: str | os.PathLike[str]) -> dict[str, QArray | jax.Array]:
    """Reads the tensors of a GGUF model. Needs the `gguf` extra.

    Args:
      path: the file, or any part of a split model.

    Returns:
      The tensors by name, with matrices as `[out, in]`, to be used as `x @ w.T`. Q4_0, Q4_1, Q5_0,
      Q5_1, Q8_0, IQ4_NL, Q4_K, Q5_K and Q6_K become float32 QArrays without loss. Other quantized
      types become float32 arrays, with one warning. The rest are arrays of their saved dtype.

    Example:
      >>> weights = jq.io.load_gguf("model.gguf")
      >>> floats = jq.dequantize(weights)
    """
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("load_gguf needs the gguf package: run `pip install gguf`.")
    from jaxquant.io.gguf_file import open_model

    with contextlib.ExitStack() as files, naming(f"Cannot load {path}"):
        entries = open_model(Path(path), files)
        expanded: dict[str, list[str]] = {}
        for name, entry in entries.items():
            if (kind := entry.type.name) not in BLOCK_TYPES and kind not in _PLAIN_TYPES:
                if not entry.can_decode():
                    raise ValueError(f"at {name!r}: the gguf package cannot decode {kind}.")
                expanded.setdefault(kind, []).append(name)
        if expanded:
            kinds = ", ".join(
                f"{kind} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})"
                for kind, names in sorted(expanded.items())
            )
            warnings.warn(
                f"{path} has types that no Format holds, which are loaded as float32: {kinds}.",
                stacklevel=2,
            )
        return {name: _read(entry) for name, entry in entries.items()}


def _read(entry: "Entry") -> Any:
    kind, shape, data = entry.type.name, entry.shape, entry.data
    if kind in _PLAIN_TYPES:
        return data.view(shape, jnp.dtype(_PLAIN_TYPES[kind])).load()
    if kind not in BLOCK_TYPES:
        return repack.by_rows(shape, lambda *rows: [entry.to_floats(data.rows(*rows).read())])[0]
    fmt, unpack = BLOCK_TYPES[kind]

    def convert(start: int, stop: int) -> tuple[Any, ...]:
        blocks = data.rows(start, stop).read().reshape(-1, entry.block_bytes)
        per_row = data.shape[1] // entry.block_bytes
        levels, *rest = (a.reshape(stop - start, per_row * a.shape[1]) for a in unpack(blocks))
        return repack.codes_of(levels, fmt), *rest

    codes, scales, *offsets = repack.by_rows(shape, convert)
    layout = repack.row_layout(shape, batch_dims=max(0, len(shape) - 2))
    offset = offsets[0] if offsets else None
    return QArray(codes, scales, offset, None, None, fmt, np.dtype(np.float32), layout)
