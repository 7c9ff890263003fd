"""Folders in Hugging Face's layout: jaxquant's own, and compressed-tensors for vLLM."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxquant.calibration.costs import InputRounding
from jaxquant.calibration.matrices import WeightLeaf
from jaxquant.calibration.menu import USUAL_CHOICES, Choices, Menu, nbytes_in
from jaxquant.calibration.pipeline import Calibration
from jaxquant.formats.format import Format, element_of, group_count
from jaxquant.io.huggingface import architectures, names, pretrained_writer, vllm_limits
from jaxquant.io.huggingface.compressed_tensors_writer import Types
from jaxquant.io.huggingface.new_folder import (
    check_unchanged,
    is_model_weights,
    new_folder,
    written_files,
)
from jaxquant.io.huggingface.transformers_limits import why_not_compressed_tensors
from jaxquant.io.settings import Settings
from jaxquant.llm import companions
from jaxquant.llm.calibration_text import ALL_TOKENS, TOKENS
from jaxquant.llm.model import Model
from jaxquant.llm.targets import with_separate_experts

SHARD_BYTES = 1 << 28
# What a weight adds to a header at most, and what each letter of its name does, if it is in float
# and if it is quantized.
_MOST_HEADER_BYTES = (300, 4), (1200, 12)


def check_output(source: Path, output: Path) -> None:
    """Raises if writing `output` would lose a file, or leave one of another model beside it."""
    of_model = [name for name in written_files(output) if not name.startswith("adapter_")]
    new = {"config.json", *companions.names(source)}
    if stale := [name for name in of_model if name not in new and not is_model_weights(name)]:
        raise FileExistsError(
            f"Cannot write {output}: it holds another model's {stale[0]}, and {source} has none to "
            "replace it. Delete that file, or name a new or empty folder."
        )
    check_unchanged(output, of_model)


def write_folder(
    source: Path,
    settings: Settings,
    output: Path,
    weights: Iterable[tuple[str, Any]],
    types: Types | None,
    shard_bytes: int,
) -> int:
    """Writes compressed-tensors if given `types`. Returns the bytes of the weights' files."""
    with new_folder(output) as draft:
        companions.copy(source, draft)
        pretrained_writer.write_model(draft, weights, settings, types, shard_bytes)
        written = (file for file in draft.glob("*.safetensors") if is_model_weights(file.name))
        return sum(file.stat().st_size for file in written)


class OwnFolder:
    tokens, scores_first_token = TOKENS, True

    def __init__(self, model: Model, output: Path) -> None:
        self.model, self._output = model, output
        self.choices = USUAL_CHOICES

    def other_bytes(self) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            self._write(empty := Path(scratch, "empty"), (), None)
            total = sum(file.stat().st_size for file in empty.rglob("*") if file.is_file())
        for name, w in self.model.params.items():
            for_weight, for_letter = _MOST_HEADER_BYTES[w.ndim > 1]
            total += for_weight + for_letter * len(json.dumps(name))
        return total

    def write(self, calibrated: Calibration) -> int:
        return self._write(self._output, calibrated.arrays(), None)

    def _write(self, output: Path, weights: Iterable[tuple[str, Any]], types: Types | None) -> int:
        model = self.model
        return write_folder(model.path, model.config, output, weights, types, SHARD_BYTES)


class VllmFolder(OwnFolder):
    """It keeps to what both vLLM and transformers open, so only linear layers are quantized."""

    tokens = ALL_TOKENS

    def __init__(self, model: Model, output: Path) -> None:
        super().__init__(with_separate_experts(model), output)
        shapes = {name: w.shape for name, w in self.model.params.items()}
        self._linear = {
            name
            for name, kind in names.weight_kinds(shapes).items()
            if kind == "linear" and name.startswith(model.architecture.prefix)
        }
        self.choices = Choices(
            self._menu_of,
            self._shared(),
            _nbytes_in_file,
            allows_underflow=True,
            input_rounding=InputRounding.NONE,
        )
        sample = dict.fromkeys(self._linear, Format("int8", group_size="channel"))
        if reason := why_not_compressed_tensors(self._types(sample), model.config):
            raise ValueError(f"{model.path} cannot be written for vLLM: {reason}.")

    def _menu_of(self, name: str, w: Any) -> Menu:
        if name not in self._linear:
            return ()
        # vLLM runs a model in 16 bits, and would round wider scales.
        dtype = w.dtype if w.dtype.itemsize == 2 else jnp.dtype(jnp.bfloat16)
        return vllm_limits.formats_for(name, w.shape[1], dtype)

    def _shared(self) -> list[list[str]]:
        linear = sorted(self._linear)
        if architectures.support(self.model.config) != architectures.Support.MIXED_FORMATS:
            return [linear]
        # transformers gives one format to the experts of all layers.
        return [*vllm_limits.fused_sets(linear), list(filter(names.is_expert, linear))]

    def _types(self, plan: Mapping[str, Format | None]) -> Types:
        return {name: (w.shape, plan.get(name)) for name, w in self.model.params.items()}

    def write(self, calibrated: Calibration) -> int:
        return self._write(self._output, calibrated.arrays(), self._types(calibrated.plan))


def _nbytes_in_file(fmt: Format | None, leaf: WeightLeaf) -> int:
    """A zero point takes a byte in a `QArray`, and only a code's bits in the file."""
    if fmt is None or not fmt.offset:
        return nbytes_in(fmt, leaf)
    groups, bits = group_count(fmt, leaf.depth), element_of(fmt).bits
    return nbytes_in(fmt, leaf) - groups * ((leaf.channels * (8 - bits)) // 32 * 4)
