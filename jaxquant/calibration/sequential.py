"""The last step of calibration: GPTQ in the order in which the model runs.

Every batch runs through both the float model and the one that is being quantized. All batches pause
at a matrix `w` that is still in float, and it is rounded to the `q` that minimizes
`|x @ q - float_x @ w|**2`, where `x` is the quantized model's input and `float_x` the float one's.
So each matrix corrects the errors before it, as in GPTAQ (Li et al., arXiv 2504.02692).
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant.calibration import grams
from jaxquant.calibration.grams import Gram, counted_rows, row_weights
from jaxquant.calibration.groups import Group
from jaxquant.calibration.matrices import MatrixCache
from jaxquant.calibration.measure import Measurements
from jaxquant.calibration.progress import weights_bar
from jaxquant.calibration.rounded import Leaves, Rounded
from jaxquant.calibration.runs import Run, Values
from jaxquant.calibration.steps import MatrixStep, MatrixUse, ReadRows
from jaxquant.calibration.store import Store, Stored
from jaxquant.rounding.calibrated import Inputs, round_matrix, stored_inputs
from jaxquant.rounding.gptq import dot
from jaxquant.rounding.refit import span_of

Pull = Callable[[jax.Array], jax.Array]  # As `round_matrix` takes it.


@dataclasses.dataclass
class _Paused:
    """Where one batch has got to."""

    step: int = 0
    uses: list[MatrixUse] = dataclasses.field(default_factory=list)  # Of that step.
    values: dict[int, Stored] = dataclasses.field(default_factory=dict)
    changed: dict[int, Stored] = dataclasses.field(default_factory=dict)  # In the quantized model.


class _State(NamedTuple):
    done: dict[int, Leaves]
    batches: list[_Paused]


class _Rows(NamedTuple):
    """The inputs of a matrix in one batch."""

    x: jax.Array
    float_x: jax.Array
    weights: np.ndarray


class _Needs(NamedTuple):
    """What a format asks of the inputs' statistics. Matrices that agree share one factor."""

    rotate: bool
    span: int


def round_in_order(
    runs: Sequence[Run], measured: Measurements, measures: Store, rounded: Rounded, uses_gptq: bool
) -> None:
    """Fills `rounded`. `measures` holds the arrays of `measured`."""
    _Rounding(runs, measured, measures, rounded, uses_gptq).run()


