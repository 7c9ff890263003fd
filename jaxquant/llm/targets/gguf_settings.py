"""From a model's settings to those of a GGUF file, which llama.cpp must run as the same model.

Each way of writing them is read back as llama.cpp would read it, and compared with the original.
"""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxquant.formats.trees import Shape
from jaxquant.io.gguf.settings import ROPE_FACTORS, settings_of
from jaxquant.io.settings import Settings, count, positive
from jaxquant.llm.decoder import Architecture, Attention, Rope
from jaxquant.llm.rope import rope_of, rope_settings, stretch_of
from jaxquant.llm.settings import architecture_of, expert_count, text_settings

_USUAL_CONTEXT = 2048  # What transformers assumes for a Llama.
_TAKING_FACTORS = ("llama", "phi3")  # llama.cpp loads `ROPE_FACTORS` only for these.
# How an error names the fields of `Architecture` that llama.cpp has fixed for some models.
_FIELDS = {
    "activation": "activation",
    "logit_cap": "final_logit_softcapping",
    "normalizes_experts": "norm_topk_prob",
}


class Described(NamedTuple):
    metadata: Settings
    factors: dict[str, np.ndarray]  # Tensors, by their names in `ROPE_FACTORS`.
    # What the queries must be multiplied by, since the file has no key for the scores' scale.
    query_gain: float


def describe(
    kind: str, settings: Settings, architecture: Architecture, shapes: Mapping[str, Shape]
) -> Described:
    """`kind` is GGUF's architecture, and `shapes` are those of the file's tensors."""
    _check_tensors(kind, settings, architecture, shapes)
    if kind != "gemma3":
        architecture = _without_windows(architecture)
    keys = _plain_keys(kind, settings, architecture)
    for of_rope, factors in _rope_forms(kind, settings, architecture.head_dim):
        own = {f"{kind}.{key}": value for key, value in (keys | of_rope).items()}
        metadata = {"general.architecture": kind} | own
        theirs = architecture_of(text_settings(settings_of(metadata, shapes, factors)))
        if not (difference := _difference(architecture, theirs)):
            return Described(metadata, factors, architecture.score_scale / theirs.score_scale)
    raise ValueError(f"llama.cpp cannot run a {kind!r} with this model's {difference}.")


def _check_tensors(
    kind: str, settings: Settings, architecture: Architecture, shapes: Mapping[str, Shape]
) -> None:
    if kind == "qwen3moe" and any(name.endswith("ffn_down.weight") for name in shapes):
        raise ValueError("llama.cpp needs experts in every layer of a 'qwen3moe'.")
    if kind not in ("llama", "qwen2") and any(name.endswith(".bias") for name in shapes):
        raise ValueError(f"llama.cpp cannot run a {kind!r} with attention_bias.")
    queries = count(settings, "num_attention_heads") * architecture.head_dim
    if kind in ("qwen2", "phi3") and queries != count(settings, "hidden_size"):
        raise ValueError(f"llama.cpp needs the heads of a {kind!r} to add up to its hidden_size.")


def _without_windows(architecture: Architecture) -> Architecture:
    """llama.cpp ignores these models' windows, so the context ends where one would matter."""
    context = architecture.context or _USUAL_CONTEXT
    window = min(layer.window or context for layer in architecture.layers)
    if window < context:
        warnings.warn(
            f"llama.cpp has no sliding window for this model, so the file's context is that "
            f"window of {window:,} tokens, and not {context:,}.",
            stacklevel=1,
        )
    layers = tuple(Attention(layer.rope) for layer in architecture.layers)
    return dataclasses.replace(architecture, layers=layers, context=min(window, context))


