"""The decoder's training loss, which takes little memory.

The backward pass keeps only each layer's input, and computes the rest again. Attention, the
feed-forward layer and the cross-entropy each work on one block at a time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.llm import blockwise_attention, decoder
from jaxquant.llm.blockwise_attention import Settings
from jaxquant.llm.decoder import Architecture, Params, Rotation

_MOST_LOGITS, _LEAST_COLUMNS = 1 << 24, 1024  # In one block. Narrower products are slow.
_MOST_FEED_FORWARD_INPUTS, _MOST_FEED_FORWARD_BLOCKS = 3 << 20, 4  # Each is compiled apart.


def mean(
    architecture: Architecture, params: Params, tokens: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """The mean negative log-likelihood of each token but the first, where `mask` is true."""
    losses = of_each_token(architecture, params, tokens)
    if mask is None:
        return losses.mean()
    counted = mask[:, 1:] != 0
    return jnp.where(counted, losses, 0).sum() / jnp.maximum(1, counted.sum())


def of_each_token(
    architecture: Architecture,
    params: Params,
    tokens: jax.Array,
    texts: jax.Array | None = None,
    may_round: bool = False,
) -> jax.Array:
    """`[batch, length - 1]`. If a row holds several `texts`, that numbers the tokens of each.

    With `may_round`, attention's backward pass may multiply in bfloat16.
    """
    read, length = tokens[:, :-1], tokens.shape[1] - 1
    texts = jnp.zeros_like(read, jnp.int32) if texts is None else texts[:, :-1]
    x = decoder.embed(architecture, params, read)
    rotations = decoder.rotations_of(architecture, jnp.arange(length), length)
    for i, attention in enumerate(architecture.layers):
        own = decoder.layer_params(architecture, params, i)
        settings = Settings(architecture.score_scale, attention.window, may_round)
        x = _layer(architecture, settings, own, x, texts, rotations[attention.rope])
    x = decoder.last_norm(architecture, params, x)
    return _cross_entropy(architecture, decoder.head_of(architecture, params), x, tokens[:, 1:])


# The `jit` has it traced once for all like layers.
@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def _layer(
    architecture: Architecture,
    settings: Settings,
    params: Params,
    x: jax.Array,
    texts: jax.Array,
    rotation: Rotation,
) -> jax.Array:
    queries, keys, values = decoder.attention_inputs(architecture, params, x, rotation)
    texts = jnp.repeat(texts, architecture.kv_heads, axis=0)
    mixed = blockwise_attention.attend(settings, queries, keys, values, texts)
    x = decoder.add_attention(architecture, params, x, mixed)
    return _in_blocks(functools.partial(decoder.add_feed_forward, architecture, params), x)


def _in_blocks(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Calls `fn` on some of the tokens at a time, if there are many."""
    count = min(-(-x.size // _MOST_FEED_FORWARD_INPUTS), _MOST_FEED_FORWARD_BLOCKS, x.shape[1])
    if count <= 1:
        return fn(x)
    run, (first, *others) = jax.checkpoint(fn), jnp.array_split(x, count, axis=1)
    results = [run(first)]
    for block in others:  # The barrier has them take turns, in both passes.
        results[-1], ready = lax.optimization_barrier((results[-1], block))
        results.append(run(ready))
    return jnp.concatenate(results, axis=1)


def _cross_entropy(
    architecture: Architecture, head: jax.Array, x: jax.Array, targets: jax.Array
) -> jax.Array:
    """Its blocks are parts of the vocabulary, so only a part of the head is widened at a time."""
    vocabulary = len(head)
    count = -(-vocabulary // max(_LEAST_COLUMNS, _MOST_LOGITS // max(1, targets.size)))
    width = -(-vocabulary // count)

    def summary(rows: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log of the sum of the tokens' odds, and the target's logit if it is among them."""
        logits = decoder.scores_of(architecture, rows, x).astype(jnp.float32)
        tokens = tokens[None, None]
        total = jax.nn.logsumexp(logits + jnp.where(tokens >= 0, 0, -jnp.inf), axis=-1)
        return total, (logits * (tokens == targets[..., None])).sum(-1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_block(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = jnp.minimum(first, vocabulary - width)  # The last may overlap the one before.
        tokens = start + jnp.arange(width)
        rows = lax.dynamic_slice_in_dim(head, start, width)
        return summary(rows, jnp.where(tokens >= first, tokens, -1))

    if count == 1:
        total, of_target = summary(head, jnp.arange(vocabulary))
    else:
        totals, of_targets = lax.map(of_block, jnp.arange(0, vocabulary, width))
        total, of_target = jax.nn.logsumexp(totals, axis=0), of_targets.sum(0)
    # As a lookup does, it gives NaN for a token that the model lacks.
    return jnp.where((targets >= 0) & (targets < vocabulary), total - of_target, jnp.nan)
