"""What XLA prepares for the kernel: everything but the codes, which go in as they lie."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.format import group_length
from jaxquant.formats.packing import merge_groups, resize
from jaxquant.formats.qarray import QArray, depth_of, padded_depth_of
from jaxquant.kernels.activations import round_to_int8
from jaxquant.kernels.pallas_tpu.layout import round_up
from jaxquant.kernels.pallas_tpu.plan import Plan
from jaxquant.kernels.pallas_tpu.scales import scales_and_shifts


class Operands(NamedTuple):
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


def prepare(x: jax.Array, q: QArray, bias: jax.Array | None, plan: Plan) -> Operands:
    """Pads the summed axis of all but the codes with zeros.

    What a block holds past the end of an array is undefined. In the codes that is harmless, since
    any bits decode to finite levels. Along the other axes it reaches only results that are dropped.
    """
    x, q = jax.tree.map(lambda a: a.reshape(-1, *a.shape[x.ndim - 2 :]), (x, q))
    group = group_length(q.format, depth_of(q))
    steps = -(-padded_depth_of(q) // plan.depth)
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

    return Operands(
        x=resize(x.astype(plan.dtype), inner),
        codes=q.codes.mT if plan.channels_in_lanes else q.codes,
        scales=scales,
        shifts=shifts,
        x_scales=x_scales,
        x_sums=x_sums,
        bias=None if bias is None else lax.expand_dims(bias.astype(jnp.float32), [0]),
    )
