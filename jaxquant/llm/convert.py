"""Writes a quantized copy of a checkpoint."""

import contextlib
import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxquant.calibration.compress import Budget
from jaxquant.calibration.progress import progress_bar
from jaxquant.formats.format import Format, has_byte_scales
from jaxquant.formats.qarray import QArray
from jaxquant.io.errors import naming
from jaxquant.io.huggingface import architectures, folder, names, pretrained_writer, streaming
from jaxquant.io.huggingface.compressed_tensors_writer import Types
from jaxquant.io.huggingface.new_folder import (
    check_unchanged,
    is_model_weights,
    new_folder,
    written_files,
)
from jaxquant.io.huggingface.transformers_limits import why_not_compressed_tensors
from jaxquant.io.unread import Unread
from jaxquant.llm import calibration, calibration_text, companions, quality, source
from jaxquant.llm.model import Model, from_checkpoint

_LEAST_SHARD_BYTES, _CALIBRATED_SHARD_BYTES = 1 << 24, 1 << 28
# What a weight adds to a header at most, and what each letter of its name does, if it is in float
# and if it is quantized.
_MOST_HEADER_BYTES = (300, 4), (1200, 12)


@dataclasses.dataclass(frozen=True)
class Conversion:
    bytes_before: int  # Of the weights.
    bytes_after: int
    why_own_files: str | None  # The reason that it is no compressed-tensors checkpoint, or None.
    format: Format | None = None  # That of every quantized weight, if they have one.
    is_tested_in_transformers: bool = False
    lost: quality.Quality | None = None


