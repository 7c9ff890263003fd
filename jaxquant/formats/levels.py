"""Rounds weights to levels, and decodes them by `QArray`'s formula, with float32 scales."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.elements import Element
from jaxquant.formats.format import Format, element_of


def unscaled(levels: jax.Array, element: Element) -> jax.Array:
    """The float32 value of each level, in a format with no offset."""
    if element.table:
        return look_up(element.table, levels)
    if element.float8 is not None:
        return decode_float8(levels, element.float8)
    return (levels - element.middle).astype(jnp.float32)


def to_weights(levels: jax.Array, scales: jax.Array, offsets: Any, fmt: Format) -> jax.Array:
    if fmt.offset is None:
        return unscaled(levels, element_of(fmt)) * scales
    if fmt.offset == "int":
        return (levels.astype(jnp.float32) - offsets) * scales
    return levels.astype(jnp.float32) * scales + offsets


def divide(values: jax.Array, by: jax.Array) -> jax.Array:
    """`values / by`, also for a divisor near float32's limit, and `values` where it is zero."""
    # XLA may multiply by the reciprocal, which above 2^126 is subnormal and so flushed to zero.
    shrink = jnp.where(jnp.abs(by) > 2.0**100, 0.125, 1.0)
    return (values * shrink) / jnp.where(by == 0, 1, by * shrink)


def nearest_levels(weights: jax.Array, scales: jax.Array, offsets: Any, fmt: Format) -> jax.Array:
    """The int32 levels. Weights beyond the range saturate."""
    element = element_of(fmt)
    if element.table:
        levels = [np.int32(element.table.index(value)) for value in element.values]
        return _by_nearest_value(divide(weights, scales), element, levels)
    if element.float8 is not None:
        return encode_float8(divide(weights, scales), element.float8).astype(jnp.int32)
    if fmt.offset == "float":  # Halved, so that the difference cannot overflow.
        position = jnp.round(divide(weights / 2 - offsets / 2, scales / 2))
    else:
        position = jnp.round(divide(weights, scales)) + (offsets if fmt.offset else element.middle)
    return jnp.clip(position, 0, element.top).astype(jnp.int32)


def nearest_weights(weights: jax.Array, scales: jax.Array, offsets: Any, fmt: Format) -> jax.Array:
    """Rounds to `nearest_levels`, and decodes them."""
    element = element_of(fmt)
    if element.table:  # Half the work of finding the level and looking it up.
        ratio = divide(weights, scales)
        return _by_nearest_value(ratio, element, list(map(np.float32, element.values))) * scales
    return to_weights(nearest_levels(weights, scales, offsets, fmt), scales, offsets, fmt)


def encode_float8(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """The uint8 bits of the nearest value, saturating."""
    largest = float(jnp.finfo(dtype).max)
    return lax.bitcast_convert_type(jnp.clip(values, -largest, largest).astype(dtype), jnp.uint8)


def decode_float8(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint8), dtype).astype(jnp.float32)


def _by_nearest_value(ratio: jax.Array, element: Element, results: Sequence[Any]) -> jax.Array:
    """`results[i]`, where `element.values[i]` is nearest. A tie goes to the even level."""
    assert element.table
    result = results[0]
    for (below, above), beyond in zip(itertools.pairwise(element.values), results[1:], strict=True):
        edge = (below + above) / 2
        is_past = ratio > edge if element.table.index(above) % 2 else ratio >= edge
        result = jnp.where(is_past, beyond, result)
    return result


def look_up(table: Sequence[float], levels: jax.Array) -> jax.Array:
    """`table[levels]` as a tree of selects, which vectorizes where a gather does not."""
    values: list[Any] = [np.float32(value) for value in table]
    bit = 1
    while len(values) > 1:
        is_set = (levels & bit) != 0
        values = [jnp.where(is_set, b, a) for a, b in zip(values[::2], values[1::2], strict=True)]
        bit *= 2
    return values[0]
