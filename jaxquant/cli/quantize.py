"""Write a smaller copy of a float model."""

import argparse
import contextlib
import math
import re
import shutil
from fractions import Fraction
from pathlib import Path

from jaxquant.calibration.compress import DEFAULT_BITS, Budget
from jaxquant.cli import flags, threads, user_cache
from jaxquant.llm import calibration_text, convert
from jaxquant.llm.calibration import Estimate

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(ib?|b)?|b)", re.IGNORECASE)
_FOR_FORMAT = ("group_size", "offset", "double_quant", "method", "embeddings")
_FOR_CALIBRATION = ("calibration", "tokens", "workdir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", help=flags.MODEL_HELP)
    add("output", type=Path, help="a new folder, or a file named *.gguf for llama.cpp")
    add(
        "--for",
        dest="runtime",
        choices=["vllm"],
        help="write a compressed-tensors folder that vLLM and transformers open",
    )
    how = parser.add_mutually_exclusive_group().add_argument
    how(
        "--bits",
        type=flags.number(float, "a positive number", lambda bits: 0 < bits < math.inf),
        help=f"calibrate a language model to this mean size of a weight ({DEFAULT_BITS})",
    )
    how("--size", type=_size, help="or to this size of all that it writes, such as 800MB")
    how("--format", help="or round any model to an element such as int8, with no data")
    add(
        "--calibration",
        type=Path,
        help="text like what the model will read: plain, or JSON lines with text or messages",
    )
    least = calibration_text.LEAST_TOKENS
    add(
        "--tokens",
        type=flags.number(int, f"an integer of {least} or more", lambda count: count >= least),
        help=f"the most to calibrate on ({calibration_text.TOKENS}, or for other programs "
        f"{calibration_text.ALL_TOKENS})",
    )
    add("--workdir", type=Path, help="where calibration keeps its state (~/.cache/jaxquant)")
    flags.add_format_options(add)
    add("--method", choices=["absmax", "search"], help="how --format rounds (absmax)")
    add("--embeddings", action="store_true", help="have --format round the embeddings too")


def _size(text: str) -> int:
    if match := _SIZE.fullmatch(text.strip()):
        base = 1024 if "i" in (match[3] or "").lower() else 1000
        if size := int(Fraction(match[1]) * base ** " kmgt".index((match[2] or " ").lower())):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 800MB or 4.5GB")


def run(options: argparse.Namespace, files: contextlib.ExitStack) -> None:
    if options.runtime and options.output.suffix == ".gguf":
        raise ValueError("--for vllm writes a folder. Leave it out for a GGUF file.")
    result = _compress(options) if options.format is None else _round(options)
    before, after = result.bytes_before / 1e6, result.bytes_after / 1e6
    print(f"Wrote {options.output}: {after:.1f} MB of weights, from {before:.1f} MB.")
    print(_who_opens_calibrated(options) if options.format is None else _who_opens(result))
    if result.lost:
        print(f"\n{result.lost}")


def _who_opens_calibrated(options: argparse.Namespace) -> str:
    if options.output.suffix == ".gguf":
        return "It is a GGUF file, for llama.cpp and the programs that are built on it."
    if options.runtime:
        return "It is a compressed-tensors checkpoint, for vLLM and transformers."
    return "Only jaxquant opens it. For other programs, write a .gguf file, or give --for vllm."


def _who_opens(result: convert.Conversion) -> str:
    if result.why_own_files:
        return f"Only jaxquant opens it, since {result.why_own_files}."
    kind = "It is a compressed-tensors checkpoint"
    not_vllm = f" It is not for vLLM, since {result.why_not_vllm}." if result.why_not_vllm else ""
    if result.is_tested_in_transformers:
        return f"{kind}, which transformers opens too.{not_vllm}"
    return f"{kind}. Other programs are untested on this model.{not_vllm}"


def _first_given(options: argparse.Namespace, names: tuple[str, ...]) -> str | None:
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(options, name)), None)


def _compress(options: argparse.Namespace) -> convert.Conversion:
    if flag := _first_given(options, _FOR_FORMAT):
        raise ValueError(f"Calibration chooses for itself; leave out {flag}, or give --format.")
    workdir = options.workdir or user_cache.calibration_folder()
    if workdir.resolve().is_relative_to(options.output.resolve()):
        raise ValueError(f"The workdir {workdir} lies in the output. Name another with --workdir.")

    def announce(estimate: Estimate) -> None:
        minutes = max(1, round(estimate.seconds / 60))
        duration = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
        flags.note(
            f"Calibrating takes about {duration}, {estimate.memory_bytes / 1e9:.1f} GB of memory "
            f"and {estimate.disk_bytes / 1e9:.1f} GB in {workdir}. If it is stopped, run the same "
            "command to go on."
        )
        workdir.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(workdir).free) < estimate.disk_bytes:
            flags.note(f"warning: only {free / 1e9:.1f} GB are free there. See --workdir.")

    threads.let_idle_threads_sleep()
    return convert.compress(
        options.input,
        options.output,
        Budget(options.bits, options.size),
        for_vllm=bool(options.runtime),
        text_file=options.calibration,
        tokens=options.tokens,
        workdir=workdir,
        on_start=announce,
    )


def _round(options: argparse.Namespace) -> convert.Conversion:
    if flag := _first_given(options, _FOR_CALIBRATION):
        raise ValueError(f"{flag} is for --bits and --size; --format uses no data.")
    fmt = flags.chosen_format(options.format, options)
    result = convert.quantize(
        options.input,
        options.output,
        fmt,
        method=options.method or "absmax",
        embeddings=options.embeddings,
        # Eight bits lose little in any groups, so those that other programs take come first.
        may_regroup=bool(options.format == "int8" or options.runtime) and not options.group_size,
        for_vllm=bool(options.runtime),
    )
    if result.format != fmt:
        print(f"Groups of {fmt.group_size} do not divide every row, so it is {result.format}.")
    return result
