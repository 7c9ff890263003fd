"""Scores a language model's KL on prose, code and chat that no calibration has seen."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks import conversations
from jaxquant.calibration.differences import Batch, Differences
from jaxquant.llm import calibration_text, documents, text
from jaxquant.llm.documents import Document

KINDS = ("Prose", "Code", "Chat")


def windows_of_each_kind(model: jq.llm.Model, prose: Path, count: int) -> list[np.ndarray]:
    chats = documents.read(conversations.file())
    return [
        text.windows(model.tokenizer, prose)[:count],
        text.spread(text.windows(model.tokenizer, Path(argparse.__file__)), count),
        calibration_text.windows_of(model, chats, text.WINDOW)[:count],
    ]


def chat_text(model: jq.llm.Model, chats: Sequence[Document]) -> str:
    """For a program that takes only text. A base model gets each role's name before its words."""
    windows = calibration_text.windows_of(model, chats, text.WINDOW)
    return model.tokenizer.decode(windows.ravel().tolist(), skip_special_tokens=False)


class Scorer:
    """It runs the float model once, and keeps its logits."""

    def __init__(self, model: jq.llm.Model, prose: Path, count: int) -> None:
        """It takes `count` windows of each kind."""
        self._model, self._windows = model, windows_of_each_kind(model, prose, count)
        self._expected = [self._logits(model.params, own, None) for own in self._windows]

    def _logits(self, params: Any, windows: np.ndarray, compute: Any) -> list[jax.Array]:
        # Outside `jit`, the layers share one program, and only one is in float32 at a time.
        run = jq.quantized(self._model.logits, compute=compute)
        return [run(params, window[None]) for window in windows]

    def __call__(self, qparams: Any, compute: Any = None) -> list[float]:
        """The KL on each of `KINDS`."""
        divergences = []
        for windows, expected in zip(self._windows, self._expected, strict=True):
            differences = Differences("kl")
            for pair in zip(expected, self._logits(qparams, windows, compute), strict=True):
                differences.add(Batch(0, (), None), *pair)
            divergences.append(differences.result().distance)
        return divergences
