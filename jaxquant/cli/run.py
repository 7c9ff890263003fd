"""Ask a chat model one question, or continue a text."""

import argparse
import contextlib

import jaxquant as jq
from jaxquant.cli import compilation_cache, flags, talking

_CONTINUED_TOKENS = 128  # A base model seldom stops by itself.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=flags.MODEL_HELP)
    add("--prompt", required=True, help="the question, or the text to continue")
    add("--raw", action="store_true", help="continue the text, even with a chat model")
    talking.add_options(add, f"a reply has no limit, and a continuation {_CONTINUED_TOKENS}")


def run(options: argparse.Namespace, files: contextlib.ExitStack) -> None:
    if options.raw and options.system is not None:
        raise ValueError("--raw uses no chat template, so it has no place for --system.")
    files.enter_context(compilation_cache.enabled())
    model, chosen = jq.llm.load(options.model, adapter=options.adapter), talking.chosen(options)
    if options.system is not None or (not options.raw and model.is_chat_model):
        if not options.prompt:
            raise ValueError("The prompt is empty; give at least one word.")
        talking.show(model.chat(system=options.system, **chosen).reply(options.prompt))
        return
    if not options.raw and model.chat_template:
        flags.note("This seems to be a base model. To use its template, run `jaxquant chat`.")
    chosen["max_tokens"] = options.tokens or _CONTINUED_TOKENS
    talking.show(model.generate(options.prompt, **chosen), start=options.prompt)
