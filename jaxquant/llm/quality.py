"""Measures on a text what a small language model lost, whatever files the two models came from."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxquant.calibration.compare import compare
from jaxquant.calibration.comparison import Comparison
from jaxquant.calibration.differences import Batch, Differences
from jaxquant.calibration.pipeline import Calibration
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.qarray import grouped_axes, is_qarray
from jaxquant.formats.rearrange import select
from jaxquant.io import gguf_metadata
from jaxquant.kernels.interface import Compute
from jaxquant.llm import calibration, calibration_text, text
from jaxquant.llm.calibration_text import Texts
from jaxquant.llm.model import Model, without_vision_tower
from jaxquant.transform.tracing import is_quantized

OWN_TOKENS, FILE_TOKENS = 1024, 4096
_OWN_TEXTS = 16  # They are written side by side, so many short ones take least time.
_OWN_SEED = 1  # Calibration's texts have the seed 0, and would flatter the model.
_ADDED_SHARE = 0.02  # A fine-tuned model may add a few tokens to its base's vocabulary.
_QUOTED_TOKENS = 8
_PADDING = -1


@dataclasses.dataclass(frozen=True)
class Quality:
    """Print it for a table."""

    comparison: Comparison
    compute: Compute
    source: str  # Of the tokens, as in "of book.txt".
    tokens: int  # Those that were compared, without the start of each window.
    tokens_in_file: int | None
    before_worst: str | None  # The text up to the worst position. None without a tokenizer.

    def __str__(self) -> str:
        count = f"{self.tokens:,}"
        if self.tokens_in_file not in (None, self.tokens):
            count += f" of the {self.tokens_in_file:,}"
        heading = f"On {count} tokens {self.source}, with {self.compute or 'float'} compute:"
        worst = f"after token {self.comparison.worst.index[-1] + 1} of a window"
        if self.before_worst:
            worst += f": {self.before_worst!r}"
        return f"{heading}\n\n{self.comparison.as_table(worst)}"


def measure(
    original: Model,
    small: Model,
    text_file: Path | None = None,
    *,
    tokens: int | None = None,
    compute: Compute = "int8",
    costliest: int = 0,
) -> Quality:
    """Compares at most so many `tokens` of the file, or of texts that `original` writes."""
    if _has_codes(original) and not _has_codes(small):
        raise ValueError(
            f"{original.path} is quantized, and {small.path} is not. Name the float model first."
        )
    tokenizer = _shared_tokenizer(original, small, is_needed=text_file is not None)
    size = min(original.vocabulary, small.vocabulary)
    original, small = _with_vocabulary(original, size), _with_vocabulary(small, size)
    start = text.start_tokens(tokenizer) if tokenizer else []
    contexts = [model.architecture.context or text.WINDOW for model in (original, small)]
    length = min(text.WINDOW, *contexts) - len(start)

    in_file = None if text_file is None else _tokens_of(text_file, tokenizer, size)
    if in_file is None:
        windows = _own_windows(original, tokens or OWN_TOKENS, length, start)
    else:
        windows = _spread_windows(in_file, tokens or FILE_TOKENS, length)
    batches = _as_batches(windows, start)
    compute = compute if _has_codes(small) else None
    params, qparams = _as_params(original, small)
    comparison = compare(
        _logits,
        params,
        qparams,
        [(batch,) for batch in batches],
        distance="kl",
        mask=lambda tokens: tokens != _PADDING,
        next_token=True,
        costliest=costliest,
        compute=compute,
    )
    return Quality(
        comparison,
        compute,
        f"of {text_file}" if text_file else calibration_text.OWN_SOURCE,
        tokens=int((windows != _PADDING).sum()),
        tokens_in_file=None if in_file is None else len(in_file),
        before_worst=_before_worst(comparison, batches, tokenizer),
    )


def of_calibration(model: Model, calibrated: Calibration, texts: Texts) -> Quality:
    """On the texts that were held out. Neither model is ever whole in memory."""
    windows, differences = texts.held_out[:, None], Differences("kl", next_token=True)
    # Batches of calibration's shape reuse its programs, and single windows take least memory here.
    outputs = calibrated.outputs(model.logits, calibration.batches_of(model, texts.held_out))
    rows = ((a[i : i + 1], b[i : i + 1]) for a, b in outputs for i in range(len(a)))
    for number, pair in enumerate(rows):
        differences.add(Batch(number, (windows[number],), None), *pair)
    comparison = differences.result()
    tokenizer = model.tokenizer if text.has_tokenizer(model.path) else None
    before_worst = _before_worst(comparison, windows, tokenizer)
    source = f"{texts.source}, which calibration did not see"
    return Quality(comparison, None, source, texts.held_out.size, None, before_worst)


def _before_worst(comparison: Comparison, batches: Any, tokenizer: Any) -> str | None:
    row, column = comparison.worst.index
    quoted = batches[comparison.worst.batch][row, : column + 1][-_QUOTED_TOKENS:]
    return tokenizer and tokenizer.decode(quoted.tolist(), skip_special_tokens=False)


def _has_codes(model: Model) -> bool:
    return any(map(is_quantized, model.params.values()))


def _logits(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """Each model brings its own function, since their settings may differ."""
    return params["logits"](params, tokens.clip(0))


def _as_params(*models: Model) -> list[dict[str, Any]]:
    """If only one model has a head of its own, the other's table gets both names too."""
    names = [(model.architecture.embedding, model.architecture.head) for model in models]
    stored = {
        tuple(n in model.params for n in own) for model, own in zip(models, names, strict=True)
    }
    all_params = []
    for model, tables in zip(models, names, strict=True):
        params = without_vision_tower(model).params
        if len(stored) > 1:
            params = dict.fromkeys(tables, params.get(tables[0], params.get(tables[1]))) | params
        all_params.append(params | {"logits": dataclasses.replace(model, params=params).logits})
    return all_params


