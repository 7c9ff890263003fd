"""The jnp back end, which takes every format on every platform."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.dequantize import decode, decode_rows
from jaxquant.formats.elements import Packing
from jaxquant.formats.format import element_of
from jaxquant.formats.levels import unscaled
from jaxquant.formats.packing import CHUNK, resize, unpack_places
from jaxquant.formats.qarray import (
    QArray,
    depth_of,
    group_length_or_zero,
    groups_fill_chunks,
    padded_depth_of,
)
from jaxquant.formats.scales import decode_offsets, decode_scales
from jaxquant.formats.trees import Shaped
from jaxquant.kernels.activations import rounded_values
from jaxquant.kernels.device import Device
from jaxquant.kernels.interface import Matrices, Operands, Product, sum_dtype
from jaxquant.kernels.routed_sums import routed_sums
from jaxquant.kernels.routing import run_as_plain, take_matrices
from jaxquant.kernels.tiles import map_tiles, row_count, sum_tiles, tile_weights
from jaxquant.kernels.window import Window

_GEMV_ROWS = 2


def refusal(x: Shaped, w: Matrices, product: Product, device: Device) -> str | None:
    return None


def describe(x: Shaped, w: Matrices, product: Product, device: Device) -> str:
    if not isinstance(w, QArray):
        return "XLA's matmul"
    if product.window and w.ndim == 2:
        return "decode, then convolve"
    if device.platform != "cpu":
        return "decode, then dot"
    return "fused GEMV" if _is_gemv(x.shape[-2], w, product) else "decode and dot, tile by tile"


def takes_rotation(operands: Operands, product: Product) -> bool:
    return _is_convolution(operands, product)


def run(operands: Operands, product: Product, device: Device) -> jax.Array:
    if operands.is_routed:
        sums = functools.partial(_quantized_sums, product=product)
        return product.finish(routed_sums(sums, operands, product))
    x, w, _, index, _ = operands
    if _is_convolution(operands, product):
        assert isinstance(w, QArray) and product.window
        w = w if index is None else take_matrices(w, index)
        return product.epilogue(_convolve(x, w, product.window, product.transposed))
    return run_as_plain(_multiply, operands, product)


def _is_convolution(operands: Operands, product: Product) -> bool:
    """Whether XLA's convolution serves, which has one weight for all images."""
    return product.window is not None and not operands.batch_shape


def _multiply(x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product) -> jax.Array:
    sums = _quantized_sums(x, w, product) if isinstance(w, QArray) else _float_sums(x, w, product)
    return product.epilogue(sums, bias)


def _float_sums(x: jax.Array, w: jax.Array, product: Product) -> jax.Array:
    if not product.summed:
        return _float_dot(x, w, product)
    cpu, default = (functools.partial(fn, product=product) for fn in (_term_by_term, _float_dot))
    return lax.platform_dependent(x, w, cpu=cpu, default=default)


def _float_dot(x: jax.Array, w: jax.Array, product: Product) -> jax.Array:
    batch = list(range(w.ndim - 2))
    summed = [batch.pop()] if product.summed else []
    inner = ([*summed, x.ndim - 1], [*summed, w.ndim - (2 if product.transposed else 1)])
    return lax.dot_general(x, w, (inner, (batch, batch)), preferred_element_type=sum_dtype(x.dtype))


def _term_by_term(x: jax.Array, w: jax.Array, product: Product) -> jax.Array:
    """For one dot over two axes, XLA:CPU would first copy all of `x` into another order."""
    axis = w.ndim - 3

    def add_term(index: jax.Array, sums: jax.Array) -> jax.Array:
        a, b = (
            lax.dynamic_index_in_dim(operand, index, axis, keepdims=False) for operand in (x, w)
        )
        return sums + _float_dot(a, b, Product(product.transposed))

    return lax.fori_loop(0, w.shape[axis], add_term, product.zeros(x, w))


def _convolve(x: jax.Array, q: QArray, window: Window, transposed: bool) -> jax.Array:
    """The patches of an image are larger than the float weight, so the weight is decoded.

    This is always float compute: rounding each patch to int8 would make it several times slower.
    """
    matrix = decode_rows(q)

    def convolve(dtype: np.dtype) -> jax.Array:
        forward = functools.partial(window.convolve, matrix=matrix.astype(dtype))
        if transposed:
            return window.transposed(forward, x.astype(dtype)).astype(jnp.float32)
        return forward(x.astype(dtype)).astype(jnp.float32)

    return lax.platform_dependent(
        cpu=lambda: convolve(matrix.dtype), default=lambda: convolve(_operand_dtype(x, q))
    )


