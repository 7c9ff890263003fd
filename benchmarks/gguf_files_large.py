"""The part `gguf_files` for a model whose widths suit llama.cpp's K types."""

from pathlib import Path

from benchmarks.compress_large import MODEL
from benchmarks.gguf_files import table


def main(prose: Path) -> None:
    table(MODEL, {"Q4_K_M": (), "Q3_K_M": ()}, prose, windows=3)
