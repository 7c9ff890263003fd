"""Talk to a chat model. From a pipe, each line is a turn."""

import argparse
import contextlib
import io
import sys

import jaxquant as jq
from jaxquant.cli import compilation_cache, flags, talking
from jaxquant.llm.chat import Chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=flags.MODEL_HELP)
    talking.add_options(parser.add_argument, "no limit")


def run(options: argparse.Namespace, files: contextlib.ExitStack) -> None:
    files.enter_context(compilation_cache.enabled())
    model = jq.llm.load(options.model, adapter=options.adapter)
    chat = model.chat(system=options.system, **talking.chosen(options))
    if sys.stdin.isatty():
        _talk(chat)
    else:
        _answer_lines(chat)


def _talk(chat: Chat) -> None:
    with contextlib.suppress(ImportError):  # Windows has none.
        import readline  # noqa: F401  It gives `input` editing, history and lines of any length.
    flags.note("Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    while True:
        try:
            _answer(chat, input("> " if sys.stdout.isatty() else ""))
        except KeyboardInterrupt:
            flags.note("")
        except EOFError:
            flags.note("")
            return


def _answer_lines(chat: Chat) -> None:
    lines = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
    try:
        answered = [_answer(chat, line.removesuffix("\n")) for line in lines]
    except UnicodeDecodeError as error:
        raise ValueError(f"The input is not UTF-8 text: {error}") from None
    if not all(answered):
        sys.exit(1)


def _answer(chat: Chat, turn: str) -> bool:
    """Returns False for a turn that was refused, which leaves the conversation as it was."""
    if not turn.strip():
        return True
    try:
        reply = chat.reply(turn)
    except ValueError as error:
        flags.note(f"error: {error}")
        return False
    talking.show(reply)
    return True
