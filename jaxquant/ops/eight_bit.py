"""Products of float arrays that run in 8 bits, and whose two backward products may too.

`x[*batch, rows, inner]` meets `w[*batch, outer, inner]`. If it is ragged, `x[rows, inner]` meets
`w[groups, outer, inner]`, and `bounds[groups, 2]` has the rows of each matrix.

Each operand is rounded along the axis that its product contracts. Those axes differ between the
three products, so the backward pass keeps `x` and `w` rounded anew, along their other axes.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.elements import E4M3, E5M2
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.qarray import QArray
from jaxquant.formats.quantize import quantize_anywhere
from jaxquant.kernels import dispatch
from jaxquant.kernels.activations import round_to_int8
from jaxquant.kernels.grouped_int8 import round_rows
from jaxquant.kernels.interface import Operands
from jaxquant.kernels.routing import rows_in_groups
from jaxquant.kernels.varying import vary, varying_axes
from jaxquant.ops.product import product, product_p
from jaxquant.ops.spec import Precision, Spec

_DTYPES = {"int8": np.dtype(np.int8), "fp8": E4M3}
_MARK = "jaxquant.low_precision"


@dataclasses.dataclass(frozen=True)
class Recipe:
    forward: Precision
    backward: Precision
    request: dispatch.Request
    format: Format | None = None  # For the forward weight, if `fake_quantize` has chosen one.
    label: str | None = None  # For `explain`.
    is_transposed: bool = False  # Whether it is `w.mT` that lies in memory.


class Scaled(NamedTuple):
    """An operand of XLA's own 8-bit dot, which takes one scale for a whole row."""

    values: jax.Array
    scales: jax.Array


def multiply(x: jax.Array, w: jax.Array, bounds: jax.Array | None, recipe: Recipe) -> jax.Array:
    """The float32 sums."""
    # A cotangent must vary under `shard_map` as its primal does.
    x, w = vary((x, w), varying_axes((x, w, bounds)))
    return checkpoint_name(_multiply(x, w, bounds, recipe, (x.dtype, w.dtype)), _MARK)


def is_rounded_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive is product_p:
        return eqn.params["spec"].compute is not None
    return eqn.primitive.name == "name" and eqn.params["name"] == _MARK


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _multiply(x: jax.Array, w: jax.Array, bounds: Any, recipe: Recipe, dtypes: Any) -> jax.Array:
    rounded: Any = w
    if recipe.forward == "int8" and recipe.format:
        rounded = quantize_anywhere(w, recipe.format, -1, w.ndim - 2, "absmax")
    elif recipe.forward == "int8" and (recipe.backward is None or uses_kernels(recipe.request)):
        # With no backward pass to speed up, what counts is to round as `quantized` will.
        rounded = round_rows(w, recipe.is_transposed, keeps_int4=True)
    elif recipe.forward:
        rounded = _scaled(w, _DTYPES[recipe.forward])
    return _product(x, rounded, bounds, recipe, recipe.label)


def _forward(x: Any, w: Any, bounds: Any, recipe: Recipe, dtypes: Any) -> tuple[jax.Array, Any]:
    kept_w = _kept(w.value.mT, recipe, not recipe.is_transposed) if x.perturbed else None
    kept_x = _kept(x.value.mT, recipe, is_transposed=True) if w.perturbed else None
    bounds = None if bounds is None else bounds.value
    return _multiply(x.value, w.value, bounds, recipe, dtypes), (kept_x, kept_w, bounds)