def _with_vocabulary(model: Model, size: int) -> Model:
    """Leaves out the rows with which some programs pad the embeddings and the head."""

    def first_rows(w: Any) -> Any:
        if is_qarray(w) and 0 not in grouped_axes(w):
            return select(w, 0, lambda a, axis: lax.slice_in_dim(a, 0, size, axis=axis))
        return dequantize(w)[:size]

    if model.vocabulary == size:
        return model
    names = model.params.keys() & {model.architecture.embedding, model.architecture.head}
    tables = {name: first_rows(model.params[name]) for name in names}
    return dataclasses.replace(model, params=model.params | tables)


def _shared_tokenizer(original: Model, small: Model, is_needed: bool) -> Any:
    """That of either model, or None. Raises if a token means one thing to each."""
    ours, theirs = _vocabulary(original), _vocabulary(small)
    problem = None
    if ours and theirs:
        if differing := [i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]]:
            i = min(differing)
            problem = f"token {i} is {ours[i]!r} in one and {theirs[i]!r} in the other"
        elif len(ours.keys() ^ theirs.keys()) > _ADDED_SHARE * len(ours):
            problem = f"one has {len(ours):,} tokens and the other {len(theirs):,}"
    elif original.vocabulary != small.vocabulary:
        problem = (
            f"one has {original.vocabulary:,} tokens and the other {small.vocabulary:,}, and "
            f"{(small if ours else original).path} has no tokenizer to show that some are padding"
        )
    if problem:
        raise ValueError(
            f"{original.path} and {small.path} have different tokenizers: {problem}. Compare a "
            "model with the one that it was made from."
        )
    # A folder's comes first, since not every GGUF file's can be run.
    owners = [model for model, own in ((original, ours), (small, theirs)) if own]
    if owners:
        return min(owners, key=lambda model: model.path.suffix == ".gguf").tokenizer
    if is_needed:
        raise ValueError(
            f"Neither {original.path} nor {small.path} has a tokenizer to read a text with. "
            "Copy tokenizer.json into one, or leave the text out."
        )
    return None


def _vocabulary(model: Model) -> dict[int, str]:
    """The text of each token that the model has a row for. It is empty without a tokenizer."""
    if model.path.suffix == ".gguf":
        texts = dict(enumerate(gguf_metadata(model.path).get("tokenizer.ggml.tokens", ())))
    elif text.has_tokenizer(model.path):
        texts = {i: token for token, i in model.tokenizer.get_vocab().items()}
    else:
        return {}
    # llama.cpp's converter names the padding, and may spell SentencePiece's spaces as spaces.
    size = model.vocabulary
    return {
        i: token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")
        for i, token in texts.items()
        if i < size and token != f"[PAD{i}]"
    }


def _tokens_of(file: Path, tokenizer: Any, vocabulary: int) -> np.ndarray:
    tokens = np.array(text.plain_encoder(tokenizer)(text.read(file)), np.int32)
    if len(tokens) < 2:
        raise ValueError(f"{file} is too short: it needs at least two tokens.")
    if tokens.max() >= vocabulary:
        word = tokenizer.id_to_token(int(tokens.max()))
        raise ValueError(f"{file} holds {word!r}, and one of the models has no such token.")
    return tokens


def _own_windows(model: Model, count: int, longest: int, start: list[int]) -> np.ndarray:
    usual = min(count, OWN_TOKENS // _OWN_TEXTS)
    length = min(longest, max(usual, count // _OWN_TEXTS))
    return calibration_text.own_texts(model, count // length, length, start, seed=_OWN_SEED)


def _spread_windows(tokens: np.ndarray, count: int, longest: int) -> np.ndarray:
    """All of a text that has `count` tokens at most, or else whole windows from all over it."""
    length = min(longest, count, len(tokens))
    if len(tokens) <= count:
        return np.pad(tokens, (0, -len(tokens) % length), constant_values=_PADDING).reshape(
            -1, length
        )
    starts = np.linspace(0, len(tokens) - length, count // length).astype(int)
    return np.stack([tokens[first : first + length] for first in starts])


def _as_batches(windows: np.ndarray, start: list[int]) -> np.ndarray:
    """`[batches, rows, length]`. They have one shape, so each model is compiled once."""
    rows = text.with_start(windows, start)
    count = math.ceil(len(rows) / max(1, text.WINDOW // windows.shape[1]))
    rows = np.pad(rows, ((0, -len(rows) % count), (0, 0)), constant_values=_PADDING)
    return rows.reshape(count, -1, rows.shape[1])
