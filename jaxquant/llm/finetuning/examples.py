"""Turns a file of texts or conversations into tokens, and marks those that are to be learned."""

import dataclasses
import hashlib
import itertools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxquant.calibration.progress import progress_bar
from jaxquant.io.errors import naming
from jaxquant.llm import documents, text
from jaxquant.llm.chat_template import ChatTemplate, Message
from jaxquant.llm.documents import Document
from jaxquant.llm.model import Model

LEAST_TO_HOLD_OUT = 10  # Of fewer different documents, none can be spared.
_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS = 0.05, 4096


class Example(NamedTuple):
    tokens: np.ndarray
    is_learned: np.ndarray  # For each token. The first never is, since nothing predicts it.


@dataclasses.dataclass(frozen=True)
class Dataset:
    training: list[Example]
    held_out: list[Example]
    cut: int  # How many examples were longer than the limit.
    left_out: int  # How many of those had nothing to learn before it.
    fingerprint: str  # Of the documents.


def read(model: Model, path: Path, length: int) -> Dataset:
    """Raises an error that names the first line which cannot be used."""
    records, encode = documents.read_records(path), text.plain_encoder(model.tokenizer)
    start, vocabulary = text.start_tokens(model.tokenizer), model.vocabulary
    by_document: dict[str, list[Example]] = {}  # Copies go together, so that none is in both sets.
    cut = left_out = 0
    for name, document in progress_bar(records.items(), desc="Reading", disable=None):
        with naming(name):
            whole = _examples_of(model, document, encode, start)
            if (largest := max(example.tokens.max() for example in whole)) >= vocabulary:
                word = model.tokenizer.id_to_token(int(largest))
                raise ValueError(f"it holds {word!r}, and the model has no such token.")
        short = [Example(own.tokens[:length], own.is_learned[:length]) for own in whole]
        kept = [example for example in short if example.is_learned.any()]
        cut += sum(len(example.tokens) > length for example in whole)
        left_out += len(whole) - len(kept)
        if kept:
            by_document.setdefault(json.dumps(document), []).extend(kept)
    if not by_document:
        reason = f"no reply starts within {length} tokens. Raise --length" if cut else "it is empty"
        raise ValueError(f"{path} has nothing to train on: {reason}.")
    fingerprint = hashlib.sha256(json.dumps(list(records.values())).encode()).hexdigest()
    return Dataset(*_split(list(by_document.values())), cut, left_out, fingerprint)


def _examples_of(
    model: Model, document: Document, encode: Callable[[str], list[int]], start: list[int]
) -> list[Example]:
    if not isinstance(document, str):
        if model.chat_template is None:
            raise ValueError(
                f"it is a conversation, and {model.path} has no chat template. Use the model's "
                'instruct version, or give each example as a "text".'
            )
        return list(_replies(model.chat_template, document))
    tokens = np.array([*start, *(words := encode(document)), *_end_of_text(model)], np.int32)
    if not words or len(tokens) < 2:
        raise ValueError("its text is too short to learn from.")
    return [Example(tokens, np.arange(len(tokens)) >= max(1, len(start)))]


def _end_of_text(model: Model) -> list[int]:
    """Without it, the model would not learn to stop."""
    given = model.config.get("eos_token_id")
    named = given if isinstance(given, list) else [given]
    return [token for token in (*named, *sorted(model.end_tokens)) if token in model.end_tokens][:1]


def _replies(template: ChatTemplate, messages: Sequence[Message]) -> Iterator[Example]:
    """Each reply follows the very tokens that the model would be given before it in a chat.

    That is usually one example. But some templates rewrite earlier turns, and each is then its own.
    """
    turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    if not turns:
        roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in messages))
        raise ValueError(f"no 'assistant' answers in it, so it teaches nothing. It has {roles}.")
    tokens: list[int] = []
    learned: list[bool] = []
    for turn in turns:
        answered, start = _prompt_and_reply(template, messages[:turn], messages[turn])
        if start >= len(answered):
            raise ValueError(f"the chat template writes nothing for its message {turn + 1}.")
        if answered[: len(tokens)] != tokens or start < len(tokens):
            yield Example(np.array(tokens, np.int32), np.array(learned))
            learned = []
        tokens = answered
        learned += [False] * (start - len(learned)) + [True] * (len(answered) - start)
    yield Example(np.array(tokens, np.int32), np.array(learned))


def _prompt_and_reply(
    template: ChatTemplate, before: Sequence[Message], reply: Message
) -> tuple[list[int], int]:
    """Their tokens, and where those of the reply start."""

    def ending_with(message: Message) -> list[int]:
        return template.encode([*before, message], add_generation_prompt=False)

    prompt, tokens = template.encode(before, add_generation_prompt=True), ending_with(reply)
    start = max(1, _shared_length(prompt, tokens))
    # The prompt's last token may merge with the reply. An earlier change is the template's doing,
    # as when Mistral's writes the system's words only if the user has spoken last.
    if start < len(prompt) - 1:
        others = (ending_with({"role": "assistant", "content": words}) for words in ("a", "b"))
        of_reply = min(_shared_length(tokens, other) for other in others)
        if start < of_reply:
            tokens, start = prompt + tokens[of_reply:], len(prompt)
    if template.end_of_turn in tokens[start:]:  # The model never writes what follows it.
        tokens = tokens[: tokens.index(template.end_of_turn, start) + 1]
    return tokens, start


def _shared_length(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _split(by_document: Sequence[list[Example]]) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those of a few random documents."""
    count = len(by_document)
    most = max(1, int(_HELD_OUT_SHARE * count)) if count >= LEAST_TO_HOLD_OUT else 0
    held, tokens = set(), 0
    for i in np.random.RandomState(0).permutation(count)[:most]:  # Its stream never changes.
        if tokens < _MOST_HELD_OUT_TOKENS:
            held.add(i)
            tokens += sum(len(example.tokens) for example in by_document[i])
    return (
        [example for i, own in enumerate(by_document) if i not in held for example in own],
        [example for i in sorted(held) for example in by_document[i]],
    )
