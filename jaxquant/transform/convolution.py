"""Brings the image of a convolution to the form in which a product's window slides over it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxquant.formats.trees import Shape
from jaxquant.kernels.window import Window


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Each tuple has an entry for each axis of a patch: the features, then the spatial axes."""

    image_axes: tuple[int, ...]  # The batch, and then those of a patch.
    kernel_axes: tuple[int, ...]
    sizes: Shape
    strides: Shape
    dilations: Shape
    padding: tuple[tuple[int, int, int], ...]  # As `lax.pad` takes it.

    @classmethod
    def of(cls, eqn: JaxprEqn, kernel_shape: Shape) -> "Convolution":
        params, numbers = eqn.params, eqn.params["dimension_numbers"]
        padding = zip(params["padding"], params["lhs_dilation"], strict=True)
        return cls(
            image_axes=numbers.lhs_spec,
            kernel_axes=numbers.rhs_spec[1:],
            sizes=tuple(kernel_shape[axis] for axis in numbers.rhs_spec[1:]),
            strides=(1, *params["window_strides"]),
            dilations=(1, *params["rhs_dilation"]),
            padding=((0, 0, 0), *((low, high, gap - 1) for (low, high), gap in padding)),
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether the patches are just the image's pixels, which need no window."""
        return all(n == 1 for n in (*self.sizes[1:], *self.strides))

    def windowed(self, image: jax.Array, order: Sequence[int]) -> tuple[jax.Array, Window]:
        """The padded image as `[batch, feature groups, *a patch's axes in this order]`."""
        batch, features, *_ = self.image_axes
        groups = image.shape[features] // self.sizes[0]
        # XLA would not see that two transposes with a reshape between them move nothing.
        image = image.transpose(batch, *(self.image_axes[1 + axis] for axis in order))
        at = 1 + order.index(0)
        image = image.reshape(*image.shape[:at], groups, self.sizes[0], *image.shape[at + 1 :])
        image = jnp.moveaxis(image, at, 1)
        padding = [(0, 0, 0), (0, 0, 0), *(self.padding[axis] for axis in order)]
        if any(map(any, padding)):
            image = lax.pad(image, jnp.zeros((), image.dtype), padding)
        sizes, strides, dilations = (
            tuple(values[axis] for axis in order)
            for values in (self.sizes, self.strides, self.dilations)
        )
        return image, Window(image.shape[2:], sizes, strides, dilations, order.index(0))
