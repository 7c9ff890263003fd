"""Joins a model's operations into steps, and cuts those into segments that can be run again."""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxquant.calibration.operations import MULTIPLY, READ, Operation, ValueType
from jaxquant.calibration.reach import Reach, probed_values, reach_of
from jaxquant.calibration.steps import MatrixStep, Program, ProgramStep, Step, is_product
from jaxquant.calibration.walk import Walk
from jaxquant.transform.jaxprs import MOVES

# A segment ends once it has made this many times the values that must be kept for later ones.
_MADE_OVER_KEPT = 6


class Segment(NamedTuple):
    steps: range
    inputs: frozenset[int]  # The values that it needs from earlier segments.
    outputs: frozenset[int]  # Those that it makes for later ones.


@dataclasses.dataclass(frozen=True, eq=False)
class Tape:
    steps: list[Step]
    segments: list[Segment]
    constants: Mapping[int, Any]
    results: list[int]
    last_use: Mapping[int, int]  # The last step that reads each value.
    active: frozenset[int]  # As in `Program`.
    reach: Mapping[int, Reach]
    probed: frozenset[int]  # Those that get a probe in place of a gradient. See `dependence.py`.

    @functools.cached_property
    def products_of(self) -> Mapping[int, list[int]]:
        """The results of the products that take each value."""
        found: dict[int, list[int]] = collections.defaultdict(list)
        for step in self.steps:
            if is_product(step):
                found[step.x] += step.outputs
        return found

    def segments_after(self, step: int) -> int:
        return len(self.segments) - bisect.bisect(self.segments, step, key=lambda s: s.steps.start)


def tape_of(walk: Walk) -> Tape:
    operations, results = _without_repeats(walk.operations, walk.results)
    operations = _without_dead(operations, results)
    active = _active_values(operations, walk.types)
    reach = reach_of(operations, results, walk.types, active)
    probed = probed_values(operations, reach)
    steps = _steps(_in_slots(operations, walk.types, active), results, walk.types, active, probed)
    last_use = {n: i for i, step in enumerate(steps) for n in step.inputs}
    last_use |= dict.fromkeys(results, len(steps))
    segments = _segments(steps, results, last_use, walk.types)
    return Tape(steps, segments, walk.constants, results, last_use, active, reach, probed)


def _is_use(operation: Operation) -> bool:
    return operation.function in (MULTIPLY, READ)


def _without_repeats(
    operations: Iterable[Operation], results: Sequence[int]
) -> tuple[list[Operation], list[int]]:
    """Products that cast and reshape one value alike are then seen to share their input."""
    first: dict[Any, tuple[int, ...]] = {}
    same: dict[int, int] = {}
    kept = []
    for function, given, outputs in operations:
        inputs = tuple(same.get(n, n) for n in given)
        is_move = function.name in (*MOVES, "helper") and len(inputs) == 1
        if is_move and (earlier := first.setdefault((function, inputs), outputs)) != outputs:
            same.update(zip(outputs, earlier, strict=True))
        else:
            kept.append(Operation(function, inputs, outputs))
    return kept, [same.get(n, n) for n in results]


