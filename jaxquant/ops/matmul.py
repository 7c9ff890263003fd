"""`matmul` and `explain`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import float_dtype
from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import as_matrices
from jaxquant.formats.validate import validate
from jaxquant.kernels import dispatch
from jaxquant.ops.contraction import Contraction, plan
from jaxquant.ops.explicit import explicit_mesh, float_type, with_result_sharding
from jaxquant.ops.options import Compute, Options, checked_options
from jaxquant.ops.product import quantized_product


def matmul(
    x: ArrayLike | QArray,
    q: ArrayLike | QArray,
    *,
    compute: Compute = None,
    backend: str = "auto",
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """Returns `x @ dequantize(q)`, up to float rounding, without forming the float weight.

    Shapes follow `jnp.matmul`, and the `QArray` may be either operand. Reverse-mode gradients reach
    `x` and, with `allow_int=True`, the float leaves of `q`. There is no forward mode.

    Args:
      x: `[..., M, K]` or `[K]`, in float32, bfloat16 or float16.
      q: `[..., K, N]` or `[K]`.
      compute: `"int8"` also quantizes `x`, per row and group, and multiplies integers. The groups
        of `q` must then run along `K`.
      backend: `"auto"`, `"native"` or `"jnp"`. One asked for by name either runs or raises.
      preferred_element_type: the result's dtype; by default that of `x`. Sums are always wide.
      out_sharding: the result's sharding, as in `jnp.matmul`.
    """
    options = checked_options(compute, backend)
    call = _checked_call(x, q, options)
    dtype = call.dtype
    if preferred_element_type is not None:
        dtype = float_dtype("preferred_element_type", preferred_element_type)
    multiply = functools.partial(_multiply, call=call, options=options, dtype=dtype)
    operands = [a if isinstance(a, QArray) else jnp.asarray(a) for a in (x, q)]
    if out_sharding is None and explicit_mesh(operands):
        out_sharding = jax.eval_shape(jnp.matmul, *map(float_type, operands)).sharding
    return with_result_sharding(multiply, out_sharding, *operands)


def explain(x: Any, q: Any, *, compute: Compute = None, backend: str = "auto") -> str:
    """Says which kernel `matmul(x, q, ...)` would run, and why. `x` may be a `ShapeDtypeStruct`."""
    options = checked_options(compute, backend)
    call = _checked_call(x, q, options)
    weight = x if call.weight_first else q
    if call.contraction is None:
        return f"dequantize, then multiply, because {_misaligned(weight, call.axis)}."
    is_concrete = isinstance(weight.codes, jax.Array) and not isinstance(
        weight.codes, jax.core.Tracer
    )
    platform = next(iter(weight.codes.devices())).platform if is_concrete else jax.default_backend()
    matrices = jax.eval_shape(functools.partial(as_matrices, batch=call.contraction.batch), weight)
    product = call.contraction.product(compute)
    name, why = dispatch.choose(options.backend, platform, matrices, product)
    kernel = dispatch.BACKENDS[name].describe(call.rows, matrices, product, platform)
    details = [kernel, f"{compute or 'float'} compute", *["transposed"] * product.transposed]
    return f"{name} ({', '.join(details)}), because {why}."


@dataclasses.dataclass(frozen=True)
class _Call:
    weight_first: bool
    axis: int  # Of the weight, which is contracted.
    contraction: Contraction | None
    batch: tuple[int, ...]  # The shape that the operands' leading axes broadcast to.
    rows: int  # For each matrix of the weight.
    dtype: np.dtype


def _checked_call(left: Any, right: Any, options: Options) -> _Call:
    weight_first = isinstance(left, QArray)
    q, x = (left, right) if weight_first else (right, left)
    if isinstance(x, QArray) or not isinstance(q, QArray):
        raise TypeError(
            f"matmul takes one QArray and one array, not {type(left).__name__} and "
            f"{type(right).__name__}. Use `quantize` or `dequantize` on one of them."
        )
    validate(q)
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise TypeError(f"x must be an array, not {type(x).__name__}.")
    dtype = float_dtype("x.dtype", jax.dtypes.canonicalize_dtype(x.dtype))
    shapes = f"matmul cannot multiply shapes {left.shape} and {right.shape}"
    if not left.shape or not right.shape:
        raise ValueError(f"{shapes}: each operand needs at least one axis.")
    right_axis = max(0, len(right.shape) - 2)
    if left.shape[-1] != right.shape[right_axis]:
        raise ValueError(
            f"{shapes}: the last axis of the first ({left.shape[-1]}) must equal axis "
            f"{right_axis} of the second ({right.shape[right_axis]})."
        )
    try:
        batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"{shapes}: the axes before the last two must broadcast.") from None

    axis = q.ndim - 1 if weight_first else right_axis
    contraction = plan(q, [axis], [a for a in range(q.ndim - 2) if q.shape[a] != 1])
    if options.compute and (contraction is None or contraction.transposed):
        raise ValueError(f"compute='int8' cannot apply: {_misaligned(q, axis)}.")
    if options.backend not in ("auto", "jnp") and contraction is None:
        raise ValueError(f"backend={options.backend!r} cannot run: {_misaligned(q, axis)}.")
    x_rows = x.shape[-1 if weight_first else -2] if len(x.shape) > 1 else 1
    rows = x_rows * math.prod(batch) // max(1, math.prod(q.shape[:-2]))
    return _Call(weight_first, axis, contraction, batch, rows, dtype)


def _misaligned(q: QArray, axis: int) -> str:
    return (
        f"the product contracts axis {axis} of the weight, whose groups run along axis={q.axis}; "
        f"quantize it with axis={axis}"
    )


@functools.partial(jax.jit, static_argnames=("call", "options", "dtype"))
def _multiply(left: Any, right: Any, call: _Call, options: Options, dtype: np.dtype) -> jax.Array:
    if call.contraction is None:
        return _multiply_dequantized(left, right).astype(dtype)
    q, x = (left, right) if call.weight_first else (right, left)
    x_is_vector = x.ndim == 1
    x = x[None] if x_is_vector else x.mT if call.weight_first else x
    x = jnp.broadcast_to(x, (*call.batch, *x.shape[-2:]))

    # Leading axes that the weight has too come first. The others are just more rows.
    shared = [axis + x.ndim - q.ndim for axis in call.contraction.batch]
    front = range(len(shared))
    y = quantized_product(jnp.moveaxis(x, shared, front), q, call.contraction, options)
    y = jnp.moveaxis(y, front, shared).astype(dtype)

    rows, columns = (-1, -2) if call.weight_first else (-2, -1)
    y = y.mT if call.weight_first else y
    return y.squeeze([rows] * x_is_vector + [columns] * (q.ndim == 1))


@jax.checkpoint  # The backward pass decodes the weight again, and keeps no float copy.
def _multiply_dequantized(left: Any, right: Any) -> jax.Array:
    left, right = dequantize((left, right))
    rank = max(left.ndim, right.ndim)
    left, right = (a if a.ndim == 1 else jax.lax.broadcast_to_rank(a, rank) for a in (left, right))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)