def _backward(recipe: Recipe, dtypes: Any, residuals: Any, g: Any) -> tuple[Any, Any, None]:
    (x, w, bounds), dx, dw = residuals, None, None
    if isinstance(g, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    if w is not None:
        dx = _product(g, w, bounds, recipe, is_gradient=True).astype(dtypes[0])
    if isinstance(x, QArray) and bounds is None and recipe.request.device.platform == "cpu":
        dw = _without_transposes(round_rows(g.mT, is_transposed=True), x, recipe).astype(dtypes[1])
    elif x is not None and bounds is None:
        dw = _product(g.mT, x, None, recipe, is_gradient=True).astype(dtypes[1])
    elif x is not None:

        def of_group(is_inside: jax.Array) -> jax.Array:
            own = jnp.where(is_inside[None], g.T, 0)
            return _product(own, x, None, recipe, is_gradient=True).astype(dtypes[1])

        dw = lax.map(of_group, rows_in_groups(bounds, len(g)))
    return dx, dw, None


def _without_transposes(g: QArray, x: QArray, recipe: Recipe) -> jax.Array:
    """XLA:CPU takes longer to transpose floats than the kernel takes to multiply them.

    The kernel rounds its other operand itself, which changes nothing that is rounded already.
    """
    if recipe.is_transposed:
        return _product(dequantize(x), g, None, recipe).mT
    return _product(dequantize(g), x, None, recipe)


_multiply.defvjp(_forward, _backward, symbolic_zeros=True)


def with_frozen_weight(run: Any, x: jax.Array, q: QArray, matrices: Any, recipe: Recipe) -> Any:
    """`run(x)`, a product with `q`, whose backward product is in 8 bits.

    `matrices` decodes `q` as `[*batch, outer, inner]`. The backward pass keeps `q` as
    it is, and rounds it along its other axis only then.
    """
    dtype = x.dtype

    @jax.custom_vjp
    def attach(y: jax.Array, x: jax.Array, q: QArray) -> jax.Array:
        return y

    def backward(q: QArray, g: jax.Array) -> tuple[None, jax.Array, None]:
        w = _kept(matrices(q).mT, recipe, is_transposed=True)
        return None, _product(g, w, None, recipe, is_gradient=True).astype(dtype), None

    attach.defvjp(lambda y, x, q: (y, q), backward)
    y = run(lax.stop_gradient(x))
    return checkpoint_name(attach(y, vary(x, varying_axes(y)), q), _MARK)


def uses_kernels(request: dispatch.Request) -> bool:
    """The jnp back end multiplies floats, so without a kernel XLA's own int8 dot serves."""
    if request.backend != "auto":
        return request.backend != "jnp"
    floats = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    q = jax.eval_shape(lambda w: round_rows(w, is_transposed=False), floats)
    spec = Spec(compute="int8", request=request)
    return dispatch.choose(Operands(floats, q), spec, request)[0] != "jnp"  # type: ignore[arg-type]


def _kept(a: jax.Array, recipe: Recipe, is_transposed: bool) -> QArray | Scaled | jax.Array:
    """An operand of a backward product, rounded along its last axis."""
    if recipe.backward == "int8" and uses_kernels(recipe.request):
        return round_rows(a, is_transposed)
    return _scaled(a, _DTYPES[recipe.backward]) if recipe.backward else a


def _scaled(a: jax.Array, dtype: np.dtype) -> Scaled:
    """A row that is not finite gets a scale of NaN, and a row of zeros one of zero."""
    if dtype == np.int8:
        codes, scales = round_to_int8(a, a.shape[-1])
        return Scaled(codes[..., 0, :].astype(dtype), scales[..., 0, :])
    a, largest = a.astype(jnp.float32), float(jnp.finfo(dtype).max)
    scales = jnp.abs(a).max(-1, keepdims=True) / largest
    values = jnp.clip(a / jnp.where(scales > 0, scales, 1), -largest, largest).astype(dtype)
    # Without the barrier, XLA may drop a cast down that is followed by a cast up.
    return Scaled(lax.optimization_barrier(values), jnp.where(jnp.isinf(scales), jnp.nan, scales))


def _product(
    x: jax.Array,
    w: Any,
    bounds: jax.Array | None,
    recipe: Recipe,
    label: str | None = None,
    is_gradient: bool = False,
) -> jax.Array:
    """Rounds `x` as `w` has been."""
    if isinstance(w, QArray):
        spec = Spec(
            compute="int8" if element_of(w.format).float8 is None else None,
            request=recipe.request,
            batch=tuple(range(w.ndim - 2)),
            ragged=bounds is not None,
            label=label,
        )
        index = None if bounds is None else jnp.arange(len(bounds))[:, None]
        return product(Operands(x, w, None, index, bounds), spec)
    if not isinstance(w, Scaled):
        dtype = jnp.promote_types(x.dtype, w.dtype)
        return _dot(x.astype(dtype), w.astype(dtype), bounds, jnp.float32)
    is_int8 = w.values.dtype == np.int8
    rounded = _scaled(x, E5M2 if is_gradient and not is_int8 else w.values.dtype)
    sums = _dot(rounded.values, w.values, bounds, _sum_dtype(is_int8, x.shape[-1]))
    of_outputs = w.scales.mT
    if bounds is not None:
        of_outputs = w.scales[rows_in_groups(bounds, len(x)).argmax(0), :, 0]
    return sums.astype(jnp.float32) * rounded.scales * of_outputs


def _sum_dtype(is_int8: bool, depth: int) -> Any:
    return jnp.int32 if is_int8 and depth * 127**2 < 2**31 else jnp.float32


def _dot(x: jax.Array, w: jax.Array, bounds: jax.Array | None, dtype: Any) -> jax.Array:
    if bounds is not None:
        return lax.ragged_dot(x, w.mT, bounds[:, 1] - bounds[:, 0], preferred_element_type=dtype)
    batch = tuple(range(x.ndim - 2))
    dimensions = ((x.ndim - 1,), (w.ndim - 1,)), (batch, batch)
    return lax.dot_general(x, w, dimensions, preferred_element_type=dtype)
