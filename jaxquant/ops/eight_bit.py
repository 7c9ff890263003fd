"""The differentiation rules of an 8-bit product of floats, which `rounded_product.py` computes.

The backward pass keeps the caller's own weight, and `x` in 16 bits. It cannot keep `x` in 8 bits:
only the gradient tells which rows matter, and a large row that does not would round the rest to 0.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from jaxquant.formats.mesh import vary, varying_axes
from jaxquant.formats.qarray import QArray
from jaxquant.kernels.routing import rows_in_groups
from jaxquant.ops import rounded_product
from jaxquant.ops.product import product_p
from jaxquant.ops.rounded_product import Bounds, Recipe
from jaxquant.ops.spec import OWN_PRECISION

# From a weight as the caller holds it to `[*batch, outer, inner]`.
ToMatrices = Callable[[Any], jax.Array]

_MARK = "jaxquant.low_precision"


def multiply(
    x: jax.Array, w: jax.Array, bounds: Bounds, matrices: ToMatrices, recipe: Recipe
) -> jax.Array:
    """The float32 product of `x` and `matrices(w)`, with each pass rounded as `recipe` says."""
    # A cotangent must vary under `shard_map` as its primal does.
    x, w = vary((x, w), varying_axes((x, w, bounds)))
    with jax.named_scope(OWN_PRECISION):
        return checkpoint_name(_multiply(x, w, bounds, matrices, recipe, x.dtype), _MARK)


def is_rounded_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive is product_p:
        return eqn.params["spec"].compute is not None
    return eqn.primitive.name == "name" and eqn.params["name"] == _MARK


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _multiply(
    x: jax.Array,
    w: jax.Array,
    bounds: Bounds,
    matrices: ToMatrices,
    recipe: Recipe,
    dtype: np.dtype,
) -> jax.Array:
    return rounded_product.output(x, matrices(w), bounds, recipe)


def _forward(
    x: Any, w: Any, bounds: Any, matrices: ToMatrices, recipe: Recipe, dtype: np.dtype
) -> tuple[jax.Array, Any]:
    bounds = None if bounds is None else bounds.value
    y = _straight_through(rounded_product.output, recipe, x.value, matrices(w.value), bounds)
    kept_x = x.value.astype(jnp.bfloat16) if recipe.backward and dtype.itemsize > 2 else x.value
    # Residuals are arrays, so an empty tuple says that the input needs a gradient.
    return y, (kept_x if w.perturbed else None, w.value, bounds, () if x.perturbed else None)


def _backward(
    matrices: ToMatrices, recipe: Recipe, dtype: np.dtype, residuals: Any, g: Any
) -> tuple[Any, Any, None]:
    (x, w, bounds, wants_dx), dx, dw = residuals, None, None
    if isinstance(g, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    as_matrices, to_weight = jax.vjp(matrices, w)
    if wants_dx is not None:
        dx = _straight_through(rounded_product.input_gradient, recipe, g, as_matrices, bounds)
        dx = dx.astype(dtype)
    if x is not None:
        (dw,) = to_weight(_weight_gradient(g, x, bounds, recipe).astype(as_matrices.dtype))
    return dx, dw, None


_multiply.defvjp(_forward, _backward, symbolic_zeros=True)


def _weight_gradient(g: jax.Array, x: jax.Array, bounds: Bounds, recipe: Recipe) -> jax.Array:
    gradient = functools.partial(_straight_through, rounded_product.weight_gradient, recipe)
    if bounds is None:
        return gradient(g, x)

    def group_gradient(is_inside: jax.Array) -> jax.Array:
        return gradient(*(jnp.where(is_inside[:, None], a, 0) for a in (g, x)))

    return lax.map(group_gradient, rows_in_groups(bounds, len(g)))


def _straight_through(
    product: Callable[..., jax.Array], recipe: Recipe, *operands: Any
) -> jax.Array:
    """`product(*operands, recipe)`, with the derivatives that it would have in floats.

    Rounding has no derivative, so a gradient of a gradient would otherwise lose these terms.
    """
    return _keeping_its_rule(functools.partial(_rounded, product, recipe))(*operands)


def _keeping_its_rule(fn: Callable[..., Any]) -> Callable[..., Any]:
    """When `scan` is differentiated, JAX 0.10 drops a custom rule unless it is in a checkpoint."""
    return jax.checkpoint(fn, prevent_cse=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _rounded(product: Callable[..., jax.Array], recipe: Recipe, *operands: Any) -> jax.Array:
    return product(*operands, recipe)


@_rounded.defjvp
def _float_derivative(
    product: Callable[..., jax.Array], recipe: Recipe, operands: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    in_floats = Recipe(None, None, recipe.request)
    _, tangent = jax.jvp(lambda *operands: product(*operands, in_floats), operands, tangents)
    return _straight_through(product, recipe, *operands), tangent


def with_frozen_weight(
    run: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    q: QArray,
    matrices: ToMatrices,
    recipe: Recipe,
) -> jax.Array:
    """`run(x)`, a product with `q`, whose backward product is in 8 bits.

    The backward pass keeps `q` as it is, and rounds it along its other axis only then.
    """
    dtype = x.dtype

    @jax.custom_vjp
    def attach(y: jax.Array, x: jax.Array, q: QArray) -> jax.Array:
        return y

    def backward(q: QArray, g: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        dx = _straight_through(rounded_product.input_gradient, recipe, g, matrices(q), None)
        return g, dx.astype(dtype), None  # The scales get their gradient through `y`.

    attach.defvjp(lambda y, x, q: (_keeping_its_rule(attach)(y, x, q), q), backward)
    with jax.named_scope(OWN_PRECISION):
        y = run(lax.stop_gradient(x))
        return checkpoint_name(attach(y, vary(x, varying_axes(y)), q), _MARK)
