"""The programs for which a language model is calibrated. Each has its own formats and files."""

import dataclasses
import re
from typing import Any, Protocol

from jaxquant.calibration.menu import Choices
from jaxquant.calibration.pipeline import Calibration
from jaxquant.llm.model import Model


class Target(Protocol):
    """Making one raises if the program cannot take the model, before any long work is done."""

    model: Model  # With the weights that are calibrated and written.
    choices: Choices
    tokens: int  # How many it is calibrated on by default.
    # Whether the logits after a text's first token count. Its activations are huge, and without a
    # rotation, a few whole matrices need 8 bits for the sake of that one prediction.
    scores_first_token: bool

    def other_bytes(self) -> int:
        """The most that the files take beyond the arrays of the result."""

    def write(self, calibrated: Calibration) -> int:
        """Returns the bytes of the files that hold the weights."""


def with_separate_experts(model: Model) -> Model:
    """The same model, with a view of each matrix in place of any stack of experts."""
    params: dict[str, Any] = {}
    for name, w in model.params.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            params[name] = w
            continue
        parts = match[2].split("_")
        for i, expert in enumerate(w):
            for part, rows in zip(parts, expert.reshape(len(parts), -1, w.shape[2]), strict=True):
                params[f"{match[1]}.{i}.{part}_proj.weight"] = rows
    return dataclasses.replace(model, params=params)
