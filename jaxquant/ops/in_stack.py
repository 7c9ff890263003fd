"""Lets the native kernel read a slice of a stack where it lies.

XLA copies a slice before it calls a kernel, and with few rows that takes longer than the product.
The usual product is still traced. It serves gradients, other platforms and several devices, and
where it is replaced, XLA drops it and the copy.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxquant.formats.qarray import QArray, stack_ndim
from jaxquant.formats.rearrange import as_matrices, is_stack_of
from jaxquant.kernels import dispatch, native
from jaxquant.kernels.device import CPU
from jaxquant.kernels.interface import Epilogue, Product
from jaxquant.kernels.lowering import Site, at_lowering
from jaxquant.ops.contraction import Contraction
from jaxquant.ops.options import Options
from jaxquant.ops.product import quantized_product


class Origin(NamedTuple):
    """A slice's matrices are those of `stack` from number `first` on."""

    stack: QArray
    first: jax.Array


def can_use_origin(q: QArray, options: Options) -> bool:
    has_mesh = not jax.sharding.get_abstract_mesh().empty or jax.typeof(q.codes).sharding.mesh.shape
    request = options.request
    return request.backend != "jnp" and dispatch.candidates(request) == [CPU] and not has_mesh


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def product_of_slice(
    x: jax.Array,
    q: QArray,
    origin: Origin,
    contraction: Contraction,
    options: Options,
    epilogue: Epilogue,
) -> jax.Array:
    """`quantized_product`, for a `q` that was taken from `origin`."""
    y = quantized_product(x, q, contraction, options, epilogue)
    product, batch = contraction.product(options.compute, epilogue), contraction.batch
    if not y.size or jax.typeof(y).sharding.mesh.shape or not is_stack_of(q, batch):
        return y
    matrices = jax.eval_shape(lambda q: as_matrices(q, batch), q)
    backend, _ = dispatch.choose(
        x, matrices, product, dispatch.Request(options.request.backend, CPU)
    )
    return _replace(product, len(batch), y, x, origin) if backend == "native" else y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _replace(product: Product, batch: int, y: jax.Array, x: jax.Array, origin: Origin) -> jax.Array:
    """`y`, but computed from `origin` if lowered for one CPU. `x` has `batch` leading axes."""

    def lower(site: Site, y: jax.Array, x: jax.Array, origin: Origin) -> jax.Array:
        if site.platforms != ("cpu",) or site.is_partitioned:
            return y
        stack = as_matrices(origin.stack, range(stack_ndim(origin.stack)))
        x = x.reshape(math.prod(x.shape[:batch]), -1, x.shape[-1])
        return native.run(x, stack, None, product, CPU, origin.first).reshape(y.shape)

    call = custom_vmap(lambda y, x, origin: at_lowering(lower, y, y, x, origin))

    @call.def_vmap
    def rule(_: int, is_mapped: Any, y: jax.Array, x: jax.Array, origin: Origin) -> Any:
        if any(jax.tree.leaves(is_mapped[2])) or not is_mapped[1] or not y.size:
            return y, is_mapped[0]
        y, x = (jnp.moveaxis(a, 0, batch) for a in (y, x))
        return jnp.moveaxis(_replace(product, batch, y, x, origin), batch, 0), True

    return call(y, x, origin)


_replace.defjvp(lambda _, __, primals, tangents: (primals[0], tangents[0]), symbolic_zeros=True)
