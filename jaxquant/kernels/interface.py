"""How a product is described to a back end, and what every back end provides.

A weight is `[*batch, channels, depth]`, and its groups run along the depth. `inner` is the axis
that a product sums over, and `outer` the other one.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import QArray, groups_fill_chunks
from jaxquant.formats.trees import Shape, Shaped
from jaxquant.kernels.device import Device
from jaxquant.kernels.window import Window

Matrices = QArray | jax.Array  # `[*batch, channels, depth]`; a QArray as `as_matrices` gives it.
Activation = Callable[[jax.Array], jax.Array]
Compute = Literal["int8"] | None


class SecondByte(enum.Enum):
    """When int8 compute gives a span of activations a second byte. See `activations.py`.

    It does if more than `value / 16` of the span's non-zero values are swamped.
    """

    NEVER = 16
    FOR_OUTLIERS = 6
    # No norm evens out a convolution's inputs, and its small ones often meet its largest weights.
    FOR_UNEVEN_VALUES = 2


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Applied to the float32 or int32 sums: `activation(sums + bias).astype(dtype)`."""

    dtype: np.dtype | None = None  # None leaves them float32, or int32 for integer operands.
    activation: Activation | None = None  # One of the few that `dense` lets a kernel apply.

    def __call__(self, sums: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """`bias` has the trailing axes of `sums`."""
        if bias is not None:
            sums += jax.lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)
        sums = self.activation(sums) if self.activation else sums
        return sums if self.dtype is None else sums.astype(self.dtype)


class Operands(NamedTuple):
    """The arrays of a product. There are three ways for rows to meet matrices.

    - With no `index`, `x[*batch, *rows, inner]` meets `w[*batch, channels, depth]`.
    - With `index[*lookups, k]`, `x[*lookups, *batch, *rows, inner]` meets what the index takes
      from the first `k` axes of `w[*stack, *batch, channels, depth]`.
    - With `index[groups, k]` and `bounds[groups, 2]` too, the product is ragged. Each group's
      matrix meets `x[start:end]`, and a row's result is the sum over the groups that hold it.

    An index that is out of range stands for a matrix of zeros. Only a `QArray` can be indexed, and
    then there is no bias or activation.
    """

    x: jax.Array
    w: Matrices
    bias: jax.Array | None = None  # `[outer]`
    index: jax.Array | None = None  # type: ignore[assignment]  # It hides `tuple.index`.
    bounds: jax.Array | None = None

    @property
    def batch_shape(self) -> Shape:
        """The leading axes of `x`, along which the matrix varies."""
        if self.index is None:
            return self.w.shape[:-2]
        if self.bounds is not None:
            return ()
        return (*self.index.shape[:-1], *self.w.shape[self.index.shape[-1] : -2])

    @property
    def is_routed(self) -> bool:
        """Whether the index gives different rows different matrices, as in a mixture of experts."""
        if self.index is None:
            return False
        return self.bounds is not None or math.prod(self.index.shape[:-1]) != 1


@dataclasses.dataclass(frozen=True)
class Product:
    """Which product of the `Operands` to compute."""

    transposed: bool = False  # `inner` is the channels, as in the backward pass, not the depth.
    compute: Compute = None  # Never set together with `transposed`.
    summed: bool = False  # The last batch axis is summed over too. Never for a QArray.
    epilogue: Epilogue = Epilogue()
    # `x` is images, whose patches are the rows. If transposed, the result is. Never with a bias.
    window: Window | None = None
    ragged: bool = False  # The operands have `bounds`.
    # How many of the last batch axes were stored after the channels, as a cache's heads may be
    # after its time. It changes no result, but lets a back end read the matrices where they lie.
    interleaved: int = 0
    second_byte: SecondByte = SecondByte.FOR_OUTLIERS  # Under int8 compute.

    def outer(self, w: Matrices) -> int:
        """The length of the result's last axis."""
        return w.shape[-1 if self.transposed else -2]

    def rows_shape(self, x: Shaped) -> Shape:
        """The shape of `rows(x)`."""
        if self.window and not self.transposed:
            return self.window.patches_shape(x.shape)
        return x.shape

    def rows(self, x: jax.Array) -> jax.Array:
        """`x`, or its patches."""
        return self.window.patches(x) if self.window and not self.transposed else x

    def sums_shape(self, x: Shaped, w: Matrices) -> Shape:
        shape = [*self.rows_shape(x)[:-1], self.outer(w)]
        if self.summed:
            del shape[w.ndim - 3]
        return tuple(shape)

    def result_shape(self, x: Shaped, w: Matrices) -> Shape:
        shape = self.sums_shape(x, w)
        return self.window.images_shape(shape) if self.window and self.transposed else shape

    def finish(self, sums: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """From sums in `sums_shape` to the result. Those of overlapping patches add up."""
        if self.window and self.transposed:
            sums = self.window.transposed(self.window.patches, sums)
        return self.epilogue(sums, bias)

    def without_epilogue(self) -> Self:
        """The same product, whose result is the float32 or int32 sums."""
        return dataclasses.replace(self, epilogue=Epilogue())

    def of_rows(self) -> Self:
        """The product of `rows(x)`, which leaves the epilogue to `finish` if there is a window."""
        return dataclasses.replace(self, window=None, epilogue=Epilogue()) if self.window else self

    def result_dtype(self, x: Shaped) -> np.dtype:
        return sum_dtype(x.dtype) if self.epilogue.dtype is None else self.epilogue.dtype

    def zeros(self, x: jax.Array, w: Matrices) -> jax.Array:
        """Zeros in the result's shape, which vary under `shard_map` as `x` does."""
        return jnp.zeros_like(x, sum_dtype(x.dtype), self.result_shape(x, w))


# Runs a product on one device. Its second argument is a `Product`, or a subclass of that.
Multiply = Callable[[Operands, Any], jax.Array]


def sum_dtype(operand: np.dtype) -> np.dtype:
    return np.dtype(np.int32 if jnp.issubdtype(operand, jnp.integer) else np.float32)


def group_refusal(q: QArray) -> str | None:
    """For a kernel that takes one scale for each chunk."""
    if groups_fill_chunks(q):
        return None
    return f"group_size={q.format.group_size} is not a multiple of {CHUNK}"


class Backend(Protocol):
    """A module with these functions. No operand is empty.

    `refusal` and `describe` get the types that `routing.plain_types` gives. A Pallas back end is
    also a `trial.TiledBackend`. One with tiles to tune has `usual_tile` and `other_tiles` too.
    """

    def refusal(self, x: Shaped, w: Matrices, product: Product, device: Device) -> str | None:
        """Why `run` cannot be used, or None if it can."""

    def describe(self, x: Shaped, w: Matrices, product: Product, device: Device) -> str:
        """The kernel that `run` would use."""

    def takes_rotation(self, operands: Operands, product: Product) -> bool:
        """Whether `run` can take a rotated weight. If not, it is given rotated activations."""

    def run(self, operands: Operands, product: Product, device: Device) -> jax.Array:
        """The product after its epilogue, in the shape of `product.result_shape`."""
