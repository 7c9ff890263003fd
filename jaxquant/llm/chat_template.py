"""A model's own chat template, which turns a conversation into the tokens it was trained on."""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxquant.io import errors
from jaxquant.io.gguf import tokenizer as gguf_tokenizer
from jaxquant.io.gguf.reader import gguf_metadata
from jaxquant.io.huggingface.folder import directory_of
from jaxquant.io.settings import read_json
from jaxquant.llm import text

Message = Mapping[str, str]  # With a "role" and a "content".

# Put inside a control token that a message spells out, so that the tokenizer does not match it. A
# normalizer then removes it. Unicode keeps these two characters for a program's internal use.
_BREAK = "\ufdd0\ufdd1"


class ChatTemplate:
    """Gives the tokens that transformers' `apply_chat_template` does, but messages stay text."""

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], tokenizer: Any, path: Path
    ) -> None:
        """`named_tokens` are the template's variables, such as `bos_token`."""
        self.source, self._named_tokens = source, named_tokens
        self._tokenizer, self._path = tokenizer, path
        added = text.added_tokens(tokenizer).values()
        self._special = {token.content for token in added if token.special}
        # Some models do not call their role markers special, since they want them to be shown.
        self._control = self._special | {
            token.content
            for token in added
            if token.content.strip() and token.content in (source + "".join(named_tokens.values()))
        }

    def encode(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> list[int]:
        """`add_generation_prompt` ends the text with the start of the assistant's turn."""
        rendered = self.render(list(map(self._as_text, messages)), add_generation_prompt)
        tokenizer = self._tokenizer_without_breaks if _BREAK in rendered else self._tokenizer
        # The template writes the first token itself, if the model wants one.
        return tokenizer.encode(rendered, add_special_tokens=False).ids

    def render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        sandbox = _sandbox()
        try:
            return _compiled(sandbox, self.source).render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
                **self._named_tokens,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"The chat template of {self._path} failed: {error}") from None

    @property
    def named_end_tokens(self) -> set[int]:
        """Those of the tokenizer's settings, which the model's own may lack."""
        names = [self._named_tokens.get(name) for name in ("eos_token", "eot_token")]
        return {self._tokenizer.token_to_id(name) for name in names if name} - {None}

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The control token that the template writes right after a reply, if it writes one."""
        reply = "The reply"
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
        try:
            after = self.render(turns, False).partition(reply)[2].lstrip()
        except ValueError:  # It may take only other conversations, and `encode` then says why.
            return None
        found = max(filter(after.startswith, self._control), key=len, default=None)
        return None if found is None else self._tokenizer.token_to_id(found)

    def _as_text(self, message: Message) -> Message:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise TypeError(f"A message is a dict with 'role' and 'content', not {message!r:.80}.")
        content = text.checked("A message's content", message["content"])
        # The model's own visible tokens, such as <think>, are for the template to find.
        tokens = self._special if message["role"] == "assistant" else self._control
        if spelled := [token for token in (*tokens, _BREAK) if token in content]:
            first_characters = f"(?={'|'.join(map(re.escape, spelled))})(?s:.)"
            content = re.sub(first_characters, rf"\g<0>{_BREAK}", content)
        return {**message, "content": content}

    @functools.cached_property
    def _tokenizer_without_breaks(self) -> Any:
        settings = text.tokenizer_settings(self._path)
        removal = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        normalizers = filter(None, [removal, settings.get("normalizer")])
        settings["normalizer"] = {"type": "Sequence", "normalizers": list(normalizers)}
        # Once the break is gone, neither a second match nor a merge may make the token.
        for token in settings["added_tokens"]:
            token["normalized"] &= token["content"] not in self._control
        if merges := settings["model"].get("merges"):
            pairs = (m.split(" ") if isinstance(m, str) else m for m in merges)
            settings["model"]["merges"] = [p for p in pairs if "".join(p) not in self._control]
        return text.load_tokenizer(self._path, settings)


def load(path: Path, config: Mapping[str, Any], tokenizer: Any) -> ChatTemplate | None:
    """That of a model's folder, or of a file in it, or of a GGUF file. None if it has none."""
    with errors.naming(f"Cannot load the chat template of {path}"):
        settings = tokenizer_config(path, tokenizer)
        sources = [] if path.suffix == ".gguf" else _sources(directory_of(path), settings)
        if not (source := next(filter(None, sources), settings.get("chat_template"))):
            return None
        names = named_tokens(settings, config, tokenizer)
        return ChatTemplate(_default_of(source), names, tokenizer, path)


def tokenizer_config(path: Path, tokenizer: Any) -> dict[str, Any]:
    """The contents of the model's `tokenizer_config.json`, or what a GGUF file has of them."""
    if path.suffix != ".gguf":
        return _tokenizer_settings(directory_of(path))
    metadata = gguf_metadata(path)
    ids, pre = gguf_tokenizer.named_tokens(metadata), gguf_tokenizer.PRE_SETTING
    settings = {"chat_template": metadata.get("tokenizer.chat_template"), pre: metadata.get(pre)}
    return settings | {name: tokenizer.id_to_token(token) for name, token in ids.items()}


def _tokenizer_settings(folder: Path) -> dict[str, Any]:
    settings = _read_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:  # transformers then ignores the older file.
        return settings
    return settings | _read_if_there(folder / "special_tokens_map.json")


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _sources(folder: Path, settings: Mapping[str, Any]) -> Iterator[Any]:
    """Each place for a template, starting with the one that wins."""
    if (file := folder / "chat_template.jinja").exists():
        yield text.read(file)
    yield settings.get("chat_template")
    yield _read_if_there(folder / "chat_template.json").get("chat_template")


def _default_of(source: Any) -> str:
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    if isinstance(source, dict):
        if "default" not in source:
            raise ValueError(
                f"it has the templates {sorted(source)}, and none is named 'default'. Save the "
                "one that you want as chat_template.jinja"
            )
        source = source["default"]
    if not isinstance(source, str):
        raise ValueError(f"chat_template must be a string, not {source!r:.40}")
    return source


def named_tokens(
    settings: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Any
) -> dict[str, str]:
    """The model's ids stand in for names that the tokenizer's settings leave out."""
    named = {}
    for name in ("bos_token", "eos_token", "pad_token"):
        if isinstance(token := config.get(f"{name}_id"), int) and token >= 0:
            named[name] = tokenizer.id_to_token(token)
    extra = settings.get("extra_special_tokens")
    for name, token in {**settings, **(extra if isinstance(extra, dict) else {})}.items():
        if name.endswith("_token"):
            named[name] = token.get("content") if isinstance(token, dict) else token
    return {name: token for name, token in named.items() if isinstance(token, str)}


@functools.lru_cache(maxsize=8)
def _compiled(sandbox: Any, source: str) -> Any:
    return sandbox.from_string(source)


@functools.cache
def _sandbox() -> Any:
    """Jinja as transformers sets it up. A template is a stranger's code."""
    import jinja2.ext  # It is an extra.
    import jinja2.sandbox

    class GenerationTag(jinja2.ext.Extension):
        """`{% generation %}` marks the assistant's words, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML.

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox
