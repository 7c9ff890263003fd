"""Adds up, a batch at a time, how a quantized model's outputs differ from the float model's.

The device reduces each output to a few numbers for each position, and those are summed in float64.
"""

import collections
import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.calibration.comparison import Comparison, Measure, OutputChange, Position
from jaxquant.calibration.distances import Distance, are_probabilities, check_distance, is_float
from jaxquant.formats.trees import PyTree, Shape, path_name
from jaxquant.transform.tracing import is_array

# A value this low that both models share marks a class as ruled out. It would swamp the norm.
_RULED_OUT = -1e4
_SERIES_BELOW = 0.1


class Batch(NamedTuple):
    number: int
    args: tuple[Any, ...]
    mask: np.ndarray | None  # Booleans, shaped as the leading axes of the outputs.

    def is_masked(self, shape: Shape) -> bool:
        return self.mask is not None and shape[: self.mask.ndim] == self.mask.shape

    def counted(self, shape: Shape) -> np.ndarray:
        """Which values of an array of this shape count."""
        if self.mask is None or not self.is_masked(shape):
            return np.broadcast_to(True, shape)
        later_axes = tuple(range(self.mask.ndim, len(shape)))
        return np.broadcast_to(np.expand_dims(self.mask, later_axes), shape)


@dataclasses.dataclass
class _Sum:
    """Of a number that each position has."""

    total: float = 0.0
    count: int = 0
    worst: Position = Position(0, (), -math.inf)

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, values: Any, counted: np.ndarray, batch: int, repeats: int = 1) -> None:
        """A NaN counts as infinity, so that it is the worst."""
        values = np.asarray(values, np.float64)
        values = np.where(counted, np.where(np.isnan(values), np.inf, values), -np.inf)
        self.total += repeats * float(values.sum(where=counted))
        self.count += repeats * int(counted.sum())
        if (largest := float(values.max())) > self.worst.distance:
            index = np.unravel_index(values.argmax(), values.shape)
            self.worst = Position(batch, tuple(map(int, index)), largest)


@dataclasses.dataclass
class _OutputSums:
    changed: _Sum = dataclasses.field(default_factory=_Sum)  # One where the choice differs.
    squared_error: _Sum = dataclasses.field(default_factory=_Sum)
    squared_norm: _Sum = dataclasses.field(default_factory=_Sum)
    not_finite: _Sum = dataclasses.field(default_factory=_Sum)

    def change(self) -> OutputChange:
        error = _relative(self.squared_error.total, self.squared_norm.total)
        return OutputChange(
            error if self.squared_error.count else None,
            1 - self.changed.mean if self.changed.count else None,
        )

    def worst(self) -> Position:
        """An error is set against the mean norm, or a position near zero would always be worst."""
        if not self.squared_error.count:
            return self.changed.worst
        worst = self.squared_error.worst
        return worst._replace(distance=_relative(worst.distance, self.squared_norm.mean))


