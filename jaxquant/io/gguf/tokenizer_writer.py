"""From the contents of `tokenizer.json` to the keys under `tokenizer.ggml`."""

import re

from jaxquant.io.gguf import tokenizer
from jaxquant.io.gguf.tokenizer import SPACE
from jaxquant.io.settings import Settings

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def keys_of(described: Settings, size: int) -> Settings:
    """`size` is the number of the model's embeddings, to which the vocabulary is cut or padded."""
    model, cuts = described["model"], _steps(described.get("pre_tokenizer"), "pretokenizers")
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"its tokenizer is a {model['type']}, and only BPE is written.")
    normalizers = _steps(described.get("normalizer"), "normalizers")
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    texts = {i: text for text, i in model["vocab"].items()}
    # A folder that was made from a GGUF file has that file's padding in its vocabulary.
    types = {i: tokenizer.NORMAL for i, text in texts.items() if text != f"[PAD{i}]"}
    for token in described.get("added_tokens") or ():
        texts[token["id"]] = token["content"]
        types[token["id"]] = tokenizer.CONTROL if token["special"] else tokenizer.USER_DEFINED
    keys: Settings = {
        "tokens": [texts.get(i, f"[PAD{i}]") for i in range(size)],
        "token_type": [types.get(i, tokenizer.UNUSED) for i in range(size)],
    }
    if any(step["type"] == "ByteLevel" for step in cuts):
        return keys | _of_bytes(model, merges, normalizers, cuts)
    if model.get("byte_fallback"):
        return keys | _of_sentence_pieces(model, merges, normalizers, cuts, keys)
    raise ValueError("its tokenizer neither works on bytes nor falls back on them, as GGUF's do.")


def _steps(step: Settings | None, name: str) -> list[Settings]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [own for inner in step[name] for own in _steps(inner, name)]


def _unknown(part: str, steps: list[Settings]) -> ValueError:
    return ValueError(
        f"its {part} is not one that jaxquant can name to llama.cpp, and another would change the "
        f"tokens. It is {steps}."
    )


def _patterns(step: Settings) -> list[str | None]:
    """Those by which the step cuts a text into words. None stands for any other effect."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [tokenizer.GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        # This keeps only the matches, and the known patterns match every character.
        case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]
    return [None]


def _of_bytes(
    model: Settings, merges: list[list[str]], normalizers: list[Settings], cuts: list[Settings]
) -> Settings:
    patterns = [pattern for step in cuts for pattern in _patterns(step)]
    families = [name for name, own in tokenizer.PATTERNS.items() if own == patterns]
    if not families:
        raise _unknown("pre-tokenizer", cuts)
    if any(step["type"] != "NFC" for step in normalizers):
        raise _unknown("normalizer", normalizers)
    ignores = bool(model.get("ignore_merges"))
    pre = max(families, key=lambda name: (name in tokenizer.IGNORING_MERGES) == ignores)
    keys = {"model": "gpt2", "pre": pre, "merges": list(map(" ".join, merges))}
    return keys | ({"normalizer.nfc": True} if normalizers else {})


def _of_sentence_pieces(
    model: Settings,
    merges: list[list[str]],
    normalizers: list[Settings],
    cuts: list[Settings],
    keys: Settings,
) -> Settings:
    adds_space = False
    for step in (*normalizers, *cuts):
        match step:
            case {"type": "Prepend", "prepend": text} if text == SPACE:
                adds_space = True
            case {"type": "Metaspace", "replacement": text} if text == SPACE:
                usual = "always" if step.get("add_prefix_space", True) else "never"
                adds_space |= step.get("prepend_scheme", usual) != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": text} if text == SPACE:
                pass
            case {"type": "Split", "pattern": {"String": " "}} if normalizers:
                pass  # The normalizer has left no space to split at.
            case _:
                raise _unknown("normalizer or pre-tokenizer", [step])

    def type_of(text: str, given: int) -> int:
        if _BYTE_TOKEN.fullmatch(text):
            return tokenizer.BYTE
        if text == model.get("unk_token"):
            return tokenizer.UNKNOWN
        # Such a token stands for spaces, so it comes from merges and is never matched whole.
        return tokenizer.NORMAL if given == tokenizer.USER_DEFINED and SPACE in text else given

    # llama.cpp first joins the two neighbours that make the token with the highest score.
    rank_of = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(rank_of.get(text, len(merges))) for text in keys["tokens"]],
        "token_type": list(map(type_of, keys["tokens"], keys["token_type"])),
        "add_space_prefix": adds_space,
    }
