"""The table of `compress` for SmolLM2-1.7B-Instruct, whose widths suit llama.cpp's best types."""

from pathlib import Path

from benchmarks.compress import table
from benchmarks.language import LARGE_MODEL


def main(prose: Path, peers: Path) -> None:
    # The first two are the sizes of IQ2_M and IQ3_XXS.
    table(LARGE_MODEL, [2.86, 3.17, 4.25], prose, 2, peers)
