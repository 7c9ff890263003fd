"""Quantizes, inspects and runs model checkpoints, and tunes the kernels for them."""

import argparse
import collections
import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jaxquant as jq
from jaxquant.calibration.progress import progress_bar
from jaxquant.calibration.report import briefly, table
from jaxquant.examples import checkpoint, convert, flags, generate, measure, source, tune
from jaxquant.io.new_folder import is_model_weights
from jaxquant.kernels.winners import ROWS

_MODEL_HELP = "a folder, a safetensors or GGUF file, or a name on the Hugging Face hub"
_EXTRAS = ("huggingface_hub", "tokenizers")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        with contextlib.ExitStack() as files, warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _note(f"warning: {message}")
            options.command(options, files)
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would fail again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ImportError, OSError, ValueError) as error:
        if isinstance(error, ImportError) and error.name in _EXTRAS:
            sys.exit(f"error: this needs more packages: run `pip install {' '.join(_EXTRAS)}`.")
        sys.exit(f"error: {' '.join(str(error).split())}")


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _quantize(options: Any, files: contextlib.ExitStack) -> None:
    if options.bits:
        for name in ("group_size", "offset", "double_quant", "method", "embeddings"):
            if getattr(options, name):
                raise ValueError(
                    f"--bits chooses for itself; leave out --{name.replace('_', '-')}."
                )
    elif options.calibration:
        raise ValueError("--calibration is for --bits; --format uses no data.")
    path = source.locate(options.input)
    convert.check_output(path, options.output)
    model = source.open_model(path, files, needs_settings=bool(options.bits))
    if options.bits:
        _note("Calibrating. For a model of 135 million weights, two cores take five minutes.")
        verdict = convert.compress(model, options.output, options.bits, options.calibration)
    else:
        fmt = flags.chosen_format(options.format, options)
        method: Any = options.method or "absmax"
        # Eight bits lose little in any groups, so those that other programs take come first.
        may_regroup = options.format == "int8" and options.group_size is None
        verdict = convert.quantize(
            model, options.output, fmt, method, options.embeddings, may_regroup
        )
    before = sum(getattr(w, "nbytes", 0) for w in model.weights.values())
    written = options.output.glob("*.safetensors")
    after = sum(file.stat().st_size for file in written if is_model_weights(file.name))
    print(f"Wrote {options.output}: {after / 1e6:.1f} MB of weights, from {before / 1e6:.1f} MB.")
    print(verdict)


def _inspect(options: Any, files: contextlib.ExitStack) -> None:
    weights = source.open_weights(source.locate(options.path), files)
    arrays = {name: w for name, w in weights.items() if hasattr(w, "nbytes")}
    by_type = collections.defaultdict(list)

    def sizes(group: list[Any]) -> tuple[str, str, str]:
        count, size = sum(math.prod(w.shape) for w in group), sum(w.nbytes for w in group)
        return f"{count:,}", f"{size:,}", f"{8 * size / count:.2f}" if count else ""

    rows: list[tuple[str, ...]] = [("tensor", "shape", "values", "bytes", "bits", "stored as")]
    for name, w in arrays.items():
        stored = briefly(fmt) if (fmt := getattr(w, "format", None)) else str(w.dtype)
        by_type[stored].append(w)
        rows.append((name, "x".join(map(str, w.shape)), *sizes([w]), stored))
    rows.append(("",) * 6)
    rows += [(f"{len(group)} tensors", "", *sizes(group), kind) for kind, group in by_type.items()]
    rows.append(("total", "", *sizes(list(arrays.values())), ""))
    print(table(rows, right_aligned=range(2, 5)))


