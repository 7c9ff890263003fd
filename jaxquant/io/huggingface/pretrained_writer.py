"""`save_pretrained`: writes a folder in Hugging Face's layout, a shard at a time."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.elements import E4M3
from jaxquant.formats.levels import encode_float8
from jaxquant.formats.qarray import QArray, is_qarray
from jaxquant.formats.rearrange import with_unpacked_scales
from jaxquant.formats.scales import decode_scales
from jaxquant.formats.validate import validate
from jaxquant.io import safetensors_file
from jaxquant.io.errors import naming
from jaxquant.io.huggingface import bitsandbytes_writer, compressed_tensors_writer, vllm_limits
from jaxquant.io.huggingface.compressed_tensors_writer import Types
from jaxquant.io.huggingface.folder import INDEX, WEIGHTS
from jaxquant.io.huggingface.new_folder import new_folder
from jaxquant.io.huggingface.transformers_limits import needing_floats, why_not_compressed_tensors
from jaxquant.io.own import checkpoint
from jaxquant.io.own.leaves import on_host
from jaxquant.io.settings import write_json

SHARD_BYTES = 1 << 31
_ARRAY_TYPES = (QArray, jax.Array, np.ndarray, np.generic)


def save_pretrained(
    folder: str | os.PathLike[str],
    weights: Mapping[str, QArray | jax.Array | np.ndarray],
    *,
    config: Mapping[str, Any],
) -> None:
    """Writes a compressed-tensors checkpoint. docs/transformers.md says which transformers opens.

    The folder must be new, or hold only files that jaxquant wrote. The weights and `config.json`
    there are replaced, together or not at all. A tokenizer or adapters stay.

    Args:
      folder: where to write. A tokenizer is not written, so copy one in afterwards.
      weights: the tensors by their names in PyTorch, as `load_pretrained` returns them. A quantized
        embedding or router is written in floats, with a warning.
      config: the contents of the model's `config.json`. Its `quantization_config` is replaced.

    Raises:
      ValueError: for formats that compressed-tensors cannot express, or that transformers would
        not read rightly in this model. It names those that would do.

    Example:
      >>> weights = {"layer.weight": jq.quantize(jnp.ones((8, 128)), "int4", axis=1)}
      >>> jq.io.save_pretrained("small", weights, config={"model_type": "llama"})
      >>> jq.io.load_pretrained("small")
      {'layer.weight': QArray(float32[8, 128], Format('int4', group_size=64), axis=1)}
    """
    with naming(f"Cannot save {folder}"):
        if not isinstance(config, Mapping):
            raise ValueError(f"config must be a dict, not a {type(config).__name__}.")
        if not isinstance(weights, Mapping) or not all(
            isinstance(name, str) and isinstance(w, _ARRAY_TYPES) for name, w in weights.items()
        ):
            raise ValueError("weights must be a flat dict from names to arrays and QArrays.")
        if decoded := needing_floats(_types_of(weights), config):
            warnings.warn(
                f"transformers takes no quantized embedding or router, so {decoded[0]!r} and "
                f"{len(decoded) - 1} more are written as the floats that they stand for.",
                stacklevel=2,
            )
            weights = {**weights, **{name: dequantize(weights[name]) for name in decoded}}
        weights = {
            name: with_unpacked_scales(w) if isinstance(w, QArray) else w
            for name, w in weights.items()
        }
        weights = compressed_tensors_writer.with_dividing_int8_groups(weights)
        types = _types_of(weights)
        if reason := why_not_compressed_tensors(types, config):
            raise ValueError(f"{reason}. `jaxquant.save` stores every format.")
        weights = _with_shared_global_scales(weights)
        with new_folder(Path(folder)) as draft:
            write_model(draft, weights.items(), config, types, SHARD_BYTES)


def _with_shared_global_scales(weights: dict[str, Any]) -> dict[str, Any]:
    """vLLM gives the NVFP4 matrices that it joins one global scale, whatever their own were."""
    changed = {}
    nvfp4 = [name for name, w in weights.items() if is_qarray(w) and w.format.scale_dtype == E4M3]
    for own in vllm_limits.fused_sets(nvfp4):
        largest = jnp.stack([weights[name].block_scales for name in own]).max(0)
        for name in own:
            if (q := weights[name]).block_scales != largest:
                scales = encode_float8(decode_scales(q) / largest[0], E4M3)
                changed[name] = dataclasses.replace(q, scales=scales, block_scales=largest)
    if changed:
        warnings.warn(
            f"vLLM needs one global scale for the layers that it joins, so the scales of "
            f"{min(changed)!r} and {len(changed) - 1} more are rounded again, by up to 6%. "
            "`jaxquant quantize --format nvfp4` rounds them only once.",
            stacklevel=3,
        )
    return weights | changed


def _types_of(weights: Mapping[str, Any]) -> Types:
    return {name: (w.shape, w.format if is_qarray(w) else None) for name, w in weights.items()}


def write_model(
    draft: Path,
    weights: Iterable[tuple[str, Any]],
    config: Mapping[str, Any],
    types: Types | None,
    shard_bytes: int,
) -> None:
    """Writes the weights and `config.json`, holding no more than a shard of the weights.

    Given their `types`, it writes compressed-tensors. Otherwise it writes files of `jaxquant.save`,
    whose names keep transformers from taking them for a model with missing weights.
    """
    # Unlike a generator, `starmap` keeps no weight alive while the next one is read.
    if types is None:
        _write_config(draft, config, {"quant_method": "jaxquant"})
        parts = itertools.starmap(lambda name, w: {name: w}, weights)
        _write_shards(draft, "jaxquant", parts, checkpoint.save, shard_bytes)
        return
    is_quantized = any(fmt for _, fmt in types.values())
    scheme = compressed_tensors_writer.describe(types) if is_quantized else None
    _write_config(draft, config, scheme)
    _write_for_pytorch(draft, itertools.starmap(_tensors_of, weights), shard_bytes)


def write_nf4_model(
    draft: Path,
    weights: Iterable[tuple[str, Any]],
    config: Mapping[str, Any],
    dtype: np.dtype,
    shard_bytes: int,
) -> None:
    """As `write_model`, for bitsandbytes. `dtype` is that in which it is to compute."""

    def tensors_of(name: str, w: Any) -> dict[str, np.ndarray]:
        return bitsandbytes_writer.tensors_of(name, w) if is_qarray(w) else {name: on_host(w)}

    _write_config(draft, config, bitsandbytes_writer.describe(dtype))
    _write_for_pytorch(draft, itertools.starmap(tensors_of, weights), shard_bytes)


def _write_for_pytorch(draft: Path, parts: Iterable[dict[str, Any]], shard_bytes: int) -> None:
    write = functools.partial(safetensors_file.write, metadata={"format": "pt"})
    shard_of, size = _write_shards(draft, "model", parts, write, shard_bytes)
    if not (draft / WEIGHTS).exists():
        write_json(draft / INDEX, {"metadata": {"total_size": size}, "weight_map": shard_of})


def _tensors_of(name: str, w: Any) -> dict[str, np.ndarray]:
    with naming(f"at {name!r}"):
        if not is_qarray(w):
            return {name: on_host(w)}
        validate(w)
        compressed_tensors_writer.check_layout(w)
        compressed_tensors_writer.check_range(w)
        return compressed_tensors_writer.tensors_of(name, jax.tree.map(on_host, w))


def _write_config(draft: Path, config: Mapping[str, Any], quantization: Any) -> None:
    replaced = ("quantization_config", "compression_config")

    def without_those(part: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in part.items() if name not in replaced}

    kept = without_those(config)
    if isinstance(kept.get("text_config"), Mapping):  # Readers look there too.
        kept["text_config"] = without_those(kept["text_config"])
    with naming("config"):
        write_json(
            draft / "config.json", kept | ({replaced[0]: quantization} if quantization else {})
        )


def _write_shards(
    draft: Path, stem: str, parts: Iterable[dict[str, Any]], write: Any, shard_bytes: int
) -> tuple[dict[str, str], int]:
    """Returns the file of each tensor, and the bytes of all."""
    names: list[list[str]] = []
    shard: dict[str, Any] = {}
    total = size = 0

    def flush() -> None:
        write(draft / str(len(names)), shard)
        names.append(list(shard))
        shard.clear()

    for part in parts:
        if twice := part.keys() & {*shard, *(name for done in names for name in done)}:
            raise ValueError(f"two weights would both be stored as {min(twice)!r}.")
        shard |= part
        size += sum(a.nbytes for a in part.values())
        del part
        if size >= shard_bytes:
            flush()
            total, size = total + size, 0
    if shard or not names:
        flush()
    shard_of: dict[str, str] = {}
    for i, held in enumerate(names):
        number = f"-{i + 1:05}-of-{len(names):05}" if len(names) > 1 else ""
        (draft / str(i)).rename(draft / (file := f"{stem}{number}.safetensors"))
        shard_of |= dict.fromkeys(held, file)
    return shard_of, total + size
