"""`jax.jit` for functions whose arguments and results hold more than arrays."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant.calibration.batches import signature_of
from jaxquant.transform.tracing import split_arrays


def jit_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Traces only the arrays. Other leaves reach `fn` as they are, and need not be hashable."""
    signatures: list[Any] = []
    programs: list[Callable[[list[Any]], Any]] = []

    def call(*args: Any) -> Any:
        arrays, rebuild = split_arrays(args)
        signature = signature_of(args)
        if signature not in signatures:
            signatures.append(signature)
            programs.append(_program(fn, rebuild))
        return programs[signatures.index(signature)](arrays)

    return call


def _program(fn: Callable[..., Any], rebuild: Callable[[Any], Any]) -> Callable[[list[Any]], Any]:
    rebuild_result: Callable[[Any], Any] = list

    @jax.jit
    def on_arrays(arrays: list[Any]) -> list[Any]:
        nonlocal rebuild_result
        results, rebuild_result = split_arrays(fn(*rebuild(arrays)))
        return results

    def run(arrays: list[Any]) -> Any:
        results = on_arrays(arrays)  # The first call sets `rebuild_result`.
        return rebuild_result(results)

    return run
