"""A Llama-family language model with a KV cache, in ordinary JAX. It knows nothing of quantization.

Linear weights are `[in, out]`. With one row, XLA:CPU runs `x @ w` three times as fast as `x @ w.T`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Params = dict[str, Any]
# Each layer's keys [batch * kv_heads, head_dim, length] and values [..., length, head_dim]. In any
# other shape than its products take, XLA:CPU copies the cache at every step.
Cache = list[tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rotary_frequencies: tuple[float, ...]


def empty_cache(config: Config, batch: int, length: int, dtype: Any = jnp.float32) -> Cache:
    shape = (batch * config.kv_heads, length, config.head_dim)
    return [(jnp.zeros(shape, dtype).mT, jnp.zeros(shape, dtype)) for _ in range(config.layers)]


def logits(params: Params, tokens: jax.Array, config: Config) -> jax.Array:
    """The logits after each of `tokens[batch, length]`."""
    batch, length = tokens.shape
    cache = empty_cache(config, batch, length, params["norm"].dtype)
    return logits_with_cache(params, tokens, cache, config)


def logits_with_cache(params: Params, tokens: jax.Array, cache: Cache, config: Config) -> jax.Array:
    """`logits`, with the keys and values kept in this empty cache."""
    return _unembed(params, _hidden(params, tokens, cache, 0, config)[0], config)


def loss(params: Params, tokens: jax.Array, config: Config) -> jax.Array:
    """The mean negative log-likelihood of each of `tokens[batch, length]` but the first."""
    scores = jax.nn.log_softmax(logits(params, tokens[:, :-1], config).astype(jnp.float32))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


def step(
    params: Params, tokens: jax.Array, cache: Cache, position: jax.Array | int, config: Config
) -> tuple[jax.Array, Cache]:
    """Appends `tokens[batch, length]` at `position`. Returns the last logits and the new cache."""
    hidden, cache = _hidden(params, tokens, cache, position, config)
    return _unembed(params, hidden[:, -1], config), cache


def decode(
    params: Params, token: jax.Array, cache: Cache, position: jax.Array, count: int, config: Config
) -> jax.Array:
    """The `count` likeliest tokens, one by one, after `token[batch]` stands at `position`."""

    def advance(state: tuple[jax.Array, Cache], offset: jax.Array) -> tuple[Any, jax.Array]:
        token, cache = state
        scores, cache = step(params, token[:, None], cache, position + offset, config)
        token = _likeliest(scores).astype(token.dtype)
        return (token, cache), token

    return lax.scan(advance, (token, cache), jnp.arange(count))[1].T


def sample(
    params: Params, first: jax.Array, key: jax.Array, count: int, config: Config
) -> jax.Array:
    """`count` tokens after each of `first[batch]`, drawn with the model's own probabilities."""

    def advance(state: tuple[jax.Array, Cache], position: jax.Array) -> tuple[Any, jax.Array]:
        token, cache = state
        scores, cache = step(params, token[:, None], cache, position, config)
        token = jax.random.categorical(jax.random.fold_in(key, position), scores)
        return (token, cache), token

    cache = empty_cache(config, len(first), count)
    return lax.scan(advance, (first, cache), jnp.arange(count))[1].T


def _likeliest(scores: jax.Array) -> jax.Array:
    """`argmax`, as two reductions that XLA:CPU vectorizes."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.float32)[None]
    return jnp.where(scores == scores.max(-1, keepdims=True), ids, ids[0, -1]).min(-1)


def _hidden(
    params: Params, tokens: jax.Array, cache: Cache, position: jax.Array | int, config: Config
) -> tuple[jax.Array, Cache]:
    x = params["embedding"][tokens]
    positions = position + jnp.arange(tokens.shape[1])
    angles = jnp.outer(positions, jnp.array(config.rotary_frequencies, jnp.float32))
    rotation = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    updated = []
    for layer, past in zip(params["layers"], cache, strict=True):
        x, present = _layer(layer, x, past, positions, rotation, config)
        updated.append(present)
    return x, updated


@functools.partial(jax.jit, static_argnames="config")  # So that it is traced once for all layers.
def _layer(
    params: Params, x: jax.Array, past: Any, positions: jax.Array, rotation: Any, config: Config
) -> tuple[jax.Array, Any]:
    normed = _rms_norm(x, params["attn_norm"], config)
    attended, present = _attention(params["attn"], normed, past, positions, rotation, config)
    x += attended
    normed, mlp = _rms_norm(x, params["mlp_norm"], config), params["mlp"]
    gated = jax.nn.silu(normed @ mlp["gate"]) * (normed @ mlp["up"])
    return x + gated @ mlp["down"], present


def _attention(
    params: Params, x: jax.Array, past: Any, positions: jax.Array, rotation: Any, config: Config
) -> tuple[jax.Array, Any]:
    batch, length, _ = x.shape

    def heads(name: str) -> jax.Array:
        return (x @ params[name]).reshape(batch, length, -1, config.head_dim).swapaxes(1, 2)

    # The query heads that share a key head are stacked as rows, so the cache is read as it lies.
    queries, keys, values = (
        a.reshape(batch * config.kv_heads, -1, config.head_dim)
        for a in (_rotate(heads("q"), *rotation), _rotate(heads("k"), *rotation), heads("v"))
    )
    keys = lax.dynamic_update_slice_in_dim(past[0], keys.mT, positions[0], axis=2)
    values = lax.dynamic_update_slice_in_dim(past[1], values, positions[0], axis=1)
    scores = queries @ keys * config.head_dim**-0.5
    rows = jnp.tile(positions, queries.shape[1] // length)
    visible = jnp.arange(keys.shape[2])[None, :] <= rows[:, None]
    mixed = jax.nn.softmax(jnp.where(visible[None], scores, -jnp.inf)) @ values
    mixed = mixed.reshape(batch, -1, length, config.head_dim).swapaxes(1, 2)
    return mixed.reshape(batch, length, -1) @ params["o"], (keys, values)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = cos[None, None], sin[None, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _rms_norm(x: jax.Array, gain: jax.Array, config: Config) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    normed = (x * lax.rsqrt(mean_square + config.norm_eps)).astype(x.dtype)
    return normed * lax.broadcast_to_rank(gain, x.ndim)


def _unembed(params: Params, x: jax.Array, config: Config) -> jax.Array:
    table = params.get("head", params["embedding"])
    return jnp.einsum("...d,vd->...v", _rms_norm(x, params["norm"], config), table)
