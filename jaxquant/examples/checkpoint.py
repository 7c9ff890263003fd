"""Reads a Llama-family checkpoint in Hugging Face's layout, from a folder or from the hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax

from jaxquant.examples.llama import Config, Params

# Settings that the model has no code for, with the one value that it takes.
_REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}


def locate(model: str) -> Path:
    """The folder `model`, or else the download of the hub repository of that name."""
    if Path(model).is_dir():
        return Path(model)
    if Path(model).is_absolute() or model.startswith("."):
        raise FileNotFoundError(f"There is no folder {model}.")
    wanted = ["config.json", "tokenizer.json", "model*.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


def load(folder: Path) -> tuple[Config, Params]:
    """The model's configuration and its float32 parameters."""
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
        config = _config(settings)
    except KeyError as error:
        raise ValueError(f"{path} lacks the setting {error}.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: {error}") from None

    tensors: dict[str, jax.Array] = {}
    for file in sorted(folder.glob("*.safetensors")):
        try:
            tensors.update(safetensors.flax.load_file(file))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file}: {error}") from None

    def take(name: str) -> jax.Array:
        if f"{name}.weight" not in tensors:
            raise ValueError(f"No safetensors file in {folder} holds {name}.weight.")
        return tensors.pop(f"{name}.weight").astype(jnp.float32)

    def layer(prefix: str) -> Params:
        return {
            "attn_norm": take(f"{prefix}.input_layernorm"),
            "attn": {name: take(f"{prefix}.self_attn.{name}_proj").T for name in "qkvo"},
            "mlp_norm": take(f"{prefix}.post_attention_layernorm"),
            "mlp": {name: take(f"{prefix}.mlp.{name}_proj").T for name in ("gate", "up", "down")},
        }

    params = {
        "embedding": take("model.embed_tokens"),
        "layers": [layer(f"model.layers.{i}") for i in range(config.layers)],
        "norm": take("model.norm"),
    }
    if not settings.get("tie_word_embeddings", False):
        params["head"] = take("lm_head")
    return config, params


def _config(settings: dict[str, Any]) -> Config:
    for name, value in _REQUIRED.items():
        if settings.get(name, value) != value:
            raise ValueError(f"{name} is {settings[name]!r}, and this example takes only {value!r}.")
    heads = settings["num_attention_heads"]
    head_dim = settings.get("head_dim") or settings["hidden_size"] // heads
    return Config(
        layers=settings["num_hidden_layers"],
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        norm_eps=float(settings["rms_norm_eps"]),
        rotary_frequencies=tuple(_rotary_frequencies(settings, head_dim).tolist()),
    )


def _rotary_frequencies(settings: dict[str, Any], head_dim: int) -> np.ndarray:
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    theta = float(rope.get("rope_theta", settings.get("rope_theta", 10000)))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"rope_type is {kind!r}, and this example takes 'default' or 'llama3'.")
    # Llama 3 slows the frequencies that turn only a few times within the original context.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / rope["factor"])
