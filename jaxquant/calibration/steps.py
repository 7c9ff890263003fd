"""The two kinds of step that calibration runs: a compiled program, and a use of some matrices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.calibration import dependence
from jaxquant.calibration.devices import Devices, with_automatic_axes, with_type_of
from jaxquant.calibration.operations import Operation
from jaxquant.formats.trees import Shape
from jaxquant.transform.eager import compiled

_FEWEST_PARTS = 8

ReadRows = Callable[[int], jax.Array]  # From a matrix's number to its float32 `[channels, depth]`.


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations on values that are numbered from 0, starting with the program's arguments.

    A value is *active* if it is a float that depends on a weight by way of floats.
    """

    operations: tuple[Operation, ...]
    results: tuple[int, ...]
    active: frozenset[int]
    probed: frozenset[int]  # As in `dependence.py`.

    @functools.cached_property
    def forward(self) -> Callable[[list[Any]], list[Any]]:
        return compiled(_forward, self, self)

    @functools.cached_property
    def backward(self) -> Callable[[list[Any], list[Any]], dict[int, Any]]:
        """From the arguments, and each result's gradient or None, to the active ones' gradients."""
        return compiled(_backward, self, self)

    @functools.cached_property
    def side_by_side(self) -> Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]:
        """Runs the float model and the quantized one, which has None for what is not active."""
        return compiled(_side_by_side, self, self)


def _all_values(program: Program, args: list[Any]) -> dict[int, Any]:
    values = dict(enumerate(args))
    for function, inputs, outputs in program.operations:
        values.update(zip(outputs, function.run(*(values[n] for n in inputs)), strict=True))
    return values


def _forward(program: Program, args: list[Any]) -> list[Any]:
    values = _all_values(program, args)
    return [with_automatic_axes(jnp.asarray(values[n])) for n in program.results]


def _backward(program: Program, args: list[Any], gradients: list[Any]) -> dict[int, Any]:
    if program.probed:
        values = _all_values(program, args)
        given = {
            n: with_type_of(values[n], g)
            for n, g in zip(program.results, gradients, strict=True)
            if g is not None
        }
        found = dependence.pull_back(
            program.operations, values, given, program.active, program.probed
        )
        return jax.tree.map(with_automatic_axes, found)

    def run(active: dict[int, Any]) -> list[Any]:
        results = _forward(program, [active.get(i, a) for i, a in enumerate(args)])
        return [y for y, g in zip(results, gradients, strict=True) if g is not None]

    _, pull_back = jax.vjp(run, {i: a for i, a in enumerate(args) if i in program.active})
    return pull_back([g for g in gradients if g is not None])[0]


def _side_by_side(program: Program, args: list[Any], changed_args: list[Any]) -> Any:
    """Both take the float model's decisions, such as its routing, so that their rows match."""
    values = dict(enumerate(args))
    changed = {i: a for i, a in enumerate(changed_args) if a is not None}
    for function, inputs, outputs in program.operations:
        values.update(zip(outputs, function.run(*(values[n] for n in inputs)), strict=True))
        if program.active.intersection(outputs):
            results = function.run(*(changed.get(n, values[n]) for n in inputs))
            changed.update(
                (n, y) for n, y in zip(outputs, results, strict=True) if n in program.active
            )
    results = [values[n] for n in program.results], [changed.get(n) for n in program.results]
    return jax.tree.map(lambda a: with_automatic_axes(jnp.asarray(a)), results)


