"""Checks and times every way to run a product on the default device."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import Format
from jaxquant.formats.qarray import QArray
from jaxquant.kernels import dispatch, trial, tuned_choices
from jaxquant.kernels.device import Device
from jaxquant.kernels.interface import Compute, Epilogue, Operands, Product
from jaxquant.kernels.tuned_choices import TunedChoice
from jaxquant.rounding.quantize import quantize_for_kernel

_Multiply = Callable[[Operands], jax.Array]

_XLA = TunedChoice("jnp")
# A model's weights come from memory, so each choice is timed on more copies than a cache holds.
_TIMED_BYTES, _MOST_COPIES = 100e6, 8
_ROUNDS = 7
_LEAST_GAIN = 1.05  # The usual choice is kept unless another is faster by more than the noise.


@dataclasses.dataclass(frozen=True)
class Case:
    format: Format
    depth: int
    channels: int
    rows: int
    dtype: np.dtype
    compute: Compute


@dataclasses.dataclass(frozen=True)
class Result:
    name: str  # Under which the fastest choice is stored.
    fastest: TunedChoice
    seconds: dict[TunedChoice, float]
    float_seconds: float  # Of XLA's product with the weight in floats.
    failures: dict[TunedChoice, str]


def measure(case: Case, device: Device) -> Result:
    rng = np.random.default_rng(0)
    w = rng.standard_normal((case.channels, case.depth), np.float32) / case.depth**0.5
    x = jnp.asarray(rng.standard_normal((case.rows, case.depth), np.float32), case.dtype)
    q = quantize_for_kernel(w, case.format)
    product = Product(compute=case.compute, epilogue=Epilogue(x.dtype))
    count = 1 if device.interpreted else min(math.ceil(_TIMED_BYTES / q.nbytes), _MOST_COPIES)
    # An accelerator gets several calls at once, so that it does not wait for Python.
    calls = 1 if device.platform == "cpu" or device.interpreted else 10

    def repeated(multiply: _Multiply, weights: list[Any]) -> Callable[[], Any]:
        run = jax.jit(lambda x, weights: [multiply(Operands(x, w)) for w in weights])
        return lambda: [y for _ in range(calls) for y in run(x, weights)]

    def copies(weight: Any) -> list[Any]:
        return [jax.tree.map(jnp.copy, weight) for _ in range(count)]

    packed, usual = copies(q), dispatch.usual_choice(Operands(x, q), product, device)[0]
    runs: dict[TunedChoice | None, Callable[[], Any]] = {}
    failures = {}
    for choice, multiply in _choices(x, q, product, device):
        run = repeated(multiply, packed)
        try:
            problem = trial.disagreement(run()[0], runs.get(_XLA, run)()[0])
        except Exception as error:  # Compilers and drivers raise many kinds.
            if choice == _XLA:
                raise
            problem = trial.summary_of(error)
        if problem:
            failures[choice] = problem
        else:
            runs[choice] = run
    runs[None] = repeated(
        lambda floats: floats.x @ floats.w, copies(dequantize(q).T.astype(x.dtype))
    )
    totals = median_seconds(list(runs.values()), 1 if device.interpreted else _ROUNDS)
    timed = {key: total / (calls * count) for key, total in zip(runs, totals, strict=True)}
    seconds = {key: s for key, s in timed.items() if key is not None}
    fastest = min(
        seconds, key=lambda key: seconds[key] / (_LEAST_GAIN if key == (usual, None) else 1)
    )
    return Result(tuned_choices.name_of(x, q, product), fastest, seconds, timed[None], failures)


def _choices(
    x: jax.Array, q: QArray, product: Product, device: Device
) -> Iterator[tuple[TunedChoice, _Multiply]]:
    """Each way to run the product. XLA's is first, since the others are checked against it."""

    def bound(backend: Any, *tile: Hashable) -> _Multiply:
        return lambda operands: backend.run(operands, product, device, *tile)

    for name in sorted(dispatch.BACKENDS, key=lambda name: name != _XLA.backend):
        if dispatch.refusal(name, x, q, product, device):
            continue
        backend: Any = dispatch.load(name)
        if not hasattr(backend, "other_tiles"):
            yield TunedChoice(name), bound(backend)
            continue
        # The usual tile is named too, or a choice stored earlier would take its place.
        usual = backend.usual_tile(x, q, product, device)
        for key, tile in {None: usual, **backend.other_tiles(x, q, product, device)}.items():
            yield TunedChoice(name, key), bound(backend, tile)


def median_seconds(runs: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Times the runs in turn, so that a drift in the machine's speed affects them alike.

    The order changes each round, since a run can slow the one after it by a fifth. The clock is the
    host's, so the gaps between launches count too.
    """
    rng = np.random.default_rng(0)
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + rounds):  # The first compiles.
        for i in rng.permutation(len(runs)).tolist():
            start = time.perf_counter()
            jax.block_until_ready(runs[i]())
            times[i].append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]
