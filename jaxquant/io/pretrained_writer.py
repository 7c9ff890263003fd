"""`save_pretrained`: writes a folder in Hugging Face's layout, a shard at a time."""

import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import Format
from jaxquant.formats.qarray import QArray, is_qarray
from jaxquant.formats.trees import Shape
from jaxquant.formats.validate import validate
from jaxquant.io import checkpoint, compressed_tensors_writer, safetensors_file
from jaxquant.io.errors import naming
from jaxquant.io.folder import INDEX, WEIGHTS
from jaxquant.io.leaves import on_host
from jaxquant.io.names import is_embedding, is_router
from jaxquant.io.new_folder import new_folder, write_json

SHARD_BYTES = 1 << 31
# The matrices of these are `[in, out]`, in layers that compressed-tensors does not replace.
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt")

Types = dict[str, tuple[Shape, Format | None]]


def save_pretrained(
    folder: str | os.PathLike[str],
    weights: Mapping[str, QArray | jax.Array],
    *,
    config: Mapping[str, Any],
) -> None:
    """Writes a compressed-tensors checkpoint, which transformers and vLLM open.

    The folder appears whole or not at all. It must be new, empty, or as jaxquant wrote it.

    Args:
      folder: where to write. A tokenizer is not written, so copy one in afterwards.
      weights: the tensors by their names in PyTorch, as `load_pretrained` returns them. A quantized
        embedding or router is written in floats, with a warning.
      config: the contents of the model's `config.json`. Its `quantization_config` is replaced.

    Raises:
      ValueError: for a format that compressed-tensors cannot express. It names the nearest one.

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
            isinstance(name, str) and hasattr(w, "shape") for name, w in weights.items()
        ):
            raise ValueError("weights must be a flat dict from names to arrays and QArrays.")
        if decoded := [n for n, w in weights.items() if is_qarray(w) and _needs_floats(n, config)]:
            warnings.warn(
                f"transformers takes no quantized embedding or router, so {decoded[0]!r} and "
                f"{len(decoded) - 1} more are written as the floats that they stand for.",
                stacklevel=2,
            )
            weights = {**weights, **{name: dequantize(weights[name]) for name in decoded}}
        types = types_of(weights)
        if reason := why_not_compressed_tensors(types, config):
            raise ValueError(f"{reason}. `jaxquant.save` stores every format.")
        with new_folder(Path(folder)) as draft:
            write_compressed_tensors(draft, types, weights.items(), config, SHARD_BYTES)


def types_of(weights: Mapping[str, Any]) -> Types:
    def format_of(w: Any) -> Format | None:
        return None if isinstance(w, jax.Array) else getattr(w, "format", None)

    return {name: (w.shape, format_of(w)) for name, w in weights.items()}


def why_not_compressed_tensors(types: Types, config: Mapping[str, Any]) -> str | None:
    for name, (shape, fmt) in types.items():
        if fmt is None:
            continue
        if config.get("model_type") in _TRANSPOSED_MODELS:
            return "compressed-tensors has no place for this model's transposed layers"
        if _needs_floats(name, config):
            return "transformers takes no quantized embedding or router"
        if reason := compressed_tensors_writer.why_not_writable(name, shape, fmt):
            return f"at {name!r}: {reason}"
    return None


def _needs_floats(name: str, config: Mapping[str, Any]) -> bool:
    layer = name.removesuffix(".weight")
    is_tied_head = layer.endswith("lm_head") and bool(config.get("tie_word_embeddings"))
    return is_tied_head or is_embedding(layer) or is_router(layer)


def write_compressed_tensors(
    draft: Path,
    types: Types,
    weights: Iterable[tuple[str, Any]],
    config: Mapping[str, Any],
    shard_bytes: int,
) -> None:
    """`weights` gives the tensors that `types` describes. No more than a shard of them is held."""

    def tensors(name: str, w: Any) -> dict[str, np.ndarray]:
        with naming(f"at {name!r}"):
            if not is_qarray(w):
                return {name: on_host(w)}
            validate(w)
            compressed_tensors_writer.check_layout(w)
            return compressed_tensors_writer.tensors_of(name, jax.tree.map(on_host, w))

    def write(path: Path, shard: dict[str, np.ndarray]) -> None:
        safetensors_file.write(path, shard, {"format": "pt"})

    is_quantized = any(fmt for _, fmt in types.values())
    _write_config(
        draft, config, compressed_tensors_writer.describe(types) if is_quantized else None
    )
    # Unlike a generator, `starmap` keeps no weight alive while the next one is read.
    parts = itertools.starmap(tensors, weights)
    shard_of, size = _write_shards(draft, "model", parts, write, shard_bytes)
    if not (draft / WEIGHTS).exists():
        write_json(draft / INDEX, {"metadata": {"total_size": size}, "weight_map": shard_of})


def write_own(
    draft: Path, weights: Iterable[tuple[str, Any]], config: Mapping[str, Any], shard_bytes: int
) -> None:
    """The same for any format, in files of `jaxquant.save`.

    Their names keep transformers from taking them for a model with missing weights.
    """
    _write_config(draft, config, {"quant_method": "jaxquant"})
    parts = itertools.starmap(lambda name, w: {name: w}, weights)
    _write_shards(draft, "jaxquant", parts, checkpoint.save, shard_bytes)


def _write_config(draft: Path, config: Mapping[str, Any], quantization: Any) -> None:
    replaced = ("quantization_config", "compression_config")
    kept = {name: value for name, value in config.items() if name not in replaced}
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
