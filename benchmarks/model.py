"""SmolLM2-135M through `quantized`, beside the same model in float32."""

import functools
import time

import jax
import numpy as np

import jaxquant as jq
from jaxquant.examples import checkpoint, llama, measure

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = list(range(100, 108))
TOKENS = 64
ROUNDS = 7

VARIANTS = {
    "int4, int8 compute": (jq.Format("int4"), "int8"),
    "int4, float compute": (jq.Format("int4"), None),
    "double-quantized NF4, int8 compute": (jq.Format("nf4", double_quant=True), "int8"),
    "int8, int8 compute": (jq.Format("int8"), "int8"),
}


def main() -> None:
    config, params = checkpoint.load(checkpoint.locate(MODEL))
    apply = functools.partial(llama.logits, config=config)
    models, quantizing = {"float32": measure.Model(config, params)}, [""]
    for name, (fmt, compute) in VARIANTS.items():
        jax.clear_caches()  # Compilation is part of what a user waits for.
        start = time.perf_counter()
        qparams = jq.quantize_params(apply, params, np.array([PROMPT]), format=fmt)
        quantizing.append(f"{time.perf_counter() - start:.1f} s")
        wrap = functools.partial(jq.quantized, compute=compute)
        models[name] = measure.Model(config, qparams, wrap)
    decoders = [measure.decoder(model, PROMPT, TOKENS) for model in models.values()]
    for decode in decoders:
        decode()
    times = measure.median_seconds(decoders, ROUNDS)

    print(f"| {MODEL} | Weights | Tokens a second | Speed | `quantize_params` |")
    print("| --- " * 5 + "|")
    for (name, model), seconds, setup in zip(models.items(), times, quantizing, strict=True):
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params)) / 1e6
        speed = f"{TOKENS / seconds:.0f} | {times[0] / seconds:.2f}x"
        print(f"| {name} | {size:.1f} MB | {speed} | {setup} |")
