"""Trains the small Llama with 8-bit products, and fine-tunes it for int4 with int8 compute."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxquant as jq
from benchmarks import training
from benchmarks.low_precision import WRAPPERS
from jaxquant.examples.byte_model import batches, initial_params, loss

SEEDS, QAT_STEPS, QAT_RATE = 3, 200, 1e-4
TRAINED = ("float32", "int8", "FP8, simulated")


def main(text: pathlib.Path) -> None:
    known, unseen = training.split(text)
    held_out = batches(unseen, training.HELD_OUT_BATCHES, np.random.default_rng(0))

    def score(params: Any, loss: Callable[..., Any] = loss) -> float:
        return float(jax.lax.map(functools.partial(loss, params), held_out).mean())

    tx, _ = training.contenders(training.RATE)["optax, float32"]
    steps = {name: training.jitted_step(tx, WRAPPERS[name](loss)) for name in TRAINED}
    print("| Seed | float32: held-out loss | int8, over that | FP8 |\n" + "| --- " * 4 + "|")
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        start, data = initial_params(rng), batches(known, training.STEPS, rng)
        models = [training.train(step, tx, start, data)[0] for step in steps.values()]
        base, *others = map(score, models)
        print(f"| {seed} | {base:.4f} |", *(f"{a / base - 1:+.2%} |" for a in others), flush=True)

    params, data = models[0], batches(known, QAT_STEPS, rng)
    quantize = functools.partial(jq.quantize_params, loss, format="int4")
    like, fast = quantize(params, data[0]), jq.quantized(loss, compute="int8")
    aware = jq.low_precision(lambda p, x: loss(jq.fake_quantize(p, like=like), x), backward=None)
    tx = optax.adamw(optax.linear_schedule(QAT_RATE, 0, QAT_STEPS))
    # Further steps also lower the float loss, so the baseline takes the same ones.
    plain, tuned = (
        training.train(training.jitted_step(tx, fn), tx, params, data)[0] for fn in (loss, aware)
    )
    base, before, after = score(plain), *(score(quantize(p, data[0]), fast) for p in (plain, tuned))
    print(
        f"\n{QAT_STEPS} steps on, the loss is {base:.4f} in floats and {before:.4f} in int4."
        f"\nWith QAT it is {after:.4f}, which wins back {(before - after) / (before - base):.0%}."
    )
