"""SmolLM2-135M with quantized weights, beside the same model in float32."""

import functools
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks import llama_cpp
from benchmarks.language import PROMPT, decoding, load_float32, nbytes
from jaxquant.kernels.tuning import median_seconds
from jaxquant.llm import decoder
from jaxquant.llm.generation import Generator

TOKENS, LONG_PROMPT, ROUNDS = 64, 512, 7

VARIANTS = {
    "int4, int8 compute": (jq.Format("int4"), "int8"),
    "int4, float compute": (jq.Format("int4"), None),
    "double-quantized NF4, int8 compute": (jq.Format("nf4", double_quant=True), "int8"),
    "int8 per channel, int8 compute": (jq.Format("int8", group_size="channel"), "int8"),
}


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    jax.clear_caches()  # Compilation is part of what a user waits for.
    start = time.perf_counter()
    return fn(), time.perf_counter() - start


def reading(model: jq.llm.Model, params: Any, compute: Any, length: int) -> Callable[[], Any]:
    """Reads a long prompt in one call. `Generator`'s short pieces would slow the float32 model."""
    step = functools.partial(decoder.step, model.architecture)
    if params is not model.params:
        step = jq.quantized(step, compute=compute)
    cache = decoder.empty_cache(model.architecture, 1, length)
    return functools.partial(jax.jit(step), params, np.arange(length)[None], cache, 0)


def main(gguf: pathlib.Path | None) -> None:
    model = load_float32()
    contenders: dict[str, Any] = {"float32": (model.params, None)}
    quantizing = [""]
    for name, (fmt, compute) in VARIANTS.items():
        qparams, seconds = timed(
            functools.partial(jq.quantize_params, model.logits, model.params, PROMPT, format=fmt)
        )
        contenders[name] = qparams, compute
        quantizing.append(f"{seconds:.1f} s")

    runs, compiling = [], []
    for params, compute in contenders.values():
        capacity = PROMPT.size + TOKENS
        generator = Generator(model.architecture, params, capacity=capacity, compute=compute)
        # The step that decodes is the only program that a prompt of one token needs.
        compiling.append(timed(decoding(generator, PROMPT[:, :1], 1))[1])
        runs += [reading(model, params, compute, LONG_PROMPT), decoding(generator, PROMPT, TOKENS)]
    gguf = gguf or llama_cpp.write_q4_0(model)
    peer: list[list[float]] = []
    runs.append(lambda: peer.append(llama_cpp.seconds(gguf, "-p", LONG_PROMPT, "-n", TOKENS)))
    times = median_seconds(runs, ROUNDS)[:-1]
    to_read, to_decode = times[::2], times[1::2]

    def speeds(read: float, decode: float) -> str:
        return f"{to_decode[0] / decode:.2f}x | {to_read[0] / read:.2f}x"

    print("| Weights and compute | Size | Decoding | Prompt | Compiling | `quantize_params` |")
    print("| --- " * 6 + "|")
    for i, (name, (params, _)) in enumerate(contenders.items()):
        figures = f"{speeds(to_read[i], to_decode[i])} | {compiling[i] / compiling[0]:.2f}x"
        if not i:
            rates = TOKENS / to_decode[0], LONG_PROMPT / to_read[0]
            figures = "{:.0f} tokens/s | {:.0f} tokens/s | {:.1f} s".format(*rates, compiling[0])
        print(f"| {name} | {nbytes(params) / 1e6:.1f} MB | {figures} | {quantizing[i]} |")
    medians = map(statistics.median, zip(*peer[1:], strict=True))
    print(f"| llama.cpp, Q4_0 | {gguf.stat().st_size / 1e6:.1f} MB | {speeds(*medians)} | | |")
