"""Measures the speed and the accuracy of a language model, float or quantized alike."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.examples import llama


@dataclasses.dataclass(frozen=True)
class Model:
    config: llama.Config
    params: llama.Params
    wrap: Callable[[Any], Any] = lambda fn: fn  # What makes a function accept `params`.

    def jit(self, fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        bound = functools.partial(fn, config=self.config, **options)
        return functools.partial(jax.jit(self.wrap(bound)), self.params)


def decoder(model: Model, prompt: Sequence[int], count: int) -> Callable[[], np.ndarray]:
    """Reads the prompt. Returns a function that decodes the next `count` tokens, greedily."""
    tokens = jnp.array([prompt])
    cache = llama.empty_cache(model.config, 1, len(prompt) + count)
    if len(prompt) > 1:
        _, cache = model.jit(llama.step)(tokens[:, :-1], cache, 0)
    decode = model.jit(llama.decode, count=count)
    return lambda: np.asarray(decode(tokens[:, -1], cache, len(prompt) - 1))[0]


def median_seconds(runs: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Times the runs in turn, so that a drift in the machine's speed affects them alike.

    The order changes each round, since a run can slow the one after it by a fifth.
    """
    rng = np.random.default_rng(0)
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + rounds):  # The first compiles.
        for i in rng.permutation(len(runs)):
            start = time.perf_counter()
            jax.block_until_ready(runs[i]())
            times[i].append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


@dataclasses.dataclass(frozen=True)
class Accuracy:
    reference_perplexity: float
    perplexity: float
    divergence: float  # The mean KL divergence from the reference, in nats.
    agreement: float  # How often both find the same token likeliest.


def compare(reference: Model, model: Model, windows: np.ndarray) -> Accuracy:
    """Scores both on each token but the first of `windows[count, length]`."""
    expected, found = (map(m.jit(llama.logits), windows[:, None]) for m in (reference, model))
    return score(expected, found, windows)


def score(
    reference: Iterable[jax.Array], logits: Iterable[jax.Array], windows: np.ndarray
) -> Accuracy:
    """Takes both models' logits for each window, as `[1, length, vocabulary]`."""
    scores = [_score(p[0], q[0], w) for p, q, w in zip(reference, logits, windows, strict=True)]
    reference_loss, loss, divergence, agreement = np.mean(scores, axis=0).tolist()
    return Accuracy(np.exp(reference_loss), np.exp(loss), divergence, agreement)


@jax.jit
def divergences(reference: jax.Array, logits: jax.Array) -> jax.Array:
    """The KL divergence of each row of `logits` from that of `reference`."""
    p, q = jax.nn.log_softmax(reference), jax.nn.log_softmax(logits)
    return (jnp.exp(p) * (p - q)).sum(-1)


@jax.jit
def _score(reference: jax.Array, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    p, q = (jax.nn.log_softmax(a[:-1]) for a in (reference, logits))
    losses = [-jnp.take_along_axis(a, tokens[1:, None], axis=-1).mean() for a in (p, q)]
    divergence = divergences(reference[:-1], logits[:-1]).mean()
    return jnp.array([*losses, divergence, (p.argmax(-1) == q.argmax(-1)).mean()])
