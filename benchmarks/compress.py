"""Divergence against size on three kinds of text: `compress`, recipes and other libraries."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

import jaxquant as jq
from benchmarks import command
from benchmarks.language import MODEL, nbytes
from benchmarks.peer_models import files_in, qwix_models
from benchmarks.three_kinds import KINDS, Scorer
from jaxquant.llm import calibration, calibration_text

NF4 = jq.Format("nf4", double_quant=True)
RECIPES = {"int4": ("int4", "absmax"), "NF4, GPTQ": (NF4, "gptq"), "int8": ("int8", "absmax")}
_FOLDER = Path("build", "compress")


class Point(NamedTuple):
    library: str
    name: str
    megabytes: float
    divergence: float


def compressed(name: str, bits: float) -> jq.llm.Model:
    """What the command writes. It is kept, since the large model takes over half an hour."""
    output = _FOLDER / f"{name.rpartition('/')[2]}-{bits}"
    if not output.exists():
        usage = command.quantize(name, output, "--bits", bits, "--workdir", _FOLDER / "work")
        print(f"{output} took {usage.minutes:.1f} minutes and {usage.gigabytes:.1f} GB.")
    return jq.llm.load(output)


def by_hand(model: jq.llm.Model) -> Iterator[tuple[str, Any]]:
    batches = calibration.batches_of(model, calibration_text.choose(model).calibration)
    for name, (fmt, method) in RECIPES.items():
        options: Any = {"format": fmt, "method": method}
        options["calibration"] = batches if method == "gptq" else None
        yield name, jq.quantize_params(model.logits, model.params, *batches[0], **options)


def plot(points: list[Point], weights: int, path: Path) -> None:
    figure = Figure((7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for library, marker in zip(dict.fromkeys(p.library for p in points), "os^Dv", strict=False):
        own, is_ours = [p for p in points if p.library == library], library == "compress"
        sizes, divergences = [p.megabytes for p in own], [p.divergence for p in own]
        axes.plot(sizes, divergences, marker + "-" * is_ours, label=library)
        for _, name, *place in [] if is_ours else own:
            offset, side = ((-6, -3), "right") if library == "by hand" else ((6, -3), "left")
            axes.annotate(name, place, offset, textcoords="offset points", ha=side, fontsize=7)
    axes.set(
        xlabel="Megabytes", ylabel="Mean KL on prose, code and chat", yscale="log", xlim=(30, 152)
    )
    per_bit = weights / 8e6
    bits = axes.secondary_xaxis("top", functions=(lambda mb: mb / per_bit, lambda n: n * per_bit))
    bits.set_xlabel("Bits a weight")
    axes.legend()
    figure.savefig(path, dpi=90)


def table(name: str, all_bits: list[float], prose: Path, windows: int, peers: Path) -> list[Point]:
    model, points = jq.llm.load(name), []
    made = {bits: compressed(name, bits).params for bits in all_bits}
    score = Scorer(model, prose, windows)

    def print_row(library: str, how: str, size: int, qparams: Any, compute: Any = None) -> None:
        divergences = score(qparams, compute)
        points.append(Point(library, how, size / 1e6, statistics.mean(divergences)))
        figures = " | ".join(f"{kl:.4f}" for kl in (points[-1].divergence, *divergences))
        print(f"| {library} | {how} | {size / 1e6:.1f} | {figures} |", flush=True)

    print(f"| Made by | | MB | Mean KL | {' | '.join(KINDS)} |\n" + "| --- " * 7 + "|")
    for bits, qparams in made.items():
        print_row("compress", f"{bits} bits", nbytes(qparams), qparams, "int8")
    for peer in files_in(peers, model):
        print_row(*peer)
    if name == MODEL:
        for how, qparams in by_hand(model):
            print_row("by hand", how, nbytes(qparams), qparams, "int8")
        for peer in qwix_models(model):
            print_row(*peer)
    return points


def main(prose: Path, peers: Path, picture: Path) -> None:
    points = table(MODEL, [2.1, 2.5, 3.25, 4.25, 4.5, 8.5], prose, 4, peers)
    plot(points, sum(w.size for w in jq.llm.load(MODEL).params.values()), picture)
    print(f"\nThe plot is in {picture}.")
