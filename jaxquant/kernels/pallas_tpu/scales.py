"""Brings the scales and offsets of every format to one form, before the kernel."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import decode_scales, dynamic_tree, middle_weights

_TREE_ZERO = 127
_TREE_DECADES = 7


def scales_and_shifts(q: QArray) -> tuple[jax.Array, jax.Array | None]:
    """Float32 `[stack, channels, groups]`, such that a weight is `value * scale + shift`.

    The value is the table's entry, or else the level less the middle one.
    """
    scales = jnp.broadcast_to(_plain_scales(q), (*q.codes.shape[:-1], q.scales.shape[-1]))
    if q.offsets is None:
        return scales, None
    return scales, middle_weights(q.format, scales, q.offsets.astype(jnp.float32))


def _plain_scales(q: QArray) -> jax.Array:
    """`decode_scales` without its gathers, for which a TPU fetches one element at a time."""
    if q.block_scales is None or q.centre is None:
        return decode_scales(q)
    count = math.prod(q.scales.shape[1:])
    units = jnp.repeat(q.block_scales.astype(jnp.float32), min(q.format.double_quant, count), 1)
    return _tree_values(q.scales) * units[:, :count].reshape(q.scales.shape) + q.centre[..., None]


def _tree_values(codes: jax.Array) -> jax.Array:
    """The tree is odd about its zero, and evenly spaced between powers of two from there."""
    tree = dynamic_tree()[_TREE_ZERO:].astype(np.float64)
    signed = codes.astype(jnp.float32) - _TREE_ZERO
    distance = jnp.abs(signed)
    values = jnp.zeros_like(distance)
    for first in (2**decade for decade in range(_TREE_DECADES + 1)):
        last = min(2 * first, len(tree)) - 1
        spacing = (tree[last] - tree[first]) / max(1, last - first)
        line = (distance - first) * float(spacing) + float(tree[first])
        values = jnp.where(distance >= first, line, values)
    return jnp.where(signed < 0, -values, values)
