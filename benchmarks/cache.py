"""The speed and the memory of a quantized KV cache, in SmolLM2-135M."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.language import PROMPT, decoding, load_float32, nbytes
from jaxquant.kernels.tuning import median_seconds
from jaxquant.llm import decoder
from jaxquant.llm.generation import CacheFormats, Generator, cache_formats, empty_cache

SHORT, LONG, TOKENS, ROUNDS = 128, 8192, 16, 5
CACHES = {"float32": None} | {name: cache_formats(name) for name in ("int8", "int8,int4")}
LAYERS, KV_HEADS, GROUP, HEAD = 30, 3, 3, 64


def filled(cache: Any) -> Any:
    """With random rows, so that every page of it is real memory."""

    def fill(a: Any) -> Any:
        values = jax.random.normal(jax.random.key(0), a.shape)
        return jq.quantize(values, a.format, axis=a.axis) if isinstance(a, jq.QArray) else values

    return jax.tree.map(fill, cache, is_leaf=lambda a: isinstance(a, jq.QArray))


def memory(model: jq.llm.Model, qparams: Any, formats: CacheFormats | None) -> tuple[int, int]:
    """The bytes of a long cache, and of the temporaries of a step that decodes one token."""
    cache = empty_cache(model.architecture, 1, LONG, formats)
    step = functools.partial(decoder.step, model.architecture)
    step = jq.quantized(step, compute="int8", state_argnums=2 if formats else ())
    compiled = jax.jit(step, donate_argnums=2).lower(qparams, PROMPT[:, :1], cache, 0).compile()
    return nbytes(cache), compiled.memory_analysis().temp_size_in_bytes


def whole_model() -> None:
    model, runs = load_float32(), {}
    qparams = jq.quantize_params(model.logits, model.params, PROMPT, format="int4")
    for name, formats in CACHES.items():
        for length in (SHORT, LONG):
            generator = Generator(
                model.architecture, qparams, capacity=length, compute="int8", cache_formats=formats
            )
            runs[name, length] = decoding(generator, np.arange(length - TOKENS)[None], TOKENS)
    seconds = dict(zip(runs, median_seconds(list(runs.values()), ROUNDS), strict=True))

    def speed(time: float, length: int) -> str:
        return f"{seconds['float32', length] / time:.2f}x"

    print(f"| Cache | Size | Temporaries | Decoding at {SHORT} tokens | At {LONG} |")
    print("| --- " * 5 + "|")
    for name, formats in CACHES.items():
        sizes = (f"{n / 1e6:.1f} MB" for n in memory(model, qparams, formats))
        speeds = (
            speed(seconds[name, n], n) if formats else f"{seconds[name, n] / TOKENS * 1e3:.1f} ms"
            for n in (SHORT, LONG)
        )
        print("|", " | ".join([name, *sizes, *speeds]), "|")


def attention() -> None:
    """Over a cache for each layer, so that they come from memory."""

    def attend(axes: tuple[str, str], q: jax.Array, cache: Any) -> jax.Array:
        for keys, values in cache:
            weights = jax.nn.softmax(jnp.einsum(f"hgd,{axes[0]}->hgt", q, keys) / 8)
            q += jnp.einsum(f"hgt,{axes[1]}->hgd", weights, values)
        return q

    orders = {"Heads first": ("hdt", "htd"), "Time first": ("thd", "thd")}
    sizes, q = {"h": KV_HEADS, "t": LONG, "d": HEAD}, jnp.ones((KV_HEADS, GROUP, HEAD))
    runs = []
    for axes in orders.values():
        for formats in CACHES.values():
            pair = [jnp.zeros([sizes[axis] for axis in own]) for own in axes]
            for i, fmt in enumerate(formats or ()):
                pair[i] = jq.zeros_like(pair[i], fmt, axis=axes[i].index("d"))
            fn = jax.jit(jq.quantized(functools.partial(attend, axes)))
            runs.append(functools.partial(fn, q, filled([pair] * LAYERS)))
    seconds = iter(median_seconds(runs, 2 * ROUNDS))

    print(f"| Attention over {LONG} tokens |", " | ".join(CACHES), "|")
    print("| --- " * (1 + len(CACHES)) + "|")
    for name in orders:
        first, *others = (next(seconds) for _ in CACHES)
        ratios = (f"{first / time:.1f}x" for time in others)
        print(f"| {name} | {first / LAYERS * 1e3:.1f} ms |", " | ".join(ratios), "|")


def main() -> None:
    attention()
    print()
    whole_model()
