"""The second step of calibration: runs the model forwards and backwards, a segment at a time.

Going forwards, it saves only what passes from one segment to the next. Going backwards, it runs
each segment again from that, and reduces what each matrix met to a `Sensitivity`.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration import distances
from jaxquant.calibration.costs import Costs
from jaxquant.calibration.dependence import whole_probe
from jaxquant.calibration.distances import Distance
from jaxquant.calibration.grams import squared_norms
from jaxquant.calibration.groups import Group, Place, Uses, groups_of
from jaxquant.calibration.matrices import MatrixCache
from jaxquant.calibration.progress import progress_bar
from jaxquant.calibration.reach import Reach
from jaxquant.calibration.runs import Run, Values
from jaxquant.calibration.sensitivity import Estimator, Observation, Sensitivity
from jaxquant.calibration.steps import MatrixStep, MatrixUse, ReadRows
from jaxquant.calibration.store import Stored
from jaxquant.calibration.tape import Segment, Tape
from jaxquant.rounding.gptq import Factor


@dataclasses.dataclass
class Measurements:
    sensitivities: dict[int, Sensitivity] = dataclasses.field(default_factory=dict)
    groups: list[Group] = dataclasses.field(default_factory=list)
    reach: dict[int, Reach] = dataclasses.field(default_factory=dict)  # Of those that were used.
    # For each value that a product takes, `|g|**2` of its rows.
    effects: dict[Place, Stored] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _State:
    """All that a stopped run needs in order to go on. A turn takes one segment of every batch."""

    found: Measurements = dataclasses.field(default_factory=Measurements)
    turn: int = 0
    values: dict[Place, Stored] = dataclasses.field(default_factory=dict)
    gradients: dict[Place, Stored] = dataclasses.field(default_factory=dict)
    uses: dict[Place, list[MatrixUse]] = dataclasses.field(default_factory=dict)
    # For each step whose matrices are not yet done, its input and its result's gradient.
    observed: dict[Place, tuple[Stored | None, Stored | None]] = dataclasses.field(
        default_factory=dict
    )


_RECORDS = (_State, Measurements, Group, MatrixUse, Sensitivity, Costs, Factor, Reach)


def measure(
    runs: Sequence[Run], wanted: Collection[int], distance: Distance | None, estimator: Estimator
) -> Measurements:
    """For the `wanted` matrices. With no `distance`, all finite outputs count alike."""
    return _Measuring(runs, wanted, distance, estimator).run()


class _Measuring:
    def __init__(
        self,
        runs: Sequence[Run],
        wanted: Collection[int],
        distance: Distance | None,
        estimator: Estimator,
    ) -> None:
        self._runs, self._wanted, self._distance = runs, wanted, distance
        self._estimator, self._store = estimator, estimator.store
        self._state: _State = self._store.resume(_RECORDS) or _State()
        # The last segment first runs on the way back.
        self._forward_turns = max(len(run.tape.segments) for run in runs) - 1

    def run(self) -> Measurements:
        state, turns = self._state, 2 * self._forward_turns + 1
        with progress_bar(desc="Measuring", total=turns, initial=state.turn) as bar:
            while state.turn < turns:
                if state.turn < self._forward_turns:
                    self._forward_turn(state.turn)
                else:
                    self._backward_turn(state.turn - self._forward_turns)
                state.turn += 1
                if state.turn == turns:
                    state.uses.clear()
                self._store.commit(state)
                bar.update()
        return state.found

    def _forward_turn(self, index: int) -> None:
        rows_of = MatrixCache(self._estimator.matrices.float_rows)
        for batch, run in enumerate(self._runs):
            if index < len(run.tape.segments) - 1:
                segment = run.tape.segments[index]
                values = self._run_segment(batch, segment, rows_of, keeps_all=False)[0]
                for n in sorted(segment.outputs):
                    self._state.values[batch, n] = self._store.put(values[n], is_needed_soon=False)

    def _run_segment(
        self, batch: int, segment: Segment, rows_of: ReadRows, keeps_all: bool
    ) -> tuple[Values, dict[int, list[MatrixUse]]]:
        values = {n: self._store.get(self._state.values[batch, n]) for n in segment.inputs}
        uses = dict(self._runs[batch].forward(segment.steps, values, rows_of, keeps_all))
        for i, own in uses.items():
            if wanted := [use for use in own if use.matrix in self._wanted]:
                self._state.uses.setdefault((batch, i), wanted)
        return values, uses

    def _backward_turn(self, turn: int) -> None:
        rows_of = MatrixCache(self._estimator.matrices.float_rows)
        for batch, run in enumerate(self._runs):
            if turn < len(run.tape.segments):
                self._backward(batch, run.tape.segments[-1 - turn], rows_of)
        del rows_of
        state = self._state
        for group, members in self._groups_by_turn.get(turn, ()):
            observed = {m: [self._observation(*seen) for seen in own] for m, own in members.items()}
            state.found.sensitivities |= self._estimator.of_group(observed, not group.is_sequential)
            state.found.groups.append(group)
        for place in list(state.observed):
            if all(use.matrix in state.found.sensitivities for use in state.uses[place]):
                del state.observed[place]

    def _backward(self, batch: int, segment: Segment, rows_of: ReadRows) -> None:
        run, state, store = self._runs[batch], self._state, self._store
        values, uses = self._run_segment(batch, segment, rows_of, keeps_all=True)
        gradients: Values = {}
        for n in sorted(segment.inputs | segment.outputs):
            if (batch, n) in state.gradients:
                gradients[n] = store.get(state.gradients.pop((batch, n)))
        if segment is run.tape.segments[-1]:
            for n, direction in self._directions(batch, values):
                _accumulate(gradients, n, direction)

        inputs: dict[int, Stored] = {}
        for i in reversed(segment.steps):
            step = run.tape.steps[i]
            args = run.read(step.inputs, values)
            own = [gradients.pop(n, None) for n in step.outputs]
            for n in step.outputs:
                del values[n]
            if isinstance(step, MatrixStep):
                if (batch, i) in state.uses:
                    self._observe(batch, i, args[0], own[0], inputs)
                if own[0] is not None:
                    for n, g in _through_matrices(run.tape, step, args, own[0], uses[i], rows_of):
                        _accumulate(gradients, n, g)
            elif any(g is not None for g in own):
                for place, g in step.program.backward(args, own).items():
                    _accumulate(gradients, step.inputs[place], g)
        for n in sorted(gradients):
            state.gradients[batch, n] = store.put(gradients[n])
        for n in segment.outputs:
            state.values.pop((batch, n), None)

    def _observe(
        self, batch: int, i: int, x: jax.Array, g: jax.Array | None, inputs: dict[int, Stored]
    ) -> None:
        """Keeps what one step met. Statistics need few digits, so it is kept in 16 bits."""
        run, state, store = self._runs[batch], self._state, self._store
        step, effects = run.tape.steps[i], state.found.effects
        assert isinstance(step, MatrixStep)
        reach = run.tape.reach[step.outputs[0]]
        for use in state.uses[batch, i]:
            state.found.reach[use.matrix] = state.found.reach.get(use.matrix, reach) | reach
        is_smooth = Reach.SMOOTH in reach
        gradient = store.put(g.astype(jnp.bfloat16)) if is_smooth and g is not None else None
        if not step.is_product:
            state.observed[batch, i] = None, gradient
            return
        if step.x not in inputs:
            inputs[step.x] = store.put(jnp.asarray(x, jnp.bfloat16))
        state.observed[batch, i] = inputs[step.x], gradient

        is_usable = squared_norms(x, run.devices) > 0
        own = np.zeros(is_usable.shape) if g is None else squared_norms(g, run.devices)
        if not any(Reach.SMOOTH in run.tape.reach[y] for y in run.tape.products_of[step.x]):
            own = np.sign(own)  # A probe says only whether a row matters, and not how much.
        elif not is_smooth:
            own = np.zeros_like(own)
        if (batch, step.x) in effects:
            own = own + run.devices.on_host(store.get(effects[batch, step.x]))
        effects[batch, step.x] = store.put_tree(np.where(is_usable, own, 0).astype(np.float32))

    def _observation(self, place: Place, use: MatrixUse) -> Observation:
        (batch, i), (x, gradient) = place, self._state.observed[place]
        shared = x and self._state.found.effects[batch, self._runs[batch].tape.steps[i].inputs[0]]
        return Observation(use, gradient, x, shared)

    @functools.cached_property
    def _groups_by_turn(self) -> dict[int, list[tuple[Group, dict[int, Uses]]]]:
        """Each group under the backward turn that passes the last of its uses."""
        tapes, by_turn = [run.tape for run in self._runs], collections.defaultdict(list)
        for group, members in groups_of(self._state.uses, tapes).items():
            places = (place for own in members.values() for place, _ in own)
            turn = max(tapes[batch].segments_after(i) for batch, i in places)
            by_turn[turn].append((group, members))
        return by_turn

    def _directions(self, batch: int, values: Values) -> list[tuple[int, jax.Array]]:
        """The gradient that starts the backward pass, at each result that depends on a weight."""
        run = self._runs[batch]
        results = [run.devices.put(a) for a in run.read(run.tape.results, values)]
        floats, rebuild = distances.split_result(results, run.traced.rebuild_result)
        distance = self._distance or "mse"
        if not distances.are_finite(distance, floats):
            self._refuse_output(batch)
        distances.check_not_probabilities(distance, floats)
        rng = np.random.default_rng([0, batch])
        directions = distances.random_direction(distance, floats, rebuild, rng)
        numbers = itertools.compress(run.tape.results, map(distances.is_float, results))
        found = [(n, g) for n, g in zip(numbers, directions, strict=True) if n in run.tape.active]
        probed = sorted(run.tape.probed.intersection(run.tape.results))
        return found + [(n, whole_probe(values[n].shape)) for n in probed]

    def _refuse_output(self, batch: int) -> None:
        """With no distance, an output may be infinite by design, so only the inputs count."""
        run, matrices, values = self._runs[batch], self._estimator.matrices, Values()
        problem = f"The float model's output on item {batch} of calibration holds NaN or infinity."
        for i, uses in run.forward(range(len(run.tape.steps)), values, matrices.float_rows):
            step = run.tape.steps[i]
            x = run.read(step.inputs, values)[0]
            if uses and not jnp.isfinite(x).all():
                path = matrices.leaf_of(uses[0].matrix).path
                raise ValueError(
                    f"{problem} Before it, the inputs of {path!r} hold NaN or infinity."
                )
        if self._distance is not None:
            raise ValueError(problem)


def _through_matrices(
    tape: Tape,
    step: MatrixStep,
    args: list[Any],
    g: jax.Array,
    uses: list[MatrixUse],
    rows_of: ReadRows,
) -> Iterator[tuple[int, jax.Array]]:
    """The gradients and the probes of the step's inputs."""
    is_gradient = step.outputs[0] not in tape.probed
    if step.is_product and (step.x in tape.probed or (is_gradient and step.x in tape.active)):
        yield step.x, step.backward(args[0], g, uses, rows_of)
    for n, choices in list(zip(step.inputs, args, strict=True))[step.is_product :]:
        if n in tape.probed:
            yield n, whole_probe(choices.shape)


def _accumulate(gradients: Values, number: int, g: jax.Array) -> None:
    gradients[number] = jax.block_until_ready(g + gradients[number] if number in gradients else g)
