"""What every back end provides."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import element_of
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import QArray, groups_fill_chunks
from jaxquant.kernels.device import Device

Matrices = QArray | jax.Array  # `[*batch, channels, depth]`; a QArray as `as_matrices` gives it.
Activation = Callable[[jax.Array], jax.Array]

# The activations that a kernel may apply itself: they are elementwise, and every compiler has them.
FUSED_ACTIVATIONS = (jax.nn.gelu, jax.nn.relu, jax.nn.sigmoid, jax.nn.silu, jnp.tanh)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What becomes of the wide sums, after a bias is added to them."""

    dtype: np.dtype | None = None  # None leaves them float32, or int32 for integer operands.
    activation: Activation | None = None  # One of `FUSED_ACTIVATIONS`.

    def __call__(self, sums: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """`bias` has the trailing axes of `sums`."""
        if bias is not None:
            sums += jax.lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)
        sums = self.activation(sums) if self.activation else sums
        return sums if self.dtype is None else sums.astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Product:
    """Which product of `x[*batch, rows, inner]` and `w[*batch, channels, depth]` to compute."""

    transposed: bool = False  # `inner` is the channels, as in the backward pass, not the depth.
    compute: Literal["int8"] | None = None  # Never set together with `transposed`.
    summed: bool = False  # The last batch axis is summed over too. Never for a QArray.
    epilogue: Epilogue = Epilogue()

    def outer(self, w: Matrices) -> int:
        """The length of the result's last axis."""
        return w.shape[-1 if self.transposed else -2]

    def zeros(self, x: jax.Array, w: Matrices) -> jax.Array:
        """Sums of nothing, with the type that `x[*batch, *rows, inner]` and `w` give them."""
        shape = [*x.shape[:-1], self.outer(w)]
        if self.summed:
            del shape[w.ndim - 3]
        return jnp.zeros_like(x, sum_dtype(x.dtype), shape)

    def result_type(self, x: jax.Array, w: Matrices) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(lambda: self.epilogue(self.zeros(x, w)))


def sum_dtype(operand: np.dtype) -> np.dtype:
    return np.dtype(np.int32 if jnp.issubdtype(operand, jnp.integer) else np.float32)


def format_refusal(q: QArray) -> str | None:
    """Every kernel but jnp's takes nibbles or int8 codes, with one scale for each chunk."""
    if element_of(q.format).bits != 4 and q.format.element != "int8":
        return f"it takes int8 and the 4-bit elements, not {q.format.element}"
    if groups_fill_chunks(q):
        return None
    return f"group_size={q.format.group_size} is not a multiple of {CHUNK}"


class Backend(Protocol):
    """A module with these functions. No operand is empty. `x` may stand for an array's type."""

    def refusal(self, x: Any, w: Matrices, product: Product, device: Device) -> str | None:
        """Why `run` cannot be used, or None if it can."""

    def describe(self, x: Any, w: Matrices, product: Product, device: Device) -> str:
        """The kernel that `run` would use."""

    def run(
        self, x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product, device: Device
    ) -> jax.Array:
        """The product after its epilogue, as `[*batch, rows, outer]`. `bias` is `[outer]`."""
