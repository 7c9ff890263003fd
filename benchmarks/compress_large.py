"""The table of `compress` for SmolLM2-1.7B-Instruct, whose widths suit llama.cpp's best types."""

from pathlib import Path

from benchmarks.compress import table


def main(prose: Path, peers: Path) -> None:
    table("HuggingFaceTB/SmolLM2-1.7B-Instruct", [4.25], prose, 2, peers)
