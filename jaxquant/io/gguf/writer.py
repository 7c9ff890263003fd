"""Writes a GGUF file, a tensor at a time."""

import collections
import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant import atomic
from jaxquant.formats.trees import Shape
from jaxquant.io.gguf.reader import check_installed, gguf_metadata
from jaxquant.io.settings import Settings

_MAKER = {"general.quantized_by": "jaxquant"}


class Tensor(NamedTuple):
    type: str
    shape: Shape  # In NumPy's order.
    data: Callable[[], np.ndarray]  # Any array that has its bytes.


def check_output(path: Path) -> None:
    """Raises if writing `path` would fail, or lose a file that jaxquant did not write."""
    check_installed()
    if path.exists() and not _is_ours(path):
        raise FileExistsError(
            f"Cannot write {path}: it exists, and jaxquant did not write it. Name a new file."
        )
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomic.draft_in(path.resolve().parent):
        pass


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and _MAKER.items() <= gguf_metadata(path).items()
    except ValueError:
        return False


def write(path: Path, metadata: Settings, tensors: Mapping[str, Tensor]) -> None:
    check_output(path)
    with atomic.new_file(path) as draft:
        writer = _write_header(draft, metadata, tensors)
        try:
            for tensor in tensors.values():
                writer.write_tensor_data(np.ascontiguousarray(tensor.data()).view(np.uint8))
        finally:
            writer.close()


def most_overhead(metadata: Settings, tensors: Mapping[str, Tensor]) -> int:
    """The bytes of such a file that are not those of its tensors, whatever their types."""
    with tempfile.TemporaryDirectory() as scratch:
        writer = _write_header(path := Path(scratch, "header"), metadata, tensors)
        writer.close()
        return path.stat().st_size + writer.data_alignment * (1 + len(tensors))


def _write_header(path: Path, metadata: Settings, tensors: Mapping[str, Tensor]) -> Any:
    import gguf  # It is an extra.

    writer, types = gguf.GGUFWriter(path, metadata["general.architecture"]), gguf.GGUFValueType
    for key, value in (metadata | _MAKER).items():
        if key != "general.architecture":
            # llama.cpp wants its counts and token numbers unsigned.
            kind = types.UINT32 if type(value) is int else types.get_type(value)
            writer.add_key_value(key, value, kind)
    weights_in = collections.Counter[str]()
    for name, tensor in tensors.items():
        stored_as, size = gguf.GGMLQuantizationType[tensor.type], math.prod(tensor.shape)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[stored_as]
        nbytes = size // block_weights * block_bytes
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), nbytes, stored_as)
        weights_in[tensor.type] += size
    # Programs show this name. No other stands for a mixture, so it is that of the commonest type.
    common, known = weights_in.most_common(1)[0][0], gguf.LlamaFileType.__members__
    names = (f"MOSTLY_{common}", f"MOSTLY_{common}_M", "ALL_F32")
    writer.add_file_type(next(known[name] for name in names if name in known))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer
