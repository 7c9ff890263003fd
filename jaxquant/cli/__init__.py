"""Quantizes, compares, fine-tunes and runs model checkpoints, and tunes the kernels for them."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxquant.cli import chat, compare, finetune, flags, inspect, quantize, run, tune

# Each module has `add_arguments` and `run`, and its docstring is its help.
_COMMANDS = {
    "quantize": quantize,
    "compare": compare,
    "inspect": inspect,
    "run": run,
    "chat": chat,
    "finetune": finetune,
    "tune": tune,
}
_EXTRAS = ("huggingface_hub", "jinja2", "tokenizers")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        with contextlib.ExitStack() as files, warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: flags.note(f"warning: {message}")
            options.command(options, files)
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would fail again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ImportError, OSError, ValueError) as error:
        if isinstance(error, ImportError) and error.name in _EXTRAS:
            sys.exit(f"error: this needs more packages: run `pip install {' '.join(_EXTRAS)}`.")
        sys.exit(f"error: {' '.join(str(error).split())}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxquant", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        subparser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.set_defaults(command=module.run)
        module.add_arguments(subparser)
    return parser
