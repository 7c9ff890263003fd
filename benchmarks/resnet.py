"""ResNet-50 in plain JAX, with its batch normalization folded into the convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.trees import PyTree

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # The inner width, and the number of blocks.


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
