"""How scales are stored: in a float dtype, or double-quantized to one byte each."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.explicit import explicit_mesh, with_result_sharding
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.packing import merge_groups, split_groups
from jaxquant.formats.qarray import QArray, stack_ndim

# A scale more than this many times the median magnitude pulls on the centre no harder than that.
_CENTRE_REACH = 4.0


@functools.cache
def dynamic_tree() -> np.ndarray:
    """The 256 sorted values of the signed dynamic tree (Dettmers, arXiv 1511.04561)."""
    decades = [10.0 ** (e - 6) * (0.1 + 0.9 * (np.arange(2**e) + 0.5) / 2**e) for e in range(7)]
    positive = np.concatenate(decades)
    tree = np.concatenate([-positive[::-1], [0.0], positive, [1.0]]).astype(np.float32)
    tree.flags.writeable = False
    return tree


def round_to(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts to the nearest value of `dtype`, saturating. NaN stays NaN."""
    if dtype == jnp.float32:
        return values
    largest = float(jnp.finfo(dtype).max)
    # Without the barrier, XLA may drop a cast down that is followed by a cast up.
    return lax.optimization_barrier(jnp.clip(values, -largest, largest).astype(dtype))


def round_scales(wanted: jax.Array, dtype: np.dtype, slack: float) -> jax.Array:
    """Rounds to nearest, or away from zero where nearest is short by more than `slack` of it."""
    nearest = round_to(wanted, dtype)
    short = jnp.abs(nearest.astype(jnp.float32)) < jnp.abs(wanted) * (1 - slack)
    outward = jnp.copysign(float(jnp.finfo(dtype).max), wanted).astype(dtype)
    return jnp.where(short, jnp.nextafter(nearest, outward), nearest)


def double_quantize(
    wanted: jax.Array, block: int, dtype: np.dtype, slack: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Encodes `wanted[*stack, count]` as `tree[codes] * block_scales + centre`.

    Returns the uint8 codes, the block scales and the centre. `slack` is as in `round_scales`.
    """
    centre = _robust_centre(wanted)
    # Any scale serves a group of zeros, so such a group need not widen its block's range.
    wanted = jnp.where(wanted == 0, centre, wanted)
    blocks = split_groups(wanted, min(block, max(1, wanted.shape[-1])), "edge")
    deviation = blocks - centre[..., None]
    tree = jnp.asarray(dynamic_tree())
    # The tree stops short of -1, so leave room for the most negative deviation too.
    reach = jnp.maximum(deviation, deviation / tree[0]).max(-1)
    reach = jnp.where(jnp.isfinite(blocks).all(-1), reach, jnp.nan)
    block_scales = round_scales(reach, dtype, slack=0.0)

    unit = block_scales.astype(jnp.float32)[..., None]
    ratio = deviation / jnp.where(unit == 0, 1, unit)
    codes = _nearest_in_tree(ratio)
    sign = jnp.where(blocks < 0, -1, 1)
    short = sign * (tree[codes] * unit + centre[..., None]) < jnp.abs(blocks) * (1 - slack)
    codes = jnp.clip(codes + jnp.where(short, sign, 0), 0, 255).astype(jnp.uint8)
    return merge_groups(codes, wanted.shape[-1]), block_scales, centre


def _nearest_in_tree(values: jax.Array) -> jax.Array:
    """A binary search, since `jnp.searchsorted` fails under `shard_map` in JAX 0.10."""
    tree = dynamic_tree()
    edges = (tree[1:] + tree[:-1]) / 2

    def halve(i: jax.Array, codes: jax.Array) -> jax.Array:
        upper = codes + (128 >> i).astype(codes.dtype)
        return jnp.where(values <= jnp.take(edges, upper - 1, mode="clip"), codes, upper)

    return lax.fori_loop(0, 8, halve, jnp.zeros_like(values, jnp.int32))


def _robust_centre(scales: jax.Array) -> jax.Array:
    """The mean, but for outliers, zeros and NaN, any one of which would spoil every block."""
    if not scales.size:
        return jnp.zeros((*scales.shape[:-1], 1), jnp.float32)
    usable = jnp.where(scales == 0, jnp.nan, scales)
    typical = jnp.nanquantile(jnp.abs(usable), 0.5, axis=-1, keepdims=True, method="lower")
    relative = jnp.clip(usable / typical, -_CENTRE_REACH, _CENTRE_REACH)
    return jnp.nan_to_num(jnp.nanmean(relative, axis=-1, keepdims=True) * typical)


def decode_scales(q: QArray, positions: jax.Array | None = None) -> jax.Array:
    """Returns the float32 scales of `q`, shaped as `q.scales`.

    If `q.scales` is only a part of each matrix's scales, `positions` says which part: it holds
    their flat indices, and has their shape less the stack axes.
    """
    if q.block_scales is None or q.centre is None:
        return q.scales.astype(jnp.float32)
    if explicit_mesh(q.scales):  # A lookup cannot tell its result's sharding.
        return with_result_sharding(decode_scales, jax.typeof(q.scales).sharding, q, positions)
    if not q.scales.size:
        return jnp.zeros(q.scales.shape, jnp.float32)
    stack, matrix = q.scales.shape[: stack_ndim(q)], q.scales.shape[stack_ndim(q) :]
    if positions is None:
        positions = jnp.arange(math.prod(matrix)).reshape(matrix)
    blocks = positions // min(q.format.double_quant, np.iinfo(np.int32).max)
    unit = jnp.take(q.block_scales.astype(jnp.float32), blocks, axis=-1, mode="clip")
    steps = jnp.take(dynamic_tree(), q.scales.astype(jnp.int32), mode="clip")
    return steps * unit + q.centre.reshape(*stack, *[1] * len(matrix))


def middle_weights(fmt: Format, scales: jax.Array, offsets: jax.Array) -> jax.Array:
    """The weight that the middle level of each group stands for, in a format with offsets."""
    middle = element_of(fmt).middle
    return middle * scales + offsets if fmt.offset == "float" else (middle - offsets) * scales
