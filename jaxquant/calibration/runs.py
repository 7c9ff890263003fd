"""Gives each batch the tape that it runs, and runs it forwards."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxquant.calibration.batches import Arguments, signature_of
from jaxquant.calibration.devices import Devices
from jaxquant.calibration.intercepted import intercepted
from jaxquant.calibration.matrices import Matrices
from jaxquant.calibration.operations import MULTIPLY, READ, Function, Operation, ValueType
from jaxquant.calibration.steps import MatrixStep, MatrixUse, ReadRows
from jaxquant.calibration.tape import Tape, program_step, tape_of
from jaxquant.calibration.walk import walk
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.trees import PyTree
from jaxquant.transform.tracing import Traced, split_arrays, trace

Values = dict[int, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One batch."""

    traced: Traced  # That of the first batch whose arguments have the same types.
    tape: Tape
    arguments: Sequence[Any]  # The arrays that are no weights.
    devices: Devices

    def read(self, numbers: Iterable[int], values: Values) -> list[Any]:
        return [values[n] if n in values else self.given(n) for n in numbers]

    def given(self, number: int) -> Any:
        return (
            self.arguments[number] if number < len(self.arguments) else self.tape.constants[number]
        )

    def forward(
        self, steps: range, values: Values, rows_of: ReadRows, keeps_all: bool = False
    ) -> Iterator[tuple[int, list[MatrixUse]]]:
        """Adds to `values`, and gives the uses of each step that has matrices."""
        for i in steps:
            step = self.tape.steps[i]
            args = self.read(step.inputs, values)
            if isinstance(step, MatrixStep):
                uses = step.uses(args, self.devices)
                results = [step.forward(args, uses, rows_of)]
                yield i, uses
            else:
                results = step.program.forward(args)
            # Waiting keeps JAX from allocating the results of many steps at once.
            values.update(zip(step.outputs, jax.block_until_ready(results), strict=True))
            for n in () if keeps_all else step.inputs:
                if self.tape.last_use[n] == i:
                    values.pop(n, None)

    def result(self, read_rows: ReadRows) -> PyTree:
        """What the model returns with these matrices, of which it holds one at a time."""
        values: Values = {}
        for _ in self.forward(range(len(self.tape.steps)), values, read_rows):
            pass
        return self.traced.rebuild_result(map(jnp.asarray, self.read(self.tape.results, values)))


def runs_of(
    fn: Callable[..., Any], params: PyTree, batches: Sequence[Arguments], matrices: Matrices
) -> list[Run]:
    """Batches of one type share a trace, and also a tape unless their values decide its course."""
    devices, of_params = matrices.devices, split_arrays(params)[0]
    signatures: list[Any] = []
    traces: list[tuple[Traced, Jaxpr, list[int]]] = []
    tapes: dict[int, Tape] = {}
    runs = []
    for batch in batches:
        if (signature := signature_of(batch)) not in signatures:
            traced = trace(fn, (params, *batch), {})
            signatures.append(signature)
            traces.append((traced, *intercepted(traced, matrices)))
        kind = signatures.index(signature)
        traced, jaxpr, places = traces[kind]
        arrays = [*of_params, *split_arrays(batch)[0]]
        given = [dequantize(arrays[place]) for place in places]
        with devices.active():
            tape = tapes.get(kind)
            if tape is None:
                walked = walk(jaxpr, given, devices, _one_at_a_time(matrices))
                tape = tape_of(walked)
                if not walked.made_decisions:
                    tapes[kind] = tape
            arguments = [devices.as_operand(a[...] if isinstance(a, jax.Ref) else a) for a in given]
        runs.append(Run(traced, tape, arguments, devices))
    return runs


def _one_at_a_time(matrices: Matrices) -> Callable[..., Sequence[Any]]:
    def compute(function: Function, args: list[Any], types: list[ValueType]) -> Sequence[Any]:
        inputs = tuple(range(len(args)))
        outputs = tuple(range(len(args), len(args) + len(types)))
        if function in (MULTIPLY, READ):
            step = MatrixStep(inputs, outputs, types[0].shape, function == MULTIPLY)
            return [step.forward(args, step.uses(args, matrices.devices), matrices.float_rows)]
        operation = Operation(function, inputs, outputs)
        return program_step([operation], set(outputs)).program.forward(args)

    return compute
