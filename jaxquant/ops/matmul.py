"""`matmul`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.qarray import QArray
from jaxquant.formats.sharding import explicit_mesh, float_type, with_result_sharding
from jaxquant.kernels.interface import Epilogue
from jaxquant.ops.call import Call, checked_call, result_dtype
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
      backend: `"auto"`, `"jnp"`, `"native"`, `"pallas_gpu"` or `"pallas_tpu"`. One asked for by
        name either runs or raises.
      preferred_element_type: the result's dtype; by default that of `x`. Sums are always wide.
      out_sharding: the result's sharding, as in `jnp.matmul`.

    Example:
      >>> q = jq.quantize(jnp.full((64, 2), 0.5), "int4")
      >>> jq.matmul(jnp.ones(64), q).tolist()
      [32.0, 32.0]
    """
    options = checked_options(compute, backend)
    call = checked_call(x, q, options)
    epilogue = Epilogue(result_dtype(preferred_element_type, call.dtype))
    product = functools.partial(multiply, call=call, options=options, epilogue=epilogue)
    operands = [a if isinstance(a, QArray) else jnp.asarray(a) for a in (x, q)]
    if out_sharding is None and explicit_mesh(operands):
        out_sharding = jax.eval_shape(jnp.matmul, *map(float_type, operands)).sharding
    return with_result_sharding(product, out_sharding, *operands)


@functools.partial(jax.jit, static_argnames=("call", "options", "epilogue"))
def multiply(
    left: Any, right: Any, bias: Any = None, *, call: Call, options: Options, epilogue: Epilogue
) -> jax.Array:
    """`bias` runs along the axis of the weight that is not contracted."""
    if call.contraction is None:
        return epilogue(_multiply_dequantized(left, right), bias)
    q, x = (left, right) if call.weight_first else (right, left)
    x_is_vector = x.ndim == 1
    x = x[None] if x_is_vector else x.mT if call.weight_first else x
    x = jnp.broadcast_to(x, (*call.batch, *x.shape[-2:]))

    # Leading axes that the weight has too come first. The others are just more rows.
    shared = [axis + x.ndim - q.ndim for axis in call.contraction.batch]
    front = range(len(shared))
    x = jnp.moveaxis(x, shared, front)
    y = quantized_product(x, q, call.contraction, options, epilogue, bias)
    y = jnp.moveaxis(y, front, shared)

    rows, columns = (-1, -2) if call.weight_first else (-2, -1)
    y = y.mT if call.weight_first else y
    return y.squeeze([rows] * x_is_vector + [columns] * (q.ndim == 1))


@jax.checkpoint  # The backward pass decodes the weight again, and keeps no float copy.
def _multiply_dequantized(left: Any, right: Any) -> jax.Array:
    left, right = dequantize((left, right))
    rank = max(left.ndim, right.ndim)
    left, right = (a if a.ndim == 1 else jax.lax.broadcast_to_rank(a, rank) for a in (left, right))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)
