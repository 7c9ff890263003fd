"""Random models of each architecture, with tokenizers that are built as their makers' are."""

import functools
import json
import random

import numpy as np
import safetensors.numpy

from tests.llm import architectures, tiny_model
from tests.llm.tiny_chat_model import added_token

AWKWARD = (
    "We'RE here: it's 1234567 o'Clock,  XMLHttpRequest's (a/b).../\n\n\tif x>=1e-3:\r\n      y \n"
    "Größe — “café” ﬁn Москва 東京 नमस्ते 👩‍🔬\u00a0 <s \\n end  "
)
VOCABULARY = 704  # The tokenizers have fewer, so the embedding is padded.
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}{# größe #}"
_SPECIAL = ("<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>", "<|stop|>")

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING"
    r"|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Prepend", "prepend": "▁"}


def _split(pattern, digits="{1,3}", ending="", behavior="Isolated"):
    pattern = {"Regex": pattern.replace("DIGITS", digits).replace("ENDING", ending)}
    split = {"type": "Split", "pattern": pattern, "behavior": behavior}
    return _cuts(split | {"invert": behavior == "Removed"}, _BYTES | {"use_regex": False})


def _cuts(*steps):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


TOKENIZERS = {
    "gpt-2": {"pre_tokenizer": _BYTES},
    "smollm": _cuts({"type": "Digits", "individual_digits": True}, _BYTES),
    "llama-bpe": _split(_WORDS) | {"ignore_merges": True, "starts": True},
    "dbrx": _split(_WORDS, behavior="Removed"),
    "qwen2": _split(_WORDS, "") | {"normalizer": {"type": "NFC"}},
    "gpt-4o": _split(_CASED_WORDS, ending="(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
    "tekken": _split(_CASED_WORDS, "") | {"ignore_merges": True, "starts": True},
    "llama 2": {"normalizer": {"type": "Sequence", "normalizers": [_PREPEND, _REPLACE]}}
    | {"starts": True},
    "phi 3": {"normalizer": {"type": "Sequence", "normalizers": [_PREPEND, _REPLACE]}}
    | {"strips": True},
    "gemma": {"normalizer": _REPLACE, "starts": True},
    "mistral": _cuts(
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    ),
}

_QWEN3 = {"model_type": "qwen3", "head_dim": 32}
_EXPERTS = _QWEN3 | {"model_type": "qwen3_moe", "num_experts": 11, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 64, "norm_topk_prob": True}
_CASES = architectures.CASES
# Each has its settings and its tokenizer.
MODELS = {
    "llama": ({"attention_bias": True}, "smollm"),
    "llama 3": (tiny_model.UNTIED_LLAMA3, "llama-bpe"),
    "llama, linear": ({"rope_scaling": {"rope_type": "linear", "factor": 3}}, "llama 2"),
    "llama, yarn": (_CASES["yarn with a gain"], "gpt-2"),
    "llama, tuned yarn": (_CASES["yarn tuned"], "gpt-2"),
    "llama, longrope": (_CASES["phi3 longrope"] | {"model_type": "llama"}, "gpt-2"),
    "mistral": ({"model_type": "mistral", "sliding_window": None}, "tekken"),
    "qwen2": ({"model_type": "qwen2"} | _CASES["yarn"], "qwen2"),
    "qwen3": (_QWEN3, "qwen2"),
    "qwen3_moe": (_EXPERTS, "qwen2"),
    "qwen3_moe, stacked": (_EXPERTS | {"is_stacked": True}, "qwen2"),
    "gemma3": (_CASES["gemma3"] | {"final_logit_softcapping": 2.0}, "gemma"),
    "phi3": (_CASES["phi3 longrope"], "phi 3"),
    "phi3, partly rotated": (_CASES["phi3 partly rotated"], "gpt-4o"),
}


def write(name, folder, dtype="float32", tokenizer=None, **changes):
    own, usual_tokenizer = MODELS[name]
    settings = tiny_model.SETTINGS | {"vocab_size": VOCABULARY} | own | changes
    rng = np.random.RandomState(0)
    tensors = {
        name: (rng.standard_normal(shape) / shape[-1] ** 0.5 + ("norm" in name)).astype(dtype)
        for name, shape in _shapes(settings).items()
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json(tokenizer or usual_tokenizer)))
    named = {"bos_token": "<s>", "eos_token": "<|end|>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": TEMPLATE}))
    return folder


