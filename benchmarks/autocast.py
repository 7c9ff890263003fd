"""Trains three models under `autocast` and in float32: their loss, memory and speed."""

import time
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

import jaxquant as jq
from benchmarks import autocast_models
from benchmarks.autocast_models import Case, Loss
from jaxquant.compat import open_jaxpr
from jaxquant.transform.jaxprs import variables

DTYPES = ("bfloat16", "float16")


def saved_bytes(loss: Loss, case: Case) -> int:
    """What the backward pass keeps, beyond the arguments."""
    model, *others = case.start()
    trained, fixed = eqx.partition(model, eqx.is_inexact_array)

    def residuals(trained: Any, fixed: Any, *args: Any) -> list[jax.Array]:
        def value(trained: Any) -> jax.Array:
            return jax.tree.leaves(loss(eqx.combine(trained, fixed), *args))[0]

        return jax.tree.leaves(jax.vjp(value, trained)[1])

    jaxpr, _ = open_jaxpr(
        eqx.filter_make_jaxpr(residuals)(trained, fixed, *others, case.batches[0])[0]
    )
    kept = [var.aval for var in variables(jaxpr.outvars) if var not in jaxpr.invars]
    return sum(aval.size * aval.dtype.itemsize for aval in kept)


def print_rows(name: str, case: Case) -> None:
    """The dtypes take turns on each batch. The loss is the mean over the last quarter of them."""
    losses = [case.loss, *(jq.autocast(case.loss, dtype) for dtype in DTYPES)]
    steps, values, seconds = list(map(case.stepper, losses)), [], []
    for batch in case.batches:
        for step in steps:
            start = time.perf_counter()
            values.append(float(step(batch)))
            seconds.append(time.perf_counter() - start)
    final = np.reshape(values, (-1, len(steps)))[-len(case.batches) // 4 :].mean(0)
    times = np.median(np.reshape(seconds, (-1, len(steps))), axis=0)
    saved = [saved_bytes(loss, case) for loss in losses]
    print(
        f"| {name} | float32 | {final[0]:.4f} | {saved[0] / 1e6:.0f} MB | {times[0] * 1e3:.0f} ms |"
    )
    for i, dtype in enumerate(DTYPES, 1):
        figures = f"{final[i] / final[0] - 1:+.2%} | {saved[i] / saved[0]:.2f}"
        print(f"| | {dtype} | {figures} | {times[0] / times[i]:.2f}x |", flush=True)


def main(prose: Path) -> None:
    print("| Model | Products | Loss | Saved for the backward pass | Speed of a step |")
    print("| --- " * 5 + "|")
    print_rows("Flax NNX transformer", autocast_models.nnx_transformer(prose))
    print_rows("Equinox ResNet", autocast_models.equinox_resnet())
    print_rows("SmolLM2-135M", autocast_models.smollm2(prose))
