"""ResNet-50 in plain JAX, with its batch normalization folded into the convolutions."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import lax

from jaxquant.formats.trees import PyTree

MODEL = "timm/resnet50.a1_in1k"
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # The inner width, and the number of blocks.
_EPSILON = 1e-5
_PIXEL_MEANS = np.float32([0.485, 0.456, 0.406])
_PIXEL_DEVIATIONS = np.float32([0.229, 0.224, 0.225])


def convolve(w: jax.Array, x: jax.Array, stride: int = 1) -> jax.Array:
    padding, layout = [(len(w) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=layout)


def _layer(params: PyTree, x: jax.Array, stride: int = 1) -> jax.Array:
    return convolve(params["w"], x, stride) + params["bias"]


def logits(params: PyTree, images: jax.Array) -> jax.Array:
    x = jax.nn.relu(_layer(params["stem"], images, 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, blocks in enumerate(params["stages"]):
        for i, block in enumerate(blocks):
            stride = 2 if stage and not i else 1
            y = jax.nn.relu(_layer(block["reduce"], x))
            y = _layer(block["expand"], jax.nn.relu(_layer(block["middle"], y, stride)))
            x = jax.nn.relu(y + (x if i else _layer(block["shortcut"], x, stride)))
    return x.mean((1, 2)) @ params["head"]["w"] + params["head"]["bias"]


def random_params() -> PyTree:
    rng = np.random.default_rng(0)

    def layer(*shape: int) -> dict[str, jax.Array]:
        w = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1]))
        return {"w": jnp.asarray(w, jnp.float32), "bias": jnp.zeros(shape[-1])}

    stages, features = [], 64
    for width, count in STAGES:
        blocks = [
            {
                "reduce": layer(1, 1, 4 * width if i else features, width),
                "middle": layer(3, 3, width, width),
                "expand": layer(1, 1, width, 4 * width),
            }
            for i in range(count)
        ]
        blocks[0]["shortcut"] = layer(1, 1, features, 4 * width)
        stages.append(blocks)
        features = 4 * width
    return {"stem": layer(7, 7, 3, 64), "stages": stages, "head": layer(features, 1000)}


def load(folder: Path) -> PyTree:
    """timm's checkpoint. It takes images that `normalized` has made."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")

    def layer(convolution: str, norm: str) -> dict[str, jax.Array]:
        gain = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + _EPSILON)
        return {
            "w": jnp.asarray(tensors[f"{convolution}.weight"].transpose(2, 3, 1, 0) * gain),
            "bias": jnp.asarray(tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * gain),
        }

    def block(name: str) -> dict[str, PyTree]:
        parts = enumerate(("reduce", "middle", "expand"), start=1)
        layers = {part: layer(f"{name}.conv{i}", f"{name}.bn{i}") for i, part in parts}
        if f"{name}.downsample.0.weight" in tensors:
            layers["shortcut"] = layer(f"{name}.downsample.0", f"{name}.downsample.1")
        return layers

    return {
        "stem": layer("conv1", "bn1"),
        "stages": [
            [block(f"layer{stage}.{i}") for i in range(count)]
            for stage, (_, count) in enumerate(STAGES, start=1)
        ],
        "head": {"w": jnp.asarray(tensors["fc.weight"].T), "bias": jnp.asarray(tensors["fc.bias"])},
    }


def normalized(images: np.ndarray) -> np.ndarray:
    """From values between -1 and 1 to those with ImageNet's mean and deviation taken out."""
    return ((images + 1) / 2 - _PIXEL_MEANS) / _PIXEL_DEVIATIONS
