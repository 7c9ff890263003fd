"""A convolution as a product, whose rows are the patches of an image."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.trees import Shape


@dataclasses.dataclass(frozen=True)
class Window:
    """Slides over the last axes of an image that is already padded.

    Those axes are in the order in which the weight's depth is stored, so a flattened patch matches
    a channel of the weight. One of them holds the image's features, which the window covers whole.
    """

    image: Shape
    sizes: Shape
    strides: Shape
    dilations: Shape
    features: int  # Which of the axes that is.

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def positions(self) -> Shape:
        """How many places the window takes along each of its axes."""
        axes = zip(self.image, self.sizes, self.strides, self.dilations, strict=True)
        return tuple((n - (size - 1) * gap - 1) // stride + 1 for n, size, stride, gap in axes)

    def patches_shape(self, images: Shape) -> Shape:
        return (*images[: -self.ndim], *self.positions, math.prod(self.sizes))

    def images_shape(self, rows: Shape) -> Shape:
        """The inverse of `patches_shape`."""
        return (*rows[: -self.ndim - 1], *self.image)

    def patches(self, image: jax.Array) -> jax.Array:
        """Copies out every patch, as `[..., *positions, depth]`."""
        shape, first = self.patches_shape(image.shape), image.ndim - self.ndim
        for i, count in enumerate(self.positions):
            # Each step leaves the positions in place, and the window's axis after all of them.
            axis, stride, gap = first + i, self.strides[i], self.dilations[i]
            if i == self.features:
                image = jnp.moveaxis(jnp.expand_dims(image, axis), axis + 1, -1)
                continue
            starts = range(0, self.sizes[i] * gap, gap)
            reach = (count - 1) * stride + 1
            parts = [lax.slice_in_dim(image, s, s + reach, stride, axis) for s in starts]
            image = jnp.stack(parts, axis=-1)
        return image.reshape(shape)

    def transposed(self, fn: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
        """Applies the transpose of `fn`, a linear function from images to rows."""
        images = jnp.zeros_like(rows, shape=self.images_shape(rows.shape))
        results, pull_back = jax.vjp(fn, images)
        return pull_back(rows.astype(results.dtype))[0]

    def convolve(self, image: jax.Array, matrix: jax.Array) -> jax.Array:
        """`patches(image) @ matrix.T`, by XLA's convolution, which copies no patch."""
        spatial = [i for i in range(self.ndim) if i != self.features]
        order = (0, 1 + self.features, *(1 + i for i in spatial))
        result_order = (0, self.ndim, *range(1, self.ndim))
        y = lax.conv_general_dilated(
            lax.collapse(image, 0, image.ndim - self.ndim),
            matrix.reshape(len(matrix), *self.sizes),
            window_strides=[self.strides[i] for i in spatial],
            padding="VALID",
            rhs_dilation=[self.dilations[i] for i in spatial],
            dimension_numbers=lax.ConvDimensionNumbers(order, order, result_order),
        )
        return y.reshape(*self.patches_shape(image.shape)[:-1], len(matrix))
