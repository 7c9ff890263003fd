"""The second moments of a weight's inputs, summed on the host."""

import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxquant.transform.discovery import Use

# Chosen by the divergence of language models. It is relative to each input's own energy, since a
# few inputs of such a model are thousands of times as strong as the rest.
_DAMPING = 0.1
_LEAST_ENERGY = 1e-3  # Of the mean, for inputs that happened to be dead.


class Moments(NamedTuple):
    sums: np.ndarray  # Of `x.T @ x`, as `[*stack, depth, depth]`, or its diagonal.
    counts: np.ndarray  # The rows of `x`, as `[*stack, 1]`.

    def regularized(self) -> np.ndarray:
        """Positive definite, and the nearer to the identity the less data there was."""
        is_full = self.sums.ndim > self.counts.ndim
        energy = np.diagonal(self.sums, 0, -2, -1) if is_full else self.sums
        mean = energy.mean(-1, np.float64, keepdims=True)
        unit = np.where(mean > 0, mean, 1).astype(np.float32)
        counts = np.maximum(self.counts, 1).astype(np.float32)
        diagonal = energy / unit + _LEAST_ENERGY + 1 / counts
        if not is_full:
            return diagonal
        # With fewer rows than inputs, most of the correlations are chance.
        damping = np.maximum(_DAMPING, energy.shape[-1] / counts)
        moments = self.sums / (unit * (1 + damping))[..., None]
        np.einsum("...ii->...i", moments)[...] = diagonal
        return moments


class Sums:
    """The running sums on the host. Each matrix of each stack has an id."""

    def __init__(self, full: bool) -> None:
        self.full = full
        self.deepest_stack = 1
        self._of_leaf: dict[int, Moments] = {}
        self._of_matrix: list[tuple[np.ndarray, np.ndarray]] = []
        self._lock = threading.Lock()  # Devices call back side by side.

    def allocate(self, leaf: int, shape: tuple[int, ...], use: Use) -> np.ndarray:
        """Returns the ids, with the stack axes of `shape` and ones for the rest."""
        stack, first = shape[: use.batch_dims], len(self._of_matrix)
        moment = (math.prod(shape[a] for a in use.axis),) * (1 + self.full)
        sums, counts = np.zeros((*stack, *moment), np.float32), np.zeros((*stack, 1), np.int64)
        self._of_leaf[leaf] = Moments(sums, counts)
        self._of_matrix.extend(zip(sums.reshape(-1, *moment), counts.reshape(-1, 1), strict=True))
        self.deepest_stack = max(self.deepest_stack, math.prod(stack))
        ids = np.arange(first, len(self._of_matrix), dtype=np.int32)
        return ids.reshape(*stack, *[1] * (len(shape) - len(stack)))

    @property
    def nbytes(self) -> int:
        return sum(moments.sums.nbytes for moments in self._of_leaf.values())

    def drain(self) -> Iterator[tuple[int, Moments]]:
        """Hands over each leaf's moments, since JAX's caches keep this object alive."""
        self._of_matrix.clear()
        for leaf in list(self._of_leaf):
            yield leaf, self._of_leaf.pop(leaf)

    def add(self, *arrays: Any) -> None:
        """Takes `ids[n, any]`, and the `sums[n, ...]` and `counts[n]` for the matrices of each."""
        with self._lock, np.errstate(all="ignore"):
            for ids, moment, rows in zip(*map(np.asarray, arrays), strict=True):
                for matrix in np.unique(ids):
                    sums, counts = self._of_matrix[matrix]
                    sums += moment
                    counts += rows