class _Rounding:
    def __init__(
        self,
        runs: Sequence[Run],
        measured: Measurements,
        measures: Store,
        rounded: Rounded,
        uses_gptq: bool,
    ) -> None:
        self._runs, self._measured, self._measures = runs, measured, measures
        self._rounded, self._store, self._uses_gptq = rounded, rounded.store, uses_gptq
        fresh = _State({}, [_Paused() for _ in runs])
        self._state: _State = self._store.resume((_State, _Paused, MatrixUse)) or fresh
        rounded.done = self._state.done
        self._group_of = {m: g for g in measured.groups if g.is_sequential for m in g.matrices}
        self._open = {m for m in rounded.formats if m not in rounded.done}

    def run(self) -> None:
        total, left = (sum(map(self._size, own)) for own in (self._rounded.formats, self._open))
        with weights_bar(total, initial=total - left) as self._bar:
            self._round_for_float_inputs()
            self._round_for_quantized_inputs()
            for matrix in sorted(self._open):  # A near tie may have gone the other way this time.
                self._round([matrix], {})
        self._state.batches.clear()
        self._store.commit(self._state)

    def _round_for_float_inputs(self) -> None:
        """A table, or a matrix that is used twice, is needed before its inputs are all known."""
        for matrix in sorted(self._open - self._group_of.keys()):
            found = self._measured.sensitivities.get(matrix)
            moments = self._measures.get_tree(found and found.input_moments)
            self._round([matrix], {} if moments is None else self._in_each_basis([matrix], moments))
            self._store.commit(self._state)

    def _round_for_quantized_inputs(self) -> None:
        last_committed = None
        while self._open and (waiting := self._advance_all()):
            for group in self._ready(waiting):
                self._round_group(group, waiting[group])
            batch = min(batch for own in waiting.values() for batch, _ in own)
            segment = self._runs[batch].tape.segments_after(self._state.batches[batch].step)
            if segment != last_committed:
                self._store.commit(self._state)
                last_committed = segment

    def _size(self, matrix: int) -> int:
        leaf = self._rounded.matrices.leaf_of(matrix)
        return leaf.channels * leaf.depth

    def _advance_all(self) -> dict[Group, list[tuple[int, MatrixUse]]]:
        """Runs each batch up to a matrix that is not rounded. Returns who waits for each group."""
        readers = MatrixCache(self._rounded.matrices.float_rows), MatrixCache(self._rounded.rows)
        waiting = collections.defaultdict(list)
        for batch, paused in enumerate(self._state.batches):
            self._advance(self._runs[batch], paused, *readers)
            first_in_group: dict[Group, int] = {}
            for use in paused.uses:
                if use.matrix in self._open:
                    group = self._group_of[use.matrix]
                    if first_in_group.setdefault(group, use.matrix) == use.matrix:
                        waiting[group].append((batch, use))
        return waiting

    def _advance(self, run: Run, paused: _Paused, floats: ReadRows, quantized: ReadRows) -> None:
        tape, store = run.tape, self._store
        values: Values = {}
        changed: Values = {}
        paused.uses = []
        while paused.step < len(tape.steps):
            step = tape.steps[paused.step]
            for own, stored in ((values, paused.values), (changed, paused.changed)):
                own |= {
                    n: store.get(stored[n]) for n in step.inputs if n in stored and n not in own
                }
            args = run.read(step.inputs, values)
            changed_args = [changed.get(n) for n in step.inputs]
            if isinstance(step, MatrixStep):
                uses = step.uses(args, run.devices)
                if self._open.intersection(use.matrix for use in uses):
                    paused.uses = uses
                    break
                x = args[0] if changed_args[0] is None else changed_args[0]
                results: Any = (
                    [step.forward(args, uses, floats)],
                    [step.forward([x], uses, quantized)],
                )
            else:
                results = step.program.side_by_side(args, changed_args)
            for own, arrays in zip((values, changed), jax.block_until_ready(results), strict=True):
                own |= {n: a for n, a in zip(step.outputs, arrays, strict=True) if a is not None}
            for n in step.inputs:
                if tape.last_use[n] == paused.step:
                    for holder in (values, changed, paused.values, paused.changed):
                        holder.pop(n, None)
            paused.step += 1
        for own, stored in ((values, paused.values), (changed, paused.changed)):
            if paused.uses:
                stored |= {n: store.put(a) for n, a in sorted(own.items()) if n not in stored}
            else:
                stored.clear()

    def _ready(self, waiting: Mapping[Group, list[tuple[int, MatrixUse]]]) -> list[Group]:
        """Those that no other batch will come to. If batches differ in their order, the first."""
        ready = [g for g, own in waiting.items() if set(g.batches) <= {batch for batch, _ in own}]
        return ready or list(waiting)[:1]

    def _inputs(self, waiting: Sequence[tuple[int, MatrixUse]]) -> Iterator[_Rows]:
        for batch, use in waiting:
            run, paused = self._runs[batch], self._state.batches[batch]
            number = run.tape.steps[paused.step].inputs[0]
            if (effects := self._measured.effects.get((batch, number))) is None:
                continue
            stored, changed = paused.values.get(number), paused.changed.get(number)
            float_x = self._store.get(stored) if stored else run.given(number)
            x = self._store.get(changed) if changed else float_x
            weights = row_weights(run.devices.on_host(use.own(self._measures.get(effects))))
            yield _Rows(use.own(x), use.own(float_x), weights)

    def _round_group(self, group: Group, waiting: Sequence[tuple[int, MatrixUse]]) -> None:
        matrices = [matrix for matrix in group.matrices if matrix in self._open]
        gram, count = Gram("all" if self._uses_gptq else 1), 0
        for rows in self._inputs(waiting):
            gram.add(rows.x, rows.weights)
            count += rows.weights.size
        if not gram.sample_size:
            return self._round(matrices, {})
        moments, divisor = grams.input_moments(gram.pop_sums(), gram.sample_size)
        moments = moments[0] if self._uses_gptq else moments.ravel()
        inputs = self._in_each_basis(matrices, moments)
        del moments  # It is as large as the factor that replaces it.
        pull = self._pull(matrices, waiting, count, divisor) if self._uses_gptq else None
        self._round(matrices, inputs, pull)

    def _pull(
        self,
        matrices: list[int],
        waiting: Sequence[tuple[int, MatrixUse]],
        count: int,
        divisor: Any,
    ) -> Pull:
        """The least-squares weights are `w + w @ (float_x - x).T @ x @ inv(x.T @ x)`."""

        def summed(w: jax.Array | None) -> jax.Array:
            total = None
            for rows in self._inputs(waiting):
                total = jax.block_until_ready(_add_errors(total, w, *rows, divisor))
            assert total is not None
            return total

        leaves = list(map(self._rounded.matrices.leaf_of, matrices))
        channels, depth = sum(leaf.channels for leaf in leaves), leaves[0].depth
        if 2 * count * channels < (count + channels) * depth:  # It is less work in this order.
            return summed
        return functools.partial(_times, summed(None))

    def _needs_of(self, matrix: int) -> _Needs:
        fmt, leaf = self._rounded.formats[matrix], self._rounded.matrices.leaf_of(matrix)
        return _Needs(fmt.rotate, span_of(fmt, leaf.depth))

    def _in_each_basis(self, matrices: list[int], moments: jax.Array) -> dict[_Needs, Inputs]:
        inputs = {}
        for needs in sorted(set(map(self._needs_of, matrices))):
            columns = self._rounded.matrices.columns(matrices) if needs.rotate else None
            inputs[needs] = jax.block_until_ready(stored_inputs(moments, columns, needs.span))
        return inputs

    def _round(
        self, matrices: list[int], inputs: Mapping[_Needs, Inputs], pull: Pull | None = None
    ) -> None:
        for matrix in matrices:
            found, fmt = self._measured.sensitivities.get(matrix), self._rounded.formats[matrix]
            outputs = self._measures.get_tree(found.outputs) if found and inputs else None
            rows = self._rounded.matrices.rows(matrix)
            q = round_matrix(rows, fmt, inputs.get(self._needs_of(matrix)), outputs, pull)
            self._rounded.add(matrix, rows, q)
            self._open.remove(matrix)
            self._bar.update(q.size)


@jax.jit
def _add_errors(
    total: jax.Array | None,
    w: jax.Array | None,
    x: jax.Array,
    float_x: jax.Array,
    weights: jax.Array,
    divisor: jax.Array,
) -> jax.Array:
    """`total + w @ (float_x - x).T @ (weights * x) / divisor`, where `w` may be left out."""
    errors = counted_rows(float_x - x, weights) * (weights.reshape(-1, 1) / divisor)
    new = dot((errors if w is None else dot(errors, w.T)).T, counted_rows(x, weights))
    return new if total is None else total + new


@jax.jit
def _times(errors: jax.Array, w: jax.Array) -> jax.Array:
    return dot(w, errors)
