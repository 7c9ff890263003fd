"""Checks the operands of a product with a `QArray`, and works out which product it is."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats.format import element_of, float_dtype
from jaxquant.formats.qarray import QArray
from jaxquant.formats.validate import validate
from jaxquant.ops.contraction import Contraction, plan
from jaxquant.ops.options import Options


@dataclasses.dataclass(frozen=True)
class Call:
    weight_first: bool
    axis: int  # Of the weight, which is contracted.
    contraction: Contraction | None
    batch: tuple[int, ...]  # The shape that the operands' leading axes broadcast to.
    rows: int  # For each matrix of the weight.
    dtype: np.dtype


def checked_call(left: Any, right: Any, options: Options) -> Call:
    weight_first = isinstance(left, QArray)
    q, x = (left, right) if weight_first else (right, left)
    if isinstance(x, QArray) or not isinstance(q, QArray):
        raise TypeError(
            f"matmul takes one QArray and one array, not {type(left).__name__} and "
            f"{type(right).__name__}. Use `quantize` or `dequantize` on one of them."
        )
    validate(q)
    dtype = operand_dtype("x", x)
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
        raise ValueError(f"compute='int8' cannot apply: {misaligned(q, axis)}.")
    if options.compute and element_of(q.format).float8 is not None:
        raise ValueError(f"compute='int8' cannot apply: {q.format.element} codes are not integers.")
    if (backend := options.request.backend) not in ("auto", "jnp") and contraction is None:
        raise ValueError(f"backend={backend!r} cannot run: {misaligned(q, axis)}.")
    x_rows = x.shape[-1 if weight_first else -2] if len(x.shape) > 1 else 1
    rows = x_rows * math.prod(batch) // max(1, math.prod(q.shape[:-2]))
    return Call(weight_first, axis, contraction, batch, rows, dtype)


def misaligned(q: QArray, axis: int) -> str:
    return (
        f"the product contracts axis {axis} of the weight, whose groups run along axis={q.axis}; "
        f"quantize it with axis={axis}"
    )


def array_dtype(name: str, a: Any) -> np.dtype:
    """The dtype that JAX gives the argument `name`, which must be an array or stand for one."""
    if not hasattr(a, "shape") or not hasattr(a, "dtype"):
        raise TypeError(f"{name} must be an array, not {type(a).__name__}.")
    return jax.dtypes.canonicalize_dtype(a.dtype)


def operand_dtype(name: str, a: Any) -> np.dtype:
    return float_dtype(f"{name}.dtype", array_dtype(name, a))


def result_dtype(preferred: DTypeLike | None, default: np.dtype) -> np.dtype:
    return default if preferred is None else float_dtype("preferred_element_type", preferred)
