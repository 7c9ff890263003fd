"""Runs `jaxquant quantize` in a process of its own, to take its time and memory."""

import time
from pathlib import Path
from typing import NamedTuple

from harness.processes import peak_bytes


class Usage(NamedTuple):
    minutes: float
    gigabytes: float  # The most that was resident, with the pages of mapped files.


def quantize(model: str | Path, output: Path, *options: object) -> Usage:
    start = time.perf_counter()
    peak = peak_bytes("quantize", model, output, *options)
    return Usage((time.perf_counter() - start) / 60, peak / 1e9)
