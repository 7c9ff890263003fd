"""Products with a weight that was multiplied by a gain, as in `x @ (w / 8)`.

The gain moves to the product's result or to its other operand, so the weight itself is not touched.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.transform.axes import Factor, in_source_order, rearrange
from jaxquant.transform.dot import Dot
from jaxquant.transform.weight import Multiplier, Weight, values_of


def multiplier_of(weight: Weight, dot: Dot) -> Multiplier | None:
    """`weight.multiplier(dot)`, for a weight that may have gains."""
    if not weight.gains:
        return weight.multiplier(dot)
    if not all(_fits_result(gain, dot) or _fits_operand(gain, dot) for gain in weight.gains):
        weight.multiplier(dot)  # Discovery must hear of every product.
        return None
    plain, plain_dot = _without_gains(weight, dot)
    multiplier = plain.multiplier(plain_dot)
    return None if multiplier is None else functools.partial(_multiply, multiplier)


def _multiply(multiplier: Multiplier, weight: Weight, dot: Dot) -> jax.Array:
    y = multiplier(*_without_gains(weight, dot))
    for gain in weight.gains:
        if not gain.ndim:
            y *= gain
        elif _fits_result(gain, dot):
            y *= rearrange(gain, _factors(gain, dot), dot.result, dot.shape)
    return y.astype(dot.dtype)


def _without_gains(weight: Weight, dot: Dot) -> tuple[Weight, Dot]:
    """A product in float32, which lacks only the gains that fit the result."""
    x = dot.operand
    for gain in weight.gains:
        if not _fits_result(gain, dot):
            x = values_of(x, "a product with another weight")
            dtype = jnp.float32 if x.dtype == jnp.float16 else x.dtype  # It might overflow.
            spread = rearrange(gain, _factors(gain, dot), dot.given, x.shape)
            x = (x.astype(jnp.float32) * spread).astype(dtype)
    wide = dataclasses.replace(dot, operand=x, dtype=np.dtype(np.float32))
    return dataclasses.replace(weight, gains=()), wide


def _factors(gain: jax.Array, dot: Dot) -> list[Factor]:
    """Those of the weight along which the gain varies."""
    varying = [axis for axis in range(-gain.ndim, 0) if gain.shape[axis] > 1]
    return in_source_order(dot.axes.all(), varying)


def _fits_result(gain: jax.Array, dot: Dot) -> bool:
    return all(factor in dot.result for factor in _factors(gain, dot))


def _fits_operand(gain: jax.Array, dot: Dot) -> bool:
    return dot.convolution is None and all(factor in dot.given for factor in _factors(gain, dot))
