"""The batching rule of a product: a mapped `x` is more rows, and a mapped weight a batch axis."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxquant.kernels import dispatch
from jaxquant.kernels.interface import Epilogue, Matrices, Product
from jaxquant.ops.partition import shardable


def batchable(
    x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product, request: dispatch.Request
) -> jax.Array:
    """`dispatch.run`, for operands that may be empty, mapped or sharded."""
    if not x.size or not w.size:
        return product.epilogue(product.zeros(x, w), bias)
    if dispatch.is_left_to_xla(x, w, product, request):
        return dispatch.run(x, w, bias, product, request)
    call = custom_vmap(lambda x, w, bias: shardable(x, w, bias, product, request))

    @call.def_vmap
    def rule(size: int, is_mapped: Any, x: jax.Array, w: Matrices, bias: Any) -> tuple[Any, bool]:
        if is_mapped[2]:  # A kernel takes only one bias.
            plain = dataclasses.replace(product, epilogue=Epilogue())
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))

            def unfused(x: jax.Array, w: Matrices, bias: jax.Array) -> jax.Array:
                return product.epilogue(batchable(x, w, None, plain, request), bias)

            return jax.vmap(unfused, axes)(x, w, bias), True
        if not any(jax.tree.leaves(is_mapped[1])):
            rows = w.ndim - 2
            y = batchable(jnp.moveaxis(x, 0, rows), w, bias, product, request)
            return jnp.moveaxis(y, rows - product.summed, 0), True
        x, w = jax.tree.map(
            lambda a, mapped: a if mapped else jnp.broadcast_to(a, (size, *a.shape)),
            (x, w),
            tuple(is_mapped[:2]),
        )
        return batchable(x, w, bias, product, request), True

    return call(x, w, bias)