def _plain_keys(kind: str, settings: Settings, architecture: Architecture) -> Settings:
    hidden = count(settings, "moe_intermediate_size" if kind == "qwen3moe" else "intermediate_size")
    keys: Settings = {
        "block_count": len(architecture.layers),
        "context_length": architecture.context or _USUAL_CONTEXT,
        "embedding_length": count(settings, "hidden_size"),
        "feed_forward_length": count(settings, "intermediate_size", hidden),
        "attention.head_count": count(settings, "num_attention_heads"),
        "attention.head_count_kv": architecture.kv_heads,
        "attention.key_length": architecture.head_dim,
        "attention.value_length": architecture.head_dim,
        "attention.layer_norm_rms_epsilon": float(architecture.norm_eps),
        "rope.dimension_count": 2 * len(architecture.layers[0].rope.frequencies),
        "rope.freq_base": _rope_base(settings, "full_attention"),
    }
    if kind == "qwen3moe":
        keys["expert_count"] = expert_count(settings, layer=0)
        keys["expert_used_count"] = architecture.experts_per_token
        keys["expert_feed_forward_length"] = hidden
    if architecture.logit_cap:
        keys["final_logit_softcapping"] = float(architecture.logit_cap)
    windows = [layer.window for layer in architecture.layers]
    if windows[0]:  # The last layer of each period sees every token.
        keys["attention.sliding_window"] = windows[0]
        keys["attention.sliding_window_pattern"] = [*windows, None].index(None) + 1
        keys["rope.freq_base_swa"] = _rope_base(settings, "sliding_attention")
    return keys


def _rope_base(settings: Settings, layer_type: str) -> float:
    return float(positive(rope_settings(settings, layer_type), "rope_theta"))


def _rope_forms(
    kind: str, settings: Settings, head_dim: int
) -> Iterator[tuple[Settings, dict[str, np.ndarray]]]:
    """Keys and tensors that may describe the model's RoPE, starting with the most usual."""
    own, rope = (
        rope_settings(settings, "full_attention"),
        rope_of(settings, "full_attention", head_dim),
    )
    keys: Settings = {}
    if own["rope_type"] in ("linear", "yarn"):
        keys = {"type": own["rope_type"], "factor": float(stretch_of(own))}
    if own["rope_type"] == "yarn":
        # llama.cpp multiplies this by YaRN's usual gain.
        keys |= _gain_key(rope.gain / (1 + 0.1 * math.log(max(1, keys["factor"]))))
        keys["original_context_length"] = count(own, "original_max_position_embeddings")
    yield _as_scaling(keys), {}
    if kind not in _TAKING_FACTORS:
        return

    pairs = len(rope.frequencies)
    plain = _rope_base(settings, "full_attention") ** -(np.arange(pairs) / pairs)
    short, long = (
        np.float32(plain / np.array(frequencies))
        for frequencies in (rope.frequencies, rope.long_frequencies or rope.frequencies)
    )
    keys = _gain_key(rope.gain)
    if kind == "llama" and not rope.short_length:
        yield _as_scaling(keys), {ROPE_FACTORS[0]: np.asarray(short)}
    else:
        keys |= {"type": "longrope"} if kind == "llama" else {}
        keys |= {"original_context_length": rope.short_length} if rope.short_length else {}
        yield (
            _as_scaling(keys),
            dict(zip(ROPE_FACTORS[1:], map(np.asarray, (short, long)), strict=True)),
        )


def _gain_key(gain: float) -> Settings:
    return {} if math.isclose(gain, 1) else {"attn_factor": float(gain)}


def _as_scaling(keys: Settings) -> Settings:
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _difference(ours: Architecture, theirs: Architecture) -> str | None:
    for field, name in _FIELDS.items():
        if getattr(ours, field) != getattr(theirs, field):
            return name
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        if own.window != other.window:
            return "layer_types"
        if not _are_close(own.rope, other.rope):
            return "RoPE settings"
    return None


def _are_close(a: Rope, b: Rope) -> bool:
    numbers = [(rope.gain, *rope.frequencies, *rope.long_frequencies) for rope in (a, b)]
    is_alike = a.short_length == b.short_length and len(numbers[0]) == len(numbers[1])
    return is_alike and np.allclose(numbers[0], numbers[1], rtol=1e-6, atol=0)
