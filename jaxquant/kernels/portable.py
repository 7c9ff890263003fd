"""The jnp back end, which takes every format on every platform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.dequantize import decode
from jaxquant.formats.format import element_of, group_length
from jaxquant.formats.packing import merge_groups, resize, split_groups
from jaxquant.formats.qarray import QArray, depth_of, padded_depth_of
from jaxquant.kernels.interface import Product
from jaxquant.kernels.tiles import map_tiles, sum_tiles

_GEMV_ROWS = 2


def refusal(q: QArray, product: Product) -> str | None:
    return None


def describe(rows: int, q: QArray, product: Product, platform: str) -> str:
    if platform != "cpu":
        return "decode, then dot"
    return "fused GEMV" if _is_gemv(rows, product) else "decode and dot, tile by tile"


def run(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    if q.ndim > 2:
        return jax.vmap(functools.partial(run, product=product))(x, q)
    if product.compute == "int8":
        x = _round_to_int8(x, group_length(q.format, depth_of(q)))
    if not product.transposed:
        x = resize(x, padded_depth_of(q))
    branches = {"cpu": _on_cpu, "default": _at_once}
    y = lax.platform_dependent(
        x, q, **{key: functools.partial(fn, product=product) for key, fn in branches.items()}
    )
    return y[:, : depth_of(q)] if product.transposed else y


def _round_to_int8(x: jax.Array, group: int) -> jax.Array:
    """The values that int8 activations stand for. XLA multiplies them faster as floats."""
    groups = split_groups(x.astype(jnp.float32), group)
    scales = jnp.abs(groups).max(-1, keepdims=True) * np.float32(1 / 127)
    scales = jnp.where(jnp.isfinite(groups).all(-1, keepdims=True), scales, jnp.nan)
    codes = jnp.round(groups / jnp.where(scales > 0, scales, 1))
    return merge_groups(codes * scales, x.shape[-1])


def _table(q: QArray, product: Product) -> list[float] | None:
    table = element_of(q.format).table
    if table and product.compute == "int8":
        return [round(value * 127) / 127 for value in table]
    return None


def _dot(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    w = lax.collapse(decode(q, _table(q, product)), 1).astype(x.dtype)
    axes = (((1,), (0 if product.transposed else 1,)), ((), ()))
    return lax.dot_general(x, w, axes, preferred_element_type=jnp.float32)


def _at_once(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    """On accelerators XLA can fuse the decoding into the dot."""
    if x.dtype == jnp.float16 and q.dtype != jnp.float16:
        x = x.astype(jnp.float32)  # The weights may lie outside float16's range.
    return _dot(x, q, product)


def _on_cpu(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    """XLA:CPU writes out the operands of a dot, so decode only as much as stays in cache."""
    x = x.astype(jnp.float32)
    weights = tile_weights(len(x), q)
    if product.transposed:
        return sum_tiles(lambda tile, part: _dot(part.T, tile, product), q, weights, x.T)
    if _is_gemv(len(x), product):
        return map_tiles(lambda tile: _gemv(x, tile, product), q, weights).T
    return map_tiles(lambda tile: _dot(x, tile, product).T, q, weights).T


def tile_weights(rows: int, q: QArray) -> int:
    return 1 << 20 if rows <= 64 else 1 << 22


def _is_gemv(rows: int, product: Product) -> bool:
    return rows <= _GEMV_ROWS and not product.transposed


def _gemv(x: jax.Array, q: QArray, product: Product) -> jax.Array:
    return _dot(x, q, product).T