class ProgramStep(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    program: Program


class MatrixUse(NamedTuple):
    """What one matrix does in a step."""

    matrix: int
    # The parts that meet it, or None for all. The list is padded with parts that do not exist.
    parts: np.ndarray | None
    channels: np.ndarray | None  # `[paired, outer]`, or None for all of them in order.

    def own(self, a: Any) -> Any:
        """The parts of `a` that meet the matrix, with zeros for padding."""
        return a if self.parts is None else _take_parts(a, self.parts)


class MatrixStep(NamedTuple):
    """One `multiply_p` or `read_p`."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shape: Shape
    is_product: bool

    @property
    def x(self) -> int:
        """The value that a product multiplies."""
        return self.inputs[0]

    def uses(self, args: Sequence[Any], devices: Devices) -> list[MatrixUse]:
        given, *channels = map(devices.on_host, args[self.is_product :])
        ids, sets = given.ravel(), np.zeros(given.size, int)
        distinct: Any = [None]
        if channels:
            distinct, order = np.unique(channels[0], axis=0, return_inverse=True)
            sets = np.repeat(order.ravel(), ids.size // order.size)
        kinds, uses = np.where(ids < 0, -1, ids * len(distinct) + sets), []
        for kind in np.unique(kinds[kinds >= 0]).tolist():
            matrix, own_set = divmod(kind, len(distinct))
            uses.append(MatrixUse(matrix, _padded(kinds == kind), distinct[own_set]))
        return uses

    def forward(self, args: Sequence[Any], uses: list[MatrixUse], rows_of: ReadRows) -> jax.Array:
        def result(use: MatrixUse) -> jax.Array:
            if self.is_product:
                return _multiply(use.own(args[0]), rows_of(use.matrix), use.channels)
            count = self.shape[0] if use.parts is None else len(use.parts)
            return _read(rows_of(use.matrix), use.channels, count)

        return _by_use(result, uses, self.shape)

    def backward(
        self, x: jax.Array, g: jax.Array, uses: list[MatrixUse], rows_of: ReadRows
    ) -> jax.Array:
        """The gradient at a product's input."""
        return _by_use(
            lambda use: _multiply(use.own(g), rows_of(use.matrix), use.channels, transposed=True),
            uses,
            x.shape,
        )


Step = ProgramStep | MatrixStep


def is_product(step: Step) -> TypeGuard[MatrixStep]:
    return isinstance(step, MatrixStep) and step.is_product


def _padded(is_own: np.ndarray) -> np.ndarray | None:
    if is_own.all():
        return None
    own = np.flatnonzero(is_own).astype(np.int32)
    # Padding to a power of two keeps the number of programs to compile small.
    length = max(min(_FEWEST_PARTS, len(is_own) // _FEWEST_PARTS), 1 << (len(own) - 1).bit_length())
    return np.pad(own, (0, length - len(own)), constant_values=len(is_own))


def _by_use(
    result: Callable[[MatrixUse], jax.Array], uses: list[MatrixUse], shape: Shape
) -> jax.Array:
    if uses and uses[0].parts is None:
        return result(uses[0])
    y = jnp.zeros(shape, jnp.float32)
    for use in uses:
        y = _put_parts(y, use.parts, result(use))
    return y


@jax.jit
def _take_parts(a: jax.Array, parts: jax.Array) -> jax.Array:
    return a.at[parts].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, donate_argnums=0)
def _put_parts(y: jax.Array, parts: jax.Array, own: jax.Array) -> jax.Array:
    return y.at[parts].set(own, mode="drop")


@functools.partial(jax.jit, static_argnames="transposed")
def _multiply(
    x: jax.Array, rows: jax.Array, channels: jax.Array | None, transposed: bool = False
) -> jax.Array:
    w = rows[None] if channels is None else rows[channels]
    w = w if transposed else w.mT
    if len(w) == 1:  # XLA:CPU is much faster with no batch axis.
        y = jnp.dot(x.reshape(-1, x.shape[-1]), w[0], precision=lax.Precision.HIGHEST)
        return y.reshape(*x.shape[:-1], -1)
    return jnp.einsum("pbrk,bkn->pbrn", x, w, precision=lax.Precision.HIGHEST)


@functools.partial(jax.jit, static_argnums=2)
def _read(rows: jax.Array, channels: jax.Array | None, count: int) -> jax.Array:
    return lax.broadcast(rows if channels is None else rows[channels[0]], [count])
