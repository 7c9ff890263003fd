"""What BERT and GPT-2 share."""

import jax


def linear(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ w + bias


def norm(x: jax.Array, gain: jax.Array, bias: jax.Array, epsilon: float = 1e-5) -> jax.Array:
    return jax.nn.standardize(x, epsilon=epsilon) * gain + bias