def quantize(
    model: str | os.PathLike[str],
    output: Path,
    fmt: Format,
    *,
    method: streaming.Method,
    embeddings: bool,
    may_regroup: bool,
) -> Conversion:
    """Rounds the linear layers of any architecture. It holds one tensor and one shard at a time.

    With `may_regroup`, other groups are used if only those make a compressed-tensors checkpoint.
    """
    with _opened(model, output) as checkpoint:
        weights, settings = checkpoint.weights, checkpoint.settings
        shapes = {name: w.shape for name, w in weights.items() if w.is_float and 0 not in w.shape}
        wanted = ("linear", "head", "embedding") if embeddings else ("linear",)
        chosen = {name for name, kind in names.weight_kinds(shapes).items() if kind in wanted}
        if not chosen:
            raise ValueError(f"{checkpoint.path} has no float matrix to quantize.")

        def types(fmt: Format) -> Types:
            return {name: (w.shape, fmt if name in chosen else None) for name, w in weights.items()}

        regrouped = _with_dividing_groups(fmt, [shapes[name][1] for name in chosen])
        if may_regroup and not why_not_compressed_tensors(types(regrouped), settings):
            fmt = regrouped
        reason = why_not_compressed_tensors(types(fmt), settings)

        def load(name: str) -> Any:
            with naming(f"Cannot quantize {checkpoint.path}: at {name!r}"):
                w = weights[name]
                if name in chosen:
                    return _read_quantized(w, fmt, method)
                _check_finite(name, w)
                return w.load()

        def loaded() -> Iterator[tuple[str, Any]]:
            total = sum(w.nbytes for w in weights.values())
            bar = progress_bar(desc="Writing", total=total, unit="B", unit_scale=True, disable=None)
            with bar:
                for name, w in weights.items():
                    yield name, load(name)
                    bar.update(w.nbytes)

        # Half of the largest tensor leaves room for the copies that writing a shard makes.
        shard_bytes = max(_LEAST_SHARD_BYTES, *(w.nbytes // 2 for w in weights.values()))
        sizes = _write(checkpoint, output, loaded(), None if reason else types(fmt), shard_bytes)
    is_tested = not reason and _is_whole(checkpoint.path) and bool(architectures.support(settings))
    return Conversion(*sizes, reason, fmt, is_tested)


def compress(
    model: str | os.PathLike[str],
    output: Path,
    budget: Budget,
    *,
    text_file: Path | None,
    tokens: int,
    workdir: Path,
    on_start: Callable[[calibration.Estimate], None],
) -> Conversion:
    """Calibrates a language model. A budget of bytes holds for all the files that it writes."""
    with _opened(model, output) as checkpoint:
        try:
            loaded = from_checkpoint(checkpoint)
        except ValueError as error:
            advice = "Calibration must run the model, but `--format int8` rounds any."
            raise ValueError(f"{error} {advice}") from None
        for name in loaded.params:  # Calibration would fail on a norm without naming it.
            with naming(f"Cannot quantize {checkpoint.path}: at {name!r}"):
                _check_finite(name, checkpoint.weights[name])
    texts = calibration_text.choose(loaded, text_file, tokens)
    if budget.max_bytes:
        budget = Budget(max_bytes=_bytes_for_arrays(checkpoint, loaded, budget.max_bytes))

    def start() -> None:
        on_start(calibration.estimate(loaded, texts.calibration.size))

    with calibration.compressing(loaded, texts.calibration, budget, workdir, start) as calibrated:
        sizes = _write(checkpoint, output, calibrated.arrays(), None, _CALIBRATED_SHARD_BYTES)
        lost = quality.of_calibration(loaded, calibrated, texts)
        calibrated.discard_result()
    reason = "compressed-tensors cannot express the formats that calibration chose"
    return Conversion(*sizes, reason, lost=lost)


def _bytes_for_arrays(checkpoint: source.Checkpoint, model: Model, size: int) -> int:
    """What is left of `size` after the tokenizer, the settings and the files' headers."""
    with tempfile.TemporaryDirectory() as scratch:
        _write(checkpoint, empty := Path(scratch, "empty"), (), None, _CALIBRATED_SHARD_BYTES)
        other = sum(file.stat().st_size for file in empty.rglob("*") if file.is_file())
    for name, w in model.params.items():
        for_weight, for_letter = _MOST_HEADER_BYTES[w.ndim > 1]
        other += for_weight + for_letter * len(json.dumps(name))
    if size < (least := other + calibration.least_bytes(model)):
        raise ValueError(
            f"{checkpoint.path} does not fit in {size / 1e6:g} MB. The least --size is "
            f"{math.ceil(least / 1e4) / 100:.2f}MB, of which {other / 1e6:.2f} MB are not weights."
        )
    return size - other


@contextlib.contextmanager
def _opened(model: str | os.PathLike[str], output: Path) -> Iterator[source.Checkpoint]:
    """Raises before any work is done, unless it is a float model that can go to `output`."""
    path = source.locate(model)
    _check_output(path, output)
    with contextlib.ExitStack() as files:
        checkpoint = source.open_checkpoint(path, files, needs_settings=False)
        for name, w in checkpoint.weights.items():
            if w.format:
                raise ValueError(
                    f"{path} is quantized already: {name} is {w.format}. Give the float model."
                )
        yield checkpoint


def _check_output(path: Path, output: Path) -> None:
    """Raises if writing `output` would lose a file, or leave one of another model beside it."""
    if path.resolve().is_relative_to(output.resolve()):
        raise ValueError(f"{output} is or holds the input. Name another folder for the output.")
    of_model = [name for name in written_files(output) if not name.startswith("adapter_")]
    new = {"config.json", *companions.names(path)}
    if stale := [name for name in of_model if name not in new and not is_model_weights(name)]:
        raise FileExistsError(
            f"Cannot write {output}: it holds another model's {stale[0]}, and {path} has none to "
            "replace it. Delete that file, or name a new or empty folder."
        )
    check_unchanged(output, of_model)


def _check_finite(name: str, w: Unread) -> None:
    """A tensor that is no weight may hold infinities, as a mask or a bound does."""
    if w.is_float:
        streaming.check_finite(w.pieces(), allows_infinity=not name.endswith(".weight"))


def _with_dividing_groups(fmt: Format, widths: list[int]) -> Format:
    if not isinstance(fmt.group_size, int):
        return fmt
    dividing = (size for size in (fmt.group_size, 32) if not any(n % size for n in widths))
    return dataclasses.replace(fmt, group_size=next(dividing, "channel"))


def _read_quantized(w: Unread, fmt: Format, method: streaming.Method) -> QArray:
    # Other programs may round the scales to the model's dtype, so codes are chosen for those.
    if not has_byte_scales(fmt):
        fmt = dataclasses.replace(fmt, scale_dtype=w.dtype)
    return streaming.read_quantized(w, fmt, method, may_widen=True)


def _is_whole(path: Path) -> bool:
    """One shard, or another program's copy of the weights, is not what config.json describes."""
    usual = (folder.WEIGHTS, folder.INDEX)
    return path.suffix == ".gguf" or path.name in usual or any((path / n).exists() for n in usual)


def _write(
    checkpoint: source.Checkpoint,
    output: Path,
    weights: Iterable[tuple[str, Any]],
    types: Types | None,
    shard_bytes: int,
) -> tuple[int, int]:
    """Writes compressed-tensors if given `types`. Returns the weights' bytes before and after."""
    with new_folder(output) as draft:
        companions.copy(checkpoint.path, draft)
        pretrained_writer.write_model(draft, weights, checkpoint.settings, types, shard_bytes)
        written = (file for file in draft.glob("*.safetensors") if is_model_weights(file.name))
        before = sum(w.nbytes for w in checkpoint.weights.values())
        return before, sum(file.stat().st_size for file in written)
