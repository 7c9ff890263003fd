"""The keys with which llama.cpp tokenizes, chats and stops as the model does."""

import warnings
from typing import Any

from jaxquant.io.gguf import tokenizer as reader
from jaxquant.io.gguf import tokenizer_writer
from jaxquant.io.settings import Settings
from jaxquant.llm import chat_template, text
from jaxquant.llm.model import Model

# It tells apart the usual ways to cut and normalize a text.
_AWKWARD_TEXT = (
    "It's 12345678 o'CLOCK,  HTTPServer's  (a/b)...\n\n\tif x>=1e-3:\r\n        return [] \n"
    "Größe cafe\u0301 \ufb01n Ελλάδα Москва 東京都 한국어 مرحبا नमस्ते 👩\u200d🔬 \u00a0end  "
)


def describe(model: Model, name: str) -> Settings:
    """They include `general.name`, which is `name` unless llama.cpp would be misled by that."""
    if not text.has_tokenizer(model.path):
        raise ValueError("it has no tokenizer.json. Copy that of its base model into its folder.")
    described = text.tokenizer_settings(model.path)
    own = tokenizer_writer.keys_of(described, model.vocabulary)
    config = chat_template.tokenizer_config(model.path, model.tokenizer)
    if reader.family_of(pre := config.get(reader.PRE_SETTING)) == own["pre"]:
        own["pre"] = pre
    metadata = {f"tokenizer.ggml.{key}": a for key, a in (own | _special(model, config)).items()}
    metadata |= _end_keys(model, metadata)
    metadata["general.name"] = _name_for(name, described, own["tokens"])
    if model.chat_template:
        metadata["tokenizer.chat_template"] = model.chat_template.source
    _check_same_tokens(model, metadata)
    return metadata


def _special(model: Model, config: Settings) -> Settings:
    tokenizer, keys = model.tokenizer, Settings()
    for name, token in chat_template.named_tokens(config, model.config, tokenizer).items():
        number = tokenizer.token_to_id(token)
        if name in reader.TOKEN_KEYS and number is not None and number < model.vocabulary:
            keys[reader.TOKEN_KEYS[name]] = number
    whole, bare = (tokenizer.encode("a", add_special_tokens=adds).ids for adds in (True, False))
    start = text.start_tokens(tokenizer)
    for end, added in {"bos": start, "eos": whole[len(start) + len(bare) :]}.items():
        keys[f"add_{end}_token"] = bool(added)
        keys |= {f"{end}_token_id": added[0]} if added else {}
    return keys


def _end_keys(model: Model, metadata: Settings) -> Settings:
    """For the model's end tokens that llama.cpp would not know otherwise."""
    wanted = sorted(int(token) for token in model.end_tokens if 0 <= token < model.vocabulary)
    keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
    added = {keys[0]: wanted[0]} if wanted and keys[0] not in metadata else {}
    known = reader.end_tokens(metadata | added)
    if len(missing := [token for token in wanted if token not in known]) >= len(keys):
        raise ValueError(f"it has the end tokens {wanted}, and a GGUF file has room for three.")
    return added | dict(zip(keys[1:], missing, strict=False))


def _name_for(name: str, described: Settings, tokens: list[str]) -> str:
    """llama.cpp applies Phi-3's rule by the name, and then fails if it lacks Phi-3's tokens."""
    strips = any(token.get("rstrip") for token in described.get("added_tokens") or ())
    needs_rule = strips and {"</s>", *reader.PHI3_KEEPING_SPACES} <= set(tokens)
    if needs_rule == reader.is_named_phi3(name):
        return name
    return f"{name} (Phi-3)" if needs_rule else name.replace("3", " 3")


def _check_same_tokens(model: Model, metadata: Settings) -> None:
    theirs = text.load_tokenizer(model.path, reader.describe(metadata))

    def differ(sample: str) -> bool:
        return model.tokenizer.encode(sample).ids != theirs.encode(sample).ids

    if differ(_AWKWARD_TEXT):
        raise ValueError("no tokenizer of llama.cpp that jaxquant knows gives the model's tokens.")
    added: dict[int, Any] = text.added_tokens(model.tokenizer)
    whole = (token.content for i, token in added.items() if token.special and i < model.vocabulary)
    samples = [" a", *(f"a {token} b{token}c" for token in whole)]
    if sample := next(filter(differ, samples), None):
        warnings.warn(
            f"llama.cpp will tokenize the spaces in {sample!r} otherwise than the model's own "
            "tokenizer does. It has no setting for that, whichever program writes the file.",
            stacklevel=1,
        )
