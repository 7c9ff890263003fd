"""Runs a function on calibration data, to learn what each weight's inputs are like."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.formats.dequantize import dequantize
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.discovery import Use
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.moments import Moments, Sums
from jaxquant.transform.observed import Observed, Tagged
from jaxquant.transform.progress import progress_bar
from jaxquant.transform.tracing import split_arrays, trace

Batch = tuple[Any, ...]


# A model whose moments would take more is run once for each part of its weights.
_BYTES_AT_ONCE = 2 << 30


def checked_batches(calibration: Any, method: str, params: Any, arguments: int) -> list[Batch]:
    if calibration is None and method != "gptq":
        return []
    if method == "absmax":
        raise ValueError("method='absmax' has no use for calibration; use 'search' or 'gptq'.")
    if calibration is not None and not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be an iterable, not {type(calibration).__name__}.")
    batches = [] if calibration is None else list(calibration)
    if not batches:
        raise ValueError(
            f"method={method!r} got no calibration data. Pass real inputs, such as "
            "calibration=[(tokens,) for tokens in batches]."
        )
    for i, batch in enumerate(batches):
        if not isinstance(batch, tuple | list) or len(batch) != arguments:
            found = (
                f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
            )
            raise TypeError(
                f"Each item of calibration must be a tuple of fn's {arguments} argument(s) after "
                f"params, such as (tokens,), but item {i} is {found}."
            )
    stand_ins = jax.core.Tracer | jax.ShapeDtypeStruct
    if any(isinstance(leaf, stand_ins) for leaf in jax.tree.leaves((params, batches))):
        raise TypeError("Calibration needs real values, so call quantize_params outside `jit`.")
    return batches


def input_moments(
    fn: Callable[..., Any],
    params: Any,
    batches: Sequence[Batch],
    uses: Mapping[int, Use],
    full: bool,
) -> Iterator[tuple[int, Moments]]:
    """The moments for each array of `params` in `uses`; unless `full`, only their diagonals."""
    weights, rebuild = split_arrays(params)
    weights, pending = jax.tree.map(jnp.asarray, weights), list(uses)
    while pending:
        sums, ids = Sums(full), {}
        while pending and sums.nbytes < _BYTES_AT_ONCE:
            i = pending.pop(0)
            ids[i] = sums.allocate(i, weights[i].shape, uses[i])

        def observe(w: jax.Array, i: int, sums: Sums = sums, ids: Any = ids) -> Any:
            if i not in ids:
                return w
            grouped = tuple(axis - w.ndim for axis in uses[i].axis)
            return Observed(Tagged(w, ids[i]), AxisMap.identity(w.shape), (), sums, grouped)

        run = jax.jit(functools.partial(_run, fn, rebuild, observe), static_argnums=2)
        for batch in progress_bar(batches, desc="Calibrating"):
            arrays, rebuild_batch = split_arrays(batch)
            run(weights, arrays, _Others(rebuild_batch, len(arrays)))
            jax.effects_barrier()
        yield from sums.drain()


def _run(
    fn: Callable[..., Any], rebuild: Any, observe: Any, weights: Any, arrays: Any, others: "_Others"
) -> None:
    """Returns nothing, so whatever follows the last observed product is never computed."""
    traced = trace(fn, (rebuild(weights), *others.rebuild(arrays)), {})
    evaluate(traced.jaxpr, [observe(dequantize(a), i) for i, a in enumerate(traced.arrays)])


class _Others:
    """All of a batch but its arrays. Batches that agree in that share a compiled program."""

    def __init__(self, rebuild: Callable[[Any], Any], count: int) -> None:
        self.rebuild = rebuild
        leaves, structure = jax.tree.flatten(rebuild([None] * count))
        self._key = structure, [(type(leaf), leaf) for leaf in leaves]

    def __hash__(self) -> int:
        return hash(self._key[0])

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key
