"""From text to tokens and back."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant import io
from jaxquant.io.gguf import tokenizer as gguf_tokenizer
from jaxquant.io.huggingface.folder import directory_of

WINDOW = 512

# For a user who gives no text.
SAMPLE = """\
A river rarely runs straight for long. Water moves fastest along the outside of a bend, where it \
wears the bank away, and slowest along the inside, where it drops the sand and gravel that it has \
carried down from the hills. Year after year each bend grows wider, until the river wanders across \
its valley in great loops. During a flood the current may cut through the narrow neck of one of \
these loops and take the shorter path. The abandoned channel then becomes a curved lake, which \
slowly fills with reeds and mud. Farmers have always valued such land, because the soil is deep \
and easy to plough, but they have also learned to build their houses on higher ground. In the \
nineteenth century engineers straightened many rivers so that boats could carry coal and grain \
more quickly between towns. The work had a cost that few had expected. Floods that once spread \
over empty meadows now rushed downstream to the cities, and fish lost the quiet pools in which \
they had laid their eggs. Today some of those rivers are being given their bends back."""


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def checked(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # Python keeps bytes that it could not decode this way.
        raise ValueError(f"{name} is not UTF-8 text, at character {error.start}.") from None
    return value


def tokenizer_settings(model: Path) -> dict[str, Any]:
    """The contents of `tokenizer.json`, for a model's folder, a file in it, or a GGUF file."""
    with _reading_tokenizer(model) as path:
        if model.suffix == ".gguf":
            return gguf_tokenizer.describe(io.gguf_metadata(path))
        return json.loads(path.read_text(encoding="utf-8-sig"))


def load_tokenizer(model: Path, settings: dict[str, Any] | None = None) -> Any:
    """That of the model, or the one that has these `settings` in place of its own."""
    from tokenizers import Tokenizer  # It is an extra.

    source = json.dumps(settings or tokenizer_settings(model))
    with _reading_tokenizer(model):
        tokenizer: Any = Tokenizer.from_str(source)
        # As in transformers, a text is neither cut nor padded unless the caller asks.
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()  # Environments with transformers have a version before 1.
        tokenizer.no_padding()
        return tokenizer


@contextlib.contextmanager
def _reading_tokenizer(model: Path) -> Iterator[Path]:
    path = model if model.suffix == ".gguf" else directory_of(model) / "tokenizer.json"
    try:
        yield path
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"{path} cannot be read as a tokenizer: {error}") from None


def has_tokenizer(model: Path) -> bool:
    return model.suffix == ".gguf" or (directory_of(model) / "tokenizer.json").exists()


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    """The tokens that are matched whole, before a text is cut into words."""
    if _is_compiled(tokenizer):
        return tokenizer.added_tokens
    return tokenizer.get_added_tokens_decoder()


class Stream:
    """Decodes tokens as they come, but for special ones.

    SentencePiece drops the space that starts a text, and a stray byte spoils the characters that
    bytes before it spell. So each piece but a text's first is decoded after one plain letter.
    """

    def __init__(self, tokenizer: Any, follows_text: bool) -> None:
        self._tokenizer = tokenizer
        self._letter = tokenizer.encode("a", add_special_tokens=False).ids
        self._start(self._letter if follows_text else [])

    def add(self, token: int) -> str:
        """The new text, which is empty while a character waits for its last token."""
        self._waiting.append(token)
        if piece := self._step(token):
            self._start(self._letter)
        return piece or ""

    def rest(self) -> str:
        """The text that is still waiting."""
        decode = self._tokenizer.decode
        return decode(self._before + self._waiting).removeprefix(decode(self._before))

    def _start(self, before: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        self._before = before
        self._waiting: list[int] = []
        if _is_compiled(self._tokenizer):
            self._step = self._tokenizer.decode_stream(before, skip_special_tokens=True).step
        else:
            stream = DecodeStream(before, skip_special_tokens=True)  # type: ignore[arg-type]
            self._step = functools.partial(stream.step, self._tokenizer)


def _is_compiled(tokenizer: Any) -> bool:
    """Whether it is of version 1 of the library."""
    return hasattr(tokenizer, "decode_stream")


def plain_encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    """A word that spells a special token, as WikiText's `<unk>` does, is read as text."""
    options = {"add_special_tokens": False}
    if hasattr(tokenizer, "encode_special_tokens"):  # Before version 1, it is a setting.
        tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        tokenizer.encode_special_tokens = True
    else:
        options["encode_special_tokens"] = True
    return lambda words: tokenizer.encode(words, **options).ids


def start_tokens(tokenizer: Any) -> list[int]:
    """Those that the tokenizer puts before a text, such as a BOS."""
    whole, bare = (tokenizer.encode("a", add_special_tokens=adds).ids for adds in (True, False))
    return whole[: whole.index(bare[0])] if bare else whole


def with_start(windows: np.ndarray, start: list[int]) -> np.ndarray:
    """Models such as Gemma give nonsense for a text that lacks its start tokens."""
    return np.hstack([np.tile(np.array(start, windows.dtype), (len(windows), 1)), windows])


def windows(tokenizer: Any, source: Path | str, length: int = WINDOW) -> np.ndarray:
    """The whole windows of a file or a string, or all of one that is shorter than a window."""
    whole = read(source) if isinstance(source, Path) else source
    tokens = tokenizer.encode(whole, add_special_tokens=False).ids
    if len(tokens) < 2:
        raise ValueError(f"{source} is too short: it needs at least two tokens.")
    length = min(len(tokens), length)
    return np.array(tokens[: len(tokens) // length * length]).reshape(-1, length)


def spread(windows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` windows, from all over the text."""
    return windows[:: max(1, len(windows) // count)][:count]
