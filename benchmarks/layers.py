"""What the benchmarks' transformers share."""

from typing import Any

import jax
import jax.numpy as jnp

HEAD_SIZE = 64


def linear(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ w + bias


def norm(x: jax.Array, gain: jax.Array, bias: jax.Array, epsilon: float = 1e-5) -> jax.Array:
    return jax.nn.standardize(x, epsilon=epsilon) * gain + bias


def gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


def mlp(params: dict[str, Any], x: jax.Array) -> jax.Array:
    return linear(gelu(linear(x, *params["up"])), *params["down"])


def attention(
    params: dict[str, Any], x: jax.Array, source: jax.Array, is_causal: bool = False
) -> jax.Array:
    """`x` gives the queries, and `source` the keys and the values."""

    def heads(a: jax.Array, name: str) -> jax.Array:
        return linear(a, *params[name]).reshape(*a.shape[:2], -1, HEAD_SIZE).swapaxes(1, 2)

    scores = heads(x, "q") @ heads(source, "k").mT * HEAD_SIZE**-0.5
    visible = jnp.tri(x.shape[1], dtype=bool) if is_causal else None
    mixed = jax.nn.softmax(scores, where=visible) @ heads(source, "v")
    return linear(mixed.swapaxes(1, 2).reshape(x.shape), *params["o"])
