"""A two-layer Llama that reads bytes, small enough to train from scratch in a minute."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.llm import decoder
from jaxquant.llm.settings import architecture_of, text_settings

LAYERS, WIDTH, HIDDEN, HEAD = 2, 128, 256, 32
BATCH, LENGTH = 16, 64
_SETTINGS = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "num_attention_heads": WIDTH // HEAD,
    "rms_norm_eps": 1e-5,
}
_ARCHITECTURE = architecture_of(text_settings(_SETTINGS))
_LINEAR_LAYERS = {  # Their inputs and outputs.
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
}


def initial_params(rng: np.random.Generator) -> dict[str, np.ndarray]:
    def linear(inputs: int, outputs: int) -> np.ndarray:
        return rng.standard_normal((inputs, outputs), np.float32).T / inputs**0.5

    weights = {"embed_tokens": linear(WIDTH, 256), "norm": np.ones(WIDTH, np.float32)}
    for i in range(LAYERS):
        weights |= {f"layers.{i}.{name}": linear(*sizes) for name, sizes in _LINEAR_LAYERS.items()}
        for name in ("input", "post_attention"):
            weights[f"layers.{i}.{name}_layernorm"] = np.ones(WIDTH, np.float32)
    return {f"model.{name}.weight": w for name, w in weights.items()}


def batches(text: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    starts = rng.integers(len(text) - LENGTH, size=(count, BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def loss(params: decoder.Params, tokens: jax.Array) -> jax.Array:
    """The activations have the dtype of the parameters."""
    architecture = dataclasses.replace(_ARCHITECTURE, dtype=params["model.norm.weight"].dtype)
    logits = decoder.logits(architecture, params, tokens[:, :-1]).astype(jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()
