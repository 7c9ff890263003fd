"""Reads a GGUF language model's settings as transformers' `config.json` has them.

The result computes what llama.cpp does with the file, so it leaves out what llama.cpp ignores.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant.formats.trees import Shape
from jaxquant.io.gguf import tokenizer
from jaxquant.io.settings import Settings, count, positive

# For each of GGUF's architectures, transformers' `model_type` and the start of its class's name.
_MODEL_TYPES = {
    "llama": ("llama", "Llama"),  # Mistral too.
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
    "gemma3": ("gemma3_text", "Gemma3"),
    "phi3": ("phi3", "Phi3"),
}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# Each divides RoPE's frequencies: always, or in a short text, or in a long one.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_ROPE_BASE = 10_000
_GEMMA_27B_LAYERS = 62


def architecture_for(model_type: str) -> str:
    own = {name: kind for kind, (name, _) in _MODEL_TYPES.items()}
    return (own | dict.fromkeys(("mistral", "ministral"), "llama"))[model_type]


def settings_of(
    metadata: Settings, shapes: Mapping[str, Shape], factors: Mapping[str, np.ndarray]
) -> Settings:
    """`shapes` are those of the file's tensors, and `factors` are its `ROPE_FACTORS`."""
    if (kind := metadata["general.architecture"]) not in _MODEL_TYPES:
        raise ValueError(
            f"its architecture is {kind!r}; those that are read are {[*_MODEL_TYPES]}."
        )
    model_type, class_name = _MODEL_TYPES[kind]
    own = {
        key.removeprefix(f"{kind}."): _of_all_layers(key, value)
        for key, value in metadata.items()
        if key.startswith(f"{kind}.")
    }
    # transformers has other defaults than llama.cpp, so every setting is given.
    heads, token_ids = count(own, "attention.head_count"), tokenizer.named_tokens(metadata)
    settings: Settings = {
        "architectures": [f"{class_name}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "head_dim": count(own, "embedding_length") // heads,
        "num_key_value_heads": heads,
        "rope_theta": positive(own, "rope.freq_base", _ROPE_BASE),
        "bos_token_id": token_ids.get("bos_token"),
        "pad_token_id": token_ids.get("pad_token"),
        "eos_token_id": tokenizer.end_tokens(metadata),
    }
    settings |= {name: own[key] for key, name in _SETTINGS.items() if key in own}
    if scaling := _rope_scaling(own, factors):
        settings["rope_scaling"] = scaling
    if kind in _MORE_SETTINGS:
        settings |= _MORE_SETTINGS[kind](own, settings)
    _check_is_usual(kind, own, settings)
    return settings


def _qwen3_moe_settings(own: Settings, settings: Settings) -> Settings:
    width = settings.get("moe_intermediate_size")
    width = width or count(own, "feed_forward_length") // count(own, "expert_used_count")
    return {"norm_topk_prob": True, "moe_intermediate_size": width}


def _gemma3_settings(own: Settings, settings: Settings) -> Settings:
    layers, window = count(own, "block_count"), own.get("attention.sliding_window")
    slides = own.get("attention.sliding_window_pattern", 6)
    if not isinstance(slides, list):  # Then it is a period, whose last layer sees every token.
        slides = [not slides or (i + 1) % slides for i in range(layers)]
    # The file does not hold the scale of the attention's scores, and only this size has its own.
    is_27b, heads = layers == _GEMMA_27B_LAYERS, settings["num_attention_heads"]
    return {
        "query_pre_attn_scalar": settings["hidden_size"] // heads
        if is_27b
        else settings["head_dim"],
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
        "sliding_window": window or count(own, "context_length"),
        "rope_local_base_freq": positive(own, "rope.freq_base_swa", _ROPE_BASE),
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _phi3_settings(own: Settings, settings: Settings) -> Settings:
    head_dim = settings["head_dim"]
    return {
        "partial_rotary_factor": count(own, "rope.dimension_count", head_dim) / head_dim,
        "original_max_position_embeddings": _original_context(own),
        "sliding_window": None,  # llama.cpp ignores the file's.
    }


_MORE_SETTINGS = {
    "qwen3moe": _qwen3_moe_settings,
    "gemma3": _gemma3_settings,
    "phi3": _phi3_settings,
}


def _of_all_layers(key: str, value: Any) -> Any:
    """A count may be a list, with an item for each layer."""
    if not isinstance(value, list) or key.partition(".")[2] not in _SETTINGS:
        return value
    if len(set(value)) != 1:
        raise ValueError(f"{key} is {value}, and only one value for all layers is read.")
    return value[0]


def _check_is_usual(kind: str, own: Settings, settings: Settings) -> None:
    """Refuses the settings that llama.cpp follows, and that transformers has no place for."""
    usual = {
        "attention.causal": [True],
        "attention.value_length": [settings["head_dim"]],
        "expert_group_count": [1, 0],
        "rope.dimension_count": [
            int(settings["head_dim"] * settings.get("partial_rotary_factor", 1))
        ],
    }
    if kind == "gemma3":  # In transformers, a gain would not reach the layers that slide.
        usual["rope.scaling.attn_factor"] = [1]
    if kind == "phi3":  # In transformers, this model's "yarn" means LongRoPE.
        usual["rope.scaling.type"] = ["none", "linear", "longrope"]
    for key, values in usual.items():
        if key in own and own[key] not in values:
            raise ValueError(f"{kind}.{key} is {own[key]!r}, and must be one of {values}.")


def _original_context(own: Settings) -> int:
    return count(own, "rope.scaling.original_context_length", count(own, "context_length"))


def _rope_scaling(own: Settings, factors: Mapping[str, np.ndarray]) -> Settings | None:
    """A factor with no type is linear. The oldest files call it `scale_linear`."""
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1
    factor = 1 if kind == "none" else factor
    gain = positive(own, "rope.scaling.attn_factor", 1)
    always, short, long = (
        factors[name].astype(float) if name in factors else None for name in ROPE_FACTORS
    )
    if kind == "yarn" and not factors:
        # The file's gain multiplies that of YaRN, where transformers' takes its place.
        gain *= 1 + 0.1 * math.log(max(1, factor))
        return _scaling("yarn", own, gain) | {"factor": factor}
    if kind not in ("none", "linear", "longrope"):
        beside = " beside factors for its frequencies" if kind == "yarn" else ""
        raise ValueError(f"rope.scaling.type is {kind!r}, which is not read{beside}.")
    if not factors and gain == 1:
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    # LongRoPE is how transformers takes a gain, or a factor for each frequency.
    if always is not None:
        short = long = always
    head_dim = count(own, "embedding_length") // count(own, "attention.head_count")
    rotated = count(own, "rope.dimension_count", count(own, "attention.key_length", head_dim))
    return _scaling("longrope", own, gain) | {
        name: (factor * (np.ones(rotated // 2) if each is None else each)).tolist()
        for name, each in {"short_factor": short, "long_factor": long}.items()
    }


def _scaling(kind: str, own: Settings, gain: float) -> Settings:
    length = _original_context(own)
    return {"rope_type": kind, "original_max_position_embeddings": length, "attention_factor": gain}
