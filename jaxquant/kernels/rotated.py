"""Reduces a product with a rotated weight to one with its stored values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.qarray import RotatedQArray
from jaxquant.formats.rotation import hadamard, input_scales_of, stored_values
from jaxquant.kernels.interface import Epilogue, Operands, Product
from jaxquant.kernels.routing import rows_in_groups, take_matrices

Multiply = Callable[[Operands, Any], jax.Array]


def run_rotated(multiply: Multiply, operands: Operands, product: Product) -> jax.Array:
    """`multiply(operands, product)`, where `multiply` cannot take a rotated weight itself."""
    x, w, bias, index, bounds = operands
    if not isinstance(w, RotatedQArray):
        return multiply(operands, product)
    scales = input_scales_of(w) if index is None else take_matrices(input_scales_of(w), index)
    plain = Operands(product.rows(x), stored_values(w), None, index, bounds)
    wide = dataclasses.replace(product, window=None, epilogue=Epilogue())
    if bounds is not None:
        sums = _ragged_sums(multiply, plain, wide, scales[:, 0])
    else:
        sums = _sums(multiply, plain, wide, scales[..., 0, :])
    return product.finish(sums, bias)


def _sums(multiply: Multiply, operands: Operands, product: Product, scales: jax.Array) -> jax.Array:
    """`scales` has some of the leading axes of `x`, and the depth."""
    x = operands.x
    scales = lax.expand_dims(scales, range(scales.ndim - 1, x.ndim - 1))
    if product.transposed:
        return hadamard(multiply(operands, product)) * scales
    return multiply(operands._replace(x=hadamard(x.astype(jnp.float32) * scales)), product)


def _ragged_sums(
    multiply: Multiply, operands: Operands, product: Product, scales: jax.Array
) -> jax.Array:
    """Each row takes its group's scales. After a negative size, a row may be in several groups."""
    x, w, _, index, bounds = operands
    assert bounds is not None
    is_inside = rows_in_groups(bounds, len(x))

    def at_once() -> jax.Array:
        return _sums(multiply, operands, product, scales[is_inside.argmax(0)])

    def add_group(total: jax.Array, group: Any) -> tuple[jax.Array, None]:
        index, bounds, scales = group
        alone = operands._replace(index=index[None], bounds=bounds[None])
        return total + _sums(multiply, alone, product, scales), None

    def one_by_one() -> jax.Array:
        return lax.scan(add_group, product.zeros(x, w), (index, bounds, scales))[0]

    return lax.cond(is_inside.sum(0).max() > 1, one_by_one, at_once)
