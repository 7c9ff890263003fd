"""The product behind every operation, and its gradient. Batching, sharding and dispatch follow."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import as_matrices
from jaxquant.kernels.interface import Epilogue, Matrices
from jaxquant.kernels.scale_gradient import scale_gradient
from jaxquant.kernels.varying import vary, varying_axes
from jaxquant.ops.batching import batchable
from jaxquant.ops.contraction import Contraction, of_float_matrix
from jaxquant.ops.options import Options


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def quantized_product(
    x: jax.Array,
    q: QArray,
    contraction: Contraction,
    options: Options,
    epilogue: Epilogue,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Multiplies `x[*batch, *rows, inner]` by `q`, giving `[*batch, *rows, outer]`."""
    return _product(x, q, bias, contraction, options, epilogue)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def float_product(
    x: jax.Array,
    w: jax.Array,
    contracted: int,
    options: Options,
    epilogue: Epilogue,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Multiplies `x[*rows, inner]` by the matrix `w`, whose axis `contracted` is `inner`."""
    return _product(x, w, bias, of_float_matrix(contracted), options, epilogue)


@dataclasses.dataclass(frozen=True)
class _Call:
    contraction: Contraction
    options: Options
    epilogue: Epilogue
    dtypes: tuple[np.dtype, np.dtype, np.dtype | None]  # Of x, w and the bias.


def _product(
    x: jax.Array,
    w: Matrices,
    bias: jax.Array | None,
    contraction: Contraction,
    options: Options,
    epilogue: Epilogue,
) -> jax.Array:
    # A cotangent must vary as its primal does, so make them all vary alike beforehand.
    operands = vary((x, w, bias), varying_axes((x, w, bias)))
    dtypes = (x.dtype, w.dtype, None if bias is None else bias.dtype)
    return _differentiable(_Call(contraction, options, epilogue, dtypes), *operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: _Call, x: jax.Array, w: Matrices, bias: jax.Array | None) -> jax.Array:
    # Reshaping here leaves the caller's own leaves as the residuals, which `scan` need not copy.
    matrices = as_matrices(w, call.contraction.batch) if isinstance(w, QArray) else w
    product = call.contraction.product(call.options.compute, call.epilogue)
    return batchable(x, matrices, bias, product, call.options.request)


def _forward(call: _Call, *primals: Any) -> tuple[jax.Array, Any]:
    wants_x, wants_w, _ = (any(leaf.perturbed for leaf in jax.tree.leaves(p)) for p in primals)
    x, w, bias = custom_vjp_primal_tree_values(primals)
    if call.epilogue.activation:  # Its derivative needs its input.
        sums = _differentiable(dataclasses.replace(call, epilogue=Epilogue()), x, w, bias)
        y = call.epilogue(sums)
    else:
        sums, y = None, _differentiable(call, x, w, bias)
    for_w = (x, w if isinstance(w, QArray) else None)
    return y, (w if wants_x else None, for_w if wants_w else None, sums)


def _backward(call: _Call, residuals: Any, g: Any) -> tuple[Any, Any, Any]:
    for_x, for_w, sums = residuals
    x_dtype, _, bias_dtype = call.dtypes
    dx = dw = dbias = None
    if isinstance(g, SymbolicZero):
        return dx, dw, dbias
    wide = g.astype(jnp.float32) if sums is None else jax.vjp(call.epilogue, sums)[1](g)[0]
    g = g if sums is None else wide.astype(g.dtype)
    if bias_dtype is not None:
        dbias = wide.sum(range(g.ndim - 1)).astype(bias_dtype)
    if isinstance(for_x, QArray):
        in_float = dataclasses.replace(call.options, compute=None)
        dx = quantized_product(g, for_x, call.contraction.flipped(), in_float, Epilogue(x_dtype))
    elif for_x is not None:
        dx = gradient_product(g, for_x, call.contraction.outer[0], call.options, x_dtype)
    if for_w is not None:
        x, q = for_w
        dw = _weight_gradient(call, x, q, g)
    return dx, dw, dbias


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _weight_gradient(call: _Call, x: jax.Array, q: QArray | None, g: jax.Array) -> Matrices:
    by_channel, by_depth = (x, g) if call.contraction.transposed else (g, x)
    if q is None:
        rows = math.prod(x.shape[:-1])
        by_channel, by_depth = (a.reshape(rows, a.shape[-1]) for a in (by_channel, by_depth))
        return gradient_product(by_channel.T, by_depth, 0, call.options, call.dtypes[1])
    matrices, pull_back = jax.vjp(lambda q: as_matrices(q, call.contraction.batch), q)
    return pull_back(scale_gradient(matrices, by_channel, by_depth))[0]


def gradient_product(
    x: jax.Array, w: jax.Array, contracted: int, options: Options, dtype: np.dtype
) -> jax.Array:
    """`float_product` in a backward pass, where one operand has the forward result's dtype."""
    if x.dtype != w.dtype:  # No kernel of ours takes that, and narrowing it could overflow.
        options = Options(None, dataclasses.replace(options.request, backend="jnp"))
    return float_product(x, w, contracted, options, Epilogue(dtype))