def _run(options: Any, files: contextlib.ExitStack) -> None:
    from jaxquant.examples import text  # It needs an extra that the other commands do not.

    cache_formats = measure.cache_formats(options.cache) if options.cache else None
    model = source.open_model(source.locate(options.model), files)
    tokenizer, end_tokens = text.load_tokenizer(model.path), model.end_tokens()
    if not (prompt := tokenizer.encode(options.prompt).ids):
        raise ValueError("--prompt is empty; give at least one word.")
    with progress_bar(
        desc="Loading", total=len(model.weights), unit=" tensors", disable=None
    ) as progress:
        config, params = checkpoint.assemble(model, progress.update)
    if max(prompt) >= (vocabulary := params["embedding"].shape[0]):
        raise ValueError(
            f"The tokenizer gives token {max(prompt)}, but the model has {vocabulary}."
        )
    is_quantized = any(getattr(w, "format", None) for w in model.weights.values())
    compute = options.compute if is_quantized and options.compute != "float" else None
    wrap = functools.partial(jq.quantized, compute=compute)
    tokens = generate.tokens(
        measure.Model(config, params, wrap, cache_formats),
        prompt,
        options.tokens,
        temperature=options.temperature,
        seed=options.seed,
        end_tokens=end_tokens,
    )
    print(options.prompt, end="", flush=True)
    for piece in generate.pieces(tokenizer, prompt, tokens):
        print(piece, end="", flush=True)
    print()


def _tune(options: Any, files: contextlib.ExitStack) -> None:
    fmt = flags.chosen_format(options.format, options)
    layers = [(fmt, *shape) for shape in tune.USUAL_SHAPES]
    if options.model:
        layers = tune.layers_of(source.open_weights(source.locate(options.model), files), fmt)
    if not tune.run(layers, options.rows, options.dtype, options.compute):
        raise ValueError("Some kernels failed. Please report the table and the lines after it.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxquant", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        subparser.set_defaults(command=run)
        return subparser

    quantize = command("quantize", _quantize, "write a smaller copy of a float model")
    add = quantize.add_argument
    add("input", help=_MODEL_HELP)
    add("output", type=Path, help="a new folder")
    how = quantize.add_mutually_exclusive_group(required=True).add_argument
    how("--format", help="round to an element such as int4, int8 or nf4, a tensor at a time")
    how(
        "--bits",
        type=flags.number(float, "a positive number", lambda bits: 0 < bits < math.inf),
        help="or calibrate a language model to this mean size, which is far more accurate",
    )
    add("--calibration", type=Path, help="a UTF-8 text for --bits (the model writes its own)")
    flags.add_format_options(add)
    add("--method", choices=["absmax", "search"], help="how to round (absmax)")
    add(
        "--embeddings", action="store_true", help="quantize the embeddings and the output layer too"
    )

    add = command("inspect", _inspect, "list a model's tensors and formats").add_argument
    add("path", help=_MODEL_HELP)

    add = command("run", _run, "continue a text with a language model").add_argument
    add("model", help=f"a Llama, Mistral, Qwen2 or Qwen3: {_MODEL_HELP}")
    add("--prompt", required=True, help="the text to continue")
    add(
        "--tokens",
        type=flags.positive_integer,
        default=128,
        help="the most to add (%(default)s)",
    )
    add(
        "--temperature",
        type=flags.number(float, "zero or a positive number", lambda t: 0 <= t < math.inf),
        default=0.7,
        help="0 always takes the likeliest token (%(default)s)",
    )
    add(
        "--seed",
        type=flags.number(int, "an integer from 0 to 2^31 - 1", lambda seed: 0 <= seed < 2**31),
        default=0,
        help="for sampling (%(default)s)",
    )
    flags.add_running_options(add)

    add = command("tune", _tune, "check and time the kernels on this device").add_argument
    add("model", nargs="?", help=f"whose shapes to use (some usual ones): {_MODEL_HELP}")
    add("--format", default="int4", help="for weights that are not quantized yet (%(default)s)")
    flags.add_format_options(add)
    add("--rows", type=int, nargs="+", choices=ROWS, default=ROWS, help="of the activations (all)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="theirs (float32 on a CPU, else bfloat16)",
    )
    add("--compute", choices=["int8", "float"], default="float", help="arithmetic (%(default)s)")
    return parser


if __name__ == "__main__":
    main()
