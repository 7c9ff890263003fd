"""Quantizes a language model, and compares its text, size, speed and accuracy with the original.

It uses `compress`, unless an option chooses the format or the method.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub.errors import HFValidationError

import jaxquant as jq
from jaxquant.calibration.comparison import Comparison
from jaxquant.calibration.compress import Budget
from jaxquant.cli import flags, threads, user_cache
from jaxquant.formats.format import element_of
from jaxquant.llm import calibration, calibration_text, decoder, generation, text

Params = dict[str, Any]

_FORMAT = "int4"
_BITS = 4.25  # More would buy short groups and odd widths, which decode more slowly.
_TIMING_ROUNDS = 3
_CALIBRATION_WINDOWS = 16
_QUANTIZING_OPTIONS = ("format", "group_size", "offset", "double_quant", "method", "calibration")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    threads.let_idle_threads_sleep()
    try:
        _run(options)
    except (OSError, ValueError, HFValidationError) as error:
        sys.exit(f"error: {error}")


def _run(options: argparse.Namespace) -> None:
    # Quantizing can take minutes, so the options are checked before it.
    fmt = flags.chosen_format(options.format or _FORMAT, options)
    cache_formats = generation.cache_formats(options.cache) if options.cache else None
    stored = jq.llm.load(options.model)
    _check_prompt(stored, options)
    windows = _windows(stored, options.text or text.SAMPLE)[: options.windows]

    # With no end tokens, both models write as many tokens as they are timed on.
    model = dataclasses.replace(stored, params=_in_float32(stored.params), end_tokens=frozenset())
    name, qparams = _quantized(options, fmt, model, stored.params)
    if options.report:
        print(jq.report(model.params, qparams))
    compute = None if options.compute == "float" else options.compute
    print("Kernel:", _kernel(_quantized_weights(qparams)[-1], compute))

    greedy = functools.partial(model.generate, options.prompt, temperature=0)
    writers = {
        "float32": greedy,
        name: functools.partial(greedy, qparams, compute=compute, cache=options.cache),
    }
    for title, write in writers.items():
        print(f"\n[{title}] {options.prompt}", end="", flush=True)
        for piece in write(max_tokens=options.tokens):
            print(piece, end="", flush=True)
        print()

    print("\nMeasuring speed and accuracy...\n", flush=True)
    sizes = [sum(a.nbytes for a in jax.tree.leaves(p)) / 1e6 for p in (model.params, qparams)]
    speeds = _tokens_a_second(list(writers.values()), options.tokens)
    _print_table(name, sizes, speeds, _compare(model, qparams, windows, compute, cache_formats))
    print(f"\nAccuracy is over {windows.size} tokens of {options.text or 'a built-in paragraph'}.")


def _check_prompt(model: jq.llm.Model, options: argparse.Namespace) -> None:
    if not (length := len(model.tokenizer.encode(options.prompt).ids)):
        raise ValueError("--prompt is empty; give at least one word.")
    if (context := model.architecture.context) and length + options.tokens >= context:
        raise ValueError(
            f"--prompt has {length} tokens and --tokens adds {options.tokens}. Together they must "
            f"be fewer than the model's context of {context}."
        )


def _windows(model: jq.llm.Model, source: Path | str) -> np.ndarray:
    length = min(text.WINDOW, model.architecture.context or text.WINDOW)
    start = text.start_tokens(model.tokenizer)
    return text.with_start(text.windows(model.tokenizer, source, length - len(start)), start)


def _in_float32(params: Params) -> Params:
    """The baseline. It is cast and placed here, so that no timed call does either."""
    return {name: jnp.asarray(jq.dequantize(w), jnp.float32) for name, w in params.items()}


def _quantized_weights(params: Params) -> list[jq.QArray]:
    """In the order of their names, which puts the layers' after the embedding and the head."""
    return [params[name] for name in sorted(params) if isinstance(params[name], jq.QArray)]


def _quantized(
    options: argparse.Namespace, fmt: jq.Format, model: jq.llm.Model, stored: Params
) -> tuple[str, Params]:
    """The quantized parameters that the options ask for, and a name for them."""
    given = [name for name in _QUANTIZING_OPTIONS if getattr(options, name)]
    if weights := _quantized_weights(stored):
        if given:
            flag = given[0].replace("_", "-")
            raise ValueError(f"{options.model} is quantized already; leave out --{flag}.")
        print(f"Loaded {options.model} as {weights[-1].format}.")
        print("It holds no original weights, so float32 below is the same model, dequantized.")
        return "quantized", stored
    if given:
        return str(fmt.element), _quantize(options, fmt, model)
    return "compressed", _compress(options.model, model)


