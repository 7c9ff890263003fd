"""The jnp back end's product with a weight that is not quantized."""

import functools

import jax
from jax import lax

from jaxquant.kernels.interface import Product, sum_dtype


def float_sums(x: jax.Array, w: jax.Array, product: Product) -> jax.Array:
    if not product.summed:
        return _dot(x, w, product)
    branches = {"cpu": _term_by_term, "default": _dot}
    return lax.platform_dependent(
        x, w, **{key: functools.partial(fn, product=product) for key, fn in branches.items()}
    )


def _dot(x: jax.Array, w: jax.Array, product: Product) -> jax.Array:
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
        return sums + _dot(a, b, Product(product.transposed))

    return lax.fori_loop(0, w.shape[axis], add_term, product.zeros(x, w))
