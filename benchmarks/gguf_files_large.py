"""The part `gguf_files` for a model whose widths suit llama.cpp's K types."""

from pathlib import Path

from benchmarks.gguf_files import table
from benchmarks.language import LARGE_MODEL


def main(prose: Path) -> None:
    table(LARGE_MODEL, {"Q4_K_M": (), "Q3_K_M": ()}, prose, windows=3)
