"""What each plain primitive does to a `Weight`.

A rule takes the equation and its operands, at least one of which is a `Weight`. It returns the
result, or None to have the weights dequantized, which is always right.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.sharding import explicit_mesh, with_result_sharding
from jaxquant.kernels.varying import vary
from jaxquant.transform.weight import Weight, values_of


def _result(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _typed_as_result(eqn: JaxprEqn, fn: Callable[..., Any], *operands: Any) -> Any:
    if explicit_mesh(operands) is None:
        return fn(*operands)
    return with_result_sharding(fn, _result(eqn).sharding, *operands)


def _dot_general(eqn: JaxprEqn, lhs: Any, rhs: Any) -> jax.Array | None:
    contracted, batch = eqn.params["dimension_numbers"]
    operands = lhs, rhs
    sides = [side for side in (1, 0) if isinstance(operands[side], Weight)]

    def dimensions_of(side: int) -> Any:
        return (contracted[1 - side], contracted[side]), (batch[1 - side], batch[side])

    for side in sides:
        inputs = functools.partial(values_of, operands[1 - side])
        operands[side].note_product(dimensions_of(side), inputs)
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if any(aval.dtype not in FLOAT_DTYPES for aval in avals):
        return None
    for side in sides:
        weight, other, dimensions = operands[side], 1 - side, dimensions_of(side)
        if multiplier := weight.multiplier(contracted[side], batch[side]):
            multiply = functools.partial(
                multiplier, dimensions=dimensions, weight_first=side == 0, dtype=avals[-1].dtype
            )
            return _typed_as_result(eqn, multiply, weight, values_of(operands[other]))
    return None


def _convolution(eqn: JaxprEqn, image: Any, kernel: Any) -> None:
    if not isinstance(kernel, Weight):
        return
    numbers = eqn.params["dimension_numbers"]
    contracted = numbers.rhs_spec[1:]
    sizes = [kernel.shape[axis] for axis in contracted]

    def patches() -> jax.Array:
        """`[positions, features, *window]`, with each group of features as further positions."""
        names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
        options = {name: eqn.params[name] for name in names}
        found = lax.conv_general_dilated_patches(values_of(image), sizes[1:], **options)
        return jnp.moveaxis(found, numbers.out_spec[1], -1).reshape(-1, *sizes)

    kernel.note_product(((range(1, len(sizes) + 1), contracted), ((), ())), patches)


def _transpose(eqn: JaxprEqn, weight: Weight) -> Weight:
    return weight.transpose(eqn.params["permutation"])


def _reshape(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    order = eqn.params["dimensions"]
    return _add_or_drop_unit_axes(eqn, weight if order is None else weight.transpose(order))


def _add_or_drop_unit_axes(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    shape = _result(eqn).shape
    return weight.reshape(shape) if math.prod(shape) == math.prod(weight.shape) else None


def _cast(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    if _result(eqn).dtype not in FLOAT_DTYPES or _result(eqn).weak_type:
        return None
    return dataclasses.replace(weight, casts=(*weight.casts, _result(eqn).dtype))


def _take_range(weight: Weight | None, axis: int, start: int, stop: int, step: int = 1) -> Any:
    size = len(range(start, stop, step))
    if weight is None or size == weight.shape[axis]:
        return weight
    return weight.select(axis, lambda a, at: lax.slice_in_dim(a, start, stop, step, at), size)


def _slice(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    steps = eqn.params["strides"] or [1] * len(starts)
    for axis, bounds in enumerate(zip(starts, stops, steps, strict=True)):
        weight = _take_range(weight, axis, *bounds)
    return weight


def _split(eqn: JaxprEqn, weight: Weight) -> list[Weight] | None:
    edges = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    parts = [_take_range(weight, eqn.params["axis"], *ends) for ends in itertools.pairwise(edges)]
    return None if None in parts else parts


def _unstack(eqn: JaxprEqn, weight: Weight) -> list[Weight] | None:
    axis = eqn.params["axis"]
    parts = [_take_range(weight, axis, i, i + 1) for i in range(weight.shape[axis])]
    return None if None in parts else [part.reshape(_result(eqn).shape) for part in parts]


def take_dynamic_range(weight: Weight, axis: int, start: jax.Array, size: int) -> Weight | None:
    def selector(a: jax.Array, at: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(a, start, size, at, allow_negative_indices=False)

    return weight if size == weight.shape[axis] else weight.select(axis, selector, size)


def _dynamic_slice(eqn: JaxprEqn, weight: Any, *starts: jax.Array) -> Weight | None:
    for axis, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        weight = weight and take_dynamic_range(weight, axis, start, size)
    return weight


def _gather(eqn: JaxprEqn, weight: Weight, indices: jax.Array) -> Weight | jax.Array | None:
    """Handles lookups: gathers that take single positions of one axis, and all of the others."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != weight.shape[axis]]
    if len(cut) != 1 or numbers.operand_batching_dims or not indices.size:
        return None
    (axis,) = cut
    if sizes[axis] != 1 or axis not in numbers.start_index_map or not weight.is_selectable(axis):
        return None
    result = _result(eqn)
    index_dims = [dim for dim in range(result.ndim) if dim not in numbers.offset_dims]
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    def look_up(weight: Weight, indices: jax.Array) -> Weight:
        ids = indices[..., numbers.start_index_map.index(axis)].reshape(-1)
        taken = weight.indexed(axis).select(
            axis, lambda a, at: jnp.take(a, ids, axis=at, mode="clip"), ids.size
        )
        dims = (*index_dims, *numbers.offset_dims)
        assert taken is not None
        taken = taken.transpose([axis, *(a for a in range(len(sizes)) if a != axis)])
        taken = taken.reshape([result.shape[dim] for dim in dims])
        assert taken is not None
        return taken.transpose([dims.index(dim) for dim in range(result.ndim)])

    def look_up_values(weight: Weight, indices: jax.Array) -> jax.Array:
        values = look_up(weight, indices).values()
        if not fills:
            return values
        limits = [weight.shape[a] - sizes[a] for a in numbers.start_index_map]
        starts = jnp.unstack(indices.astype(jnp.result_type(int)), axis=-1)
        inside = (((s >= 0) & (s <= limit)) for s, limit in zip(starts, limits, strict=True))
        valid = lax.broadcast_in_dim(
            functools.reduce(jnp.logical_and, inside), result.shape, index_dims
        )
        return jnp.where(valid, values, jnp.asarray(eqn.params["fill_value"], result.dtype))

    # Matrices taken from a stack, such as experts, may go on to a product. Rows are activations.
    if sum(size > 1 for size in sizes) > 1 and not fills and explicit_mesh(weight) is None:
        return look_up(weight, indices)
    return _typed_as_result(eqn, look_up_values, weight, indices)


