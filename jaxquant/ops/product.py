"""The product behind every operation, in layers: gradient, batching, sharding, then platform."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import as_matrices
from jaxquant.kernels import dispatch
from jaxquant.kernels.interface import Product
from jaxquant.kernels.scale_gradient import scale_gradient
from jaxquant.ops.contraction import Contraction
from jaxquant.ops.options import Options
from jaxquant.ops.partition import partitioned
from jaxquant.ops.varying import vary, varying_axes


@functools.partial(jax.jit, static_argnums=(2, 3))
def quantized_product(
    x: jax.Array, q: QArray, contraction: Contraction, options: Options
) -> jax.Array:
    """Multiplies `x[*batch, *rows, inner]` by `q`, giving float32 `[*batch, *rows, outer]`."""
    # A cotangent must vary as its primal does, so make them all vary alike beforehand.
    x, q = vary((x, q), varying_axes((x, q)))
    return _differentiable(x, q, contraction, options, x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _differentiable(
    x: jax.Array, q: QArray, contraction: Contraction, options: Options, x_dtype: jnp.dtype
) -> jax.Array:
    # Reshaping here leaves the caller's own leaves as the residuals, which `scan` need not copy.
    matrices = as_matrices(q, contraction.batch)
    return _batchable(x, matrices, contraction.product(options.compute), options.backend)


def _forward(x: Any, q: Any, *static: Any) -> tuple[jax.Array, Any]:
    scales_perturbed = any(leaf.perturbed for leaf in jax.tree.leaves(q))
    x_perturbed = x.perturbed
    x, q = custom_vjp_primal_tree_values((x, q))
    for_x, for_scales = q if x_perturbed else None, (x, q) if scales_perturbed else None
    return _differentiable(x, q, *static), (for_x, for_scales)


def _backward(
    contraction: Contraction, options: Options, x_dtype: jnp.dtype, residuals: Any, g: Any
) -> tuple[jax.Array | None, QArray | None]:
    for_x, for_scales = residuals
    dx = dq = None
    if isinstance(g, SymbolicZero):
        return dx, dq
    if for_x is not None:
        in_float = dataclasses.replace(options, compute=None)
        dx = quantized_product(g, for_x, contraction.flipped(), in_float).astype(x_dtype)
    if for_scales is not None:
        x, q = for_scales
        matrices, pull_back = jax.vjp(lambda q: as_matrices(q, contraction.batch), q)
        by_channel, by_depth = (x, g) if contraction.transposed else (g, x)
        (dq,) = pull_back(scale_gradient(matrices, by_channel, by_depth))
    return dx, dq


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _batchable(x: jax.Array, q: QArray, product: Product, backend: str) -> jax.Array:
    if not x.size or not q.size:
        outer = q.shape[-1 if product.transposed else -2]
        return jnp.zeros_like(x, jnp.float32, (*x.shape[:-1], outer))
    if backend == "jnp":
        # XLA partitions plain operations itself, and `jax.export` can serialise them.
        call = custom_vmap(lambda x, q: dispatch.run(x, q, product, backend))
    else:
        call = custom_vmap(lambda x, q: partitioned(x, q, product, backend))

    @call.def_vmap
    def rule(size: int, is_mapped: Any, x: jax.Array, q: QArray) -> tuple[jax.Array, bool]:
        if not any(jax.tree.leaves(is_mapped[1])):  # One weight for all: these are just more rows.
            rows = q.ndim - 2
            y = _batchable(jnp.moveaxis(x, 0, rows), q, product, backend)
            return jnp.moveaxis(y, rows, 0), True
        x, q = jax.tree.map(
            lambda a, mapped: a if mapped else jnp.broadcast_to(a, (size, *a.shape)),
            (x, q),
            tuple(is_mapped),
        )
        return _batchable(x, q, product, backend), True

    return call(x, q)
