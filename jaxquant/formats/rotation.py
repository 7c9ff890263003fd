"""`Format(rotate=True)`: weights are stored in other coordinates, in which they round better.

A channel `w` is stored as `H (w / s)`, where `s` holds the input scales and `H` is a Hadamard
matrix in blocks. `H` is its own inverse, so the product with `x` is that of the stored values with
`H (x * s)`. `H` spreads an outlier over its block, and `s` gives strong inputs finer steps.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.format import element_of
from jaxquant.formats.packing import resize, round_up
from jaxquant.formats.qarray import QArray, RotatedQArray, depth_of, stack_ndim
from jaxquant.formats.trellis import RUN

BLOCK = 64  # kRotationBlock in rotation.h
SCALE_DTYPE = np.dtype(jnp.bfloat16)

# Without random signs, `H` would gather a block of like weights into one outlier.
_SIGNS = np.array([1 - 2 * (0x9E3779B97F4A7C15 >> i & 1) for i in range(BLOCK)], np.float32)


@functools.cache
def _matrix(size: int) -> np.ndarray:
    """Sylvester's Hadamard matrix, scaled to be orthogonal."""
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs / np.sqrt(size)).astype(np.float32)


def hadamard(a: jax.Array) -> jax.Array:
    """`H` along the last axis. What is left after the whole blocks takes smaller powers of two."""
    depth, parts, start, size = a.shape[-1], [], 0, BLOCK
    while start < depth:
        if count := (depth - start) // size:
            blocks = a[..., start : start + count * size].reshape(*a.shape[:-1], count, size)
            mixed = jnp.dot(blocks, _matrix(size), precision=lax.Precision.HIGHEST)
            parts.append(lax.collapse(mixed, a.ndim - 1))
        start, size = start + count * size, size // 2
    return jnp.concatenate(parts, axis=-1) if parts else a


def choose_input_scales(mean_squares: jax.Array) -> jax.Array:
    """`s = sign * (geometric_mean(m) / m) ** (1 / 4)`, for the inputs' mean squares `m`.

    `m` is `[*stack, depth]`. The result is float32, rounded to the dtype in which it is stored.
    """
    logarithms = jnp.log(mean_squares)
    magnitudes = jnp.exp((logarithms.mean(-1, keepdims=True) - logarithms) / 4)
    signs = lax.broadcast_to_rank(np.resize(_SIGNS, mean_squares.shape[-1]), mean_squares.ndim)
    # Without the barrier, XLA may drop a cast down that is followed by a cast up.
    rounded = lax.optimization_barrier((signs * magnitudes).astype(SCALE_DTYPE))
    return rounded.astype(jnp.float32)


def rotated_moments(moments: jax.Array, input_scales: jax.Array) -> jax.Array:
    """The second moments of `H (x * s)`, given those of `x`."""
    return hadamard(hadamard(moments * input_scales[:, None] * input_scales[None]).T)


def with_rotation(q: QArray, input_scales: jax.Array, dtype: np.dtype) -> RotatedQArray:
    """The rotated array of `dtype` whose stored values are `q`. The inverse of `stored_values`."""
    fields = {field.name: getattr(q, field.name) for field in dataclasses.fields(QArray)}
    fields |= {"format": dataclasses.replace(q.format, rotate=True), "dtype": dtype}
    padded = resize(input_scales.astype(SCALE_DTYPE), round_up(depth_of(q), BLOCK))
    return with_uneven_depth(RotatedQArray(**fields, input_scales=padded))


def with_fixed_signs(q: QArray) -> QArray:
    """Drops the input scales. They must be the fixed signs, as they are without calibration."""
    if not isinstance(q, RotatedQArray):
        return q
    return with_uneven_depth(dataclasses.replace(q, input_scales=None))


def uneven_depth_of(q: RotatedQArray) -> int:
    """What its `uneven_depth` must be."""
    if element_of(q.format).trellis:
        return depth_of(q) if depth_of(q) % RUN else 0
    return depth_of(q) if q.input_scales is None and depth_of(q) % BLOCK else 0


def with_uneven_depth(q: RotatedQArray) -> RotatedQArray:
    return dataclasses.replace(q, uneven_depth=uneven_depth_of(q))


def with_input_scales(q: QArray) -> QArray:
    """The inverse of `with_fixed_signs`."""
    if not isinstance(q, RotatedQArray) or q.input_scales is not None:
        return q
    signs = np.resize(_SIGNS, round_up(depth_of(q), BLOCK)).astype(SCALE_DTYPE)
    shape = (*q.codes.shape[: stack_ndim(q)], *[1] * q.layout.channel_ndim, len(signs))
    return with_uneven_depth(dataclasses.replace(q, input_scales=jnp.broadcast_to(signs, shape)))


def input_scales_of(q: RotatedQArray) -> jax.Array:
    """float32 `[*stack, *channels or ones, depth]`. Like the codes, they carry no gradient."""
    if q.input_scales is None:
        return lax.broadcast_to_rank(np.resize(_SIGNS, depth_of(q)), q.codes.ndim)
    return lax.stop_gradient(q.input_scales)[..., : depth_of(q)].astype(jnp.float32)
