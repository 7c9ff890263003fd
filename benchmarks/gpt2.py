"""GPT-2 in plain JAX, with its layers scanned. It is the accuracy benchmark's second model."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors.flax

from benchmarks.layers import linear, norm

MODEL = "openai-community/gpt2"
_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def load(folder: Path) -> tuple[int, dict[str, Any]]:
    """The number of heads, and the parameters."""
    settings = json.loads((folder / "config.json").read_bytes())
    tensors = safetensors.flax.load_file(folder / "model.safetensors")

    def stacked(name: str) -> jax.Array:
        return jnp.stack([tensors[f"h.{i}.{name}"] for i in range(settings["n_layer"])])

    return settings["n_head"], {
        "embedding": tensors["wte.weight"],
        "positions": tensors["wpe.weight"],
        "layers": {part: (stacked(f"{part}.weight"), stacked(f"{part}.bias")) for part in _PARTS},
        "norm": (tensors["ln_f.weight"], tensors["ln_f.bias"]),
    }


def logits(params: dict[str, Any], tokens: jax.Array, config: int) -> jax.Array:
    """`config` is the number of heads."""

    def layer(x: jax.Array, p: dict[str, Any]) -> tuple[jax.Array, None]:
        parts = jnp.split(linear(norm(x, *p["ln_1"]), *p["attn.c_attn"]), 3, axis=-1)
        heads = (part.reshape(*x.shape[:2], config, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x += linear(mixed, *p["attn.c_proj"])
        hidden = jax.nn.gelu(linear(norm(x, *p["ln_2"]), *p["mlp.c_fc"]))
        return x + linear(hidden, *p["mlp.c_proj"]), None

    x = params["embedding"][tokens] + params["positions"][: tokens.shape[1]]
    x, _ = jax.lax.scan(layer, x, params["layers"])
    return norm(x, *params["norm"]) @ params["embedding"].T
