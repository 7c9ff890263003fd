"""The decoder's training loss, in ordinary JAX, with little memory.

The backward pass keeps only each layer's input, and computes the rest again. Attention, the
feed-forward layer and the cross-entropy each work on one block at a time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.llm import decoder
from jaxquant.llm.decoder import Architecture, Params, Rotation

_MOST_SCORES, _MOST_LOGITS = 1 << 22, 1 << 24  # In one block.
_MOST_FEED_FORWARD_INPUTS = 1 << 21
_LEAST_QUERIES, _LEAST_ROWS, _LEAST_COLUMNS = 64, 256, 1024  # Smaller products are slow.
# The queries of each part meet only the keys up to its end. More parts take longer to compile.
_ATTENTION_PARTS = 2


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
    architecture: Architecture, params: Params, tokens: jax.Array, texts: jax.Array | None = None
) -> jax.Array:
    """`[batch, length - 1]`. If a row holds several `texts`, that numbers the tokens of each."""
    read, length = tokens[:, :-1], tokens.shape[1] - 1
    texts = None if texts is None else texts[:, :-1]
    x = decoder.embed(architecture, params, read)
    rotations = decoder.rotations_of(architecture, jnp.arange(length), length)
    for i, attention in enumerate(architecture.layers):
        own = decoder.layer_params(architecture, params, i)
        x = _layer(architecture, attention.window, own, x, texts, rotations[attention.rope])
    x = decoder.last_norm(architecture, params, x)
    return _cross_entropy(architecture, decoder.head_of(architecture, params), x, tokens[:, 1:])


# The `jit` has it traced once for all like layers.
@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def _layer(
    architecture: Architecture,
    window: int | None,
    params: Params,
    x: jax.Array,
    texts: jax.Array | None,
    rotation: Rotation,
) -> jax.Array:
    queries, keys, values = decoder.attention_inputs(architecture, params, x, rotation)
    if texts is not None:
        texts = jnp.repeat(texts, architecture.kv_heads, axis=0)
    mixed = _attend(architecture, window, queries, keys, values, texts)
    x = decoder.add_attention(architecture, params, x, mixed)
    rows = max(_LEAST_ROWS, _MOST_FEED_FORWARD_INPUTS // x.shape[2])
    if (length := -(-rows // len(x))) >= x.shape[1]:
        return decoder.add_feed_forward(architecture, params, x)
    # Cast out here, a 16-bit weight has the gradients of all blocks summed in the wider type.
    params = {name: w.astype(x.dtype) for name, w in params.items()}
    return _in_blocks(functools.partial(decoder.add_feed_forward, architecture, params), length, x)


def _in_blocks(fn: Callable[..., jax.Array], most: int, *arrays: jax.Array) -> jax.Array:
    """Calls `fn` on even blocks of the arrays' second axis, and joins its results there."""
    length = arrays[0].shape[1]
    if (count := -(-length // most)) == 1:
        return jax.checkpoint(fn)(*arrays)

    def as_blocks(a: jax.Array) -> jax.Array:
        # Copies of the last position give finite results, where zeros might not.
        a = jnp.pad(a, [(0, 0), (0, -length % count), *[(0, 0)] * (a.ndim - 2)], "edge")
        return a.reshape(len(a), count, -1, *a.shape[2:]).swapaxes(0, 1)

    run = jax.checkpoint(lambda blocks: fn(*blocks), prevent_cse=False)
    y = lax.map(run, list(map(as_blocks, arrays))).swapaxes(0, 1)
    return lax.collapse(y, 1, 3)[:, :length]


def _attend(
    architecture: Architecture,
    window: int | None,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    texts: jax.Array | None,
) -> jax.Array:
    """The arrays are as in `decoder.attention_inputs`, and `texts` has a row for each of theirs."""
    heads, length, depth = keys.shape
    group = queries.shape[1] // length
    queries = queries.reshape(heads, group, length, depth).swapaxes(1, 2)
    most = max(_LEAST_QUERIES, _MOST_SCORES // (heads * group * length))

    def attend(seen: slice, queries: jax.Array, places: jax.Array, *own: jax.Array) -> jax.Array:
        scores = queries.reshape(heads, -1, depth) @ keys[:, seen].mT * architecture.score_scale
        of_queries = jnp.repeat(places[0], group)
        visible = decoder.visible(of_queries, jnp.arange(seen.start, seen.stop), window)[None]
        if texts is not None:
            visible &= jnp.repeat(own[0], group, axis=1)[:, :, None] == texts[:, None, seen]
        mixed = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ values[:, seen]
        return mixed.reshape(queries.shape)

    by_query = [queries, jnp.arange(length)[None], *([] if texts is None else [texts])]
    size, parts = max(most, -(-length // _ATTENTION_PARTS)), []
    for start in range(0, length, size):
        stop = min(start + size, length)
        seen = slice(0 if window is None else max(0, start - window + 1), stop)
        own = (a[:, start:stop] for a in by_query)
        parts.append(_in_blocks(functools.partial(attend, seen), most, *own))
    return jnp.concatenate(parts, axis=1).swapaxes(1, 2).reshape(heads, -1, depth)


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
        total = jax.nn.logsumexp(jnp.where(tokens >= 0, logits, -jnp.inf), axis=-1)
        return total, jnp.where(tokens == targets[..., None], logits, 0).sum(-1)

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
