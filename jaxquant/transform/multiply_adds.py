"""Counts the multiply-adds of a jaxpr's products."""

import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxquant.compat import open_jaxpr
from jaxquant.ops.product import kernel_types, operands_of, product_p
from jaxquant.transform.attention import fused
from jaxquant.transform.jaxprs import ATTENTION, PRODUCTS, inner_jaxprs, size_of


def is_codec(eqn: JaxprEqn) -> bool:
    """The products in these are rotations, and not the model's."""
    return eqn.primitive.name == "jit" and eqn.params["name"] in ("_quantize", "_dequantize")


def count(jaxpr: Jaxpr, is_chosen: Callable[[JaxprEqn], bool]) -> tuple[int, int]:
    """Those of the chosen products, and of all. A `while` loop's body counts once."""
    chosen = total = 0
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        if is_codec(eqn):
            continue
        counts = [count(inner, is_chosen) for inner in inner_jaxprs(eqn)]
        if own := _of_one(eqn):
            counts = [(own * is_chosen(eqn), own)]
        if eqn.primitive.name == "cond":
            counts = [max(counts, key=lambda pair: pair[1])]
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        if eqn.primitive.name == "shard_map":
            sizes = eqn.params["mesh"].shape
            repeats = math.prod(sizes[axis] for axis in eqn.params["newly_manual_axes"])
        chosen += repeats * sum(pair[0] for pair in counts)
        total += repeats * sum(pair[1] for pair in counts)
    return chosen, total


def _of_one(eqn: JaxprEqn) -> int:
    if eqn.primitive is product_p:
        spec, types = eqn.params["spec"], kernel_types(operands_of(eqn), eqn.params["spec"])
        return math.prod(spec.rows_shape(types.x)) * spec.outer(types.w)
    if eqn.primitive.name == ATTENTION:
        return fused.multiply_adds(eqn)
    return size_of(eqn.outvars[0]) * terms_in_each_sum(eqn) if eqn.primitive.name in PRODUCTS else 0


def terms_in_each_sum(eqn: JaxprEqn) -> int:
    """Of one of XLA's own products."""
    if eqn.primitive.name == "conv_general_dilated":
        contracted = eqn.params["dimension_numbers"].rhs_spec[1:]
    elif eqn.primitive.name == "dot_general":
        contracted = eqn.params["dimension_numbers"][0][1]
    else:
        contracted = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1]
    right: Any = eqn.invars[1].aval
    return math.prod(right.shape[axis] for axis in contracted)
