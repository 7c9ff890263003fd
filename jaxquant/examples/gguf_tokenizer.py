"""From a GGUF file's metadata to the contents of a `tokenizer.json`."""

from typing import Any

Json = dict[str, Any]

_CONTROL, _USER_DEFINED = 3, 4  # The kinds of token that are matched whole.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# How each family cuts a text into words. The patterns are part of the models' definitions.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
}


def describe(metadata: Json) -> Json:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, tokens = own.get("model"), own.get("tokens")
    if kind not in ("gpt2", "llama") or not tokens:
        raise ValueError(f"its tokenizer is {kind!r}, and this example takes 'gpt2' or 'llama'.")
    described = _of_bytes(own) if kind == "gpt2" else _of_sentence_pieces(own)
    described["model"] |= {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    described["added_tokens"] = [
        {"id": i, "content": tokens[i], "special": token_type == _CONTROL} | plain
        for i, token_type in enumerate(own.get("token_type", ()))
        if token_type in (_CONTROL, _USER_DEFINED)
    ]
    if own.get("add_bos_token", kind == "llama" or own.get("pre") == "llama-bpe"):
        described["post_processor"] = _starting_with(tokens, own["bos_token_id"])
    return {"version": "1.0"} | described


def _of_bytes(own: Json) -> Json:
    if (family := own.get("pre")) not in _PATTERNS:
        raise ValueError(f"its pre-tokenizer is {family!r}; this example takes {list(_PATTERNS)}.")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in _PATTERNS[family]
    ]
    options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    as_bytes = {"type": "ByteLevel"} | options
    merges = [merge.split(" ") for merge in own["merges"]]
    return {
        "model": {"merges": merges, "ignore_merges": family == "llama-bpe"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
    }


def _of_sentence_pieces(own: Json) -> Json:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    score_of = dict(zip(own["tokens"], own["scores"], strict=True))
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(score_of, key=lambda token: -score_of[token])
        for cut in range(1, len(token))
        if token[:cut] in score_of and token[cut:] in score_of
    ]
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if own.get("add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"merges": merges, "byte_fallback": "<0x00>" in score_of},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _starting_with(tokens: list[str], first: int) -> Json:
    start = {"SpecialToken": {"id": tokens[first], "type_id": 0}}
    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    entry = {"id": tokens[first], "ids": [first], "tokens": [tokens[first]]}
    return {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, second],
        "special_tokens": {tokens[first]: entry},
    }
