"""Reads the 4-bit checkpoints that transformers saves with bitsandbytes."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxquant.formats.format import Format, element_of, float_dtype
from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import dynamic_tree
from jaxquant.io import repack, safetensors_file
from jaxquant.io.errors import naming, type_name
from jaxquant.io.tensor import Tensor

_STATE = ".quant_state.bitsandbytes__"
_ELEMENTS = {"nf4": "nf4", "fp4": "fp4_bnb"}
_LARGEST_STATE = 1 << 16  # In bytes. A real one has about 200.


def load_bitsandbytes(path: str | os.PathLike[str]) -> dict[str, QArray | jax.Array]:
    """Reads an NF4 or FP4 checkpoint, keeping its codes and scales.

    Args:
      path: the folder that `save_pretrained` wrote, or its one safetensors file, or its index.

    Returns:
      The tensors by name. A quantized weight is a QArray with PyTorch's shape, `[out, in]`, to be
      used as `x @ w.T`. The others are arrays of their saved dtype.

    Example:
      >>> weights = jq.io.load_bitsandbytes("llama-nf4")
      >>> weights["model.layers.0.mlp.up_proj.weight"].format
      Format('nf4', group_size=64)
    """
    path = Path(path)
    with contextlib.ExitStack() as files, naming(f"Cannot load {path}"):
        tensors = _open(path, files)
        readers: dict[str, Callable[[], Any]] = {}
        for state in [name for name in tensors if _STATE in name]:
            name = state.partition(_STATE)[0]
            with naming(f"at {name!r}"):
                readers[name] = _check_weight(name, tensors.pop(state), tensors)
        for name in tensors:
            if name.endswith(".SCB"):
                raise ValueError(f"{name!r} belongs to an 8-bit layer; only NF4 and FP4 are read.")
            if name.endswith((".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")):
                raise ValueError(f"{name!r} has no quant_state that uses it.")
        if not readers:
            raise ValueError("it holds no 4-bit bitsandbytes weights.")
        readers |= {name: tensor.load for name, tensor in tensors.items()}
        return {name: readers[name]() for name in sorted(readers)}


def _open(path: Path, files: contextlib.ExitStack) -> dict[str, Tensor]:
    """The tensors of all shards together, since a weight's may lie in two."""
    if path.is_dir():
        names = "model.safetensors", "model.safetensors.index.json"
        found = [path / name for name in names if (path / name).exists()]
        if not found:
            raise FileNotFoundError(f"{path} holds neither {names[0]} nor {names[1]}.")
        with naming(found[0].name):
            return _open(found[0], files)
    if path.suffix != ".json":
        return safetensors_file.read_header(files.enter_context(path.open("rb")))[0]
    shard_of = json.loads(path.read_bytes())["weight_map"]
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        with naming(shard):
            file = files.enter_context(path.with_name(shard).open("rb"))
            tensors |= safetensors_file.read_header(file)[0]
    if missing := shard_of.keys() - tensors.keys():
        raise ValueError(f"{shard_of[min(missing)]} lacks the tensor {min(missing)!r}.")
    return tensors


def _check_weight(name: str, state: Tensor, tensors: dict[str, Tensor]) -> Callable[[], QArray]:
    """Takes one weight's tensors out of `tensors`. Returns the function that reads it."""
    with naming("its quant_state is damaged"):
        if state.nbytes > _LARGEST_STATE:
            raise ValueError(f"it is {type_name(state)}.")
        settings = json.loads(state.read().tobytes())
        shape, block = tuple(settings["shape"]), settings["blocksize"]
        nested_block = settings.get("nested_blocksize")
        sizes = (*shape, block, 2 if nested_block is None else nested_block)
        if not shape or not all(type(n) is int and n > 0 for n in sizes):
            raise ValueError(f"{settings} needs positive integers for its shape and block sizes.")
        if settings["quant_type"] not in _ELEMENTS:
            raise ValueError(f"quant_type is {settings['quant_type']!r}, not 'nf4' or 'fp4'.")
        dtype = float_dtype("dtype", settings["dtype"])
        centre = np.full(1, float(settings["nested_offset"]) if nested_block else 0, np.float32)

    def take(suffix: str, count: int, dtype: str) -> Tensor:
        tensor = tensors.pop(name + suffix)
        if (tensor.shape, tensor.dtype) != ((count,), dtype):
            raise ValueError(
                f"{name + suffix} is {type_name(tensor)}, but a weight of shape {list(shape)} in "
                f"blocks of {block} needs {dtype}[{count}]."
            )
        return tensor

    size = math.prod(shape)
    blocks = -(-size // block)
    # `bnb_4bit_quant_storage` may label these bytes as any type.
    if (packed := tensors.pop(name)).nbytes != -(-size // 2):
        raise ValueError(f"{type_name(packed)} is not the 4-bit codes of the shape {list(shape)}.")
    # A block that crosses rows is cut into groups that do not, each with a copy of its scale.
    fmt = Format(_ELEMENTS[settings["quant_type"]], group_size=math.gcd(block, shape[-1]))
    if not np.allclose(
        take(".quant_map", 16, "float32").read(), element_of(fmt).table or (), 0, 1e-6
    ):
        raise ValueError(f"its quant_map is not the table of {settings['quant_type']}.")
    absmax = take(".absmax", blocks, "uint8" if nested_block else "float32")
    nested = None
    if nested_block:
        nested = _Nested(
            take(".nested_absmax", -(-blocks // nested_block), "float32"),
            take(".nested_quant_map", 256, "float32"),
            nested_block,
            centre,
        )
    packed = packed.view((packed.nbytes,), np.uint8)
    return _Weight(packed, absmax, nested, shape, block, fmt, dtype).read


@dataclasses.dataclass(frozen=True)
class _Nested:
    """The second level of double quantization."""

    absmax: Tensor
    table: Tensor
    block: int
    centre: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Weight:
    packed: Tensor
    absmax: Tensor
    nested: _Nested | None
    shape: tuple[int, ...]
    block: int
    format: Format
    dtype: np.dtype

    def read(self) -> QArray:
        fmt, depth, group = self.format, self.shape[-1], int(self.format.group_size)
        absmax, block_scales, centre = self.absmax.read(), None, None
        if nested := self.nested:
            table, units = nested.table.read(), nested.absmax.read()
            if np.allclose(table, dynamic_tree(), rtol=1e-6, atol=0):
                fmt = dataclasses.replace(fmt, double_quant=nested.block * self.block // group)
                block_scales, centre = jax.device_put((units, nested.centre))
            else:  # bitsandbytes decodes with the file's table, whatever that holds.
                units = units[np.arange(absmax.size) // nested.block]
                absmax = table[absmax] * units + nested.centre

        def convert(start: int, stop: int) -> tuple[Any, ...]:
            first, last = start * depth, stop * depth
            pairs = self.packed.rows(first // 2, -(-last // 2)).read()
            levels = np.stack([pairs >> 4, pairs & 15], -1).ravel()[first % 2 :][: last - first]
            scales = absmax[np.arange(first, last, group) // self.block]
            return repack.codes_of(levels.reshape(-1, depth), fmt), scales.reshape(stop - start, -1)

        codes, scales = repack.by_rows(self.shape, convert)
        layout = repack.row_layout(self.shape, batch_dims=0)
        return QArray(codes, scales, None, block_scales, centre, fmt, self.dtype, layout)
