"""Decides which of a jaxpr's products run in 16 bits."""

import enum
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxquant.compat import open_jaxpr
from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.qarray import is_qarray
from jaxquant.kernels.dispatch import Request
from jaxquant.ops.product import operands_of, product_p
from jaxquant.ops.spec import OWN_PRECISION
from jaxquant.transform.jaxprs import (
    ATTENTION,
    MOVES,
    PRODUCTS,
    Tags,
    equations,
    inner_jaxprs,
    is_float,
    propagate,
    result_type,
    size_of,
    union,
)
from jaxquant.transform.multiply_adds import is_codec, terms_in_each_sum

_LINEAR = (*MOVES, "iota", "add", "sub", "mul", "div", "neg")
_MOST_SHORT_TERMS = 4  # Coordinates have no more, and neither does an outer product.


class Reason(enum.Enum):
    """Why a product stays in float32."""

    PRECISION = "the function asks for the highest precision"
    SUM = "it multiplies two vectors, as a norm or a loss does"
    SHORT = "its sums are too short to gain anything"
    POSITIONS = "it multiplies positions"
    ANGLES = "its results are angles"


def has_own_precision(eqn: JaxprEqn) -> bool:
    return OWN_PRECISION in str(eqn.source_info.name_stack) or is_codec(eqn)


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether it is from a gradient that the function takes itself."""
    return "transpose(" in str(eqn.source_info.name_stack)


def factors_of(eqn: JaxprEqn) -> list[int]:
    """Which operands of a product are rounded."""
    is_packed = eqn.primitive is product_p and is_qarray(operands_of(eqn).w)
    return [0] if is_packed else [0, 1]


def is_candidate(eqn: JaxprEqn) -> bool:
    """Whether it is a product or an attention, of floats that are not all in 16 bits already."""
    if has_own_precision(eqn):
        return False
    if eqn.primitive.name == ATTENTION:
        return any(candidates_in(eqn.params["body"]))
    if eqn.primitive.name not in PRODUCTS or result_type(eqn).dtype not in FLOAT_DTYPES:
        return False
    avals: list[Any] = [eqn.invars[i].aval for i in factors_of(eqn)]
    dtypes = [aval.dtype for aval in avals]
    return jnp.float32 in dtypes and all(dtype in FLOAT_DTYPES for dtype in dtypes)


def candidates_in(closed: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in open_jaxpr(closed)[0].eqns:
        yield from candidates_under(eqn)


def candidates_under(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    if is_candidate(eqn):
        yield eqn
    elif not has_own_precision(eqn):
        for inner in inner_jaxprs(eqn):
            yield from candidates_in(inner)


def kept_products(jaxpr: Jaxpr, request: Request) -> dict[Var, Reason]:
    """The results of the jaxpr's own candidates that must stay in float32."""
    positions, angles = _positions(jaxpr), _products_that_make_angles(jaxpr)
    # As a default, that precision is about float32 products, and does not pick any out.
    is_highest_usual = request.device.precision in ("highest", "float32")

    def reason_for(eqn: JaxprEqn) -> Reason | None:
        if _asks_for_highest(eqn) and not is_highest_usual:
            return Reason.PRECISION
        if any(not isinstance(a, Literal) and a in positions for a in eqn.invars[:2]):
            return Reason.POSITIONS
        if eqn.outvars[0] in angles:
            return Reason.ANGLES
        if eqn.primitive is product_p:
            return None
        if _multiplies_vectors(eqn):
            return Reason.SUM
        is_known = isinstance(terms := terms_in_each_sum(eqn), int)  # It may be a symbol.
        return Reason.SHORT if is_known and terms <= _MOST_SHORT_TERMS else None

    products = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in PRODUCTS and is_candidate(eqn))
    return {eqn.outvars[0]: reason for eqn in products if (reason := reason_for(eqn))}


def _asks_for_highest(eqn: JaxprEqn) -> bool:
    precision = eqn.params.get("precision")
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST in precision
    return precision not in (None, lax.Precision.DEFAULT, lax.Precision.HIGH)  # Or an algorithm.


def _multiplies_vectors(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    lhs: Any = eqn.invars[0].aval
    batch_axes = eqn.params["dimension_numbers"][1][0]
    return size_of(eqn.outvars[0]) == math.prod(lhs.shape[axis] for axis in batch_axes)


def _positions(jaxpr: Jaxpr) -> set[Var]:
    """The floats that are made from wide integers and scalars alone."""
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in _LINEAR or not is_float(eqn.outvars[0]):
            continue
        arrays: list[Any] = [a for a in eqn.invars if getattr(a.aval, "ndim", 0)]
        if eqn.primitive.name == "convert_element_type" and arrays and not is_float(arrays[0]):
            is_position = arrays[0].aval.dtype.itemsize >= 4  # Not pixels, and not a mask.
        else:
            floats = [a for a in arrays if is_float(a)]
            is_position = bool(floats) and all(
                not isinstance(a, Literal) and a in found for a in floats
            )
        if is_position or eqn.primitive.name == "iota":
            found.update(eqn.outvars)
    return found


def _products_that_make_angles(jaxpr: Jaxpr) -> set[Var]:
    """An angle may be hundreds of turns, so its relative error must be tiny."""
    found: set[Var] = set()

    def step(eqn: JaxprEqn, operands: list[Tags]) -> Tags:
        if eqn.primitive.name in PRODUCTS:
            return frozenset(eqn.outvars)
        if eqn.primitive.name in ("sin", "cos"):
            found.update(*operands)
        return union(operands) if eqn.primitive.name in _LINEAR else frozenset()

    if any(eqn.primitive.name in ("sin", "cos") for eqn in equations(jaxpr)):
        propagate(jaxpr, [frozenset()] * len(jaxpr.invars), step)
    return found
