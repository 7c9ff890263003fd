"""What each plain primitive does to a `Weight`.

A rule takes the equation and its operands, at least one of which is a `Weight`. It returns the
result, or None to have the weights dequantized, which is always right.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding

from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.mesh import explicit_mesh, vary
from jaxquant.formats.trees import types_of
from jaxquant.transform import products
from jaxquant.transform.jaxprs import result_type
from jaxquant.transform.joined import JoinedWeight
from jaxquant.transform.lookup import look_up, take_dynamic_range, take_range
from jaxquant.transform.weight import LOOKUP, Value, Weight, values_of


def as_concatenation(eqn: JaxprEqn, parts: Sequence[Any]) -> tuple[Sequence[Value], int]:
    """The parts that a `concatenate` or a `stack` joins, and the axis that they share."""
    if eqn.primitive.name == "concatenate":
        return parts, eqn.params["dimension"]
    axis, shape = eqn.params["axis"], parts[0].shape
    return [part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis


def _join(eqn: JaxprEqn, *operands: Value) -> Weight | None:
    if 0 in result_type(eqn).shape:
        return None
    parts, axis = as_concatenation(eqn, operands)
    stacked = parts[0].stacked(parts, axis) if isinstance(parts[0], Weight) else None
    return stacked or JoinedWeight.of([part for part in parts if part.shape[axis]], axis)


def _reshape(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    order = eqn.params["dimensions"]
    return (weight if order is None else weight.transpose(order)).reshape(result_type(eqn).shape)


def _broadcast(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    return weight.broadcast(result_type(eqn).shape, eqn.params["broadcast_dimensions"])


def _tile(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    shape = [n for pair in zip(eqn.params["reps"], weight.shape, strict=True) for n in pair]
    repeated = weight.broadcast(shape, range(1, len(shape), 2))
    return repeated and repeated.reshape(result_type(eqn).shape)


def _cast(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    if result_type(eqn).dtype not in FLOAT_DTYPES or result_type(eqn).weak_type:
        return None
    return dataclasses.replace(weight, casts=(*weight.casts, result_type(eqn).dtype))


def _with_gain(eqn: JaxprEqn, weight: Value, by: Value, is_divided: bool = False) -> Weight | None:
    """Handles a gain that is one number, or the same along some axis of the weight."""
    result = result_type(eqn)
    if not isinstance(weight, Weight) or weight.shape != result.shape:
        return None
    avals: list[Any] = [var.aval for var in eqn.invars]
    if np.shape(by) == result.shape or any(aval.dtype != result.dtype for aval in avals):
        return None
    gain = jnp.asarray(values_of(by, eqn.primitive.name), jnp.float32)
    return weight.scaled(1 / gain if is_divided else gain)


def _mul(eqn: JaxprEqn, lhs: Value, rhs: Value) -> Weight | None:
    scaled = _with_gain(eqn, lhs, rhs) or _with_gain(eqn, rhs, lhs)
    return scaled or _other_arithmetic(eqn, lhs, rhs)


def _div(eqn: JaxprEqn, lhs: Value, rhs: Value) -> Weight | None:
    return _with_gain(eqn, lhs, rhs, is_divided=True) or _other_arithmetic(eqn, lhs)


def _other_arithmetic(eqn: JaxprEqn, *operands: Value) -> Weight | None:
    """No kernel takes `w * mask` or `w - mean`, but discovery follows a weight through them."""
    whole = [a for a in operands if isinstance(a, Weight) and a.shape == result_type(eqn).shape]
    return next(filter(None, (weight.combined(whole) for weight in whole)), None)


def _reverse(eqn: JaxprEqn, weight: Weight | None) -> Weight | None:
    for axis in eqn.params["dimensions"]:
        if weight and weight.shape[axis] > 1:
            weight = weight.select(axis, lambda a, at: lax.rev(a, [at]), weight.shape[axis])
    return weight


def _slice(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    steps = eqn.params["strides"] or [1] * len(starts)
    for axis, bounds in enumerate(zip(starts, stops, steps, strict=True)):
        weight = take_range(weight, axis, *bounds)
    return weight


def _split(eqn: JaxprEqn, weight: Weight) -> list[Weight] | None:
    edges = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    parts = [take_range(weight, eqn.params["axis"], *ends) for ends in itertools.pairwise(edges)]
    return None if None in parts else parts


def _unstack(eqn: JaxprEqn, weight: Weight) -> list[Weight] | None:
    axis = eqn.params["axis"]
    parts = [take_range(weight, axis, i, i + 1) for i in range(weight.shape[axis])]
    return None if None in parts else [part.reshape(result_type(eqn).shape) for part in parts]


def _dynamic_slice(eqn: JaxprEqn, weight: Weight | None, *starts: jax.Array) -> Weight | None:
    for axis, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        weight = weight and take_dynamic_range(weight, axis, start, size)
    return weight


def _gather(eqn: JaxprEqn, weight: Weight, indices: jax.Array) -> Weight | jax.Array | None:
    def take(weight: Weight, indices: jax.Array) -> Any:
        return look_up(weight, indices, eqn.params, result_type(eqn).shape)

    # Matrices taken from a stack, such as experts, may go on to a product. Rows are activations.
    takes_matrices = sum(size > 1 for size in eqn.params["slice_sizes"]) > 1
    use = "gather" if takes_matrices else LOOKUP
    if explicit_mesh(weight) is None:
        taken = take(weight, indices)
        return taken if taken is None or takes_matrices else taken.values(use)

    # Over explicit mesh axes, only the sharding of the float result is known.
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        if jax.eval_shape(take, types_of(weight), types_of(indices)) is None:
            return None
    return products.sharded_as_result(
        eqn, lambda *args: values_of(take(*args), use), weight, indices
    )


def constrain(weight: Weight, sharding: Any, place: Callable[..., Any]) -> Weight | None:
    """Calls `place(leaves, shardings)` with the leaves' equivalent of `sharding`, if any."""
    if not isinstance(sharding, NamedSharding):
        return None
    sharded = weight.shard(tuple(sharding.spec), sharding.mesh.shape)
    if sharded is None:
        return None
    source, specs, _ = sharded
    shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
    return weight.with_source(place(source, shardings))


