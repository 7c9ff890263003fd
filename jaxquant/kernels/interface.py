"""What every back end provides."""

import dataclasses
from typing import Literal, Protocol

import jax

from jaxquant.formats.qarray import QArray

# int8 compute rounds `x * (TIE_BREAK / scale)`. 16-bit activations often lie exactly between two
# codes, and this sends them away from zero on every back end, however it rounds the quotient.
TIE_BREAK = 1 + 2**-18


@dataclasses.dataclass(frozen=True)
class Product:
    """Which product of `x[*batch, rows, inner]` and `q[*batch, channels, depth]` to compute."""

    transposed: bool = False  # `inner` is the channels, as in the backward pass, not the depth.
    compute: Literal["int8"] | None = None  # Never set together with `transposed`.


class Backend(Protocol):
    """A module with these functions. No operand is empty, and `q` is as `as_matrices` gives it."""

    def refusal(self, q: QArray, product: Product) -> str | None:
        """Why `run` cannot be used, or None if it can."""

    def describe(self, rows: int, q: QArray, product: Product, platform: str) -> str:
        """The kernel that `run` would use."""

    def run(self, x: jax.Array, q: QArray, product: Product) -> jax.Array:
        """The product, as float32 `[*batch, rows, outer]`."""