def _without_dead(operations: Sequence[Operation], results: Sequence[int]) -> list[Operation]:
    needed, kept = set(results), []
    for operation in reversed(operations):
        if needed.intersection(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def _active_values(operations: Iterable[Operation], types: Sequence[ValueType]) -> frozenset[int]:
    active: set[int] = set()
    for operation in operations:
        if _is_use(operation) or active.intersection(operation.inputs):
            active.update(
                n for n in operation.outputs if jnp.issubdtype(types[n].dtype, jnp.inexact)
            )
    return frozenset(active)


def _in_slots(
    operations: Sequence[Operation], types: Sequence[ValueType], active: frozenset[int]
) -> list[list[Operation]]:
    """The runs of operations before each use of a weight, with that use, and then the last run.

    An operation waits for the one run that reads it, unless waiting would hold more. So an empty
    cache for every layer is not made at the start, nor a program compiled just for a reshape.
    """

    def size(values: Iterable[int]) -> int:
        return sum(math.prod(types[n].shape) for n in set(values) if n in active)

    slot = sum(map(_is_use, operations))
    slots: list[list[Operation]] = [[] for _ in range(slot + 1)]
    read_in: dict[int, set[int]] = collections.defaultdict(set)
    for operation in reversed(operations):
        slot -= _is_use(operation)
        readers = set().union(*(read_in[n] for n in operation.outputs))
        held = size(operation.inputs) if active.intersection(operation.inputs) else 0
        can_wait = not _is_use(operation) and len(readers) == 1 and held <= size(operation.outputs)
        own = min(readers) if can_wait else slot
        slots[own].append(operation)
        for n in operation.inputs:
            read_in[n].add(own)
    return [_in_order(own) for own in slots]


def _in_order(operations: list[Operation]) -> list[Operation]:
    return sorted(operations, key=lambda operation: operation.outputs[0])


def _steps(
    slots: Sequence[Sequence[Operation]],
    results: Sequence[int],
    types: Sequence[ValueType],
    active: frozenset[int],
    probed: frozenset[int],
) -> list[Step]:
    read_later, steps = set(results), collections.deque[Step]()
    programs: dict[Program, Program] = {}
    for slot in reversed(slots):
        run = list(slot)
        if run and _is_use(run[-1]):
            function, inputs, outputs = run.pop()
            steps.appendleft(
                MatrixStep(inputs, outputs, types[outputs[0]].shape, function == MULTIPLY)
            )
            read_later.update(inputs)
        if run:
            step = program_step(run, read_later, active, probed)
            steps.appendleft(step._replace(program=programs.setdefault(step.program, step.program)))
            read_later.update(step.inputs)
    return list(steps)


def program_step(
    run: Sequence[Operation],
    read_later: set[int],
    active: frozenset[int] = frozenset(),
    probed: frozenset[int] = frozenset(),
) -> ProgramStep:
    made = dict.fromkeys(n for operation in run for n in operation.outputs)
    inputs = tuple(dict.fromkeys(n for operation in run for n in operation.inputs if n not in made))
    outputs = tuple(n for n in made if n in read_later)
    local = {n: i for i, n in enumerate((*inputs, *made))}

    def renumbered(values: Iterable[int]) -> tuple[int, ...]:
        return tuple(local[n] for n in values)

    operations = tuple(Operation(f, renumbered(ins), renumbered(outs)) for f, ins, outs in run)
    kinds = (frozenset(renumbered(n for n in local if n in own)) for own in (active, probed))
    return ProgramStep(inputs, outputs, Program(operations, renumbered(outputs), *kinds))


def _segments(
    steps: Sequence[Step],
    results: Sequence[int],
    last_use: Mapping[int, int],
    types: Sequence[ValueType],
) -> list[Segment]:
    starts, made, previous_x = [0], 0, None
    live: dict[int, int] = {}  # The sizes of the segment's values that are still needed.
    for i, step in enumerate(steps):
        if is_product(step):
            if step.x != previous_x and made > _MADE_OVER_KEPT * sum(live.values()):
                starts, made, live = [*starts, i], 0, {}
            previous_x = step.x
        sizes = {n: math.prod(types[n].shape) for n in step.outputs}
        made += sum(sizes.values())
        live = {n: size for n, size in (live | sizes).items() if last_use[n] > i}

    computed, segments = {n for step in steps for n in step.outputs}, []
    for start, stop in itertools.pairwise([*starts, len(steps)]):
        own = {n for step in steps[start:stop] for n in step.outputs}
        read = {n for step in steps[start:stop] for n in step.inputs}
        read.update(results if stop == len(steps) else ())
        outputs = frozenset(n for n in own if last_use[n] >= stop)
        segments.append(Segment(range(start, stop), frozenset(read & computed) - own, outputs))
    return segments
