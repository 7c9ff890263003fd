"""Decides whether contracting some axes of a `QArray` is a product that the kernels compute."""

import dataclasses
from collections.abc import Collection

from jaxquant.formats.qarray import QArray, grouped_axes, kept_axes
from jaxquant.kernels.interface import Epilogue, Product
from jaxquant.ops.options import Compute


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The axes of the array, in the order in which the kernels flatten them."""

    batch: tuple[int, ...]
    inner: tuple[int, ...]
    outer: tuple[int, ...]
    transposed: bool  # The channels are contracted, and not the axes that groups run along.

    def flipped(self) -> "Contraction":
        """The contraction of the backward pass."""
        return Contraction(self.batch, self.outer, self.inner, not self.transposed)

    def product(self, compute: Compute, epilogue: Epilogue) -> Product:
        """int8 compute needs groups that run along the contracted axes, and is float otherwise."""
        return Product(self.transposed, None if self.transposed else compute, epilogue=epilogue)


def of_float_matrix(contracted: int) -> Contraction:
    """The kernels see a float matrix as it lies: its rows are the channels."""
    return Contraction((), (contracted,), (1 - contracted,), transposed=contracted == 0)


def plan(q: QArray, contracted: Collection[int], batch: Collection[int]) -> Contraction | None:
    """Returns None unless `contracted` is exactly the grouped axes, or exactly the channels."""
    grouped = grouped_axes(q)
    if any(axis in batch for axis in grouped):
        return None
    channels = tuple(axis for axis in kept_axes(q) if axis not in batch)

    def longer_than_one(axes: Collection[int]) -> set[int]:
        return {axis for axis in axes if q.shape[axis] != 1}

    for inner, outer, transposed in ((grouped, channels, False), (channels, grouped, True)):
        if longer_than_one(inner) == longer_than_one(contracted):
            return Contraction(tuple(sorted(batch)), inner, outer, transposed)
    return None
