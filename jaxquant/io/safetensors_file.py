"""Lists the tensors of a safetensors file, and writes one atomically."""

import json
import os
import re
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxquant.io.replacing import copy_permissions, scratch_folder
from jaxquant.io.tensor import Tensor

METADATA = "__metadata__"

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_header(file: BinaryIO) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, unread, and the metadata."""
    try:
        # The library checks that the header is sound and covers the file, but gives no offsets.
        with safetensors.safe_open(file.name, "numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, or is not a safetensors file ({error}).") from None
    metadata = header.pop(METADATA, None) or {}
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"the tensor {name!r} has the unsupported type {entry['dtype']}.")
        offset, dtype = 8 + length + entry["data_offsets"][0], jnp.dtype(_DTYPES[entry["dtype"]])
        tensors[name] = Tensor(file, offset, tuple(entry["shape"]), dtype)
    return tensors, metadata


def write(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replaces `path` only once the whole of the new file is on the disk."""
    target = path.resolve()  # Writes through a link, as `open` does.
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save {path}: it exists, and is not a regular file.")
    try:
        with scratch_folder(target.parent) as scratch:
            draft, ordinary = scratch / "partial", scratch / "ordinary"
            ordinary.touch()  # It has the umask's mode, while the library makes its files private.
            safetensors.numpy.save_file(arrays, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            copy_permissions(target if target.exists() else ordinary, draft)
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    except safetensors.SafetensorError as error:
        if number := re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error)):  # Rust's words.
            errno = int(number[1] or number[2])
            raise OSError(errno, os.strerror(errno), str(path)) from None
        raise OSError(f"Cannot save {path}: {error}") from None
