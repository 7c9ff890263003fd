"""Finds the weights whose quantization costs most at a function's output.

A weight's cost is the distance when it alone is quantized, and takes a forward pass to measure. So
one backward pass first picks those worth measuring. It estimates a cost as `sum((g * change)**2)`,
where `g` is the gradient along a random direction in the output. That is the diagonal of the
Gauss-Newton matrix, as in Optimal Brain Damage (LeCun, Denker and Solla, 1989).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration.differences import (
    Batch,
    Differences,
    custom_distance,
    numeric_outputs,
)
from jaxquant.calibration.distances import Distance, is_float, random_direction
from jaxquant.calibration.programs import jit_arrays
from jaxquant.calibration.progress import progress_bar
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.trees import PyTree, path_name
from jaxquant.transform.adapted import Adapted, merged
from jaxquant.transform.tracing import array_paths, split_arrays, stands_for_array

_SPARE_CANDIDATES = 5

Arrays = dict[str, jax.Array]  # By their paths.


class WeightCosts:
    """Each trial swaps one array of the float model, so all of them run its compiled program."""

    def __init__(
        self, run_float: Callable[..., PyTree], params: PyTree, qparams: PyTree, distance: Distance
    ) -> None:
        before, after = _by_path(params), _by_path(qparams)
        shapes = [{path: w.shape for path, w in side.items()} for side in (before, after)]
        if different := sorted(shapes[0].items() ^ shapes[1].items()):
            raise ValueError(
                "The costliest weights can be found only if both models have the same weights, of "
                f"the same shapes, but they differ at {different[0][0]!r}."
            )
        self._changed = {
            path: after[path] for path, w in before.items() if _differs(w, after[path])
        }
        self._floats = {path: _as_floats(w) for path, w in before.items()}
        self._rebuild = split_arrays(params)[1]
        self._run_float, self._distance = run_float, distance

    def costliest(self, count: int, batches: Sequence[Batch]) -> dict[str, float]:
        candidates = list(self._changed)
        wanted = count + max(count, _SPARE_CANDIDATES)
        if len(candidates) > wanted and (estimates := self._estimates(batches)):
            candidates = sorted(candidates, key=lambda path: -estimates[path])[:wanted]
        differences = {path: Differences(self._distance) for path in candidates}
        total = len(batches) * len(candidates)
        with progress_bar(desc="Measuring weights", total=total, disable=None) as progress:
            for batch in batches:
                expected = self._run(self._floats, batch.args)
                for path, sums in differences.items():
                    sums.add(batch, expected, self._run(self._with_only(path), batch.args))
                    progress.update()
        costs = {path: sums.result().distance for path, sums in differences.items()}
        return dict(sorted(costs.items(), key=lambda item: -item[1])[:count])

    def _with_only(self, path: str) -> Arrays:
        rounded = _as_floats(self._changed[path]).astype(self._floats[path].dtype)
        return self._floats | {path: rounded}

    def _run(self, weights: Arrays, args: tuple[Any, ...]) -> PyTree:
        return self._run_float(self._rebuild(weights[path] for path in self._floats), *args)

    def _estimates(self, batches: Sequence[Batch]) -> dict[str, float] | None:
        """None if the gradient says nothing, as when outputs are integers or a weight is NaN."""
        estimates = dict.fromkeys(self._changed, 0.0)
        gradients_of, rng = jit_arrays(self._gradients), np.random.default_rng(0)
        for batch in progress_bar(batches, desc="Ranking weights", disable=None):
            try:
                direction = self._direction(batch, rng)
                gradients = gradients_of(self._floats, direction, batch.args)
            except (TypeError, ValueError, NotImplementedError):  # JAX cannot differentiate it.
                return None
            for path, q in self._changed.items():
                estimates[path] += float(_estimate(gradients.pop(path), self._floats[path], q))
        return estimates if 0 < sum(estimates.values()) < math.inf else None

    def _direction(self, batch: Batch, rng: np.random.Generator) -> Arrays:
        result = self._run(self._floats, batch.args)
        floats = {path: a for path, a in numeric_outputs(result).items() if is_float(a)}

        def rebuild(arrays: list[jax.Array]) -> PyTree:
            moved = dict(zip(floats, arrays, strict=True))
            return jax.tree.map_with_path(lambda path, a: moved.get(path_name(path), a), result)

        distance = self._distance
        if callable(distance):
            distance = functools.partial(custom_distance, distance, batch)
        directions = random_direction(distance, list(floats.values()), rebuild, rng)
        return {
            path: jnp.where(batch.counted(a.shape), a, 0) if batch.is_masked(a.shape) else a
            for path, a in zip(floats, directions, strict=True)
        }

    def _gradients(self, floats: Arrays, direction: Arrays, args: tuple[Any, ...]) -> Arrays:
        def float_outputs(weights: Arrays) -> Arrays:
            outputs = numeric_outputs(self._run(floats | weights, args))
            return {path: outputs[path] for path in direction}

        _, pull_back = jax.vjp(float_outputs, {path: floats[path] for path in self._changed})
        return pull_back(direction)[0]


def _by_path(tree: PyTree) -> dict[str, Any]:
    return dict(zip(map(path_name, array_paths(tree)), split_arrays(tree)[0], strict=True))


def _differs(w: Any, q: Any) -> bool:
    if w is q:
        return False
    return stands_for_array(q) or stands_for_array(w) or (is_float(w) and not (w == q).all())


def _as_floats(w: Any) -> jax.Array:
    return merged(w) if isinstance(w, Adapted) else dequantize(w)


@jax.jit
def _estimate(gradient: jax.Array, w: jax.Array, q: Any) -> jax.Array:
    change = _as_floats(q).astype(jnp.float32) - w.astype(jnp.float32)
    return jnp.square(gradient.astype(jnp.float32) * change).sum()
