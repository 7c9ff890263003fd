"""Finds which entries of a value can affect the output, where no gradient says so.

A value that reaches the output only through integers, as by `argmax`, has no gradient. It gets a
*probe* in its place: a float32 array of random numbers, which is zero where nothing depends on the
value. Between floats a probe travels as a gradient does, and elsewhere by the rules here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration.operations import Function, Operation
from jaxquant.calibration.reach import FLAT
from jaxquant.formats.trees import Shape
from jaxquant.transform.jaxprs import MOVES

_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "clamp", "integer_pow"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite", "select_n"),
    *("round", "floor", "ceil", "sign", "stop_gradient", "convert_element_type"),
)
# For the operations that mix entries only along some axes, the parameter that names those.
_AXES_PARAMETER = {
    **dict.fromkeys(("argmax", "argmin", "reduce_sum", "reduce_max", "reduce_min"), "axes"),
    **dict.fromkeys(("reduce_and", "reduce_or", "reduce_prod"), "axes"),
    **dict.fromkeys(("top_k", "cumsum", "cummax", "cummin"), "axis"),
    "sort": "dimension",
}
_INDEXED = ("gather", "dynamic_slice")  # Only their first operand is moved.


def whole_probe(shape: Shape) -> jax.Array:
    """Its entries differ, since equal ones would cancel in a softmax or a norm."""
    return jax.random.uniform(jax.random.key(0), shape, jnp.float32, 1, 2)


def pull_back(
    operations: Sequence[Operation],
    values: Mapping[int, Any],
    of_results: Mapping[int, jax.Array],
    active: frozenset[int],
    probed: frozenset[int],
) -> dict[int, jax.Array]:
    """The gradients of the `active` arguments of `operations`, and the probes of those `probed`."""
    found = dict(of_results)
    for function, inputs, outputs in reversed(operations):
        own = {i: found.pop(n) for i, n in enumerate(outputs) if n in found}
        operands = [values[n] for n in inputs]
        is_gradient = any(outputs[i] not in probed for i in own)
        takers = [i for i, n in enumerate(inputs) if n in probed or (is_gradient and n in active)]
        # A probe must not be added to a gradient.
        of_floats = {
            i: g
            for i, g in own.items()
            if _is_float(values[outputs[i]]) and (outputs[i] not in probed or not is_gradient)
        }
        passed: dict[int, jax.Array] = {}
        if of_floats and function.name not in FLAT:
            floats = [i for i in takers if _is_float(operands[i])]
            passed = _transposed(function, operands, floats, of_floats)
        for i in takers if own else ():
            if i not in passed and inputs[i] in probed:
                matters = _entries_that_matter(function, operands, i, own)
                passed[i] = jnp.where(matters, whole_probe(jnp.shape(operands[i])), 0)
        for i, g in passed.items():
            g = g.astype(jnp.float32) if inputs[i] in probed else g
            found[inputs[i]] = found[inputs[i]] + g if inputs[i] in found else g
    return found


def _is_float(a: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(a), jnp.inexact)


def _transposed(
    function: Function, operands: list[Any], places: list[int], gradients: dict[int, jax.Array]
) -> dict[int, jax.Array]:
    def run(varied: dict[int, Any]) -> dict[int, Any]:
        results = function.run(*(varied.get(i, a) for i, a in enumerate(operands)))
        return {i: results[i] for i in gradients}

    results, backward = jax.vjp(run, {i: operands[i] for i in places})
    return backward({i: g.astype(results[i].dtype) for i, g in gradients.items()})[0]


def _entries_that_matter(
    function: Function, operands: list[Any], place: int, of_outputs: dict[int, jax.Array]
) -> jax.Array:
    """It broadcasts against that operand. With no rule, all matter if any of the result does."""
    name, params, shape = function.name, function.params, jnp.shape(operands[place])
    masks = {i: g != 0 for i, g in of_outputs.items()}
    first = next(iter(masks.values()))
    if name in _ELEMENTWISE:
        if name == "select_n" and place:
            first &= operands[0].astype(jnp.int32) == place - 1
        elif name in ("mul", "and"):
            first &= operands[1 - place] != 0
        sizes = shape or (1,) * first.ndim
        return first.any([i for i, n in enumerate(sizes) if n == 1], keepdims=True).reshape(shape)
    if params is not None and name in _AXES_PARAMETER:
        axes = (np.atleast_1d(params.get(_AXES_PARAMETER[name], -1)) % len(shape)).tolist()
        whole = [a if a.ndim == len(shape) else jnp.expand_dims(a, axes) for a in masks.values()]
        return jnp.stack([a.any(axes, keepdims=True) for a in whole]).any(0)
    if params is not None and name == "gather" and place:
        return first.any(params["dimension_numbers"].offset_dims)[..., None]
    moved = [0] if name in _INDEXED else list(range(len(operands)))
    if params is not None and name in MOVES and place in moved:
        floats = [jnp.zeros_like(a, float) if i in moved else a for i, a in enumerate(operands)]
        return _transposed(function, floats, [place], masks)[place] != 0
    return jnp.stack([a.any() for a in masks.values()]).any()
