"""Computes one product in 16 bits, from operands and to a result in their own dtypes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Jaxpr, JaxprEqn

from jaxquant.kernels import dispatch
from jaxquant.kernels.interface import Epilogue, Operands
from jaxquant.native.native_or_jnp import have_mesh_or_symbols
from jaxquant.ops.product import product, product_p
from jaxquant.ops.spec import Spec
from jaxquant.transform.autocast.choice import factors_of
from jaxquant.transform.jaxprs import bind, bind_with, result_type

# Each operand is scaled to a norm below two to this power. By the Cauchy-Schwarz inequality, no sum
# then passes float16's largest value, which is just under 2**16.
_NORM_BITS = 7.99
_MOST_SHIFT = 100  # Two to this power, and its inverse, are normal in float32.


def rounded(
    eqn: JaxprEqn, args: Sequence[Any], dtype: np.dtype, request: dispatch.Request
) -> jax.Array:
    factors = factors_of(eqn)
    narrow = [jnp.asarray(a, dtype) if i in factors else a for i, a in enumerate(args)]
    on_kernels = eqn.primitive is product_p
    y = _on_kernels(eqn, narrow, dtype) if on_kernels else _on_amx(eqn, narrow, request)
    if y is None:
        # Every device sums in float32. Asking for such a result would widen the backward products.
        params = eqn.params | {"precision": None, "preferred_element_type": dtype}
        (y,) = bind(eqn.replace(params=params), narrow)
    return y.astype(result_type(eqn).dtype)


def _on_kernels(eqn: JaxprEqn, args: Sequence[Any], dtype: np.dtype) -> jax.Array:
    spec: Spec = eqn.params["spec"]
    epilogue = dataclasses.replace(spec.epilogue, dtype=dtype)
    return product(eqn.params["tree"].unflatten(args), dataclasses.replace(spec, epilogue=epilogue))


def _on_amx(
    eqn: JaxprEqn, args: Sequence[jax.Array], request: dispatch.Request
) -> jax.Array | None:
    """A `dot_general` on the native kernel, or None unless the dispatcher would choose that."""
    if eqn.primitive.name != "dot_general" or request.backend not in ("auto", "native"):
        return None
    if have_mesh_or_symbols(list(map(jax.typeof, args))) or not all(a.size for a in args):
        return None
    inner, batch = eqn.params["dimension_numbers"]
    is_transposed = args[1].ndim - 1 not in inner[1]

    def as_matrices(side: int, a: jax.Array, ends_with_inner: bool) -> jax.Array:
        outer = [axis for axis in range(a.ndim) if axis not in (*inner[side], *batch[side])]
        parts = [batch[side], *([outer, inner[side]] if ends_with_inner else [inner[side], outer])]
        sizes = [math.prod(a.shape[axis] for axis in part) for part in parts]
        return a.transpose([axis for part in parts for axis in part]).reshape(sizes)

    def operands(x: jax.Array, w: jax.Array) -> Operands:
        return Operands(as_matrices(0, x, True), as_matrices(1, w, not is_transposed))

    auto = dataclasses.replace(request, backend="auto")
    spec = Spec(
        transposed=is_transposed, epilogue=Epilogue(args[0].dtype), request=auto, batch=(0,)
    )
    if dispatch.choose(jax.eval_shape(operands, *args), spec, auto)[0] != "native":
        return None
    return product(operands(*args), spec).reshape(result_type(eqn).shape)


def normalized(eqn: JaxprEqn, args: Sequence[Any], request: dispatch.Request) -> jax.Array:
    """A float16 product of values of any size, such as gradients. Powers of two scale them."""
    dtype = np.dtype(np.float16)
    if eqn.primitive is product_p and (
        eqn.params["spec"].epilogue.activation
        or eqn.params["tree"].unflatten(args).bias is not None
    ):
        return bind(eqn, args)[0]  # It is not linear, so no scale can be taken out again.
    scales = {i: _scale_to_fit(args[i]) for i in factors_of(eqn)}
    scaled = [a * scales[i] if i in scales else a for i, a in enumerate(args)]
    if eqn.primitive is product_p:  # A packed weight cannot be scaled, but the sums can stay wide.
        narrow = [a.astype(dtype) if i in scales else a for i, a in enumerate(scaled)]
        y = _on_kernels(eqn, narrow, np.dtype(np.float32))
    else:
        y = rounded(eqn, scaled, dtype, request).astype(jnp.float32)
    for scale in scales.values():
        y /= scale
    return y.astype(result_type(eqn).dtype)


def _scale_to_fit(a: jax.Array) -> jax.Array:
    """1 if a value is not finite, so that it spoils only the sums that it is in."""
    squares = jnp.square(lax.stop_gradient(a).astype(jnp.float32)).sum()
    shift = jnp.floor(_NORM_BITS - jnp.log2(squares) / 2).clip(max=_MOST_SHIFT)
    exponent = jnp.where(jnp.isfinite(squares), shift, 0).astype(jnp.int32)
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def with_normalized_gradients(
    eqn: JaxprEqn,
    args: Sequence[Any],
    request: dispatch.Request,
    evaluate_backward: Callable[[Jaxpr, Sequence[Any]], list[Any]],
) -> jax.Array:
    """A float16 product, whose backward pass is that of float32, run by `evaluate_backward`."""

    @jax.custom_vjp
    def multiply(args: list[Any]) -> jax.Array:
        return rounded(eqn, args, np.dtype(np.float16), request)

    def forward(args: list[Any]) -> Any:
        # A dictionary's keys are static, so they carry the positions to the backward pass.
        inputs = dict.fromkeys(i for i, arg in enumerate(args) if arg.perturbed)
        values = custom_vjp_primal_tree_values(args)
        return rounded(eqn, values, np.dtype(np.float16), request), (values, inputs)

    def backward(residuals: Any, g: Any) -> tuple[list[Any]]:
        args, inputs = residuals
        if isinstance(g, SymbolicZero):
            return ([None] * len(args),)

        def gradients(args: list[Any], g: jax.Array) -> dict[int, jax.Array]:
            def in_float32(varied: dict[int, Any]) -> jax.Array:
                return bind_with(eqn, args, varied)[0]

            return jax.vjp(in_float32, {i: args[i] for i in inputs})[1](g)[0]

        with eqn.ctx.manager:
            found = evaluate_backward(jax.make_jaxpr(gradients)(args, g), [*args, g])
        by_place = dict(zip(sorted(inputs), found, strict=True))
        return ([by_place.get(i) for i in range(len(args))],)

    multiply.defvjp(forward, backward, symbolic_zeros=True)
    return multiply(list(args))