def _shapes(settings):
    kind, width, hidden = (settings[n] for n in ("model_type", "hidden_size", "intermediate_size"))
    head = settings.get("head_dim", width // 4)
    layer = {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    outputs = {"qkv": 8 * head} if kind == "phi3" else {"q": 4 * head, "k": 2 * head, "v": 2 * head}
    layer |= {f"self_attn.{name}_proj.weight": (n, width) for name, n in outputs.items()}
    layer["self_attn.o_proj.weight"] = (width, 4 * head)
    for name in "qkv" if kind == "qwen2" else "qkvo" * settings.get("attention_bias", False):
        layer[f"self_attn.{name}_proj.bias"] = layer[f"self_attn.{name}_proj.weight"][:1]
    if kind.startswith(("qwen3", "gemma3")):
        layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    if kind == "gemma3_text":
        layer |= {f"{name}_feedforward_layernorm.weight": (width,) for name in ("pre", "post")}

    experts, hidden = settings.get("num_experts"), settings.get("moe_intermediate_size", hidden)
    mlp = {"down_proj": (width, hidden)}
    if kind == "phi3" or settings.get("is_stacked"):
        mlp["gate_up_proj"] = (2 * hidden, width)
    else:
        mlp |= dict.fromkeys(("gate_proj", "up_proj"), (hidden, width))
    if experts:
        layer["mlp.gate.weight"] = (experts, width)
    for name, shape in mlp.items():
        if settings.get("is_stacked"):
            layer[f"mlp.experts.{name}"] = (experts, *shape)
        else:
            parents = [f"mlp.experts.{i}" for i in range(experts)] if experts else ["mlp"]
            layer |= {f"{parent}.{name}.weight": shape for parent in parents}

    shapes = {"model.embed_tokens.weight": (VOCABULARY, width), "model.norm.weight": (width,)}
    if not settings["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY, width)
    layers = range(settings["num_hidden_layers"])
    return shapes | {f"model.layers.{i}.{n}": shape for i in layers for n, shape in layer.items()}


def tokenizer_json(name):
    own = dict(TOKENIZERS[name])
    is_bytes = "ByteLevel" in json.dumps(own)
    tokens, merges = _vocabulary(is_bytes)
    tokens = [*_SPECIAL, *tokens, "<think>"]
    strips = own.pop("strips", False)
    added = [
        added_token(i, token, rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"))
        for i, token in enumerate(_SPECIAL)
    ]
    added.append(added_token(len(tokens) - 1, "<think>", special=False, rstrip=strips))
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    model |= {"byte_fallback": not is_bytes, "ignore_merges": own.pop("ignore_merges", False)}
    if own.pop("starts", False):
        start, a, b = (
            {"SpecialToken": {"id": "<s>", "type_id": 0}},
            *({"Sequence": {"id": letter, "type_id": 0}} for letter in "AB"),
        )
        own["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [start, a],
            "pair": [start, a, b],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        }
    decoder = _BYTES if is_bytes else {"type": "Fuse"}
    return {"version": "1.0", "added_tokens": added, "model": model, "decoder": decoder} | own


@functools.cache
def _vocabulary(is_bytes):
    """Its merges cross the edges of words, so that a wrong way to cut words changes the tokens."""
    sample = AWKWARD.replace("<s", "")
    if is_bytes:
        shown = [i for i in range(33, 256) if not 127 <= i <= 160 and i != 173]
        hidden = [i for i in range(256) if i not in shown]
        letters = {i: chr(i) for i in shown} | {i: chr(256 + n) for n, i in enumerate(hidden)}
        tokens, pieces = list(letters.values()), [letters[byte] for byte in sample.encode()]
    else:
        pieces = [letter for letter in sample.replace(" ", "▁") if letter < "\u3000"]
        tokens = [*(f"<0x{i:02X}>" for i in range(256)), *sorted(set(pieces))]
    # Each run of two to four letters becomes a token, until the vocabulary is full.
    merges, rng = [], random.Random(0)
    for length in (2, 3, 4):
        runs = [pieces[i : i + length] for i in range(len(pieces) - length)]
        for *start, last in rng.sample(runs, len(runs)):
            pair = ["".join(start), last]
            if pair[0] in tokens and "".join(pair) not in tokens and len(tokens) < VOCABULARY - 20:
                merges.append(pair)
                tokens.append("".join(pair))
    if not is_bytes:  # SentencePiece makes a token of any two neighbours that spell it.
        known, made = set(tokens), map("".join, merges)
        splits = ([token[:cut], token[cut:]] for token in made for cut in range(1, len(token)))
        merges = [pair for pair in splits if set(pair) <= known]
    return tokens, merges
