"""Shows along which axis `vmap` has stacked an array, which it does not tell a pytree.

An array's place in a `QArray` is noted while `vmap` maps it. The note travels in the tree's
structure, and is compared with the array that takes that place when `vmap` builds its result.
"""

import dataclasses
from typing import Any

from jaxquant.compat import mapped_axis, unmapped


@dataclasses.dataclass(frozen=True)
class MappedArray:
    """Describes an array under `vmap`, without keeping its tracer alive."""

    shape: tuple[int, ...]  # Of one example.
    axis: int
    size: int
    depth: int  # How many calls of `vmap` are mapping it.
    stacked_id: int  # Of the array that holds all the examples.

    @classmethod
    def of(cls, a: Any) -> "MappedArray | None":
        if (axis := mapped_axis(a)) is None:
            return None
        return cls(a.shape, axis, unmapped(a).shape[axis], _depth(a), id(unmapped(a)))

    def axes_in(self, result: Any) -> set[int]:
        """The `out_axes` that would have made `result` of it. None would, if that is no result."""
        shape = getattr(result, "shape", ())
        if len(shape) != len(self.shape) + 1 or _depth(result) != self.depth - 1:
            return set()
        if id(result) == self.stacked_id:
            return {self.axis}
        return {
            axis
            for axis in range(len(shape))
            if axis != self.axis and shape == (*self.shape[:axis], self.size, *self.shape[axis:])
        }


def _depth(a: Any) -> int:
    return 0 if unmapped(a) is None else 1 + _depth(unmapped(a))