class Differences:
    """The sums so far. It keeps no outputs."""

    def __init__(self, distance: Distance, next_token: bool = False) -> None:
        self._distance, self._next_token = distance, next_token
        self._outputs: dict[str, _OutputSums] = collections.defaultdict(_OutputSums)
        self._distances = _Sum()  # Under "kl" or a callable.
        self._has_probabilities = distance == "kl" or next_token  # Until one position has not.
        self._losses = _Sum(), _Sum()  # The float model's, and the quantized model's.

    def add(self, batch: Batch, expected: PyTree, found: PyTree) -> None:
        """`expected` is the float model's result, and `found` the quantized model's."""
        wanted, given = numeric_outputs(expected), numeric_outputs(found)
        self._check(batch, wanted, given)
        floats = [path for path, a in wanted.items() if is_float(a)]
        counts = {path: self._add_output(batch, path, a, given[path]) for path, a in wanted.items()}
        if not any(counts.values()):
            return
        if callable(self._distance):
            self._add_custom(batch, expected, found, counts[(floats or list(wanted))[0]])
        elif self._distance == "kl":
            self._add_divergence(batch, wanted[floats[0]], given[floats[0]])
        if self._next_token:
            self._add_losses(batch, [wanted[p] for p in floats], [given[p] for p in floats])
        if self._has_probabilities:
            flags = np.asarray(are_probabilities(wanted[floats[0]]))
            self._has_probabilities = bool(flags[batch.counted(flags.shape)].all())

    def result(self) -> Comparison:
        if not self._outputs:
            raise ValueError("There is nothing to compare: every batch is empty, or masked out.")
        if self._has_probabilities:
            raise ValueError(
                "The KL divergence and perplexity need logits, but fn returns probabilities. Leave "
                "out its softmax."
            )
        floats = {path: sums for path, sums in self._outputs.items() if sums.squared_error.count}
        judged = floats or self._outputs
        counts = [max(sums.changed.count, sums.squared_error.count) for sums in judged.values()]
        worst_of_each = [sums.worst()._replace(output=path) for path, sums in judged.items()]
        worst = max(worst_of_each, key=lambda position: position.distance)
        choices = [sums.changed for sums in judged.values() if sums.changed.count]
        measure: Measure
        if self._distance != "mse":
            measure = "custom" if callable(self._distance) else "kl"
            distance, worst = self._distances.mean, self._distances.worst
        elif floats:
            error = sum(sums.squared_error.total for sums in floats.values())
            norm = sum(sums.squared_norm.total for sums in floats.values())
            measure, distance = "relative error", _relative(error, norm)
        else:
            measure = "changed"
            distance = sum(sums.changed.total for sums in judged.values()) / sum(counts)
        float_perplexity, perplexity = map(_perplexity, self._losses)
        return Comparison(
            measure=measure,
            distance=distance,
            agreement=1 - choices[0].mean if len(choices) == 1 else None,
            positions=choices[0].count if len(choices) == 1 else sum(counts),
            not_finite=int(sum(sums.not_finite.total for sums in floats.values())),
            worst=worst,
            perplexity=perplexity,
            float_perplexity=float_perplexity,
            outputs={path: sums.change() for path, sums in self._outputs.items()},
        )

    def _check(self, batch: Batch, wanted: dict[str, Any], given: dict[str, Any]) -> None:
        shapes = [{path: a.shape for path, a in side.items()} for side in (wanted, given)]
        if not wanted:
            raise ValueError("fn returns no array of numbers, so there is nothing to compare.")
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"fn returns arrays of the shapes {shapes[0]} with params, but {shapes[1]} with "
                "qparams."
            )
        masked = list(shapes[0].values())
        if self._distance == "kl":
            logits = list(filter(is_float, wanted.values()))
            check_distance("kl", logits, list)
            masked = [logits[0].shape[:-1]]
        if batch.mask is not None and not any(map(batch.is_masked, masked)):
            raise ValueError(
                f"mask has shape {batch.mask.shape} on batch {batch.number}. It needs one value "
                f"for each position of fn's outputs, whose shapes are {list(shapes[0].values())}."
            )

    def _add_output(self, batch: Batch, path: str, a: jax.Array, b: jax.Array) -> int:
        """Returns how many of its positions count."""
        has_vectors = is_float(a) and (self._distance == "kl" or _holds_vectors(a.shape, batch))
        counted = batch.counted(a.shape[:-1] if has_vectors else a.shape)
        if not a.size or not counted.any():
            return 0
        sums = self._outputs[path]
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            sums.changed.add(a != b, counted, batch.number)
            return int(counted.sum())
        vectors = jax.device_get(
            _compare_vectors(*(x if has_vectors else x[..., None] for x in (a, b)))
        )
        if (broken := np.argwhere(counted & ~vectors.is_sound)).shape[0]:
            place = f"{path}{broken[0].tolist()}"
            raise ValueError(
                f"The float model's output on batch {batch.number} holds NaN or infinity, at "
                f"{place}. If that is padding, leave it out with `mask`."
            )
        for total, (scale, squares) in (
            (sums.squared_error, vectors.error),
            (sums.squared_norm, vectors.norm),
        ):
            total.add(np.square(scale, dtype=np.float64) * squares, counted, batch.number)
        sums.not_finite.add(~np.isfinite(vectors.error[0]), counted, batch.number)
        if has_vectors and a.shape[-1] > 1:
            sums.changed.add(~vectors.is_same_choice, counted, batch.number)
        return int(counted.sum())

    def _add_custom(self, batch: Batch, expected: PyTree, found: PyTree, positions: int) -> None:
        value = custom_distance(self._distance, batch, expected, found)
        if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
            raise TypeError(f"distance must return one number, not {value!r}.")
        self._distances.add(value, np.array(True), batch.number, repeats=positions)

    def _add_divergence(self, batch: Batch, expected: jax.Array, found: jax.Array) -> None:
        counted = batch.counted(expected.shape[:-1])
        self._distances.add(_divergence(expected, found), counted, batch.number)

    def _add_losses(self, batch: Batch, expected: list[jax.Array], found: list[jax.Array]) -> None:
        tokens = np.asarray(batch.args[0] if batch.args else None)
        shapes = [a.shape for a in expected]
        if (
            tokens.dtype.kind not in "iu"
            or not tokens.ndim
            or [s[:-1] for s in shapes] != [tokens.shape]
        ):
            raise ValueError(
                "next_token=True needs fn(params, tokens, ...) to take integer tokens[..., length] "
                f"and return logits[..., length, vocabulary], but it returns the shapes {shapes}."
            )
        is_real, following = batch.counted(tokens.shape), np.roll(tokens, -1, axis=-1)
        counted = is_real & np.roll(is_real, -1, axis=-1)
        counted[..., -1] = False
        size = shapes[0][-1]
        if (unknown := following[counted & ((following < 0) | (following >= size))]).size:
            raise ValueError(
                f"Batch {batch.number} has a token {unknown[0]}, but the logits are for 0 to "
                f"{size - 1}. If that is padding, leave it out with `mask`."
            )
        for losses, logits in zip(self._losses, (*expected, *found), strict=True):
            losses.add(_negative_log_likelihood(logits, following), counted, batch.number)


