"""jaxquant's GGUF files beside those of `llama-quantize` at the same size, judged by llama.cpp.

Every file is kept in `FOLDER`, since the large model's take an hour to make.
"""

import argparse
import dataclasses
import os
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jaxquant as jq
from benchmarks import command, conversations, llama_cpp
from benchmarks.language import MODEL
from benchmarks.three_kinds import KINDS, chat_text
from jaxquant.llm import calibration_text, documents, text
from jaxquant.llm.targets.gguf import GgufFile

FOLDER = Path("build", "gguf")
_ROUNDS, _DECODED_TOKENS = 5, 32


def _kept(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        make(draft := path.with_stem("draft"))
        draft.rename(path)
    return path


def _tool(name: str, *options: object) -> str:
    return llama_cpp.run(llama_cpp.program(name), *options)


class Files:
    """Those of one model."""

    def __init__(self, name: str, prose: Path, windows: int) -> None:
        self._name, self._model = name, jq.llm.load(name)
        self._folder = FOLDER / name.rpartition("/")[2]
        self._folder.mkdir(parents=True, exist_ok=True)
        chats = self._text("chat", documents.read(conversations.file()))
        self._texts = dict(zip(KINDS, (prose, Path(argparse.__file__), chats), strict=True))
        self._options = "-t", len(os.sched_getaffinity(0)), "-c", text.WINDOW, "-b", text.WINDOW
        self._windows = windows

    def _text(self, name: str, source: list[documents.Document]) -> Path:
        path = self._folder / f"{name}.txt"
        path.write_text(chat_text(self._model, source), encoding="utf-8")
        return path

    def _floats(self) -> Path:
        def make(path: Path) -> None:
            params = {name: w.astype(np.float16) for name, w in self._model.params.items()}
            model = dataclasses.replace(self._model, params=params)
            GgufFile(model, path, self._folder.name).write_weights({}, params.__getitem__)

        return _kept(self._folder / "F16.gguf", make)

    def _importance(self) -> Path:
        """From the text on which jaxquant calibrates."""

        def make(path: Path) -> None:
            mixed = self._text("mixed", calibration_text.built_in("calibration"))
            options = "--parse-special", "--no-ppl", "--process-output", *self._options
            _tool("llama-imatrix", "-m", self._floats(), "-f", mixed, "-o", path, *options)

        return _kept(self._folder / "importance.gguf", make)

    def theirs(self, kind: str, *options: str) -> Path:
        def make(path: Path) -> None:
            importance = "--imatrix", self._importance()
            _tool("llama-quantize", *importance, *options, self._floats(), path, kind)

        return _kept(self._folder / f"{kind}.gguf", make)

    def ours(self, rival: Path) -> Path:
        def make(path: Path) -> None:
            options = "--size", f"{rival.stat().st_size}B", "--workdir", self._folder / "work"
            usage = command.quantize(self._name, path, *options)
            print(f"Beside {rival} it took {usage.minutes:.1f} min and {usage.gigabytes:.1f} GB.")

        return _kept(rival.with_stem(f"jaxquant-{rival.stem}"), make)

    def base(self, kind: str) -> Path:
        """The float model's logits on one kind of text."""

        def make(path: Path) -> None:
            options = "-f", self._texts[kind], "--chunks", self._windows, *self._options
            _tool("llama-perplexity", "-m", self._floats(), "--kl-divergence-base", path, *options)

        return _kept(self._folder / f"{kind}-{self._windows}.logits", make)

    def divergence(self, file: Path, kind: str) -> float:
        def make(path: Path) -> None:
            options = "--kl-divergence", "--kl-divergence-base", self.base(kind), *self._options
            path.write_text(_tool("llama-perplexity", "-m", file, *options), encoding="utf-8")

        name = f"{file.stem}-{file.stat().st_mtime_ns}-{kind}-{self._windows}.txt"
        report = _kept(self._folder / name, make).read_text(encoding="utf-8")
        return float(re.findall(r"Mean +KLD: +(\S+)", report)[0])


def speed_ratio(ours: Path, theirs: Path) -> float:
    """Of decoding. The files take turns, so that both meet the same load."""

    def seconds(file: Path) -> float:
        return llama_cpp.seconds(file, "-p", 0, "-n", _DECODED_TOKENS)[0]

    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(_ROUNDS))


def table(name: str, rivals: dict[str, tuple[str, ...]], prose: Path, windows: int) -> None:
    files = Files(name, prose, windows)
    print(f"| Made by | MB | Mean KL | {' | '.join(KINDS)} | KL ratio | Speed |")
    print("| --- " * 8 + "|")
    for kind, options in rivals.items():
        theirs = files.theirs(kind, *options)
        ours, means = files.ours(theirs), []
        for maker, file in ((f"llama.cpp, {kind}", theirs), ("jaxquant", ours)):
            each = [files.divergence(file, own) for own in KINDS]
            means.append(statistics.mean(each))
            cells = [maker, f"{file.stat().st_size / 1e6:.1f}"]
            cells += [f"{kl:.4f}" for kl in (means[-1], *each)]
            if file == ours:
                cells += [f"{means[1] / means[0]:.2f}", f"{speed_ratio(ours, theirs):.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def main(prose: Path) -> None:
    table(MODEL, {"IQ4_NL": ("--pure",), "Q4_K_M": ()}, prose, windows=6)
