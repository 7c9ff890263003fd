"""What `run` and `chat` share: their options, and printing a text as it is made."""

import argparse
import io
import math
import sys
import warnings
from typing import Any

from jaxquant.cli import flags
from jaxquant.llm.completion import Completion


def add_options(add: flags.AddArgument, usual_tokens: str) -> None:
    add("--adapter", help="a folder of PEFT adapters, such as `finetune` writes")
    add("--system", help="instructions for a chat model, in place of its template's own")
    add("--tokens", type=flags.positive_integer, help=f"the most to write ({usual_tokens})")
    add(
        "--temperature",
        type=flags.number(float, "zero or a positive number", lambda t: 0 <= t < math.inf),
        default=0.7,
        help="0 always takes the likeliest token (%(default)s)",
    )
    add(
        "--top-p",
        type=flags.number(float, "a number above 0 and at most 1", lambda p: 0 < p <= 1),
        default=1.0,
        help="draw only from the likeliest tokens that reach this probability (%(default)s)",
    )
    add(
        "--seed",
        type=flags.number(int, "an integer of 0 or more", lambda seed: seed >= 0),
        default=0,
        help="for sampling (%(default)s)",
    )
    flags.add_running_options(add)


def chosen(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `Model.generate` and `Model.chat` share."""
    return {
        "max_tokens": options.tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "seed": options.seed,
        "compute": None if options.compute == "float" else options.compute,
        "cache": options.cache,
    }


def show(completion: Completion, start: str = "") -> None:
    """Prints `start` and the pieces, and then says so if the text was cut short."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write any character.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The text was cut short")  # It would break the line.
        try:
            print(start, end="", flush=True)
            for piece in completion:
                print(piece, end="", flush=True)
        finally:
            print(flush=True)
    if completion.finish_reason == "max_tokens":
        flags.note("The text was cut short. Raise --tokens for more.")
    elif completion.finish_reason == "context":
        flags.note("The text was cut short, since the model's context is full.")
