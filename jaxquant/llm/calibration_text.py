"""Chooses the tokens on which a language model is calibrated, and others on which to check it.

The built-in texts were written for jaxquant by a language model. They mix prose, code, chat and
several languages, since a model loses most on the kinds of text that calibration did not see.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxquant.llm import documents, text
from jaxquant.llm.documents import Document
from jaxquant.llm.generation import Generator, Sampler
from jaxquant.llm.model import Model

TOKENS, LEAST_TOKENS, _HELD_OUT_TOKENS = 4096, 2048, 1024
# All of the built-in text. Formats that have no rotation gain more from it than it costs.
ALL_TOKENS = 16384
OWN_SOURCE = "that the float model wrote"
_LENGTH = 256
_BUILT_IN = Path(__file__).with_name("texts")
_BUILT_IN_SHARE = 0.5  # Of `TOKENS`, beside a user's text.
_PIECE_CHARACTERS = 1 << 14
_CHARACTERS_READ = 100  # For each token that is wanted. The rest of a large file is not tokenized.


class Texts(NamedTuple):
    """Each is `[windows, length]`."""

    calibration: np.ndarray
    held_out: np.ndarray
    source: str  # Of those that are held out, as in "1,024 tokens of ...".


def choose(model: Model, file: Path | None = None, tokens: int = TOKENS) -> Texts:
    """At most `tokens` for calibration."""
    length = min(_LENGTH, model.architecture.context or _LENGTH)
    count, held_count = max(1, tokens // length), _HELD_OUT_TOKENS // length
    if file is None and not text.has_tokenizer(model.path):
        own, held = (
            own_texts(model, n, length, [], seed) for seed, n in enumerate((count, held_count))
        )
        return Texts(own, held, OWN_SOURCE)
    general, held = (
        windows_of(model, built_in(name), length) for name in ("calibration", "held_out")
    )
    if file is None:
        return Texts(_first_mixture(general, count), _spread(held, held_count), "of built-in text")

    sample = _sampled(documents.read(file), _CHARACTERS_READ * (tokens + _HELD_OUT_TOKENS))
    own = windows_of(model, sample, length)
    own = own[np.sort(np.unique(own, axis=0, return_index=True)[1])]
    if own.size < LEAST_TOKENS // length * length:
        raise ValueError(
            f"{file} is too short to calibrate on: it gives {own.size:,} tokens, without repeats, "
            f"and {LEAST_TOKENS:,} are needed. Give more text, or leave out --calibration."
        )
    is_held = np.isin(
        np.arange(len(own)), _spread(np.arange(len(own)), min(held_count, len(own) // 4))
    )
    least_built_in = int(_BUILT_IN_SHARE * min(tokens, TOKENS)) // length
    chosen = _spread(own[~is_held], count - least_built_in)
    mixed = np.concatenate([chosen, _first_mixture(general, count - len(chosen))])
    return Texts(mixed, own[is_held], f"of {file}")


def built_in(name: str) -> list[Document]:
    return documents.read(_BUILT_IN / f"{name}.jsonl")


def windows_of(model: Model, source: Sequence[Document], length: int) -> np.ndarray:
    """`[windows, length]`. Short documents are joined, and a long one starts a window."""
    start = text.start_tokens(model.tokenizer)
    width, vocabulary = length - len(start), model.vocabulary
    windows: list[int] = []
    pending: list[int] = []
    for tokens in _tokenized(model, source, start):
        fills_window = not pending and len(tokens) >= width
        pending += [token for token in tokens if token < vocabulary]
        end = len(pending) // width * width
        windows += pending[:end]
        pending = [] if fills_window else pending[end:]
    return text.with_start(np.array(windows, np.int32).reshape(-1, width), start)


def _tokenized(model: Model, source: Sequence[Document], start: list[int]) -> Iterator[list[int]]:
    encode = text.plain_encoder(model.tokenizer)
    for document in source:
        if isinstance(document, str):
            yield encode(document + "\n\n")
        elif model.chat_template is None:
            yield encode("".join(f"{m['role'].title()}: {m['content']}\n\n" for m in document))
        else:
            tokens = model.chat_template.encode(document, add_generation_prompt=False)
            yield tokens[len(start) :] if tokens[: len(start)] == start else tokens


def _sampled(source: Sequence[Document], characters: int) -> list[Document]:
    """About so many `characters` at most, from all over."""
    pieces: list[Document] = []
    for document in source:
        if isinstance(document, str):
            starts = range(0, len(document), _PIECE_CHARACTERS)
            pieces += [document[start : start + _PIECE_CHARACTERS] for start in starts]
        else:
            pieces.append(document)
    total = sum(len(a) if isinstance(a, str) else sum(len(m["content"]) for m in a) for a in pieces)
    return pieces[:: max(1, total // characters)]


def _first_mixture(built_in: np.ndarray, count: int) -> np.ndarray:
    """The built-in text has every kind within its first `TOKENS`, and the kinds then take turns."""
    return _spread(built_in[: max(count, TOKENS // built_in.shape[1])], count)


def _spread(windows: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(windows))
    return windows[np.arange(count) * len(windows) // max(1, count)]


def own_texts(model: Model, count: int, length: int, start: list[int], seed: int = 0) -> np.ndarray:
    """`[count, length]` at most. Each follows `start` and a random token, so that they differ."""
    rng = np.random.default_rng(seed)
    prompts = text.with_start(rng.integers(model.vocabulary, size=(count, 1)), start)
    generator = Generator(model.architecture, model.params, capacity=len(start) + length)
    columns = generator.tokens(prompts, Sampler(temperature=1.0, rng=rng))
    return np.stack(list(itertools.islice(columns, length)), axis=1)
