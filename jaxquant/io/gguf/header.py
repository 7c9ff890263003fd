"""Reads the header of one GGUF file. Importing this module needs the `gguf` extra."""

import array
import functools
import itertools
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxquant.io.gguf.blocks import Entry
from jaxquant.io.settings import Settings
from jaxquant.io.unread import Location, OpenFile, Unread


def can_decode(kind: str) -> bool:
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    try:
        gguf.quants.dequantize(np.zeros(block_bytes, np.uint8), gguf.GGMLQuantizationType[kind])
    except NotImplementedError:
        return False
    return True


class Header(gguf.GGUFReader):
    """Steps over the metadata's lists, and reads one only when it is asked for.

    The base class makes NumPy arrays of every item. For a tokenizer, that takes more time and
    memory than the weights of a small model do.
    """

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path)
        except (ValueError, LookupError, OverflowError, struct.error) as error:
            raise ValueError(
                f"it is cut short, or is no GGUF file that the gguf package can read ({error})."
            ) from None
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian; convert it with gguf-convert-endian.")

    def number(self, key: str, default: int) -> int:
        return self.fields[key].contents() if key in self.fields else default

    def metadata(self) -> Settings:
        fields = self.fields.items()
        return {key: self._value_of(field) for key, field in fields if not key.startswith("GGUF.")}

    def entries(self, file: OpenFile) -> dict[str, Entry]:
        entries = {}
        for tensor in self.tensors:
            shape, kind = tuple(reversed(tensor.shape.tolist())), tensor.tensor_type
            block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            rows = math.prod(shape[:-1]), math.prod(shape[-1:]) // block_weights * block_bytes
            data = Unread.raw(rows, np.uint8, Location(file, tensor.data_offset))
            to_floats = functools.partial(gguf.quants.dequantize, qtype=kind)
            entries[tensor.name] = Entry(kind.name, shape, data, to_floats)
        return entries

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        end = self._list_at(orig_offs)[1]
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _value_of(self, field: gguf.ReaderField) -> Any:
        if field.types[0] != gguf.GGUFValueType.ARRAY:
            return field.contents()
        # The list follows the key's length, the key and the value's type.
        return self._list_at(field.offset + 8 + len(field.name.encode()) + 4)[0]()

    def _list_at(self, start: int) -> tuple[Callable[[], list[Any]], int]:
        """A function that reads the list, and where the list ends."""
        item, count = struct.unpack_from("<IQ", self.data, start)
        start = end = start + struct.calcsize("<IQ")
        data = memoryview(self.data)
        if item in self.gguf_scalar_to_np:
            dtype = np.dtype(self.gguf_scalar_to_np[item])
            end += count * dtype.itemsize
            return lambda: np.frombuffer(data, dtype, count, start).tolist(), end
        if item == gguf.GGUFValueType.STRING:
            edges = array.array("Q", [start])
            for _ in range(count):
                edges.append(edges[-1] + 8 + struct.unpack_from("<Q", data, edges[-1])[0])
            spans = functools.partial(itertools.pairwise, edges)
            return lambda: [str(data[a + 8 : b], "utf-8", "replace") for a, b in spans()], edges[-1]
        if item != gguf.GGUFValueType.ARRAY:
            raise ValueError(f"a list has items of the unknown type {item}")
        inner = []
        for _ in range(count):
            read, end = self._list_at(end)
            inner.append(read)
        return lambda: [read() for read in inner], end
