"""The whole models that fine-tuning writes: a 4-bit base before it, and a merged one after."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxquant import lora
from jaxquant.calibration.progress import progress_bar
from jaxquant.io.errors import naming
from jaxquant.io.huggingface import bitsandbytes_writer, names, pretrained_writer, streaming
from jaxquant.io.huggingface.compressed_tensors_writer import Types
from jaxquant.io.huggingface.new_folder import new_folder
from jaxquant.llm import companions, source
from jaxquant.llm.model import Model
from jaxquant.llm.targets import folders
from jaxquant.llm.targets.folders import SHARD_BYTES


def write_base(model: Model, output: Path) -> None:
    """The linear layers in NF4, as bitsandbytes would round them. It holds a shard at a time."""
    shapes = {name: w.shape for name, w in model.params.items()}
    linear = {name for name, kind in names.weight_kinds(shapes).items() if kind == "linear"}
    # transformers stacks experts and renames nested layers, and cannot do so with their codes.
    is_plain = model.architecture.prefix == "model." and not model.architecture.experts_per_token
    fits_blocks = not any(shapes[name][1] % bitsandbytes_writer.BLOCK for name in linear)

    def weights(checkpoint: source.Checkpoint) -> Iterator[tuple[str, Any]]:
        for name in _with_progress(model.params, "Quantizing"):
            with naming(f"Cannot quantize {model.path}: at {name!r}"):
                w = checkpoint.weights[name]
                if name in linear:
                    yield name, streaming.read_quantized(w, bitsandbytes_writer.FORMAT, "absmax")
                else:
                    yield name, w.load()

    with contextlib.ExitStack() as files, new_folder(output) as draft:
        read = weights(source.open_checkpoint(model.path, files))
        companions.copy(model.path, draft)
        if is_plain and fits_blocks:
            dtype = model.params[min(linear)].dtype
            pretrained_writer.write_nf4_model(draft, read, model.config, dtype, SHARD_BYTES)
        else:
            pretrained_writer.write_model(draft, read, model.config, None, SHARD_BYTES)


def write_merged(base: Model, adapters: dict[str, Any], output: Path) -> None:
    """The floats that the base stands for, with the adapters added."""
    params = base.params
    weights = ((n, lora.merge(params[n], adapters[n])) for n in _with_progress(params, "Merging"))
    types: Types = {name: (w.shape, None) for name, w in params.items()}
    folders.check_output(base.path, output)
    folders.write_folder(base.path, base.config, output, weights, types, SHARD_BYTES)


def _with_progress(weights: Iterable[str], doing: str) -> Iterable[str]:
    return progress_bar(weights, desc=doing, unit=" tensors", disable=None)
