"""`dense`: a fully connected layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxquant.formats.mesh import explicit_mesh, float_type, with_result_sharding
from jaxquant.formats.qarray import QArray
from jaxquant.formats.validate import validate
from jaxquant.kernels.interface import Activation, Compute, Epilogue, Matrices, Operands
from jaxquant.ops.matmul import plan_matmul, run_matmul
from jaxquant.ops.product import product
from jaxquant.ops.spec import Options, Spec, checked_options, operand_dtype, result_dtype

# The activations that a kernel may apply itself: they are elementwise, and every compiler has them.
_FUSED_ACTIVATIONS = (jax.nn.gelu, jax.nn.relu, jax.nn.sigmoid, jax.nn.silu, jnp.tanh)


def dense(
    x: ArrayLike,
    w: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    compute: Compute = None,
    backend: str = "auto",
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """Returns `activation(x @ w + bias)`, worked out in float32 and rounded once, at the end.

    Derivatives reach `x`, `bias` and `w`; for a `QArray`, as in `matmul`.

    Args:
      x: `[..., M, K]` or `[K]`, in float32, bfloat16 or float16.
      w: `[K, N]` or `[K]`, in one of those dtypes or quantized.
      bias: `[N]`, or a scalar.
      activation: any function. A kernel can apply `jax.nn.gelu`, `relu`, `sigmoid`, `silu` and
        `jnp.tanh` itself; any other runs afterwards, on the float32 sums.
      transpose_x: `x` is `[..., K, M]`.
      transpose_w: `w` is `[N, K]`.
      compute: as in `matmul`. It needs a quantized `w`.
      backend: as in `matmul`. For a float `w`, `"auto"` is XLA's own matmul, or the native kernel
        for bfloat16 on a CPU with AMX.
      preferred_element_type: the result's dtype; by default that of `x`.
      out_sharding: the result's sharding, as in `jnp.matmul`.

    Example:
      >>> q = jq.quantize(jnp.full((64, 2), 0.5), "int4")
      >>> jq.dense(jnp.ones(64), q, jnp.array([1.0, -40.0]), activation=jax.nn.relu).tolist()
      [33.0, 0.0]
    """
    options = checked_options(compute, backend)
    check_layer(x, w, options, transpose_x, transpose_w)
    if activation is not None and not callable(activation):
        raise TypeError(
            f"activation={activation!r} is not a function; pass one such as jax.nn.gelu."
        )
    x, w = jnp.asarray(x), w if isinstance(w, QArray) else jnp.asarray(w)
    x = x.mT if transpose_x and x.ndim > 1 else x
    contracted = int(bool(transpose_w) and w.ndim == 2)
    if bias is not None:
        bias = _checked_bias(bias, w.shape[1 - contracted] if w.ndim == 2 else 1)
    dtype = result_dtype(preferred_element_type, x.dtype)

    is_fused = any(activation is known for known in (None, *_FUSED_ACTIVATIONS))
    epilogue = Epilogue(dtype, activation) if is_fused else Epilogue()
    linear = functools.partial(_linear, contracted=contracted, options=options, epilogue=epilogue)

    if out_sharding is None and explicit_mesh((x, w)):
        plain = jax.eval_shape(lambda x, w: x @ (w.T if contracted else w), x, float_type(w))
        out_sharding = plain.sharding
    with jax.named_scope("jaxquant.dense"):
        y = with_result_sharding(linear, out_sharding, x, w, bias)
        return y if is_fused or activation is None else activation(y).astype(dtype)


def check_layer(
    x: Any, w: Any, options: Options, transpose_x: bool = False, transpose_w: bool = False
) -> None:
    if isinstance(x, QArray):
        raise TypeError("x must be an array, not a QArray; the weight is the second argument.")
    operand_dtype("x", x)
    if isinstance(w, QArray):
        validate(w)
    else:
        operand_dtype("w", w)
        if options.compute:
            raise ValueError("compute='int8' needs a quantized weight; use `quantize` on w first.")
    shapes = f"dense cannot multiply shapes {x.shape} and {w.shape}"
    if not x.shape or len(w.shape) not in (1, 2):
        raise ValueError(f"{shapes}: x needs at least one axis, and w one or two.")
    x_axis = len(x.shape) - (2 if transpose_x and len(x.shape) > 1 else 1)
    w_axis = len(w.shape) - 1 if transpose_w else 0
    if x.shape[x_axis] != w.shape[w_axis]:
        raise ValueError(
            f"{shapes} with {transpose_x=} and {transpose_w=}: axis {x_axis} of x "
            f"({x.shape[x_axis]}) must equal axis {w_axis} of w ({w.shape[w_axis]})."
        )


def _checked_bias(bias: Any, features: int) -> jax.Array:
    if isinstance(bias, QArray):
        raise TypeError("bias must be an array, not a QArray; `dequantize` it first.")
    bias = jnp.float32(bias) if isinstance(bias, int | float) else bias
    operand_dtype("bias", bias)
    if bias.shape not in ((), (1,), (features,)):
        raise ValueError(f"bias has shape {bias.shape}; use ({features},) or a scalar.")
    return jnp.broadcast_to(bias, (features,))


def _linear(
    x: jax.Array,
    w: Matrices,
    bias: jax.Array | None,
    contracted: int,
    options: Options,
    epilogue: Epilogue,
) -> jax.Array:
    if isinstance(w, QArray):
        w = w.T if contracted else w
        plan = plan_matmul(x, w, options)
        return run_matmul(x, w, bias, plan=plan, options=options, epilogue=epilogue)
    # The kernels take a float matrix without transposing it, so its rows are the channels.
    transposed = w.ndim == 2 and contracted == 0
    spec = Spec(transposed=transposed, epilogue=epilogue, request=options.request)
    y = product(Operands(x, jnp.atleast_2d(w), bias), spec)
    return y[..., 0] if w.ndim == 1 else y
