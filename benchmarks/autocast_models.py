"""Three float32 models that know nothing of `autocast`, each with its data and its usual step."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.language import load_float32
from jaxquant.llm import text

Loss = Callable[..., Any]
_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Case(NamedTuple):
    loss: Loss  # Of the arguments that `start` gives, and a batch.
    start: Callable[[], tuple[Any, ...]]
    stepper: Callable[[Loss], Callable[[Any], jax.Array]]  # Its result trains on one batch.
    batches: list[Any]


def _adamw(rate: float, steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps))


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.first_norm, self.second_norm = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.first_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.second_norm(x)))))


class Transformer(nnx.Module):
    def __init__(self, width: int, length: int, rngs: nnx.Rngs) -> None:
        self.embed, self.places = (nnx.Embed(n, width, rngs=rngs) for n in (256, length))
        blocks = Block(width, rngs), Block(width, rngs), nnx.LayerNorm(width, rngs=rngs)
        self.layers = nnx.Sequential(*blocks, nnx.Linear(width, 256, rngs=rngs))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.layers(self.embed(tokens) + self.places.embedding[...][None])


def nnx_transformer(prose: Path) -> Case:
    steps, rows, length = 200, 16, 64
    corpus = np.frombuffer(prose.read_bytes(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(corpus) - length, size=(steps, rows, 1))

    def start() -> tuple[Transformer]:
        return (Transformer(256, length, nnx.Rngs(0)),)

    def loss(model: Transformer, tokens: jax.Array) -> jax.Array:
        return _cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    def stepper(loss: Loss) -> Callable[[Any], jax.Array]:
        @nnx.jit
        def step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
            value, grads = nnx.value_and_grad(loss)(model, tokens)
            optimizer.update(model, grads)
            return value

        (model,) = start()
        optimizer = nnx.Optimizer(model, _adamw(1e-3, steps), wrt=nnx.Param)
        return lambda tokens: step(model, optimizer, tokens)

    return Case(loss, start, stepper, list(corpus[starts + np.arange(length + 1)]))


class ResNet(eqx.Module):
    convolutions: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.BatchNorm]
    head: eqx.nn.Linear

    def __init__(self, width: int, key: jax.Array) -> None:
        *keys, last = jax.random.split(key, 6)
        self.convolutions = [
            eqx.nn.Conv2d(width if i else 3, width, 3, padding=1, key=own)
            for i, own in enumerate(keys)
        ]
        self.norms = [eqx.nn.BatchNorm(width, "batch", mode="batch") for _ in keys]
        self.head = eqx.nn.Linear(width, 10, key=last)

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        shortcut = 0
        for i, (convolve, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            x, state = norm(convolve(x), state)
            if i % 2:
                x = jax.nn.relu(x)
            else:
                x = shortcut = jax.nn.relu(x + shortcut)
        return self.head(x.mean((1, 2))), state


def equinox_resnet() -> Case:
    """Its images are noise, with a faint texture that shows their class."""
    steps, rng = 200, np.random.default_rng(0)
    textures = np.tile(rng.standard_normal((10, 3, 4, 4), np.float32), (4, 4))
    labels = rng.integers(10, size=(steps, 32))
    images = rng.standard_normal((*labels.shape, 3, 16, 16), np.float32) + textures[labels] / 4

    def start() -> tuple[ResNet, eqx.nn.State]:
        return eqx.nn.make_with_state(ResNet)(32, jax.random.key(0))

    def loss(model: ResNet, state: eqx.nn.State, batch: Any) -> tuple[jax.Array, eqx.nn.State]:
        logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch[0], state)
        return _cross_entropy(logits, batch[1]).mean(), state

    def stepper(loss: Loss) -> Callable[[Any], jax.Array]:
        tx = _adamw(3e-3, steps)

        @eqx.filter_jit
        def step(model: ResNet, state: eqx.nn.State, moments: Any, batch: Any) -> Any:
            (value, state), grads = eqx.filter_value_and_grad(loss, has_aux=True)(
                model, state, batch
            )
            updates, moments = tx.update(grads, moments, eqx.filter(model, eqx.is_inexact_array))
            return value, eqx.apply_updates(model, updates), state, moments

        model, state = start()
        return _carrying(step, model, state, tx.init(eqx.filter(model, eqx.is_inexact_array)))

    return Case(loss, start, stepper, list(zip(images, labels, strict=True)))


def smollm2(prose: Path) -> Case:
    """All of its weights are trained. The loss is the plain one, with no checkpoints of its own."""
    steps, model = 16, load_float32()
    windows = text.spread(text.windows(model.tokenizer, prose, 257), 2 * steps)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        return _cross_entropy(model.logits(params, tokens[:, :-1]), tokens[:, 1:]).mean()

    def stepper(loss: Loss) -> Callable[[Any], jax.Array]:
        tx = _adamw(2e-4, steps)

        def step(params: Any, moments: Any, tokens: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(params, tokens)
            updates, moments = tx.update(grads, moments, params)
            return value, optax.apply_updates(params, updates), moments

        params = jax.tree.map(jnp.array, model.params)
        return _carrying(jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params))

    return Case(loss, lambda: (model.params,), stepper, list(windows.reshape(steps, 2, -1)))


def _carrying(step: Callable[..., Any], *first: Any) -> Callable[[Any], jax.Array]:
    carried = list(first)

    def run(batch: Any) -> jax.Array:
        value, *carried[:] = step(*carried, batch)
        return value

    return run
