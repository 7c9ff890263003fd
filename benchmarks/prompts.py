"""Reading long prompts, beside llama.cpp and float32. Each gives only the last token's logits."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks import llama_cpp
from benchmarks.language import LARGE_MODEL, PROMPT, decoding, load_float32
from benchmarks.model import reading
from jaxquant.kernels.tuning import median_seconds
from jaxquant.llm import decoder
from jaxquant.llm.generation import Generator

LENGTHS, TOKENS, ROUNDS = (512, 2048), 32, 3


def beside_llama_cpp(runs: list[Callable[[], Any]], gguf: Any, *options: object) -> list[float]:
    """Their seconds, and then llama.cpp's, with its flash attention or without, as is faster."""
    peer: list[list[float]] = []
    own = median_seconds(
        [*runs, lambda: peer.append(llama_cpp.seconds(gguf, "-fa", "0,1", *options))], ROUNDS
    )
    return [*own[:-1], min(map(statistics.median, zip(*peer[1:], strict=True)))]


def temporaries(model: jq.llm.Model, params: Any, length: int) -> float:
    """In megabytes, with a donated cache."""
    step = functools.partial(decoder.step, model.architecture)
    step = step if params is model.params else jq.quantized(step, compute="int8")
    cache = jax.eval_shape(lambda: decoder.empty_cache(model.architecture, 1, length))
    lowered = jax.jit(step, donate_argnums=2).lower(params, np.zeros((1, length), int), cache, 0)
    return lowered.compile().memory_analysis().temp_size_in_bytes / 1e6


def small_model() -> None:
    model = load_float32()
    qparams = jq.quantize_params(model.logits, model.params, PROMPT, format="int4")
    gguf = llama_cpp.write_q4_0(model)
    print("| Tokens | float32 | llama.cpp, Q4_0 | int8 compute | Over llama.cpp | Float compute |")
    print("| --- " * 6 + "|")
    for length in LENGTHS:
        kinds = (model.params, None), (qparams, "int8"), (qparams, None)
        runs = [reading(model, params, compute, length) for params, compute in kinds]
        base, ours, in_floats, peer = beside_llama_cpp(runs, gguf, "-p", length, "-n", 0)
        ratios = (f"{r:.2f}x" for r in (base / peer, base / ours, peer / ours, base / in_floats))
        print(f"| {length} | {length / base:.0f} tokens/s |", " | ".join(ratios), "|", flush=True)
    print("\n| Tokens | Temporaries in float32 | In int4 |\n" + "| --- " * 3 + "|")
    for length in (2048, 8192):
        sizes = (f"{temporaries(model, own, length):.0f} MB" for own in (model.params, qparams))
        print(f"| {length} |", " | ".join(sizes), "|", flush=True)


def large_model() -> None:
    model = jq.llm.load(LARGE_MODEL)
    qparams = jq.quantize_params(model.logits, model.params, PROMPT, format="int4")
    gguf = llama_cpp.write_q4_0(model)
    generator = Generator(
        model.architecture, qparams, capacity=PROMPT.size + TOKENS, compute="int8"
    )
    works = {
        "Decoding": (decoding(generator, PROMPT, TOKENS), 0, TOKENS),
        "A prompt of 512": (reading(model, qparams, "int8", 512), 512, 0),
    }
    print("| SmolLM2-1.7B-Instruct | llama.cpp, Q4_0 | int4, int8 compute |\n" + "| --- " * 3 + "|")
    for name, (run, prompt, tokens) in works.items():
        ours, peer = beside_llama_cpp([run], gguf, "-p", prompt, "-n", tokens)
        print(
            f"| {name} | {(prompt + tokens) / peer:.0f} tokens/s | {peer / ours:.2f}x |", flush=True
        )


def main() -> None:
    small_model()
    print()
    large_model()