def _sharding_constraint(eqn: JaxprEqn, weight: Weight) -> Weight:
    # A constraint changes no value, so one that would cut through a group is dropped.
    return constrain(weight, eqn.params["sharding"], lax.with_sharding_constraint) or weight


def _reshard(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    return constrain(weight, result_type(eqn).sharding, jax.sharding.reshard)


def _device_put(eqn: JaxprEqn, *operands: Value) -> list[Value] | None:
    # `jnp.asarray` may leave one that moves nothing.
    return list(operands) if all(device is None for device in eqn.params["devices"]) else None


def _pvary(eqn: JaxprEqn, weight: Weight) -> Weight:
    # The origin's stack is left alone: it would be a new array, which `scan` might save each step.
    axes, origin = eqn.params["axes"], weight.origin
    origin = origin and origin._replace(index=vary(origin.index, axes))
    source, gains = vary((weight.source, weight.gains), axes)
    return dataclasses.replace(weight, source=source, gains=gains, origin=origin)


def _all_gather(eqn: JaxprEqn, weight: Weight) -> Weight | None:
    """As in FSDP. The shards travel packed."""
    axis = eqn.params["all_gather_dimension"]
    if not eqn.params["tiled"] or weight.fill is not None or weight.gains:
        return None
    factors = weight.axes.factors[axis]
    if len(factors) != 1 or factors[0].is_repeat or weight.axes.source_axes([axis]) is None:
        return None

    def gather(a: jax.Array, at: int) -> jax.Array:
        names, groups = eqn.params["axis_name"], eqn.params["axis_index_groups"]
        return lax.all_gather(a, names, axis_index_groups=groups, axis=at, tiled=True)

    if (source := weight.gathered(factors[0].axis, gather)) is None:
        return None
    axes = weight.axes.resize(factors[0], result_type(eqn).shape[axis])
    return weight.with_source(source).with_axes(axes)


def describe(eqn: JaxprEqn) -> str:
    """Names an operation that no rule could keep a weight packed through."""
    if max(eqn.params.get(f"{kind}_group_count", 1) for kind in ("feature", "batch")) > 1:
        return "a grouped convolution"
    return eqn.primitive.name


RULES: dict[str, Callable[..., Any]] = {
    **products.RULES,
    "concatenate": _join,
    "stack": _join,
    "transpose": lambda eqn, weight: weight.transpose(eqn.params["permutation"]),
    "reshape": _reshape,
    "squeeze": lambda eqn, weight: weight.reshape(result_type(eqn).shape),
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "convert_element_type": _cast,
    "mul": _mul,
    "div": _div,
    "add": _other_arithmetic,
    "sub": _other_arithmetic,
    "select_n": _other_arithmetic,
    "neg": lambda eqn, weight: weight.scaled(jnp.float32(-1)),
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "sharding_constraint": _sharding_constraint,
    "reshard": _reshard,
    "device_put": _device_put,
    "pvary": _pvary,
    "all_gather": _all_gather,
    "stop_gradient": lambda eqn, weight: lax.stop_gradient(weight),
    "optimization_barrier": lambda eqn, *operands: list(lax.optimization_barrier(operands)),
    "copy": lambda eqn, weight: weight,
    "name": lambda eqn, weight: weight,
}
