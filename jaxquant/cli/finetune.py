"""Train LoRA adapters for a language model, on your own texts or conversations."""

import argparse
import contextlib
import math
import shlex
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxquant.cli import compilation_cache, flags
from jaxquant.llm.adapters import BASE

if TYPE_CHECKING:
    from jaxquant.llm.finetuning.run import Progress, Run

_LEAST_SECONDS_BETWEEN_LINES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=f"{flags.MODEL_HELP}; a float one is quantized to NF4 first")
    add("data", type=Path, help="JSON lines, each with text or messages")
    add("output", type=Path, help="a new folder, or that of a run to resume")
    add(
        "--steps",
        type=flags.positive_integer,
        help="how long to train (one pass over the data, or 40)",
    )
    add("--rank", type=flags.positive_integer, default=16, help="of each adapter (%(default)s)")
    add(
        "--learning-rate",
        type=flags.number(float, "a positive number", lambda rate: 0 < rate < math.inf),
        default=3e-4,
        help="at its peak (%(default)s)",
    )
    add(
        "--length",
        type=flags.number(int, "an integer of 2 or more", lambda length: length >= 2),
        help="the most tokens of an example (2048)",
    )
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of the products (bfloat16 on a device that is fast in it, and otherwise float32)",
    )
    add("--merge", action="store_true", help="also write a whole float model, to OUTPUT/merged")


def run(options: argparse.Namespace, files: contextlib.ExitStack) -> None:
    from jaxquant.llm.finetuning.run import MERGED, Options, Run  # optax slows a command's start.

    files.enter_context(compilation_cache.enabled())
    chosen = Options(
        options.rank, options.learning_rate, options.steps, options.length, options.dtype
    )
    job, output = Run(options.model, options.data, options.output, chosen), options.output
    if job.is_finished:
        print(f"{output} holds the adapters of this run already.")
    else:
        _announce(job)
        _show(job.train(), job.steps)
        base = output / BASE if job.makes_base else options.model
        print(f"Wrote {output}: PEFT adapters for {base}, and for no other base.")
    command = "chat" if job.is_chat_model else "run --prompt TEXT"
    print(f"To try them: jaxquant {command} {shlex.quote(str(output))}")
    if options.merge:
        job.merge()
        merged = shlex.quote(str(output / MERGED))
        print(f"Wrote {output / MERGED}. For llama.cpp: jaxquant quantize {merged} tuned.gguf")


def _announce(job: "Run") -> None:
    data, (rows, length) = job.data, job.shape
    learned = sum(int(example.is_learned.sum()) for example in data.training)
    held_out = f"{len(data.held_out):,}" if data.held_out else "none, since they are too few"
    print(f"Examples to train on: {len(data.training):,}, with {learned:,} tokens to learn.")
    print(f"Examples held out: {held_out}.")
    if data.cut:
        print(f"Examples cut to {job.length} tokens: {data.cut:,}. See --length.")
    if data.left_out:
        print(f"Examples left out, since no reply starts before the cut: {data.left_out:,}.")
    passes = job.steps / job.steps_in_pass
    print(f"Steps of {rows} x {length} tokens: {job.steps:,}. Passes over the data: {passes:.2f}.")
    print("If it is stopped, run the same command to go on.", flush=True)


def _show(progress: Iterator["Progress"], steps: int) -> None:
    """A line's training loss is the mean since the line before."""
    losses, shown_at = list[float](), time.monotonic()
    for done, training_loss, held_out_loss in progress:
        losses += [] if training_loss is None else [training_loss]
        is_due = done == steps or time.monotonic() - shown_at > _LEAST_SECONDS_BETWEEN_LINES
        if done and training_loss is None:
            print(f"Resuming after step {done:,}.", flush=True)
        if held_out_loss is None and not (losses and is_due):
            continue
        figures = [f"training loss {statistics.fmean(losses):.4f}"] if losses else []
        figures += [] if held_out_loss is None else [f"held-out loss {held_out_loss:.4f}"]
        print(f"Step {done:,} of {steps:,}: {', '.join(figures)}", flush=True)
        losses, shown_at = [], time.monotonic()
