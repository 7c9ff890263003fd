"""What XLA prepares for the kernel: everything but the codes, which go in as they are stored."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.packing import ceil_div, merge_groups, resize, round_up
from jaxquant.formats.qarray import QArray, group_count_of, group_length_of, padded_depth_of
from jaxquant.formats.scales import decode_offsets, decode_scales, dynamic_tree, middle_weights
from jaxquant.kernels.activations import round_to_int8
from jaxquant.kernels.pallas_tpu.plan import Plan

_TREE_ZERO = 127
_TREE_DECADES = 7


class KernelArrays(NamedTuple):
    """The kernel's arrays, their block specs, or its blocks, which lack `stack` and `steps`.

    A step is a block of the depth. Where all steps would be alike, `steps` is 1.
    """

    x: Any  # [stack, rows, inner]
    codes: Any  # [stack, channels, words], or [stack, words, channels]
    scales: Any  # [stack, steps, runs, channels]
    shifts: Any  # As `scales`, for a format with offsets.
    x_scales: Any  # [stack, steps, rows, runs], under int8 compute.
    x_sums: Any  # As `x_scales`: the sum of each run, which the shifts multiply.
    bias: Any  # [1, outer]


def prepare(x: jax.Array, q: QArray, bias: jax.Array | None, plan: Plan) -> KernelArrays:
    """Pads the summed axis of all but the codes with zeros.

    What a block holds past the end of an array is undefined. In the codes that is harmless, since
    any bits decode to finite levels. Along the other axes it reaches only results that are dropped.
    """
    x, q = jax.tree.map(lambda a: a.reshape(-1, *a.shape[x.ndim - 2 :]), (x, q))
    group = group_length_of(q)
    steps = ceil_div(padded_depth_of(q), plan.depth)
    inner = round_up(x.shape[-1], plan.inner)

    def by_run(per_group: jax.Array) -> jax.Array:
        """From `[stack, any, groups]` to `[stack, steps, runs, any]`."""
        a = per_group.mT
        if a.shape[1] == 1:
            return a[:, None]
        a = jnp.repeat(a, group // plan.run, axis=1)[:, : steps * plan.runs]
        a = jnp.pad(a, ((0, 0), (0, steps * plan.runs - a.shape[1]), (0, 0)))
        return a.reshape(len(a), steps, plan.runs, -1)

    scales, shifts = jax.tree.map(by_run, scales_and_shifts(q))
    if plan.transposed:
        scales, shifts = jax.tree.map(lambda a: resize(a, inner), (scales, shifts))

    x_scales = x_sums = None
    if plan.dtype == jnp.int8:
        x, x_scales = round_to_int8(x, group)
        x, x_scales = merge_groups(x, inner), by_run(x_scales[..., 0]).mT
        if shifts is not None:
            sums = x.reshape(*x.shape[:2], steps, plan.runs, plan.run).sum(-1)
            x_sums = sums.swapaxes(1, 2) * x_scales

    return KernelArrays(
        x=resize(x.astype(plan.dtype), inner),
        codes=q.codes.mT if plan.channels_in_lanes else q.codes,
        scales=scales,
        shifts=shifts,
        x_scales=x_scales,
        x_sums=x_sums,
        bias=None if bias is None else lax.expand_dims(bias.astype(jnp.float32), [0]),
    )


def scales_and_shifts(q: QArray) -> tuple[jax.Array, jax.Array | None]:
    """Float32 `[stack, channels, groups]`, such that a weight is `value * scale + shift`.

    The value is the table's entry, or else the level less the middle one.
    """
    scales = jnp.broadcast_to(_plain_scales(q), (*q.codes.shape[:-1], group_count_of(q)))
    offsets = decode_offsets(q)
    return scales, None if offsets is None else middle_weights(q.format, scales, offsets)


def _plain_scales(q: QArray) -> jax.Array:
    """`decode_scales` without its gathers, for which a TPU fetches one element at a time."""
    if q.block_scales is None or q.centre is None:
        return decode_scales(q)
    count = math.prod(q.scales.shape[1:])
    units = jnp.repeat(q.block_scales.astype(jnp.float32), min(q.format.double_quant, count), 1)
    return _tree_values(q.scales) * units[:, :count].reshape(q.scales.shape) + q.centre[..., None]


def _tree_values(codes: jax.Array) -> jax.Array:
    """`dynamic_tree()[codes]`. It is antisymmetric about zero, and linear between powers of two."""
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
