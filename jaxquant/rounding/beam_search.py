"""Finds the levels of one run of a trellis, by a beam search (the M-algorithm).

Each path tries the two levels on either side of its target, and the best `PATHS` go on. Unlike in
Viterbi's search, a path knows all its earlier values. So it can feed their errors forward exactly.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.elements import TRELLIS_ZERO, Element
from jaxquant.formats.levels import divide
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.trellis import DITHERS, dither_planes, value_table
from jaxquant.native import library
from jaxquant.native.native_or_jnp import NativeOrJnp

PATHS = 64  # kPaths in beam_search.cc. Twice as many would take 2% off the error.
_RUNS_AT_ONCE = 2048  # In JAX, where each takes some 200 kB.


class Runs(NamedTuple):
    """The search minimizes `sum(costs * (aims - rounded @ feedback - rounded)**2)` in each row.

    `rounded` is `values * scales`. The length is a multiple of `CHUNK`, and at most `RUN`.
    """

    aims: jax.Array  # float32 `[rows, length]`
    scales: jax.Array  # The same. They are finite and not negative.
    feedback: jax.Array | None  # `[length, length]`, strictly upper triangular.
    costs: jax.Array  # `[length]`


def search(runs: Runs, element: Element) -> tuple[jax.Array, jax.Array]:
    """The uint8 levels and their int8 values."""
    return _SEARCH(runs, element=element)


@functools.cache
def _neighbours(element: Element) -> np.ndarray:
    """The two values around each `[floor(target) + TRELLIS_ZERO, dither]`, as one flat table.

    An entry's bytes are the lower value and the upper, both unsigned, and the lower level.
    """
    table = value_table(element) + TRELLIS_ZERO
    targets = np.arange(2 * TRELLIS_ZERO)
    levels = (table[None, 1:-1] <= targets[:, None, None]).sum(1)
    lower, upper = (table[own, np.arange(DITHERS)] for own in (levels, levels + 1))
    return (lower | upper << 8 | levels << 16).astype(np.int32).ravel()


def _native(runs: Runs, element: Element) -> Any:
    shape = runs.aims.shape
    feedback = jnp.zeros((shape[1],) * 2, jnp.float32) if runs.feedback is None else runs.feedback
    results = jax.ShapeDtypeStruct(shape, jnp.uint8), jax.ShapeDtypeStruct(shape, jnp.int8)
    call = jax.ffi.ffi_call(library.SEARCH_TARGET, results)
    return tuple(call(runs.aims, runs.scales, feedback, runs.costs, _neighbours(element)))


class _Paths(NamedTuple):
    total: jax.Array  # Of the costs so far.
    lowest: jax.Array  # The lowest bits of this chunk's levels.
    before: jax.Array  # Those of the chunk before.
    fed_back: jax.Array | None  # `[PATHS, length]`: `rounded @ feedback`.


def _in_jnp(runs: Runs, element: Element) -> Any:
    def search_row(row: tuple[jax.Array, jax.Array]) -> Any:
        return _search_row(runs._replace(aims=row[0], scales=row[1]), _neighbours(element))

    batch_size = min(_RUNS_AT_ONCE, len(runs.aims))
    return lax.map(search_row, (runs.aims, runs.scales), batch_size=batch_size)


def _search_row(run: Runs, neighbours: np.ndarray) -> Any:
    def extend(paths: _Paths, step: tuple[jax.Array, Runs]) -> tuple[_Paths, Any]:
        position, (aim, scale, feedback, cost) = step
        place = position % CHUNK
        targets = aim if paths.fed_back is None else aim - paths.fed_back[:, position]
        planes = dither_planes(paths.lowest, paths.before)
        dithers = sum((plane >> place & 1) << b for b, plane in enumerate(planes))
        below = jnp.clip(divide(targets, scale) + TRELLIS_ZERO, 0, 2 * TRELLIS_ZERO - 1)
        pairs = jnp.take(neighbours, below.astype(jnp.uint32) * DITHERS + dithers, mode="clip")
        values = jnp.stack([pairs & 255, pairs >> 8 & 255]) - TRELLIS_ZERO
        misses = lax.broadcast_to_rank(targets, 2) - values * scale
        totals = paths.total[None] + cost * jnp.square(misses)
        negated, kept = lax.top_k(-totals.ravel(), PATHS)
        parents, values = kept % PATHS, values.ravel()[kept]
        levels = (pairs[parents] >> 16) + kept // PATHS

        _, lowest, before, fed_back = jax.tree.map(lambda a: a[parents], paths)
        lowest |= (levels & 1).astype(jnp.uint32) << place
        ends_chunk = place == CHUNK - 1
        lowest, before = jnp.where(ends_chunk, 0, lowest), jnp.where(ends_chunk, lowest, before)
        if feedback is not None:
            fed_back += jnp.outer(values * scale, feedback)
        chosen = parents.astype(jnp.uint8), levels.astype(jnp.uint8), values.astype(jnp.int8)
        return _Paths(-negated, lowest, before, fed_back), chosen

    def step_back(path: jax.Array, chosen: Any) -> Any:
        parents, levels, values = chosen
        return parents[path], (levels[path], values[path])

    length = len(run.aims)
    zeros = functools.partial(jnp.zeros_like, run.aims)  # Under `shard_map`, they vary as it does.
    no_bits = zeros(jnp.uint32, PATHS)
    fed_back = None if run.feedback is None else zeros(shape=(PATHS, length))
    start = _Paths(zeros(shape=PATHS).at[1:].set(jnp.inf), no_bits, no_bits, fed_back)
    _, chosen = lax.scan(extend, start, (jnp.arange(length, dtype=jnp.uint32), run))
    return lax.scan(step_back, zeros(jnp.uint8, ()), chosen, reverse=True)[1]


_SEARCH = NativeOrJnp(_in_jnp, _native)
