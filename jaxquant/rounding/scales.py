"""Rounds scales to the form in which they are stored, and checks that this form can hold them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant.formats.elements import E4M3, E8M0
from jaxquant.formats.format import Format, element_of, has_byte_scales
from jaxquant.formats.levels import decode_float8, divide, encode_float8
from jaxquant.formats.mesh import (
    explicit_mesh,
    in_device_memory,
    with_result_sharding,
    with_whole_rows,
)
from jaxquant.formats.packing import merge_groups, split_groups
from jaxquant.formats.qarray import QArray, stack_ndim
from jaxquant.formats.rearrange import to_rows
from jaxquant.formats.scales import decode_scales, dynamic_tree, nan_unless
from jaxquant.rounding.fit import fit, in_groups, ranges, round_to, slack

# Before they are averaged for the centre, scales are clipped to this many median magnitudes.
_CENTRE_CLIP = 4.0
# A scale that is stored this many times too large makes its group's error as many times larger.
_TOO_COARSE = 1.25
# Trained matrices have dead channels, whose weights are next to nothing and may round to zero.
_MOST_COARSE_GROUPS = 0.75


def store_scales(q: QArray) -> QArray:
    """Rounds the float32 scales of `q` as its format says. Its centre is `double_quantize`'s."""
    fmt = q.format
    if not has_byte_scales(fmt):
        return dataclasses.replace(q, scales=round_scales(q.scales, fmt.scale_dtype, slack(fmt)))
    if fmt.scale_dtype == E8M0:
        return dataclasses.replace(q, scales=round_to_e8m0(q.scales, slack(fmt)))
    # The centre is a sum, whose rounding would otherwise depend on the sharding.
    flat = with_whole_rows(lax.collapse(q.scales, stack_ndim(q)))
    if fmt.scale_dtype == E4M3:
        (codes, block_scales), centre = round_to_e4m3(flat, slack(fmt)), None
    else:
        codes, block_scales, centre = double_quantize(flat, fmt, q.centre)
    codes, block_scales = codes.reshape(q.scales.shape), with_whole_rows(block_scales)
    return dataclasses.replace(q, scales=codes, block_scales=block_scales, centre=centre)


def round_scales(wanted: jax.Array, dtype: np.dtype, slack: float) -> jax.Array:
    """Rounds to nearest, or away from zero where `|nearest| < |wanted| * (1 - slack)`."""
    nearest = round_to(wanted, dtype)
    short = jnp.abs(nearest.astype(jnp.float32)) < jnp.abs(wanted) * (1 - slack)
    outward = jnp.copysign(float(jnp.finfo(dtype).max), wanted).astype(dtype)
    return jnp.where(short, jnp.nextafter(nearest, outward), nearest)


def round_to_e8m0(wanted: jax.Array, slack: float) -> jax.Array:
    """The biased exponent of the least power of two that is at least `wanted * (1 - slack)`."""
    bits = lax.bitcast_convert_type(wanted * (1 - slack), jnp.int32)
    exponent = jnp.minimum((bits + (1 << 23) - 1) >> 23, 254)
    return jnp.where(jnp.isnan(wanted), 255, jnp.maximum(exponent, 0)).astype(jnp.uint8)


def round_to_e4m3(wanted: jax.Array, slack: float) -> tuple[jax.Array, jax.Array]:
    """The bits of `wanted[*stack, count]` in FP8, and the float32 scale of each matrix."""
    largest = float(jnp.finfo(E4M3).max)
    unit = jnp.nanmax(jnp.abs(wanted), axis=-1, keepdims=True, initial=0) / largest
    unit = jnp.where(unit > 0, unit, 1)
    ratio = wanted / unit
    bits = encode_float8(ratio, E4M3)
    short = jnp.abs(decode_float8(bits, E4M3)) < jnp.minimum(jnp.abs(ratio) * (1 - slack), largest)
    return bits + short.astype(jnp.uint8), unit


