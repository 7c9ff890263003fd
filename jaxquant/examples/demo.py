"""Quantizes a language model, and compares its text, size, speed and accuracy with the original."""

import argparse
import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub.errors import HFValidationError
from tokenizers import Tokenizer

import jaxquant as jq
from jaxquant.examples import checkpoint, llama, measure

_FORMAT = "int4"
_WINDOW = 512
_TIMING_ROUNDS = 3

# Scored when the user gives no text.
_SAMPLE_TEXT = """\
A river rarely runs straight for long. Water moves fastest along the outside of a bend, where it \
wears the bank away, and slowest along the inside, where it drops the sand and gravel that it has \
carried down from the hills. Year after year each bend grows wider, until the river wanders across \
its valley in great loops. During a flood the current may cut through the narrow neck of one of \
these loops and take the shorter path. The abandoned channel then becomes a curved lake, which \
slowly fills with reeds and mud. Farmers have always valued such land, because the soil is deep \
and easy to plough, but they have also learned to build their houses on higher ground. In the \
nineteenth century engineers straightened many rivers so that boats could carry coal and grain \
more quickly between towns. The work had a cost that few had expected. Floods that once spread \
over empty meadows now rushed downstream to the cities, and fish lost the quiet pools in which \
they had laid their eggs. Today some of those rivers are being given their bends back."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        fmt = jq.Format(
            options.format or _FORMAT,
            group_size=options.group_size,
            offset=options.offset,
            double_quant=options.double_quant,
        )
        text = _read(options.text) if options.text else _SAMPLE_TEXT
        folder = checkpoint.locate(options.model)
        config, params = checkpoint.load(folder)
        loaded = _quantized_weights(params["layers"])
        if loaded and any(
            (options.format, options.group_size, options.offset, options.double_quant)
        ):
            raise ValueError(
                f"{options.model} is quantized already; leave out --format, --group-size, --offset "
                "and --double-quant."
            )
        tokenizer = _load_tokenizer(folder / "tokenizer.json")
        prompt = tokenizer.encode(options.prompt).ids
        if not prompt:
            raise ValueError("--prompt is empty; give at least one word.")
        windows = _windows(tokenizer.encode(text).ids, options.windows, options.text)
    except (OSError, ValueError, HFValidationError) as error:
        sys.exit(f"error: {error}")

    if loaded:
        fmt, qparams, params = loaded[0].format, params, jq.dequantize(params)
        print(f"Loaded {options.model} as {fmt}.")
        print("It holds no original weights, so float32 below is the same model, dequantized.")
    else:
        start = time.perf_counter()
        apply = functools.partial(llama.logits, config=config)
        qparams = jq.quantize_params(apply, params, np.array([prompt]), format=fmt)
        print(f"Quantized {options.model} to {fmt} in {time.perf_counter() - start:.1f} s.")
    if options.report:
        print(jq.report(params, qparams))
    compute = None if options.compute == "float" else options.compute
    weight = loaded[0] if loaded else qparams["layers"][0]["mlp"]["up"]
    print("Kernel:", jq.explain(np.zeros(weight.shape[0], np.float32), weight, compute=compute))

    element = str(fmt.element)
    models = {
        "float32": measure.Model(config, params),
        element: measure.Model(config, qparams, functools.partial(jq.quantized, compute=compute)),
    }
    decoders = []
    for name, model in models.items():
        print(f"\n[{name}] {options.prompt}", end="", flush=True)
        decoders.append(measure.decoder(model, prompt, options.tokens))
        whole = tokenizer.decode([*prompt, *decoders[-1]().tolist()])
        print(whole.removeprefix(tokenizer.decode(prompt)))

    print("\nMeasuring speed and accuracy...\n", flush=True)
    speeds = [options.tokens / s for s in measure.median_seconds(decoders, _TIMING_ROUNDS)]
    sizes = [sum(a.nbytes for a in jax.tree.leaves(m.params)) / 1e6 for m in models.values()]
    accuracy = measure.compare(models["float32"], models[element], windows)
    _print_table(element, sizes, speeds, accuracy)
    print(f"\nAccuracy is over {windows.size} tokens of {options.text or 'a built-in paragraph'}.")


def _parser() -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if not text.isdecimal() or not int(text):
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
        return int(text)

    parser = argparse.ArgumentParser(prog="python -m jaxquant.examples.demo", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M",
        help="a hub name or a folder, in floats or 4-bit bitsandbytes (%(default)s)",
    )
    add("--format", help=f"an element, such as nf4, int8 or mxfp4 ({_FORMAT})")
    add(
        "--group-size",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="a number, channel or tensor (the format's default)",
    )
    add("--offset", choices=["int", "float"], help="a zero point or a float offset for each group")
    add("--double-quant", action="store_true", help="store each scale in one byte")
    add("--compute", choices=["int8", "float"], default="int8", help="arithmetic (%(default)s)")
    add("--prompt", default="The best way to learn a new language is", help="the text to continue")
    add("--tokens", type=positive, default=64, help="how many to generate (%(default)s)")
    add("--text", type=Path, help="a UTF-8 file on which to measure perplexity")
    add("--windows", type=positive, default=4, help=f"of {_WINDOW} tokens, to score (%(default)s)")
    add("--report", action="store_true", help="print what was done to each leaf")
    return parser


def _quantized_weights(tree: Any) -> list[jq.QArray]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda a: isinstance(a, jq.QArray))
    return [leaf for leaf in leaves if isinstance(leaf, jq.QArray)]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _load_tokenizer(path: Path) -> Any:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"{path} cannot be read as a tokenizer: {error}") from None
    # Version 1 has a compile step. Environments with transformers still have an earlier one.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _windows(tokens: Sequence[int], most: int, source: Path | None) -> np.ndarray:
    """The first whole windows of the text, or all of a text that is shorter than one."""
    if len(tokens) < 2:
        raise ValueError(f"{source} is too short: perplexity needs at least two tokens.")
    length = min(len(tokens), _WINDOW)
    count = min(most, len(tokens) // length)
    return np.array(tokens[: count * length]).reshape(count, length)


def _print_table(name: str, sizes: list[float], speeds: list[float], a: measure.Accuracy) -> None:
    change = a.perplexity / a.reference_perplexity - 1
    rows = [
        ("", "float32", name, ""),
        ("Weights, MB", *(f"{s:.1f}" for s in sizes), f"{sizes[0] / sizes[1]:.1f}x smaller"),
        ("Tokens a second", *(f"{s:.1f}" for s in speeds), f"{speeds[1] / speeds[0]:.1f}x as fast"),
        ("Perplexity", f"{a.reference_perplexity:.2f}", f"{a.perplexity:.2f}", f"{change:+.1%}"),
        ("KL divergence", "", f"{a.divergence:.3f}", ""),
        ("Same top token", "", f"{a.agreement:.1%}", ""),
    ]
    for row in rows:
        print("{:16}{:>10}{:>10}   {}".format(*row).rstrip())


if __name__ == "__main__":
    main()
