"""Writes a quantized copy of a checkpoint."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax import lax

from jaxquant.calibration.compress import Budget, TooFewBytesError
from jaxquant.calibration.progress import progress_bar
from jaxquant.formats.elements import E4M3
from jaxquant.formats.format import Format, element_of, has_byte_scales
from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import select
from jaxquant.io.errors import naming
from jaxquant.io.gguf import writer as gguf_writer
from jaxquant.io.huggingface import architectures, folder, names, streaming, vllm_limits
from jaxquant.io.huggingface.compressed_tensors_writer import Types
from jaxquant.io.huggingface.transformers_limits import why_not_compressed_tensors
from jaxquant.io.unread import Unread
from jaxquant.llm import calibration, calibration_text, quality, source
from jaxquant.llm.model import Model, from_checkpoint
from jaxquant.llm.targets import Target, folders
from jaxquant.llm.targets.gguf import GgufFile

_LEAST_SHARD_BYTES = 1 << 24


@dataclasses.dataclass(frozen=True)
class Conversion:
    bytes_before: int  # Of the weights.
    bytes_after: int
    why_own_files: str | None = None  # The reason that only jaxquant opens it.
    why_not_vllm: str | None = None  # For a compressed-tensors checkpoint.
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
    for_vllm: bool = False,
) -> Conversion:
    """Rounds the linear layers of any architecture. It holds one tensor and one shard at a time.

    With `may_regroup`, other groups are used if only those make a compressed-tensors checkpoint.
    """
    if output.suffix == ".gguf":
        raise ValueError(
            "Calibration chooses a GGUF file's types, so leave out --format. For Q8_0 throughout, "
            "give --bits 8.5."
        )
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
        why_not_vllm = reason or vllm_limits.why_not_vllm(types(fmt))
        if for_vllm and why_not_vllm:
            raise ValueError(
                f"{checkpoint.path} cannot be written for vLLM as {fmt}: {why_not_vllm}."
            )
        joined_with = _sharing_a_global_scale(weights, chosen) if fmt.scale_dtype == E4M3 else {}

        @functools.lru_cache(maxsize=1)
        def read_together(own: tuple[str, ...]) -> dict[str, QArray]:
            return _read_together({name: weights[name] for name in own}, fmt, method)

        def load(name: str) -> Any:
            with naming(f"Cannot quantize {checkpoint.path}: at {name!r}"):
                w = weights[name]
                if name in joined_with and not reason:
                    return read_together(joined_with[name])[name]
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
        written = None if reason else types(fmt)
        size = folders.write_folder(
            checkpoint.path, settings, output, loaded(), written, shard_bytes
        )
    is_tested = not reason and _is_whole(checkpoint.path) and bool(architectures.support(settings))
    return Conversion(_nbytes(checkpoint), size, reason, why_not_vllm, fmt, is_tested)


def compress(
    model: str | os.PathLike[str],
    output: Path,
    budget: Budget,
    *,
    for_vllm: bool,
    text_file: Path | None,
    tokens: int | None,
    workdir: Path,
    on_start: Callable[[calibration.Estimate], None],
) -> Conversion:
    """Calibrates a language model. A budget of bytes holds for all the files that it writes.

    It writes a GGUF file if `output` is named as one, and otherwise a folder.
    """
    with _opened(model, output) as checkpoint:
        try:
            loaded = from_checkpoint(checkpoint)
        except ValueError as error:
            advice = "Calibration must run the model, but `--format int8` rounds any."
            raise ValueError(f"{error} {advice}") from None
        for name in loaded.params:  # Calibration would fail on a norm without naming it.
            with naming(f"Cannot quantize {checkpoint.path}: at {name!r}"):
                _check_finite(name, checkpoint.weights[name])
    target = _target(loaded, output, for_vllm, _name_of(model))
    texts = calibration_text.choose(loaded, text_file, tokens or target.tokens)
    size, other = budget.max_bytes, target.other_bytes() if budget.max_bytes else 0
    budget = Budget(max_bytes=max(1, size - other)) if size else budget

    def start() -> None:
        on_start(calibration.estimate(target.model, texts.calibration.size))

    try:
        with calibration.compressing(
            target.model,
            texts.calibration,
            budget,
            workdir,
            target.choices,
            start,
            target.scores_first_token,
        ) as calibrated:
            written = target.write(calibrated)
            lost = quality.of_calibration(target.model, calibrated, texts)
            calibrated.discard_result()
    except TooFewBytesError as error:
        raise ValueError(
            f"{checkpoint.path} does not fit in {(size or 0) / 1e6:g} MB. The least --size is "
            f"{math.ceil((other + error.least) / 1e4) / 100:.2f}MB, of which {other / 1e6:.2f} MB "
            "are not weights."
        ) from None
    return Conversion(_nbytes(checkpoint), written, lost=lost)


def _target(model: Model, output: Path, for_vllm: bool, name: str) -> Target:
    if output.suffix == ".gguf":
        return GgufFile(model, output, name)
    return (folders.VllmFolder if for_vllm else folders.OwnFolder)(model, output)


def _name_of(model: str | os.PathLike[str]) -> str:
    path = Path(os.path.abspath(model))
    return (path.parent if path.suffix == ".safetensors" else path).name.removesuffix(".gguf")


def _nbytes(checkpoint: source.Checkpoint) -> int:
    return sum(w.nbytes for w in checkpoint.weights.values())


@contextlib.contextmanager
def _opened(model: str | os.PathLike[str], output: Path) -> Iterator[source.Checkpoint]:
    """Raises before any work is done, unless it is a float model that can go to `output`."""
    path = source.locate(model)
    if path.resolve().is_relative_to(output.resolve()):
        raise ValueError(f"{output} is or holds the input. Name another place for the output.")
    if output.suffix == ".gguf":
        gguf_writer.check_output(output)
    else:
        folders.check_output(path, output)
    with contextlib.ExitStack() as files:
        checkpoint = source.open_checkpoint(path, files, needs_settings=False)
        for name, w in checkpoint.weights.items():
            if w.format:
                raise ValueError(
                    f"{path} is quantized already: {name} is {w.format}. Give the float model."
                )
        yield checkpoint


def _check_finite(name: str, w: Unread) -> None:
    """A tensor that is no weight may hold infinities, as a mask or a bound does."""
    if w.is_float:
        streaming.check_finite(w.pieces(), allows_infinity=not name.endswith(".weight"))


def _with_dividing_groups(fmt: Format, widths: list[int]) -> Format:
    if not isinstance(fmt.group_size, int) or not element_of(fmt).is_integer:
        return fmt
    dividing = (size for size in (fmt.group_size, 32) if not any(n % size for n in widths))
    return dataclasses.replace(fmt, group_size=next(dividing, "channel"))


def _read_quantized(w: Unread, fmt: Format, method: streaming.Method) -> QArray:
    # Other programs may round the scales to the model's dtype, so codes are chosen for those.
    if not has_byte_scales(fmt) and not element_of(fmt).trellis:
        fmt = dataclasses.replace(fmt, scale_dtype=w.dtype)
    return streaming.read_quantized(w, fmt, method, may_widen=True)


def _sharing_a_global_scale(
    weights: dict[str, Unread], chosen: set[str]
) -> dict[str, tuple[str, ...]]:
    """For each matrix that vLLM joins with others, all of them. It gives them one global scale."""
    return {
        name: tuple(own)
        for own in vllm_limits.fused_sets(sorted(chosen))
        # Cross-attention may have keys of another width, and those cannot be joined.
        if len({(weights[name].shape[1], weights[name].dtype) for name in own}) == 1
        for name in own
    }


def _read_together(
    weights: dict[str, Unread], fmt: Format, method: streaming.Method
) -> dict[str, QArray]:
    """Quantizes the matrices as one, and cuts that apart again."""
    parts = list(weights.values())
    edges = np.cumsum([0, *(w.shape[0] for w in parts)]).tolist()
    whole = Unread(
        (edges[-1], parts[0].shape[1]),
        parts[0].dtype,
        sum(w.nbytes for w in parts),
        lambda: np.concatenate([w.read() for w in parts]),
    )
    q = _read_quantized(whole, fmt, method)

    def rows(start: int, stop: int) -> QArray:
        return select(q, 0, lambda leaf, axis: lax.slice_in_dim(leaf, start, stop, axis=axis))

    return dict(zip(weights, map(rows, edges, edges[1:]), strict=False))


def _is_whole(path: Path) -> bool:
    """One shard, or another program's copy of the weights, is not what config.json describes."""
    usual = (folder.WEIGHTS, folder.INDEX)
    return path.suffix == ".gguf" or path.name in usual or any((path / n).exists() for n in usual)
