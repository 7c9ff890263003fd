"""Gives a GGUF language model the settings and the tensor names that it has in transformers."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxquant.examples.settings import Settings, fixed_factors
from jaxquant.io.gguf import as_weight
from jaxquant.io.unread import Unread

if TYPE_CHECKING:
    from jaxquant.io.gguf_file import Entry

# Mistral counts as Llama.
_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}


def translate(metadata: Settings, entries: dict[str, "Entry"]) -> tuple[Settings, dict[str, Any]]:
    settings, weights = _settings(metadata, entries), {}
    heads = settings["num_attention_heads"]
    interleaved = {"attn_q": heads, "attn_k": settings.get("num_key_value_heads", heads)}
    for name, entry in entries.items():
        if name == "rope_freqs.weight":
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if not match or match[2] not in (_IN_LAYERS if match[1] else _OUTSIDE_LAYERS):
            raise ValueError(f"this example has no use for the tensor {name!r}.")
        layer, part, kind = match.groups()
        if layer is None:
            weights[f"{_OUTSIDE_LAYERS[part]}.{kind}"] = as_weight(entry)
            continue
        renamed = f"model.layers.{layer}.{_IN_LAYERS[part]}.{kind}"
        if part.endswith("_exps"):
            for i in range(entry.shape[0]):
                weights[renamed.format(i)] = as_weight(_expert(entry, i))
        elif part in interleaved and settings["model_type"] == "llama":
            weights[renamed] = _in_halves(entry, interleaved[part])
        else:
            weights[renamed] = as_weight(entry)
    return settings, weights


def _settings(metadata: Settings, entries: dict[str, "Entry"]) -> Settings:
    if (kind := metadata["general.architecture"]) not in _MODEL_TYPES:
        raise ValueError(f"its architecture is {kind!r}; this example takes {list(_MODEL_TYPES)}.")
    own = {key.removeprefix(f"{kind}."): value for key, value in metadata.items()}
    settings = {name: own[key] for key, name in _SETTINGS.items() if key in own}
    ends = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot")]
    settings |= {
        "model_type": _MODEL_TYPES[kind],
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "eos_token_id": [metadata[key] for key in ends if key in metadata],
    }
    if "num_experts" in settings:
        settings["norm_topk_prob"] = True  # llama.cpp always does this for Qwen3.
    if "rope_freqs.weight" in entries:
        settings["rope_scaling"] = fixed_factors(
            as_weight(entries["rope_freqs.weight"]).load().tolist()
        )
    elif (scaling := own.get("rope.scaling.type", "none")) != "none":
        settings["rope_scaling"] = {"rope_type": scaling, "factor": own["rope.scaling.factor"]}
    return settings


def _expert(stack: "Entry", index: int) -> "Entry":
    rows = stack.shape[1]
    data = stack.data.rows(index * rows, (index + 1) * rows)
    return dataclasses.replace(stack, shape=stack.shape[1:], data=data)


def _in_halves(entry: "Entry", heads: int) -> Unread:
    """llama.cpp rotates neighbours in a Llama's head, where transformers pairs its two halves."""
    weight = as_weight(entry)
    order = np.arange(entry.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2).ravel()

    def load() -> Any:  # No two rows of a GGUF tensor share a scale.
        return jax.tree.map(lambda leaf: leaf[order], weight.load())

    return Unread(weight.shape, weight.dtype, getattr(weight, "format", None), weight.nbytes, load)
