"""Lists the tensors of a GGUF model. This is the one module that needs the `gguf` extra."""

import contextlib
import dataclasses
import math
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxquant.io.errors import naming
from jaxquant.io.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Entry:
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # In NumPy's order, which is the reverse of GGUF's.
    data: Tensor  # [rows, bytes]

    def to_floats(self, rows: np.ndarray) -> np.ndarray:
        return gguf.quants.dequantize(rows, self.type)

    def can_decode(self) -> bool:
        try:
            self.to_floats(np.zeros((1, self.block_bytes), np.uint8))
        except NotImplementedError:
            return False
        return True

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.type][1]


def open_model(path: Path, files: contextlib.ExitStack) -> dict[str, Entry]:
    """The tensors of `path`, and of its siblings if the model is split."""
    entries, count = _open_part(path, files)
    if count <= 1:
        return entries
    if not (match := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", path.name)):
        raise ValueError(
            f"it is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf."
        )
    entries = {}
    for number in range(1, count + 1):
        part = path.with_name(f"{match[1]}-{number:05}{match[2]}")
        with naming(part.name):
            entries |= _open_part(part, files)[0]
    return entries


def _open_part(path: Path, files: contextlib.ExitStack) -> tuple[dict[str, Entry], int]:
    file = files.enter_context(path.open("rb"))
    try:
        reader = _Reader(path)
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ValueError(
            f"it is cut short, or is no GGUF file that the gguf package can read ({error})."
        ) from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError("it is big-endian; convert it with gguf-convert-endian.")
    entries = {}
    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        weights, size = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        rows = math.prod(shape[:-1]), math.prod(shape[-1:]) // weights * size
        data = Tensor(file, tensor.data_offset, rows, np.dtype(np.uint8))
        entries[tensor.name] = Entry(tensor.tensor_type, shape, data)
    parts = reader.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
    return entries, parts.contents() if parts else 1


class _Reader(gguf.GGUFReader):
    """Steps over the metadata's lists.

    The base class makes NumPy arrays of every item. For a tokenizer, that takes more time and
    memory than the weights of a small model do.
    """

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        item, count = struct.unpack_from("<IQ", self.data, orig_offs)
        end = orig_offs + struct.calcsize("<IQ")
        if item in self.gguf_scalar_to_np:
            end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        elif item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", self.data, end)[0]
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]
