"""Runs `compress` on a language model, and estimates beforehand what that will take."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration import compress
from jaxquant.calibration.compress import Budget
from jaxquant.calibration.menu import USUAL_CHOICES, Choices
from jaxquant.calibration.pipeline import Calibration
from jaxquant.llm.decoder import Params
from jaxquant.llm.model import Model
from jaxquant.rounding.gptq import dot

_MOST_TOKENS_IN_BATCH, _MOST_LOGITS_IN_BATCH = 1024, 1 << 26
_TIMED_SIZE = 1024


def compressing(
    model: Model,
    windows: np.ndarray,
    budget: Budget,
    workdir: Path,
    choices: Choices = USUAL_CHOICES,
    on_start: Callable[[], None] = lambda: None,
    scores_first_token: bool = True,
) -> contextlib.AbstractContextManager[Calibration]:
    def after_first_token(params: Params, tokens: jax.Array) -> jax.Array:
        return model.logits(params, tokens)[:, 1:]

    fn = model.logits if scores_first_token else after_first_token
    batches = batches_of(model, windows)
    return compress.compressing(fn, model.params, batches, budget, "kl", choices, workdir, on_start)


def batches_of(model: Model, windows: np.ndarray) -> list[tuple[np.ndarray]]:
    """Larger batches multiply faster, but their logits take more memory."""
    tokens = min(_MOST_TOKENS_IN_BATCH, _MOST_LOGITS_IN_BATCH // model.vocabulary)
    rows = max(1, tokens // windows.shape[1])
    return [(windows[i : i + rows],) for i in range(0, len(windows), rows)]


class Estimate(NamedTuple):
    seconds: float
    memory_bytes: int
    disk_bytes: int


def estimate(model: Model, tokens: int) -> Estimate:
    """From the model's shapes and this device's speed. The factors are fitted to runs on a CPU."""
    architecture = model.architecture
    shapes = {name: w.shape for name, w in model.params.items() if w.ndim > 1}
    experts = max(
        (s[0] for name, s in shapes.items() if name.endswith("mlp.gate.weight")), default=1
    )
    operations = weights = 0.0
    for name, (*stack, channels, depth) in shapes.items():
        count, rows = np.prod(stack), tokens
        if ".experts." in name:
            rows = tokens * architecture.experts_per_token // experts
        if name in (architecture.embedding, architecture.head):
            is_head = name == architecture.head or architecture.head not in shapes
            passes = 5 * is_head
        else:
            passes = 14
        of_inputs = rows * depth**2 + depth**3
        operations += count * (
            passes * rows * channels * depth + of_inputs + 4 * channels * depth**2
        )
        weights += count * channels * depth
    seconds = 90 + (operations + 20_000 * weights) / _operations_a_second()
    largest = max(shape[-2] * shape[-1] for shape in shapes.values())
    deepest = max(shape[-1] for shape in shapes.values())
    memory = 1.5e9 + max(13 * largest, 24 * deepest**2)
    width = (shapes.get(architecture.embedding) or shapes[architecture.head])[1]
    disk = 1.5 * weights + tokens * (8 * width * len(architecture.layers) + 2 * model.vocabulary)
    return Estimate(seconds, int(memory), int(disk))


def _operations_a_second() -> float:
    a, multiply, seconds = jnp.ones((_TIMED_SIZE, _TIMED_SIZE), jnp.float32), jax.jit(dot), []
    for _ in range(8):
        start = time.perf_counter()
        multiply(a, a).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * _TIMED_SIZE**3 / float(np.median(seconds))
