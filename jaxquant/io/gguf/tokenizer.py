"""From a GGUF file's metadata to the tokenizer's files in Hugging Face's layout."""

import json

from jaxquant.io.settings import Settings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # The types of token.
PHI3_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")
PRE_SETTING = "tokenizer.ggml.pre"  # A folder keeps this key of its GGUF file.
# The key of each token that transformers knows by name.
TOKEN_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "pad_token": "padding_token_id",
    "unk_token": "unknown_token_id",
}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# How each family cuts a text into words. The patterns are part of the models' definitions.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "gpt-2": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "llama-bpe": [_LLAMA3],
    "dbrx": [_LLAMA3],  # Phi-4
    "gpt-4o": [_GPT4O],  # Phi-4-mini
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "tekken": [_GPT4O.replace(_CONTRACTION, "").replace("{1,3}", "")],  # Mistral
}
# These take a word that is in the vocabulary whole, and start a text with a token by default.
IGNORING_MERGES = ("llama-bpe", "tekken")
# Older names of those families, and models that share their patterns.
_FAMILY_OF = {
    "phi-2": "gpt-2",
    "pixtral": "tekken",
    **dict.fromkeys(("llama3", "llama-v3", "falcon3"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "megrez"), "qwen2"),
}

# A file has room for few end tokens, so llama.cpp also knows them by their text.
_END_TEXTS = {
    "</s>",
    "<eos>",
    "[EOS]",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|flush|>",
    "<|im_end|>",
    "<|return|>",
    f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
}
# The keys that name an end token, with the texts that stand in for a missing key. A model of code
# ends with the start of another file.
_END_KEYS = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def files(metadata: Settings) -> dict[str, str]:
    """The text of each file that a folder needs, to tokenize and to chat as the GGUF file does."""
    described, tokens = describe(metadata), _own(metadata)["tokens"]
    named = {name: tokens[i] for name, i in named_tokens(metadata).items()}
    # With this class, transformers uses tokenizer.json as it is.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | named
    if pre := _own(metadata).get("pre"):
        settings[PRE_SETTING] = pre
    texts = {"tokenizer.json": json.dumps(described), "tokenizer_config.json": json.dumps(settings)}
    if template := metadata.get("tokenizer.chat_template"):
        texts["chat_template.jinja"] = template
    return texts


def named_tokens(metadata: Settings) -> dict[str, int]:
    """The tokens that a chat template knows by name."""
    own = _own(metadata)
    if own.get("model") == "llama":  # SentencePiece has usual places for these.
        own = {"bos_token_id": 1, "eos_token_id": 2} | own
    ids = {name: own.get(key, -1) for name, key in TOKEN_KEYS.items()}
    return {name: i for name, i in ids.items() if 0 <= i < len(own.get("tokens", ()))}


def end_tokens(metadata: Settings) -> list[int]:
    """The tokens at which llama.cpp stops."""
    own = _own(metadata)
    tokens, texts = own.get("tokens", ()), set(_END_TEXTS)
    if {"<|call|>", "<|calls|>"} & set(tokens) and {"<|return|>", "<|flush|>"} & set(tokens):
        texts.remove("<|end|>")  # It then ends only one of a reply's several messages.
    ends = set()
    for key, stand_ins in _END_KEYS.items():
        if f"{key}_token_id" in own:
            ends.add(own[f"{key}_token_id"])
        else:
            texts.update(stand_ins)
    return sorted(ends | {i for i, token in enumerate(tokens) if token in texts})


def describe(metadata: Settings) -> Settings:
    """The contents of `tokenizer.json`."""
    own = _own(metadata)
    kind, tokens = own.get("model"), own.get("tokens")
    if kind not in ("gpt2", "llama") or not tokens:
        raise ValueError(f"its tokenizer is {kind!r}; those that are read are 'gpt2' and 'llama'.")
    for key, value in own.items():
        is_normalizer = key.startswith("normalizer.") and (key, kind) != ("normalizer.nfc", "gpt2")
        if value and (is_normalizer or key == "suppress_tokens"):
            raise ValueError(f"its tokenizer sets {key}, which is not read.")
    described = _of_bytes(own) if kind == "gpt2" else _of_sentence_pieces(own)
    described["model"] |= {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}}
    described["added_tokens"] = _whole_tokens(own, metadata.get("general.name", ""))
    adds_first = own.get(
        "add_bos_token", kind == "llama" or family_of(own.get("pre")) in IGNORING_MERGES
    )
    first = [named_tokens(metadata)["bos_token"]] if adds_first else []
    last = [named_tokens(metadata)["eos_token"]] if own.get("add_eos_token") else []
    if first or last:
        described["post_processor"] = _surrounding(tokens, first, last)
    return {"version": "1.0"} | described


def _own(metadata: Settings) -> Settings:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): a for key, a in metadata.items() if key.startswith(prefix)}


def family_of(pre: str | None) -> str | None:
    return _FAMILY_OF.get(pre or "", pre)


def is_named_phi3(model_name: str) -> bool:
    """Phi-3's whole tokens take up the spaces after them, which llama.cpp knows by its name."""
    return "phi-3" in model_name.lower() or "phi3" in model_name.lower()


def _whole_tokens(own: Settings, model_name: str) -> list[Settings]:
    """Converters often give an end token the wrong type, which llama.cpp corrects."""
    tokens, types = own["tokens"], dict(enumerate(own.get("token_type", ())))
    ends = _END_TEXTS - {"</s>"}  # In Qwen's vocabulary, that is a tag of HTML.
    types |= {i: CONTROL for i, token in enumerate(tokens) if token in ends}
    is_phi3 = is_named_phi3(model_name)
    plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return [
        {
            "id": i,
            "content": tokens[i],
            "special": token_type != USER_DEFINED,
            "rstrip": is_phi3 and tokens[i] not in PHI3_KEEPING_SPACES,
            **plain,
        }
        for i, token_type in types.items()
        if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _of_bytes(own: Settings) -> Settings:
    if (family := family_of(own.get("pre"))) not in PATTERNS:
        raise ValueError(f"its pre-tokenizer is {family!r}; those read are {list(PATTERNS)}.")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PATTERNS[family]
    ]
    options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    as_bytes = {"type": "ByteLevel"} | options
    merges = [merge.split(" ") for merge in own["merges"]]
    return {
        "model": {"merges": merges, "ignore_merges": family in IGNORING_MERGES},
        "normalizer": {"type": "NFC"} if own.get("normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
    }


def _of_sentence_pieces(own: Settings) -> Settings:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    score_of = dict(zip(own["tokens"], own["scores"], strict=True))
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(score_of, key=lambda token: -score_of[token])
        for cut in range(1, len(token))
        if token[:cut] in score_of and token[cut:] in score_of
    ]
    normalizers: list[Settings] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    ]
    decoders: list[Settings] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if own.get("add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"merges": merges, "byte_fallback": "<0x00>" in score_of},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _surrounding(tokens: list[str], first: list[int], last: list[int]) -> Settings:
    before, after = (
        [{"SpecialToken": {"id": tokens[i], "type_id": 0}} for i in ids] for ids in (first, last)
    )
    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, text, *after],
        "pair": [*before, text, second, *after],
        "special_tokens": {
            tokens[i]: {"id": tokens[i], "ids": [i], "tokens": [tokens[i]]} for i in first + last
        },
    }
