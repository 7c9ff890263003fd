"""One GGUF file, for llama.cpp and the programs that are built on it."""

import collections
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant.calibration.costs import InputRounding
from jaxquant.calibration.menu import Choices, Menu
from jaxquant.calibration.pipeline import Calibration
from jaxquant.formats.format import Format
from jaxquant.formats.qarray import is_qarray
from jaxquant.formats.trees import Shape
from jaxquant.io.errors import naming
from jaxquant.io.gguf import writer
from jaxquant.io.gguf.blocks import BLOCK_TYPES, to_blocks, type_of
from jaxquant.io.gguf.model import halves_order, stored_name
from jaxquant.io.gguf.settings import architecture_for
from jaxquant.io.gguf.writer import Tensor
from jaxquant.io.huggingface.names import is_expert
from jaxquant.llm.calibration_text import ALL_TOKENS
from jaxquant.llm.model import Model, without_vision_tower
from jaxquant.llm.settings import text_settings
from jaxquant.llm.targets import gguf_settings, gguf_tokenizer, with_separate_experts

# Each has llama.cpp's time to decode a weight, over that in Q4_K. It is the mean of two CPUs, one
# with AVX2 and one with AVX-512.
TYPES = {"Q2_K": 0.73, "Q3_K": 1.38, "IQ4_XS": 1.64, "Q4_0": 1.16, "IQ4_NL": 1.16}
TYPES |= {"Q4_K": 1.0, "Q5_0": 1.72, "Q5_K": 1.55, "Q6_K": 1.51, "Q8_0": 1.69}
_TIMES: dict[Any, float] = {BLOCK_TYPES[name].format: time for name, time in TYPES.items()}
_FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class GgufFile:
    tokens, scores_first_token = ALL_TOKENS, False

    def __init__(self, model: Model, output: Path, name: str) -> None:
        """`name` is what programs will call the model."""
        settings = text_settings(model.config)
        # llama.cpp keeps a vision tower in a file of its own.
        self.model, self._output = with_separate_experts(without_vision_tower(model)), output
        self._kind = architecture_for(settings["model_type"])
        self._sources = self._sources_by_tensor()
        self._stored_as = {name: stored for stored, own in self._sources.items() for name in own}
        self.choices = Choices(
            self._menu_of,
            self._stacks(),
            time_of=_TIMES.__getitem__,
            allows_underflow=True,
            input_rounding=InputRounding.INT8_BLOCKS,
        )
        shapes = {stored: self._shape(stored) for stored in self._sources}
        with naming(f"Cannot write {model.path} as GGUF"):
            self._described = gguf_settings.describe(
                self._kind, settings, model.architecture, shapes
            )
            self._metadata = self._described.metadata | gguf_tokenizer.describe(model, name)

    def _sources_by_tensor(self) -> dict[str, list[str]]:
        """For each tensor of the file, the model's weight, or its experts in order."""
        architecture, sources = self.model.architecture, collections.defaultdict(list)
        # With no embedding of its own, a model reads the rows of its head.
        is_table = architecture.embedding not in self.model.params
        head = "model.embed_tokens.weight" if is_table else "lm_head.weight"
        for name in sorted(self.model.params, key=_in_number_order):
            own = "model." + name.removeprefix(architecture.prefix)
            sources[stored_name(self._kind, head if name == architecture.head else own)].append(
                name
            )
        return dict(sources)

    def _stacks(self) -> list[list[str]]:
        params = self.model.params
        return [own for own in self._sources.values() if self._menu_of(own[0], params[own[0]])]

    def _shape(self, stored: str) -> Shape:
        names = self._sources[stored]
        shape = self.model.params[names[0]].shape
        return (len(names), *shape) if is_expert(names[0]) else shape

    def _needs_float32(self, name: str) -> bool:
        """llama.cpp's own files have norms, biases and routers so."""
        return self.model.params[name].ndim == 1 or "ffn_gate_inp" in self._stored_as[name]

    def _menu_of(self, name: str, w: Any) -> Menu:
        kinds = () if self._needs_float32(name) else (BLOCK_TYPES[own] for own in TYPES)
        return tuple(kind.format for kind in kinds if w.shape[-1] % kind.weights == 0)

    def other_bytes(self) -> int:
        params = self.model.params
        widened = [params[name] for name in params if self._needs_float32(name)]
        total = sum(4 * w.size - w.nbytes for w in widened)
        total += sum(factors.nbytes for factors in self._described.factors.values())
        return total + writer.most_overhead(self._metadata, self._tensors({}, params.__getitem__))

    def write(self, calibrated: Calibration) -> int:
        place_of = {path: place for place, path in enumerate(calibrated.model.paths)}
        return self.write_weights(calibrated.plan, lambda name: calibrated.array(place_of[name]))

    def write_weights(self, plan: Mapping[str, Format | None], read: Callable[[str], Any]) -> int:
        """`read` gives each weight by its name, in the format that `plan` has for it."""
        writer.write(self._output, self._metadata, self._tensors(plan, read))
        return self._output.stat().st_size

    def _tensors(
        self, plan: Mapping[str, Format | None], read: Callable[[str], Any]
    ) -> dict[str, Tensor]:
        tensors = {
            stored: Tensor("F32", factors.shape, factors.copy)
            for stored, factors in self._described.factors.items()
        }
        for stored, (first, *_) in self._sources.items():
            fmt, dtype = plan.get(first), self._float_dtype(first)
            kind = type_of(fmt) if fmt else _FLOAT_TYPES[dtype.name]
            data = functools.partial(self._data, stored, read)
            tensors[stored] = Tensor(kind, self._shape(stored), data)
        return tensors

    def _float_dtype(self, name: str) -> np.dtype:
        dtype = self.model.params[name].dtype
        is_kept = dtype.name in _FLOAT_TYPES and not self._needs_float32(name)
        return dtype if is_kept else np.dtype(np.float32)

    def _data(self, stored: str, read: Callable[[str], Any]) -> np.ndarray:
        """The tensor's rows, as floats or as bytes."""
        parts = []
        for name in self._sources[stored]:
            w = read(name)
            parts.append(to_blocks(w) if is_qarray(w) else np.asarray(w, self._float_dtype(name)))
        rows, part = np.concatenate(parts), stored.split(".")[-2]
        if self._kind == "llama" and part in ("attn_q", "attn_k"):
            heads = len(rows) // self.model.architecture.head_dim
            return rows[np.argsort(halves_order(len(rows), heads))]
        if part.endswith("_norm"):
            gain = self._described.query_gain if part == "attn_q_norm" else 1
            return (rows + np.float32(self.model.architecture.norm_offset)) * np.float32(gain)
        return rows


def _in_number_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