def double_quantize(
    wanted: jax.Array, fmt: Format, centre: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Encodes `wanted[*stack, count]` as `tree[codes] * block_scales + centre`, as QLoRA does.

    Returns the uint8 codes, the block scales and the centre. Parts of a matrix are given the
    `centre` of the first part, which itself is given NaN.
    """
    block, dtype = fmt.double_quant, fmt.scale_dtype
    # Any scale serves a group of zeros, so such a group need not widen its block's range. But a
    # table with no zero, or a trellis, needs a scale of exactly zero for it.
    element = element_of(fmt)
    own = _robust_centre(wanted) * float(0 in element.values and not element.trellis)
    centre = own if centre is None else jnp.where(jnp.isnan(centre), own, centre)
    wanted = jnp.where(wanted == 0, centre, wanted)
    blocks = split_groups(wanted, min(block, max(1, wanted.shape[-1])), "edge")
    deviation = blocks - centre[..., None]
    tree = jnp.asarray(dynamic_tree())
    # The tree stops short of -1, so leave room for the most negative deviation too.
    reach = jnp.maximum(deviation, deviation / tree[0]).max(-1)
    reach = nan_unless(jnp.isfinite(blocks).all(-1), reach)
    block_scales = round_scales(reach, dtype, slack=0.0)

    unit = block_scales.astype(jnp.float32)[..., None]
    ratio = divide(deviation, unit)
    codes = _nearest_in_tree(ratio)
    sign = jnp.where(blocks < 0, -1, 1)
    short = sign * (tree[codes] * unit + centre[..., None]) < jnp.abs(blocks) * (1 - slack(fmt))
    codes = jnp.clip(codes + jnp.where(short, sign, 0), 0, 255).astype(jnp.uint8)
    return merge_groups(codes, wanted.shape[-1]), block_scales, centre


def _nearest_in_tree(values: jax.Array) -> jax.Array:
    """A binary search, since `jnp.searchsorted` fails under `shard_map` in JAX 0.10."""
    tree = dynamic_tree()
    edges = (tree[1:] + tree[:-1]) / 2

    def halve(i: jax.Array, codes: jax.Array) -> jax.Array:
        upper = codes + jnp.asarray(128 >> i, codes.dtype)
        return jnp.where(values <= jnp.take(edges, upper - 1, mode="clip"), codes, upper)

    return lax.fori_loop(0, 8, halve, jnp.zeros_like(values, jnp.int32))


@jax.debug_nans(False)  # NaN stands here for a scale that does not count.
def _robust_centre(scales: jax.Array) -> jax.Array:
    """The mean, with outliers clipped and without zeros and NaN, which would skew every block."""
    if not scales.size:
        return jnp.zeros((*scales.shape[:-1], 1), jnp.float32)
    usable = jnp.where(scales == 0, jnp.nan, scales)
    typical = jnp.nanquantile(jnp.abs(usable), 0.5, axis=-1, keepdims=True, method="lower")
    relative = jnp.clip(divide(usable, typical), -_CENTRE_CLIP, _CENTRE_CLIP)
    return jnp.nan_to_num(jnp.nanmean(relative, axis=-1, keepdims=True) * typical)


def check_scales_fit(
    name: str, w: jax.typing.ArrayLike, q: QArray, allows_underflow: bool = False
) -> None:
    """Raises if the scales of `w` overflowed or underflowed in `q`. Tracers cannot be checked."""
    fmt = q.format
    is_traced = any(isinstance(a, jax.core.Tracer) for a in (w, q.scales))
    if fmt.scale_dtype not in (jnp.float16, E4M3) or is_traced or not q.size:
        return
    overflows, underflows = map(bool, _overflow_and_underflow(in_device_memory(jnp.asarray(w)), q))
    underflows = underflows and not allows_underflow
    if overflows:
        problem = "too large for scales of float16, which end at 65504"
    elif underflows and fmt.scale_dtype == E4M3:
        problem = "mostly too small beside its largest for scales of float8_e4m3fn"
    elif underflows:
        problem = "mostly too small for scales of float16, which start at 6e-8"
    else:
        return
    raise ValueError(
        f"The weights of {name} are {problem}. Use a Format with scale_dtype='bfloat16' or "
        f"'float32' in place of {fmt}."
    )


@jax.jit
def _overflow_and_underflow(w: jax.Array, q: QArray) -> tuple[jax.Array, jax.Array]:
    if explicit_mesh((w, q)):
        return with_result_sharding(_overflow_and_underflow, PartitionSpec(), w, q)
    overflows = jnp.isfinite(w).all() & ~jnp.isfinite(decode_scales(q)).all()
    wanted, stored = _absmax_scales(to_rows(w, q.layout), q)
    matrix = tuple(range(stack_ndim(q), wanted.ndim))
    is_used = wanted > 0
    coarse = (is_used & (stored > _TOO_COARSE * wanted)).sum(matrix, jnp.float32)
    used = is_used.sum(matrix, jnp.float32)
    # One outlier can outweigh all the other groups in the sums, so the groups are counted too.
    is_lost = jnp.where(is_used, stored, 0).sum(matrix) > _TOO_COARSE * wanted.sum(matrix)
    return overflows, (is_lost | (coarse > _MOST_COARSE_GROUPS * used)).any()


def _absmax_scales(rows: jax.Array, q: QArray) -> tuple[jax.Array, jax.Array]:
    """Their magnitudes before and after storing. A search or a rotation changes them little."""
    low, high = (a[..., 0] for a in ranges(*in_groups(rows, q.format, q.layout)))
    # The least integer scale is its block's float, so it reaches as far down as a float scale.
    fmt = dataclasses.replace(q.format, scale_bits=0, scale_block=0)
    wanted, _ = fit(low, high, fmt)
    stored = store_scales(QArray(rows, wanted, None, None, None, fmt, q.dtype, q.layout))
    return jnp.abs(wanted), jnp.abs(decode_scales(stored))
