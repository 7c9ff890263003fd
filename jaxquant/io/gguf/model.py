"""How a language model's tensors are named and laid out in GGUF, and in transformers."""

import dataclasses
import re
from typing import Any

import jax
import numpy as np

from jaxquant.io.gguf.blocks import Entry
from jaxquant.io.gguf.settings import ROPE_FACTORS, settings_of
from jaxquant.io.settings import Settings
from jaxquant.io.unread import Unread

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
_IN_LAYERS_OF = {
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}


def translate(metadata: Settings, entries: dict[str, Entry]) -> tuple[Settings, dict[str, Unread]]:
    kind, shapes = metadata["general.architecture"], {n: e.shape for n, e in entries.items()}
    factors = {name: entries[name].weight().read() for name in ROPE_FACTORS if name in entries}
    settings = settings_of(metadata, shapes, factors)
    weights: dict[str, Unread] = {}
    in_layers = _IN_LAYERS | _IN_LAYERS_OF.get(kind, {})
    heads = {"attn_q": settings["num_attention_heads"], "attn_k": settings["num_key_value_heads"]}
    for name, entry in entries.items():
        if name in ROPE_FACTORS:
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if not match or match[2] not in (in_layers if match[1] else _OUTSIDE_LAYERS):
            raise ValueError(f"the tensor {name!r} is no part of a {kind!r} that is read.")
        layer, part, suffix = match.groups()
        stem = f"model.layers.{layer}.{in_layers[part]}" if layer else _OUTSIDE_LAYERS[part]
        renamed = f"{stem}.{suffix}"
        if part.endswith("_exps"):
            weights |= {renamed.format(i): _expert(entry, i) for i in range(entry.shape[0])}
        elif kind == "llama" and part in heads:
            weights[renamed] = _in_halves(entry.weight(), heads[part])
        elif kind == "gemma3" and part.endswith("_norm"):
            weights[renamed] = _less_one(entry.weight())
        else:
            weights[renamed] = entry.weight()
    return settings, weights


def stored_name(kind: str, name: str) -> str:
    """GGUF's name for a tensor of transformers. All the experts of a stack have the same one."""
    stem, _, suffix = re.sub(r"experts\.\d+", "experts.{}", name).rpartition(".")
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem):
        parts = {own: part for part, own in (_IN_LAYERS | _IN_LAYERS_OF.get(kind, {})).items()}
        return f"blk.{match[1]}.{parts[match[2]]}.{suffix}"
    return next(f"{part}.{suffix}" for part, own in _OUTSIDE_LAYERS.items() if own == stem)


def _expert(stack: Entry, index: int) -> Unread:
    rows = stack.shape[1]
    data = stack.data.rows(index * rows, (index + 1) * rows)
    return dataclasses.replace(stack, shape=stack.shape[1:], data=data).weight()


def halves_order(rows: int, heads: int) -> np.ndarray:
    """For each row of a Llama's queries or keys in transformers, its place in GGUF.

    llama.cpp rotates neighbours in a head, where transformers pairs the head's two halves.
    """
    return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).ravel()


def _in_halves(w: Unread, heads: int) -> Unread:
    order = halves_order(w.shape[0], heads)

    def load() -> Any:  # No two rows of a GGUF tensor share a scale.
        return jax.tree.map(lambda leaf: leaf[order], w.load() if w.format else w.read())

    return dataclasses.replace(w, source=load)


def _less_one(w: Unread) -> Unread:
    """GGUF holds the gain of a Gemma's norm, and transformers how far that is from one."""
    return dataclasses.replace(w, source=lambda: w.read() - w.dtype.type(1), format=None)