def constrain(weight: Weight, sharding: Any, place: Callable[..., Any]) -> Weight | None:
    """Calls `place(leaves, shardings)` with the leaves' equivalent of `sharding`, if any."""
    if not isinstance(sharding, NamedSharding):
        return None
    sharded = weight.shard(tuple(sharding.spec), sharding.mesh.shape)
    if sharded is None:
        return None
    shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), sharded[0])
    return weight.with_source(place(weight.source, shardings))


def _sharding_constraint(eqn: JaxprEqn, weight: Weight) -> Weight:
    # A constraint changes no value, so one that would cut through a group is dropped.
    return constrain(weight, eqn.params["sharding"], lax.with_sharding_constraint) or weight


def _reshard(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    return constrain(weight, _result(eqn).sharding, jax.sharding.reshard)


def _device_put(eqn: JaxprEqn, *operands: Any) -> list[Any] | None:
    # `jnp.asarray` may leave one that moves nothing.
    return list(operands) if all(device is None for device in eqn.params["devices"]) else None


RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _add_or_drop_unit_axes,
    "broadcast_in_dim": _add_or_drop_unit_axes,
    "convert_element_type": _cast,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "sharding_constraint": _sharding_constraint,
    "reshard": _reshard,
    "device_put": _device_put,
    "pvary": lambda eqn, weight: vary(weight, eqn.params["axes"]),
    "stop_gradient": lambda eqn, weight: lax.stop_gradient(weight),
    "optimization_barrier": lambda eqn, *operands: list(lax.optimization_barrier(operands)),
    "copy": lambda eqn, weight: weight,
    "name": lambda eqn, weight: weight,
}