def _quantize(options: argparse.Namespace, fmt: jq.Format, model: jq.llm.Model) -> Params:
    batches = None
    if options.calibration:
        windows = text.spread(_windows(model, options.calibration), _CALIBRATION_WINDOWS)
        batches = [(window[None],) for window in windows]
    elif options.method == "gptq":
        raise ValueError("--method gptq needs --calibration FILE.")
    start, tokens = time.perf_counter(), np.zeros((1, 2), int)
    method: Any = options.method or "absmax"
    qparams = jq.quantize_params(
        model.logits, model.params, tokens, format=fmt, method=method, calibration=batches
    )
    print(f"Quantized {options.model} to {fmt} in {time.perf_counter() - start:.1f} s.")
    return qparams


def _compress(name: str, model: jq.llm.Model) -> Params:
    """The result stays in the workdir, which reuses it only for the same model, text and code."""
    workdir, start = user_cache.calibration_folder(), time.perf_counter()
    print(
        f"Compressing {name}. This takes some minutes, once, and the result is kept in {workdir}. "
        "--format int4 is quick, and far less accurate.",
        flush=True,
    )
    windows = calibration_text.choose(model).calibration
    with calibration.compressing(model, windows, Budget(bits=_BITS), workdir) as calibrated:
        qparams = calibrated.params()
    print(f"Compressed in {time.perf_counter() - start:.0f} s.")
    return qparams


def _kernel(weight: jq.QArray, compute: Any) -> str:
    is_fp8 = element_of(weight.format).float8 is not None  # A model runs these in float compute.
    row = np.zeros(weight.shape[-1], np.float32)
    return jq.explain(weight, row, compute=None if is_fp8 else compute)


def _tokens_a_second(writers: list[Callable[..., Iterator[str]]], count: int) -> list[float]:
    """The writers take turns, so that a drift in the machine's speed affects them alike."""

    def speed(write: Callable[..., Iterator[str]]) -> float:
        pieces = write(max_tokens=1 + count)
        next(pieces, None)  # Reads the prompt.
        start = time.perf_counter()
        list(pieces)
        return count / (time.perf_counter() - start)

    rounds = [[speed(write) for write in writers] for _ in range(_TIMING_ROUNDS)]
    return [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]


def _compare(
    model: jq.llm.Model,
    qparams: Params,
    windows: np.ndarray,
    compute: Any,
    cache_formats: generation.CacheFormats | None,
) -> Comparison:
    compare = functools.partial(jq.compare, distance="kl", compute=compute, next_token=True)
    if cache_formats is None:
        return compare(model.logits, model.params, qparams, [(w[None],) for w in windows])
    # `model.logits` takes no cache, and a quantized one must count in the accuracy.
    logits = functools.partial(decoder.logits, model.architecture)
    cache = generation.empty_cache(model.architecture, 1, windows.shape[1], cache_formats)
    batches = [(w[None], cache) for w in windows]
    return compare(logits, model.params, qparams, batches, state_argnums=2)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxquant.examples.demo", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M",
        help="a hub name, a folder or a GGUF file, in floats or quantized (%(default)s)",
    )
    add("--format", help=f"an element, such as nf4, int8 or mxfp4 ({_FORMAT})")
    flags.add_format_options(add)
    add("--method", choices=["absmax", "search", "gptq"], help="how to round (absmax)")
    add("--calibration", type=Path, help="a UTF-8 file, which gptq needs and search can use")
    flags.add_running_options(add)
    add("--prompt", default="The best way to learn a new language is", help="the text to continue")
    add(
        "--tokens",
        type=flags.positive_integer,
        default=64,
        help="how many to generate (%(default)s)",
    )
    add("--text", type=Path, help="a UTF-8 file on which to measure perplexity")
    add(
        "--windows",
        type=flags.positive_integer,
        default=4,
        help=f"of {text.WINDOW} tokens, to score (%(default)s)",
    )
    add("--report", action="store_true", help="print what was done to each leaf")
    return parser


def _print_table(name: str, sizes: list[float], speeds: list[float], result: Comparison) -> None:
    before, after = result.float_perplexity, result.perplexity
    assert before is not None and after is not None  # It is a language model.
    rows = [
        ("", "float32", name, ""),
        ("Weights, MB", *(f"{s:.1f}" for s in sizes), f"{sizes[0] / sizes[1]:.1f}x smaller"),
        ("Tokens a second", *(f"{s:.1f}" for s in speeds), f"{speeds[1] / speeds[0]:.1f}x as fast"),
        ("Perplexity", f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.1%}"),
        ("KL divergence", "", f"{result.distance:.3f}", ""),
        ("Same top token", "", f"{result.agreement:.1%}", ""),
    ]
    for row in rows:
        print("{:16}{:>10}{:>11}   {}".format(*row).rstrip())


if __name__ == "__main__":
    main()
