"""Reads a Llama-family checkpoint in Hugging Face's layout, from a folder or from the hub."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax

from jaxquant import QArray, dequantize, io
from jaxquant.examples.llama import Config, Params

_WEIGHTS = "model*.safetensors"

# Settings that the model has no code for, with the one value that it takes.
_REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}


def locate(model: str) -> Path:
    """The folder `model`, or else the download of the hub repository of that name."""
    if Path(model).is_dir():
        return Path(model)
    if Path(model).is_absolute() or model.startswith("."):
        raise FileNotFoundError(f"There is no folder {model}.")
    wanted = ["config.json", "tokenizer.json", _WEIGHTS, "model.safetensors.index.json"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


def load(folder: Path) -> tuple[Config, Params]:
    """The model's configuration and its float32 parameters. bitsandbytes' stay quantized."""
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
        config, is_quantized = _config(settings), _is_bitsandbytes(settings)
        width, hidden, vocabulary, heads = (
            _count(settings, name)
            for name in ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads")
        )
    except KeyError as error:
        raise ValueError(f"{path} lacks the setting {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    queries, keys = heads * config.head_dim, config.kv_heads * config.head_dim
    attention = {
        "q": (queries, width),
        "k": (keys, width),
        "v": (keys, width),
        "o": (width, queries),
    }
    mlp = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    tensors: Params = io.load_bitsandbytes(folder) if is_quantized else _read_tensors(folder)

    def take(name: str, *shape: int) -> jax.Array | QArray:
        if (tensor := tensors.pop(f"{name}.weight", None)) is None:
            raise ValueError(f"No safetensors file in {folder} holds {name}.weight.")
        if tensor.shape != shape:
            raise ValueError(f"{name}.weight has shape {tensor.shape}, but {path} needs {shape}.")
        if isinstance(tensor, QArray):
            return dataclasses.replace(tensor, dtype=np.dtype(np.float32))
        return tensor.astype(jnp.float32)

    def linears(prefix: str, shapes: dict[str, tuple[int, int]]) -> Params:
        return {name: take(f"{prefix}.{name}_proj", *shape).T for name, shape in shapes.items()}

    def layer(prefix: str) -> Params:
        return {
            "attn_norm": take(f"{prefix}.input_layernorm", width),
            "attn": linears(f"{prefix}.self_attn", attention),
            "mlp_norm": take(f"{prefix}.post_attention_layernorm", width),
            "mlp": linears(f"{prefix}.mlp", mlp),
        }

    params = {
        "embedding": take("model.embed_tokens", vocabulary, width),
        "layers": [layer(f"model.layers.{i}") for i in range(config.layers)],
        "norm": take("model.norm", width),
    }
    is_tied = settings.get("tie_word_embeddings", False)
    if not is_tied or "lm_head.weight" in tensors:
        head = take("lm_head", vocabulary, width)
        # As in transformers, a stored head that differs wins over the setting.
        if not is_tied or not jnp.array_equal(*dequantize((head, params["embedding"]))):
            params["head"] = head
    # Some checkpoints also store the rotary frequencies, which add nothing.
    if unused := sorted(name for name in tensors if not name.endswith("inv_freq")):
        raise ValueError(f"The model that {path} describes has no use for {unused[0]}.")
    return config, params


def _read_tensors(folder: Path) -> dict[str, jax.Array]:
    tensors = {}
    for file in sorted(folder.glob(_WEIGHTS)):
        try:
            tensors.update(safetensors.flax.load_file(file))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file}: {error}") from None
    return tensors


def _is_bitsandbytes(settings: dict[str, Any]) -> bool:
    if (quantization := settings.get("quantization_config")) is None:
        return False
    if (method := quantization.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise ValueError(f"quant_method is {method!r}, and this example takes only 'bitsandbytes'.")
    return True


def _config(settings: dict[str, Any]) -> Config:
    for name, value in _REQUIRED.items():
        if settings.get(name, value) != value:
            raise ValueError(
                f"{name} is {settings[name]!r}, and this example takes only {value!r}."
            )
    heads = _count(settings, "num_attention_heads")
    head_dim = _count(settings, "head_dim", _count(settings, "hidden_size") // heads)
    return Config(
        layers=_count(settings, "num_hidden_layers"),
        kv_heads=_count(settings, "num_key_value_heads", heads),
        head_dim=head_dim,
        norm_eps=_positive(settings, "rms_norm_eps"),
        rotary_frequencies=tuple(_rotary_frequencies(settings, head_dim).tolist()),
    )


def _rotary_frequencies(settings: dict[str, Any], head_dim: int) -> np.ndarray:
    # The order is that of transformers: the old field wins, and either wins over `rope_theta`.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    theta = _positive({"rope_theta": settings.get("rope_theta", 10000)} | rope, "rope_theta")
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"rope_type is {kind!r}, and this example takes 'default' or 'llama3'.")
    # Llama 3 slows the frequencies that turn only a few times within the original context.
    context, low, high, factor = (
        _positive(rope, name)
        for name in (
            "original_max_position_embeddings",
            "low_freq_factor",
            "high_freq_factor",
            "factor",
        )
    )
    turns = context * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _positive(settings: dict[str, Any], name: str) -> float:
    if not 0 < float(settings[name]) < np.inf:
        raise ValueError(f"{name} is {settings[name]!r}, and must be a positive number.")
    return float(settings[name])


def _count(settings: dict[str, Any], name: str, default: int | None = None) -> int:
    if default is not None and not settings.get(name):
        return default
    if not (value := _positive(settings, name)).is_integer():
        raise ValueError(f"{name} is {settings[name]!r}, and must be a whole number.")
    return int(value)
