"""A decoder-only transformer with a KV cache, in ordinary JAX. It knows nothing of quantization.

The parameters are a flat dict with the names and shapes that transformers gives them. Which names
are there decides whether a layer has biases, more norms, fused projections or experts.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Params = Mapping[str, jax.Array]
# The keys [batch * kv_heads, head_dim, length] and the values [..., length, head_dim]. In any other
# shape than its products take, XLA:CPU copies the cache at every step.
LayerCache = tuple[jax.Array, jax.Array]
Cache = list[LayerCache]
Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, [length, rotated pairs].


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embedding (Su et al., arXiv 2104.09864), with a frequency for each pair."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    # LongRoPE turns a whole text by other frequencies if it has more than `short_length` tokens.
    short_length: int | None = None
    long_frequencies: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class Attention:
    rope: Rope
    window: int | None = None  # How many tokens it sees, if that is limited.


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that the decoder needs to know beyond its parameters."""

    layers: tuple[Attention, ...]
    kv_heads: int
    head_dim: int
    norm_eps: float
    score_scale: float  # Multiplies the attention's scores.
    context: int | None = None  # The most tokens in a text.
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    embedding_gain: float = 1.0
    norm_offset: float = 0.0  # Gemma stores each norm's gain less one.
    logit_cap: float | None = None
    experts_per_token: int = 0
    normalizes_experts: bool = False  # Whether the chosen experts' shares add up to one.
    dtype: DTypeLike = jnp.float32  # Of the activations and the cache.
    prefix: str = "model."  # Of every name but the head's.
    head: str = "lm_head.weight"

    @property
    def embedding(self) -> str:
        return f"{self.prefix}embed_tokens.weight"


def empty_cache(architecture: Architecture, batch: int, length: int) -> Cache:
    shape = (batch * architecture.kv_heads, length, architecture.head_dim)
    zeros = functools.partial(jnp.zeros, shape, architecture.dtype)
    return [(zeros().mT, zeros()) for _ in architecture.layers]


def logits(
    architecture: Architecture, params: Params, tokens: jax.Array, cache: Cache | None = None
) -> jax.Array:
    """The logits after each of `tokens[batch, length]`. A `cache` that is given must be empty."""
    cache = cache or empty_cache(architecture, *tokens.shape)
    return _unembed(architecture, params, _hidden(architecture, params, tokens, cache, 0)[0])


def step(
    architecture: Architecture,
    params: Params,
    tokens: jax.Array,
    cache: Cache,
    position: jax.Array | int,
    last: jax.Array | int = -1,
) -> tuple[jax.Array, Cache]:
    """Writes `tokens[batch, length]` at `position`. Returns the logits after `tokens[:, last]`."""
    hidden, cache = _hidden(architecture, params, tokens, cache, position)
    hidden = lax.dynamic_index_in_dim(hidden, last, axis=1, keepdims=False)
    return _unembed(architecture, params, hidden), cache


def _hidden(
    architecture: Architecture,
    params: Params,
    tokens: jax.Array,
    cache: Cache,
    position: jax.Array | int,
) -> tuple[jax.Array, Cache]:
    x, positions = embed(architecture, params, tokens), position + jnp.arange(tokens.shape[1])
    rotations, updated = rotations_of(architecture, positions, cache[0][0].shape[2]), []
    for i, (layer, past) in enumerate(zip(architecture.layers, cache, strict=True)):
        own = layer_params(architecture, params, i)
        x, present = _layer(
            architecture, layer.window, own, x, past, positions, rotations[layer.rope]
        )
        updated.append(present)
    return x, updated


def embed(architecture: Architecture, params: Params, tokens: jax.Array) -> jax.Array:
    name = architecture.embedding if architecture.embedding in params else architecture.head
    rows = jnp.take(params[name], tokens, axis=0)
    return rows.astype(architecture.dtype) * architecture.embedding_gain


def layer_params(architecture: Architecture, params: Params, number: int) -> Params:
    return _under(f"{architecture.prefix}layers.{number}.", params)


def _under(prefix: str, params: Params) -> Params:
    return {name.removeprefix(prefix): w for name, w in params.items() if name.startswith(prefix)}


