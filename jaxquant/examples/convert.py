"""Writes a quantized copy of a checkpoint. Each way says why only jaxquant opens it, if so."""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxquant.calibration.progress import progress_bar
from jaxquant.examples import checkpoint, gguf_tokenizer, source
from jaxquant.formats.format import Format, has_byte_scales
from jaxquant.io import gguf_metadata, names, pretrained, pretrained_writer
from jaxquant.io.folder import directory_of
from jaxquant.io.new_folder import new_folder, write_json, written_files

_LEAST_SHARD_BYTES = 1 << 24


def check_output(path: Path, output: Path) -> None:
    if path.resolve().is_relative_to(output.resolve()):
        raise ValueError(f"{output} is or holds the input. Name another folder for the output.")
    written_files(output)


def quantize(
    model: source.Model, output: Path, fmt: Format, method: pretrained.Method, embeddings: bool
) -> str | None:
    """Holds one tensor and one shard at a time."""
    _check_is_float(model)

    def choose(name: str, w: jax.ShapeDtypeStruct) -> Format | None:
        layer = name.removesuffix(".weight")
        if w.ndim != 2 or names.is_router(layer) or (_is_table(layer) and not embeddings):
            return None
        # transformers rounds scales to the model's dtype, so the codes are chosen against those.
        return fmt if has_byte_scales(fmt) else dataclasses.replace(fmt, scale_dtype=w.dtype)

    types = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in _floats(model).items()}
    if not any(choose(name, w) for name, w in types.items()):
        raise ValueError(f"{model.path} has no float matrix to quantize.")
    weights = pretrained.with_format(model.weights, choose, method)
    reason = pretrained_writer.why_not_compressed_tensors(
        pretrained_writer.types_of(weights), model.settings
    )
    # Half of the largest tensor leaves room for the copies that writing a shard makes.
    shard_bytes = max(_LEAST_SHARD_BYTES, *(w.nbytes // 2 for w in _floats(model).values()))
    _write(model, output, weights, bool(reason), shard_bytes)
    return reason


def compress(model: source.Model, output: Path, bits: float, calibration: Path | None) -> str:
    from jaxquant.examples import compressed, text  # They need an extra that `quantize` does not.

    _check_is_float(model)
    windows = None
    if calibration:
        windows = text.windows(text.load_tokenizer(model.path), calibration, compressed.LENGTH)
    config, params = checkpoint.assemble(model)
    weights = checkpoint.disassemble(model, compressed.compress(config, params, bits, windows))
    _write(model, output, weights, True, pretrained_writer.SHARD_BYTES)
    return "compressed-tensors cannot express the formats that --bits chooses"


def _is_table(layer: str) -> bool:
    return names.is_embedding(layer) or layer.endswith("lm_head")


def _floats(model: source.Model) -> dict[str, Any]:
    return {name: w for name, w in model.weights.items() if pretrained.is_float(w)}


def _check_is_float(model: source.Model) -> None:
    for name, w in model.weights.items():
        if fmt := getattr(w, "format", None):
            raise ValueError(
                f"{model.path} is quantized already: {name} is {fmt}. Start from the float model."
            )


def _write(
    model: source.Model, output: Path, weights: dict[str, Any], is_own: bool, shard_bytes: int
) -> None:
    def loaded() -> Iterator[tuple[str, Any]]:
        total = sum(getattr(w, "nbytes", 0) for w in weights.values())
        with progress_bar(
            desc="Writing", total=total, unit="B", unit_scale=True, disable=None
        ) as progress:
            for name, weight in weights.items():
                with model.naming():
                    value = [pretrained.load_weight(name, weight)]
                yield name, value.pop()  # So that it is not held while the next one is read.
                progress.update(getattr(weight, "nbytes", 0))

    with new_folder(output) as draft:
        _copy_companions(model.path, draft)
        if is_own:
            pretrained_writer.write_own(draft, loaded(), model.settings, shard_bytes)
        else:
            types = pretrained_writer.types_of(weights)
            pretrained_writer.write_compressed_tensors(
                draft, types, loaded(), model.settings, shard_bytes
            )


def _copy_companions(path: Path, draft: Path) -> None:
    if path.suffix == ".gguf":
        write_json(draft / "tokenizer.json", gguf_tokenizer.describe(gguf_metadata(path)))
        return
    for pattern in source.COMPANIONS:
        for file in filter(Path.is_file, directory_of(path).glob(pattern)):
            shutil.copyfile(file, draft / file.name)