def _operand_dtype(x: jax.Array, q: QArray) -> np.dtype:
    """An accelerator multiplies in the dtype of `x`, unless the weights may be beyond its range."""
    is_too_narrow = x.dtype == jnp.float16 and q.dtype != jnp.float16
    return np.dtype(np.float32) if is_too_narrow else x.dtype


def _quantized_sums(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    if q.ndim > 2:
        return jax.vmap(functools.partial(_quantized_sums, product=product))(x, q)
    if product.compute == "int8":
        # XLA multiplies floats faster than int8, so the rounded values stay floats.
        x = rounded_values(x, group_length_or_zero(q), product.second_byte)
        q = _with_rounded_table(q)
    if not product.transposed:
        x = resize(x, padded_depth_of(q))
    cpu, default = (functools.partial(fn, product=product) for fn in (_on_cpu, _on_accelerator))
    y = lax.platform_dependent(x, q, cpu=cpu, default=default)
    return y[:, : depth_of(q)] if product.transposed else y


def _with_rounded_table(q: QArray) -> QArray:
    element = element_of(q.format)
    if not element.table:
        return q
    table = tuple(entry * element.int8_unit for entry in element.int8_table)
    return dataclasses.replace(q, format=dataclasses.replace(q.format, element=table))


def _dot(x: jax.Array, chunks: jax.Array, product: Product) -> jax.Array:
    return _float_dot(x, lax.collapse(chunks, 1).astype(x.dtype), product)


def _on_accelerator(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    """On accelerators XLA can fuse the decoding into the dot."""
    return _dot(x.astype(_operand_dtype(x, q)), decode(q), product)


def _on_cpu(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    """XLA:CPU writes out the operands of a dot, so decode only as much as stays in cache."""
    x = x.astype(jnp.float32)
    rows = row_count(x)
    weights = tile_weights(rows, q)

    def dot(x: jax.Array, tile: QArray) -> jax.Array:
        # Fused with the reshape, decoding would divide each index and not be vectorized.
        return _dot(x, lax.optimization_barrier(decode(tile)), product)

    if product.transposed:
        return sum_tiles(lambda tile, part: dot(part.T, tile), q, weights, x.T)
    if _is_gemv(rows, q, product):
        return map_tiles(lambda tile: _gemv(x, tile), q, weights // rows).T
    return map_tiles(lambda tile: dot(x, tile).T, q, weights).T


def _is_gemv(rows: int, q: QArray, product: Product) -> bool:
    is_supported = element_of(q.format).packing is not Packing.BIT_PLANES and groups_fill_chunks(q)
    return rows <= _GEMV_ROWS and not product.transposed and is_supported


def _gemv(x: jax.Array, q: QArray) -> jax.Array:
    """Sums each word's products in the same loop that unpacks it. Returns `[channels, rows]`."""
    element = element_of(q.format)
    depth = padded_depth_of(q)
    group = group_length_or_zero(q) or depth
    run = math.gcd(group, depth)  # The inner loop, which is faster the longer it is.
    places = unpack_places(q.codes, element)
    x = x.reshape(len(x), -1, len(places), CHUNK // len(places)).transpose(2, 0, 1, 3)
    # Fused with the loop below, the transpose would be a gather for every channel.
    x = lax.optimization_barrier(x.reshape(len(places), x.shape[1], 1, -1))

    def by_run(a: jax.Array) -> jax.Array:
        return a.reshape(*a.shape[:-1], -1, run // len(places))

    def per_run(per_group: jax.Array) -> jax.Array:
        return resize(jnp.repeat(per_group, group // run, axis=-1), depth // run)[None, ..., None]

    def dot(values: list[jax.Array]) -> jax.Array:
        return by_run(functools.reduce(jnp.add, (v[None] * x[i] for i, v in enumerate(values))))

    if q.format.offset == "float":
        sums = dot([levels.astype(jnp.float32) for levels in places])
    else:
        sums = dot([unscaled(levels, element) for levels in places])
    scales = per_run(decode_scales(q))
    sums *= scales
    if (per_group := decode_offsets(q)) is not None:
        offsets = per_run(per_group)
        bias = offsets if q.format.offset == "float" else (element.middle - offsets) * scales
        sums += bias * by_run(x.sum(0))
    # This changes nothing, but stops XLA from moving the sums above into the much slower reduction.
    return lax.reduce_precision(lax.collapse(sums, 2), 8, 23).sum(-1).T