def rotations_of(
    architecture: Architecture, positions: jax.Array, cache_length: int
) -> dict[Rope, Rotation]:
    ropes = dict.fromkeys(layer.rope for layer in architecture.layers)
    return {rope: _rotation(rope, positions, cache_length, architecture.dtype) for rope in ropes}


def _rotation(rope: Rope, positions: jax.Array, cache_length: int, dtype: DTypeLike) -> Rotation:
    is_long = rope.short_length is not None and cache_length > rope.short_length
    frequencies = rope.long_frequencies if is_long else rope.frequencies
    angles = jnp.outer(positions, jnp.array(frequencies, jnp.float32))
    return (rope.gain * jnp.cos(angles)).astype(dtype), (rope.gain * jnp.sin(angles)).astype(dtype)


# The `jit` has it traced once for all like layers.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(
    architecture: Architecture,
    window: int | None,
    params: Params,
    x: jax.Array,
    past: LayerCache,
    positions: jax.Array,
    rotation: Rotation,
) -> tuple[jax.Array, LayerCache]:
    queries, keys, values = attention_inputs(architecture, params, x, rotation)
    keys = lax.dynamic_update_slice_in_dim(past[0], keys.mT, positions[0], axis=2)
    values = lax.dynamic_update_slice_in_dim(past[1], values, positions[0], axis=1)
    scores = queries @ keys * architecture.score_scale
    of_queries = jnp.tile(positions, queries.shape[1] // len(positions))
    is_seen = visible(of_queries, jnp.arange(keys.shape[2]), window)
    mixed = jax.nn.softmax(jnp.where(is_seen[None], scores, -jnp.inf)) @ values
    x = add_attention(architecture, params, x, mixed)
    return add_feed_forward(architecture, params, x), (keys, values)


def visible(of_queries: jax.Array, of_keys: jax.Array, window: int | None) -> jax.Array:
    """From their positions, whether each query sees each key."""
    of_queries, of_keys = of_queries[:, None], of_keys[None, :]
    is_seen = of_keys <= of_queries
    return is_seen if window is None else is_seen & (of_keys > of_queries - window)


def add_attention(
    architecture: Architecture, params: Params, x: jax.Array, mixed: jax.Array
) -> jax.Array:
    """`mixed` has the values that attention gives, in the shape of the queries."""
    batch, length, _ = x.shape
    mixed = mixed.reshape(batch, -1, length, architecture.head_dim).swapaxes(1, 2)
    y = _linear(params, "self_attn.o_proj", mixed.reshape(batch, length, -1))
    return x + (_norm(architecture, params, "post_attention", y) if _is_gemma(params) else y)


def add_feed_forward(architecture: Architecture, params: Params, x: jax.Array) -> jax.Array:
    is_gemma, mlp = _is_gemma(params), _under("mlp.", params)
    y = _norm(architecture, params, "pre_feedforward" if is_gemma else "post_attention", x)
    if "gate.weight" in mlp:
        y = _experts(architecture, mlp, y)
    else:
        y = _mlp(architecture, functools.partial(_linear, mlp), "gate_up_proj.weight" in mlp, y)
    return x + (_norm(architecture, params, "post_feedforward", y) if is_gemma else y)


def _is_gemma(params: Params) -> bool:
    """It also normalizes what it adds."""
    return "pre_feedforward_layernorm.weight" in params


def _norm(architecture: Architecture, params: Params, name: str, x: jax.Array) -> jax.Array:
    return _rms_norm(architecture, x, params[f"{name}_layernorm.weight"])


def _linear(params: Params, name: str, x: jax.Array) -> jax.Array:
    y = _product(x, params[f"{name}.weight"])
    if f"{name}.bias" in params:
        y += lax.broadcast_to_rank(params[f"{name}.bias"].astype(y.dtype), y.ndim)
    return y


def _product(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w.T`. For one row, XLA:CPU is several times as fast with the weight on the left."""
    w = w.astype(x.dtype)
    if x.size == x.shape[-1]:
        return (w @ x.ravel()).reshape(*x.shape[:-1], -1)
    return jnp.einsum("...i,oi->...o", x, w)


def _mlp(
    architecture: Architecture,
    project: Callable[[str, jax.Array], jax.Array],
    is_fused: bool,
    x: jax.Array,
) -> jax.Array:
    if is_fused:
        gate, up = jnp.split(project("gate_up_proj", x), 2, axis=-1)
    else:
        gate, up = project("gate_proj", x), project("up_proj", x)
    return project("down_proj", architecture.activation(gate) * up)


def _experts(architecture: Architecture, params: Params, x: jax.Array) -> jax.Array:
    """Each token goes through the few experts that the router ranks highest."""
    rows, chosen_count = x.reshape(-1, x.shape[-1]), architecture.experts_per_token
    scores = _linear(params, "gate", rows).astype(jnp.float32)
    shares, chosen = lax.top_k(jax.nn.softmax(scores), chosen_count)
    if architecture.normalizes_experts:
        shares /= shares.sum(-1, keepdims=True)
    # `ragged_dot` needs each expert's tokens side by side.
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=scores.shape[-1])

    def project(name: str, rows: jax.Array) -> jax.Array:
        if f"experts.{name}" in params:
            stack = params[f"experts.{name}"].astype(rows.dtype)
        else:
            experts = [params[f"experts.{i}.{name}.weight"] for i in range(len(sizes))]
            stack = jnp.stack([w.astype(rows.dtype) for w in experts])
        return lax.ragged_dot(rows, stack.mT, sizes)

    y = _mlp(architecture, project, "experts.gate_up_proj" in params, rows[order // chosen_count])
    y = y[jnp.argsort(order)].reshape(len(rows), chosen_count, -1)
    return (y * shares[..., None].astype(y.dtype)).sum(1).reshape(x.shape)


def attention_inputs(
    architecture: Architecture, params: Params, x: jax.Array, rotation: Rotation
) -> tuple[jax.Array, ...]:
    """The queries, keys and values, as `[batch * kv_heads, heads of each * length, head_dim]`."""
    x, params = _norm(architecture, params, "input", x), _under("self_attn.", params)
    batch, length, _ = x.shape
    kv_heads, head_dim = architecture.kv_heads, architecture.head_dim
    if "qkv_proj.weight" in params:
        fused = _linear(params, "qkv_proj", x)
        edges = [fused.shape[-1] - count * kv_heads * head_dim for count in (2, 1)]
        projected = jnp.split(fused, edges, axis=-1)
    else:
        projected = [_linear(params, f"{name}_proj", x) for name in "qkv"]

    def as_heads(name: str, y: jax.Array) -> jax.Array:
        y = y.reshape(batch, length, -1, head_dim)
        if f"{name}_norm.weight" in params:
            y = _rms_norm(architecture, y, params[f"{name}_norm.weight"])
        y = y if name == "v" else _rotate(y, *rotation)
        # Query heads that share a key head are stacked as rows, so the cache is read as it lies.
        return y.swapaxes(1, 2).reshape(batch * kv_heads, -1, head_dim)

    return tuple(map(as_heads, "qkv", projected))


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns each feature of a head's first half with its twin in the second. Some may be left."""
    pairs = cos.shape[-1]
    first, second, left = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    cos, sin = cos[None, :, None], sin[None, :, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, left], axis=-1)


def _rms_norm(architecture: Architecture, x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    normed = (x * lax.rsqrt(mean_square + architecture.norm_eps)).astype(x.dtype)
    return normed * lax.broadcast_to_rank(gain.astype(x.dtype) + architecture.norm_offset, x.ndim)


def _unembed(architecture: Architecture, params: Params, x: jax.Array) -> jax.Array:
    return scores_of(
        architecture, head_of(architecture, params), last_norm(architecture, params, x)
    )


def last_norm(architecture: Architecture, params: Params, x: jax.Array) -> jax.Array:
    return _rms_norm(architecture, x, params[f"{architecture.prefix}norm.weight"])


def head_of(architecture: Architecture, params: Params) -> jax.Array:
    return params[architecture.head if architecture.head in params else architecture.embedding]


def scores_of(architecture: Architecture, head: jax.Array, x: jax.Array) -> jax.Array:
    """The logits of the tokens whose rows `head` has."""
    scores = _product(x, head)
    cap = architecture.logit_cap
    return scores if cap is None else cap * jnp.tanh(scores / cap)
