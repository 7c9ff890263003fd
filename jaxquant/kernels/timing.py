"""Times several contenders against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def median_seconds(runs: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Times the runs in turn, so that a drift in the machine's speed affects them alike.

    The order changes each round, since a run can slow the one after it by a fifth.
    """
    rng = np.random.default_rng(0)
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + rounds):  # The first compiles.
        for i in rng.permutation(len(runs)).tolist():
            start = time.perf_counter()
            jax.block_until_ready(runs[i]())
            times[i].append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]
