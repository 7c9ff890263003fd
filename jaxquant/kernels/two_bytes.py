"""Gives every activation its second byte, for the GPU and TPU kernels.

Their tiles cannot pick out the few spans that need one, and to branch on the data would make the
device wait for the host. So the second bytes go through the same launch as more rows.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.formats.qarray import QArray, depth_of, partial_group
from jaxquant.kernels.activations import SecondByte, in_one_byte
from jaxquant.kernels.interface import Epilogue, Matrices, Product
from jaxquant.kernels.routing import PlainProduct


def bytes_per_value(product: Product) -> int:
    return 2 if product.compute and product.second_byte is not SecondByte.NEVER else 1


def as_launched(x: Any, product: Product) -> tuple[Any, Product]:
    """The type of `x[*batch, rows, inner]` and the product, as the kernel gets them."""
    if bytes_per_value(product) == 1:
        return x, product
    *batch, rows, inner = x.shape
    of_bytes = dataclasses.replace(product, second_byte=SecondByte.NEVER, epilogue=Epilogue())
    return jax.ShapeDtypeStruct((*batch, 2 * rows, inner), jnp.float32), of_bytes


def multiply_bytes(
    launch: PlainProduct, x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product
) -> jax.Array:
    """`launch` rounds each row to one byte, which changes nothing that is rounded already."""
    if bytes_per_value(product) == 1:
        return launch(x, w, bias, product)
    assert isinstance(w, QArray)
    first = in_one_byte(x, partial_group(w) or depth_of(w))
    both = jnp.concatenate([first, x.astype(jnp.float32) - first], axis=-2)
    of_first, of_second = jnp.split(launch(both, w, None, as_launched(x, product)[1]), 2, axis=-2)
    return product.epilogue(of_first + of_second, bias)
