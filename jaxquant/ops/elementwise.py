"""`add` and `multiply`, on int8 arrays."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant.formats.basis import has_basis
from jaxquant.formats.format import Format
from jaxquant.formats.mesh import explicit_mesh, float_type, with_result_sharding
from jaxquant.formats.qarray import QArray, checked_layout, grouped_axes, kept_axes, stack_ndim
from jaxquant.formats.rearrange import with_unpacked_scales
from jaxquant.formats.scales import decode_scales
from jaxquant.formats.sharding import fitted_specs
from jaxquant.formats.trees import broadcasts_to
from jaxquant.formats.validate import validate
from jaxquant.ops.requantize import Operation, requantize
from jaxquant.rounding.encode import encode


def add(qa: QArray, qb: QArray, *, scale: ArrayLike | None = None) -> QArray:
    """Adds two int8 arrays, whose shapes broadcast, and returns an int8 array. Also `qa + qb`.

    The result has float32 scales, and the groups of the operand with more axes, or else more
    elements, or else of `qa`. A NaN in an operand makes the scale that covers it NaN. There is no
    gradient.

    Args:
      qa, qb: `QArray`s whose element is `"int8"`, with any groups and offsets.
      scale: the result's step: a positive number, or an array with one per channel that broadcasts
        against the result. The result is then symmetric, ties round away from zero, and values
        saturate. By default the scales, and offsets if that operand has them, are fitted to the
        result, so that nothing saturates and the error is at most half a step.

    Example:
      >>> q = jq.quantize(jnp.array([127.0, -3.0]), "int8")
      >>> jq.dequantize(jq.add(q, q, scale=2.0)).round().tolist()
      [254.0, -6.0]
    """
    operands = (_checked_operand("qa", qa, "add"), _checked_operand("qb", qb, "add"))
    return _combine(jnp.add, operands, _checked_scale(scale))


def multiply(
    qa: QArray | ArrayLike, qb: QArray | ArrayLike, *, scale: ArrayLike | None = None
) -> QArray:
    """Multiplies two int8 arrays value by value, in the way that `add` adds them. Also `qa * qb`.

    Either operand may be a real scalar. With no `scale`, that leaves the codes as they are and
    multiplies only the scales, so it rounds nothing and can be differentiated.

    Example:
      >>> q = jq.quantize(jnp.array([127.0, -3.0]), "int8")
      >>> jq.dequantize(jq.multiply(q, 10.0)).round().tolist()
      [1270.0, -30.0]
    """
    if not (_is_scalar(qa) or _is_scalar(qb)):
        operands = (_checked_operand("qa", qa, "multiply"), _checked_operand("qb", qb, "multiply"))
        return _combine(jnp.multiply, operands, _checked_scale(scale))
    name, q, factor = ("qa", qa, qb) if _is_scalar(qb) else ("qb", qb, qa)
    product = _scaled(_checked_operand(name, q, "multiply"), _as_float32(factor))
    return product if scale is None else _combine(jnp.multiply, (product,), _checked_scale(scale))


def _scaled(q: QArray, factor: jax.Array) -> QArray:
    """Widens the scales to float32, since narrower ones could not hold the product."""
    offsets = q.offsets
    if offsets is not None and q.format.offset == "float":
        offsets = offsets.astype(jnp.float32) * factor
    fmt = Format("int8", group_size=q.format.group_size, offset=q.format.offset)
    return QArray(q.codes, decode_scales(q) * factor, offsets, None, None, fmt, q.dtype, q.layout)


# An empty array's leaves are never read, but `jit` needs them to choose the devices.
@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _combine(operation: Operation, operands: tuple[QArray, ...], scale: jax.Array | None) -> QArray:
    result = _checked_result(operands, scale)
    compute = functools.partial(requantize, operation, result)
    mesh = explicit_mesh((operands, scale))
    if mesh is None:
        return compute(operands, scale)

    def in_floats(*arrays: jax.Array) -> jax.Array:
        return functools.reduce(operation, (lax.broadcast_to_rank(a, result.ndim) for a in arrays))

    spec = jax.typeof(jax.eval_shape(in_floats, *map(float_type, operands))).sharding.spec
    return with_result_sharding(compute, fitted_specs(result, spec, mesh.shape), operands, scale)


def _checked_result(operands: tuple[QArray, ...], scale: jax.Array | None) -> QArray:
    """The type of the result, if the shapes fit together."""
    try:
        shape = np.broadcast_shapes(*(q.shape for q in operands))
    except ValueError:
        raise ValueError(
            f"The shapes of qa, {operands[0].shape}, and qb, {operands[1].shape}, do not "
            "broadcast. Counted from the end, their sizes must be equal, or one of them 1."
        ) from None
    lead = max(operands, key=lambda q: (q.ndim, q.shape == shape, q.size))
    fmt = Format("int8", group_size=lead.format.group_size, offset=lead.format.offset)
    if scale is not None:
        fmt = dataclasses.replace(fmt, offset=None)
        if _varies_by_channel(scale, lead, shape) and fmt.group_size == "tensor":
            fmt = dataclasses.replace(fmt, group_size="channel")
    dtypes = {q.dtype for q in operands}
    floats = jax.ShapeDtypeStruct(shape, lead.dtype if len(dtypes) == 1 else jnp.float32)
    layout = checked_layout(shape, grouped_axes(lead), stack_ndim(lead))
    return jax.eval_shape(lambda w: encode(w, fmt, layout, "absmax"), floats)


def _varies_by_channel(scale: jax.Array, lead: QArray, shape: tuple[int, ...]) -> bool:
    """Whether `scale` differs between channels. Raises if it varies within one."""
    widest = tuple(1 if axis in grouped_axes(lead) else size for axis, size in enumerate(shape))
    sizes = (1,) * (len(shape) - scale.ndim) + scale.shape
    if not broadcasts_to(sizes, widest):
        raise ValueError(
            f"scale has shape {scale.shape}, which does not fit a result of shape {shape} with "
            f"groups along axis {lead.axis}. Use a number, or one per channel, in shape {widest}."
        )
    return any(sizes[axis] != 1 for axis in kept_axes(lead)[stack_ndim(lead) :])


def _checked_operand(name: str, q: Any, function: str) -> QArray:
    if not isinstance(q, QArray):
        is_array = isinstance(q, jax.Array | np.ndarray)
        given = f"an array, {q.dtype}{list(q.shape)}" if is_array else f"of type {type(q).__name__}"
        allowed = "two int8 QArrays" + (", or one and a real scalar" * (function == "multiply"))
        raise TypeError(
            f"`{function}` takes {allowed}, but {name} is {given}. For an int8 result, use "
            f"`jaxquant.quantize({name}, 'int8')`; for a float one, `jaxquant.dequantize` the "
            "other operand."
        )
    if q.format.element != "int8" or has_basis(q):
        wanted = "int8 QArrays that are not rotated or permuted" if has_basis(q) else "int8 QArrays"
        raise TypeError(
            f"`{function}` takes {wanted}, but {name} is {q}. `jaxquant.dequantize` it, and "
            "either compute in floats or quantize it as 'int8'."
        )
    validate(q)
    return with_unpacked_scales(q)


def _checked_scale(scale: Any) -> jax.Array | None:
    if scale is None:
        return None
    if not _is_real(scale) or isinstance(scale, bool):
        raise TypeError(f"scale={scale!r} is not allowed; use a real number or array, or None.")
    if not isinstance(scale, jax.core.Tracer):
        values, limits = np.asarray(scale, np.float64), np.finfo(np.float32)
        # XLA reads a subnormal number as zero.
        refused = values[~((values >= limits.tiny) & (values <= limits.max))]
        if refused.size:
            raise ValueError(
                f"scale must be positive and finite in float32, from {limits.tiny:.3g} to "
                f"{limits.max:.3g}, but it {'holds' if values.ndim else 'is'} {refused[0]:g}. "
                "Leave it out to have it chosen from the result."
            )
    return _as_float32(scale)


def _is_real(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
    return isinstance(value, numbers.Real)


def _is_scalar(value: Any) -> bool:
    return _is_real(value) and np.ndim(value) == 0


def _as_float32(value: Any) -> jax.Array:
    return jnp.asarray(float(value) if isinstance(value, numbers.Real) else value, jnp.float32)
