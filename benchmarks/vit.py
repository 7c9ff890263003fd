"""The vision transformer ViT-base in plain JAX, and crops of images for it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
from PIL import Image

from benchmarks.layers import attention, linear, mlp, norm

MODEL = "google/vit-base-patch16-224"
_SIDE, _LAYERS, _EPSILON = 224, 12, 1e-12
_PARTS = {
    "attention_norm": "layernorm_before",
    "q": "attention.attention.query",
    "k": "attention.attention.key",
    "v": "attention.attention.value",
    "o": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "up": "intermediate.dense",
    "down": "output.dense",
}


def load(folder: Path) -> dict[str, Any]:
    tensors = safetensors.flax.load_file(folder / "model.safetensors")

    def pair(name: str) -> tuple[jax.Array, jax.Array]:
        return tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]

    return {
        "patches": pair("vit.embeddings.patch_embeddings.projection"),
        "class_token": tensors["vit.embeddings.cls_token"],
        "positions": tensors["vit.embeddings.position_embeddings"],
        "layers": [
            {part: pair(f"vit.encoder.layer.{i}.{name}") for part, name in _PARTS.items()}
            for i in range(_LAYERS)
        ],
        "norm": pair("vit.layernorm"),
        "head": pair("classifier"),
    }


def logits(params: dict[str, Any], images: jax.Array) -> jax.Array:
    kernel, bias = params["patches"]
    patches = jax.lax.conv_general_dilated(
        images, kernel, kernel.shape[:2], "VALID", dimension_numbers=("NHWC", "WHIO", "NHWC")
    )
    first = jnp.tile(params["class_token"], (len(images), 1, 1))
    x = jnp.concatenate([first, jax.lax.collapse(patches + bias, 1, 3)], axis=1)
    x += params["positions"]
    for layer in params["layers"]:
        normed = norm(x, *layer["attention_norm"], _EPSILON)
        x += attention(layer, normed, normed)
        x += mlp(layer, norm(x, *layer["mlp_norm"], _EPSILON))
    return linear(norm(x[:, 0], *params["norm"], _EPSILON), *params["head"])


def crops(path: Path, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random squares of an image, as `[count, side, side, 3]` from -1 to 1."""
    image, squares = Image.open(path).convert("RGB"), []
    for share in rng.uniform(0.5, 1, count):
        side = share * min(image.size)
        left, top = (rng.uniform(0, size - side) for size in image.size)
        squares.append(image.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side)))
    return np.array(squares, np.float32) / 127.5 - 1
