"""`--for vllm` beside plain int4 at the same size. transformers runs both, so it needs PyTorch."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import jaxquant as jq
from benchmarks import command
from benchmarks.three_kinds import KINDS, windows_of_each_kind

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def log_probabilities(model: str | Path, windows: list[np.ndarray]) -> list[Any]:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return [loaded(torch.tensor(own).long()).logits.log_softmax(-1) for own in windows]


def main(prose: Path) -> None:
    windows = windows_of_each_kind(jq.llm.load(MODEL), prose, 4)
    expected = log_probabilities(MODEL, windows)
    print(f"| Options | MB | Mean KL | {' | '.join(KINDS)} |\n" + "| --- " * 6 + "|")
    for options in ("--format int4", "--for vllm --bits 4.25"):
        with tempfile.TemporaryDirectory() as scratch:
            command.quantize(MODEL, folder := Path(scratch, "small"), *options.split())
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            pairs = zip(expected, log_probabilities(folder, windows), strict=True)
        each = [float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs]
        figures = " | ".join(f"{kl:.4f}" for kl in (statistics.mean(each), *each))
        print(f"| `{options}` | {size / 1e6:.1f} | {figures} |", flush=True)
