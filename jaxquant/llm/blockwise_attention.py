"""Causal attention for training, which holds one block of scores at a time.

The backward pass is that of FlashAttention (Dao et al., arXiv 2205.14135). It is written by hand,
since XLA:CPU would set aside the zeroed sums of every layer's loops at the start of the program.
On one CPU, it runs on a native kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.kernels import attention_gradient
from jaxquant.llm import decoder
from jaxquant.native.native_or_jnp import NativeOrJnp

_BLOCK = 256  # Tokens.


class Settings(NamedTuple):
    scale: float  # Multiplies the scores.
    window: int | None
    may_round: bool = False  # Whether the native backward pass may multiply in bfloat16.


class _Tokens(NamedTuple):
    """The second axis of each counts tokens."""

    queries: jax.Array  # [heads, length, queries of each head, depth]
    keys: jax.Array  # [heads, length, depth]
    values: jax.Array
    positions: jax.Array  # [1, length]
    texts: jax.Array  # [heads, length]


def attend(
    settings: Settings,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    texts: jax.Array,
) -> jax.Array:
    """The arrays are as in `decoder.attention_inputs`. A token sees only those of its text."""
    heads, length, depth = keys.shape
    queries = queries.reshape(heads, -1, length, depth).swapaxes(1, 2)
    tokens = _Tokens(queries, keys, values, jnp.arange(length)[None], texts)
    if length <= 2 * _BLOCK:
        mixed = _attend(settings, tokens, tokens)
    else:
        tokens = jax.tree.map(_in_whole_blocks, tokens)
        tokens = tokens._replace(positions=jnp.arange(tokens.keys.shape[1])[None])
        # Outside the rule, the forward pass is one that a fused kernel can take over.
        mixed = _forward(settings, lax.stop_gradient(tokens))
        mixed = _with_gradient(settings, mixed, tokens)[:, :length]
    return mixed.swapaxes(1, 2).reshape(heads, -1, depth)


def _in_whole_blocks(a: jax.Array) -> jax.Array:
    return jnp.pad(a, [(0, 0), (0, -a.shape[1] % _BLOCK), *[(0, 0)] * (a.ndim - 2)])


def _scores(settings: Settings, asking: _Tokens, seen: _Tokens) -> jax.Array:
    """`[heads, queries, keys]`, with minus infinity for those that are hidden."""
    group = asking.queries.shape[2]
    scores = _as_rows(asking.queries) @ seen.keys.mT * settings.scale
    of_queries = jnp.repeat(asking.positions[0], group)
    is_seen = decoder.visible(of_queries, seen.positions[0], settings.window)[None]
    is_seen &= jnp.repeat(asking.texts, group, axis=1)[:, :, None] == seen.texts[:, None]
    return jnp.where(is_seen, scores, -jnp.inf)


def _as_rows(a: jax.Array) -> jax.Array:
    return lax.collapse(a, 1, 3)


def _attend(settings: Settings, asking: _Tokens, seen: _Tokens) -> jax.Array:
    mixed = jax.nn.softmax(_scores(settings, asking, seen)) @ seen.values
    return mixed.reshape(asking.queries.shape)


def _block(tree: Any, start: jax.Array) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, _BLOCK, axis=1), tree)


def _changed(a: jax.Array, start: jax.Array, change: Callable[..., Any], by: Any) -> jax.Array:
    old = _block(a, start)
    return lax.dynamic_update_slice_in_dim(a, change(old, by.reshape(old.shape)), start, axis=1)


def _forward(settings: Settings, tokens: _Tokens) -> jax.Array:
    def step(results: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        asking = _block(tokens._replace(queries=results), start)
        mixed = _attend(settings, asking, tokens)
        return lax.dynamic_update_slice_in_dim(results, mixed, start, axis=1), None

    # Each block of results takes the place of its queries.
    return lax.scan(step, tokens.queries, jnp.arange(0, tokens.keys.shape[1], _BLOCK))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(settings: Settings, mixed: jax.Array, tokens: _Tokens) -> jax.Array:
    return mixed


def _keep(settings: Settings, mixed: jax.Array, tokens: _Tokens) -> tuple[jax.Array, Any]:
    mixed = _with_gradient(settings, mixed, tokens)
    return mixed, (mixed, tokens)


def _backward(settings: Settings, kept: Any, g: jax.Array) -> tuple[None, _Tokens]:
    mixed, tokens = kept
    expected = (mixed * g).sum(-1)  # The mean gradient of a query's weights, under those weights.
    run = _GRADIENTS if g.dtype == jnp.float32 else _GRADIENTS.portable
    queries, keys, values = run(tokens, g, expected, settings=settings)
    no_gradient: Any = None
    return None, _Tokens(queries, keys, values, no_gradient, no_gradient)


def _native_gradients(
    tokens: _Tokens, g: jax.Array, expected: jax.Array, *, settings: Settings
) -> Sequence[jax.Array]:
    options = settings._replace(window=settings.window or g.shape[1])._asdict()
    return attention_gradient.gradients(tokens[:3], tokens.texts, g, expected, **options)


def _portable_gradients(
    tokens: _Tokens, g: jax.Array, expected: jax.Array, *, settings: Settings
) -> list[jax.Array]:
    length, reach = g.shape[1], settings.window or g.shape[1]
    starts = range(0, length, _BLOCK)
    # The blocks of queries and of keys in which some score is seen.
    pairs = jnp.array([(i, j) for i in starts for j in starts if 0 <= i - j < reach + _BLOCK - 1])

    def add_to_totals(log_totals: jax.Array, pair: jax.Array) -> tuple[jax.Array, None]:
        scores = _scores(settings, _block(tokens, pair[0]), _block(tokens, pair[1]))
        own = jax.nn.logsumexp(scores.clip(min=jnp.finfo(scores.dtype).min), axis=-1)
        return _changed(log_totals, pair[0], jnp.logaddexp, own), None

    log_totals = lax.scan(add_to_totals, _zeros_after(expected) - jnp.inf, pairs)[0]

    def add_to_gradients(sums: list[jax.Array], pair: jax.Array) -> tuple[list[jax.Array], None]:
        asking, seen = _block(tokens, pair[0]), _block(tokens, pair[1])
        own_g, own_expected, own_totals = map(_as_rows, _block((g, expected, log_totals), pair[0]))
        weights = jnp.exp(_scores(settings, asking, seen) - own_totals[..., None])
        of_scores = weights * (own_g @ seen.values.mT - own_expected[..., None]) * settings.scale
        terms = of_scores @ seen.keys, of_scores.mT @ _as_rows(asking.queries), weights.mT @ own_g
        places = pair[0], pair[1], pair[1]
        return [
            _changed(a, at, jnp.add, b) for a, at, b in zip(sums, places, terms, strict=True)
        ], None

    return lax.scan(add_to_gradients, list(map(_zeros_after, tokens[:3])), pairs)[0]


def _zeros_after(a: jax.Array) -> jax.Array:
    """Zeros that XLA cannot make before it has `a`."""
    return 0 * lax.stop_gradient(a)


_GRADIENTS = NativeOrJnp(_portable_gradients, _native_gradients)
_with_gradient.defvjp(_keep, _backward)
