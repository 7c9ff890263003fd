"""Times products on a GPU by its own clock, since dispatch outlasts these kernels."""

import contextlib
import fcntl
import math
import pathlib
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

_ROTATED_BYTES = 200e6  # Of distinct operands: several times an H100's L2 cache.
_MOST_COPIES = 8
_ROUNDS = 5
_LOCKED_SECONDS = 90


class Rotated:
    """One program that runs a product on each of several copies of its operands."""

    def __init__(self, product: Callable, *operands: Any) -> None:
        """Compiles for the default device, but leaves the operands where they are."""
        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(operands[1]))
        on_gpu = jax.default_backend() == "gpu"
        self.operands = operands
        self.count = min(math.ceil(_ROTATED_BYTES / weight_bytes), _MOST_COPIES) if on_gpu else 1
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), operands)
        lowered = jax.jit(lambda copies: [product(*c) for c in copies]).lower([types] * self.count)
        # The profiler is surest of kernels that are launched one by one.
        self.program = lowered.compile({"xla_gpu_enable_command_buffer": ""} if on_gpu else None)

    def place(self) -> jax.Array:
        """Puts the copies on the device, and returns the product of one."""
        operands = jax.device_put(self.operands, jax.devices()[0])
        self.copies = [jax.tree.map(jnp.copy, operands) for _ in range(self.count)]
        return jax.block_until_ready(self.program(self.copies))[0]

    def by_device_clock(self) -> float:
        _, milliseconds = profiler.measure(self.program, iterations=3)(self.copies)
        return statistics.median(milliseconds) / 1e3 / self.count

    def by_host_clock(self) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self.program(self.copies))
        return (time.perf_counter() - start) / self.count


def interleaved(contenders: Mapping[str, Rotated]) -> tuple[dict[str, float], str]:
    """The median seconds of one product for each, and a remark if they are not device time."""

    def rounds(clock: Callable[[Rotated], float]) -> dict[str, float]:
        times = [[clock(c) for c in contenders.values()] for _ in range(_ROUNDS)]
        return dict(zip(contenders, map(statistics.median, zip(*times, strict=True)), strict=True))

    try:
        return rounds(Rotated.by_device_clock), ""
    except Exception as error:  # The card is too rarely at hand to leave with nothing.
        why = str(error).partition("\n")[0]
        return rounds(Rotated.by_host_clock), f"; BY THE HOST'S CLOCK, as CUPTI failed: {why}"


@contextlib.contextmanager
def sole_use_of_gpu() -> Iterator[None]:
    """Other jobs go on compiling meanwhile. A hang ends this process, and so frees the lock."""
    with (pathlib.Path(tempfile.gettempdir()) / "jaxquant-gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.alarm(_LOCKED_SECONDS)
        yield
        signal.alarm(0)
