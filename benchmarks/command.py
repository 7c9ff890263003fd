"""Runs `jaxquant quantize` in a process of its own, to take its time and memory."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_PROGRAM = "from jaxquant.cli import main; main(); print(open('/proc/self/status').read())"


class Usage(NamedTuple):
    minutes: float
    gigabytes: float  # The most that was resident, with the pages of mapped files.


def quantize(model: str | Path, output: Path, *options: object) -> Usage:
    command = [sys.executable, "-c", _PROGRAM, "quantize", model, output, *options]
    start = time.perf_counter()
    printed = subprocess.check_output(list(map(str, command)), text=True)
    peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", printed)[0])
    return Usage((time.perf_counter() - start) / 60, peak / 1e9)
