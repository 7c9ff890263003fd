"""The trellis elements beside int4: their error on normal values, and the native kernel's speed."""

import math
import time
from unittest import mock

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks.formats import MANY_ROWS, runner
from benchmarks.matmul import ROTATED_BYTES, SIZE
from jaxquant.kernels.tuning import median_seconds
from jaxquant.native import library

ELEMENTS = [f"trellis{bits}" for bits in range(2, 6)]


def speeds(x: jax.Array, weights: dict[str, jq.QArray], instructions: str) -> None:
    jax.clear_caches()  # A program keeps the instructions that it was lowered with.
    runs = {}
    for name, q in weights.items():
        count = math.ceil(ROTATED_BYTES / weights["trellis2"].nbytes)
        copies = [jax.tree.map(jnp.copy, q) for _ in range(count)]
        for compute in ("int8", None):
            runs[name, 1, compute] = runner(x[:1], copies, compute)
            runs[name, MANY_ROWS, compute] = runner(x[:MANY_ROWS], [q], compute)
    with mock.patch.object(library, "instructions", lambda: instructions):
        seconds = dict(zip(runs, median_seconds(list(runs.values()), 11), strict=True))
    print(
        f"\n| {instructions} | One row | {MANY_ROWS} rows | In float compute: one | {MANY_ROWS} |"
    )
    print("| --- " * 5 + "|")
    kinds = [key[1:] for key in runs if key[0] == "int4"]
    for name in ELEMENTS:
        ratios = (seconds["int4", *kind] / seconds[name, *kind] for kind in kinds)
        print(f"| {name} |", *(f"{ratio:.2f}x |" for ratio in ratios))


def main() -> None:
    w = jax.random.normal(jax.random.key(0), (SIZE, SIZE))
    weights = {"int4": jq.quantize(w, "int4")}
    print("| Element | Bits a weight | Squared error | Weights quantized a second |")
    print("| --- " * 4 + "|")
    for name in ELEMENTS:
        start = time.perf_counter()
        q = weights[name] = jax.block_until_ready(jq.quantize(w, name))
        rate = w.size / (time.perf_counter() - start)
        error = jnp.square(jq.dequantize(q) - w).mean()
        print(f"| {name} | {q.bits_per_weight:.2f} | {error:.3g} | {rate / 1e6:.1f} million |")
    best = library.instructions() or ""
    for instructions in dict.fromkeys([best, best if best == "NEON" else "AVX2"]):
        speeds(w, weights, instructions)