def numeric_outputs(result: PyTree) -> dict[str, jax.Array]:
    """The arrays of a result by their paths, without random keys."""
    return {
        path_name(path): a
        for path, a in jax.tree.leaves_with_path(result)
        if is_array(a) and not jnp.issubdtype(a.dtype, jax.dtypes.extended)
    }


def custom_distance(distance: Any, batch: Batch, expected: PyTree, found: PyTree) -> Any:
    """Under a mask, the function gets only the positions that count, along one leading axis."""

    def kept(a: Any) -> Any:
        return a[batch.mask] if is_array(a) and batch.is_masked(a.shape) else a

    return distance(*jax.tree.map(kept, (expected, found)))


def _holds_vectors(shape: Shape, batch: Batch) -> bool:
    """Whether an output's last axis runs along one position, rather than over positions."""
    if batch.mask is not None and shape == batch.mask.shape:
        return False
    lengths = {a.shape[:1] for a in jax.tree.leaves(batch.args) if is_array(a)}
    return len(shape) > 1 or (len(shape) == 1 and shape not in lengths)


def _relative(squared_error: float, squared_norm: float) -> float:
    if not squared_norm:
        return math.inf if squared_error else 0.0
    return math.sqrt(squared_error / squared_norm)


def _perplexity(losses: _Sum) -> float | None:
    with np.errstate(over="ignore"):
        return float(np.exp(losses.mean)) if losses.count else None


def _widened(a: jax.Array) -> jax.Array:
    return a.astype(jnp.float32) if a.dtype.itemsize < 4 else a


class _Vectors(NamedTuple):
    """A value for each position. A pair `(scale, squares)` stands for `scale**2 * squares`."""

    error: tuple[Any, Any]
    norm: tuple[Any, Any]
    is_same_choice: Any
    is_sound: Any  # The float model's values are finite, but for classes that are ruled out.


@jax.jit
def _compare_vectors(expected: jax.Array, found: jax.Array) -> _Vectors:
    def sum_of_squares(a: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = abs(a).max(-1, keepdims=True)  # Dividing by it keeps the squares within range.
        return scale[..., 0], jnp.square(abs(a) / jnp.where(scale > 0, scale, 1)).sum(-1)

    a, b = _widened(expected), _widened(found)
    is_ruled_out = (a == b) & (a.real <= _RULED_OUT)
    has_finite = jnp.isfinite(a).any(-1)
    return _Vectors(
        error=sum_of_squares(jnp.where(is_ruled_out, 0, b - a)),
        norm=sum_of_squares(jnp.where(is_ruled_out | jnp.isinf(a), 0, a)),
        is_same_choice=(a.real.argmax(-1) == b.real.argmax(-1)) & jnp.isfinite(b.real.max(-1)),
        is_sound=(jnp.isfinite(a) | (a == -jnp.inf)).all(-1) & (has_finite | (a.shape[-1] == 1)),
    )


@jax.jit
def _divergence(expected: jax.Array, found: jax.Array) -> jax.Array:
    """KL(p || q) = sum p * (exp(t) - 1 - t), with t = log(q / p).

    The usual sum of -p * t cancels, and leaves noise of 1e-7 in float32. These terms all add up.
    """
    log_p, log_q = (jax.nn.log_softmax(_widened(a)) for a in (expected, found))
    p, q, t = jnp.exp(log_p), jnp.exp(log_q), log_q - log_p
    series = t * t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t / 120)))
    terms = jnp.where(abs(t) < _SERIES_BELOW, p * series, q - p - p * t)
    return jnp.where(p == 0, q, terms).sum(-1)


@jax.jit
def _negative_log_likelihood(logits: jax.Array, targets: jax.Array) -> jax.Array:
    classes = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    is_target = classes == targets[..., None].astype(jnp.int32)
    return -jnp.where(is_target, jax.nn.log_softmax(_widened(logits)), 0).sum(-1)
