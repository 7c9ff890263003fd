"""Finds the ways in which each value can reach the output, since a gradient shows only one."""

import collections
import enum
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from jaxquant.calibration.operations import MULTIPLY, NO_GRADIENT, READ, Operation, ValueType
from jaxquant.transform.jaxprs import MOVES

FLAT = (NO_GRADIENT, "stop_gradient", "round", "floor", "ceil", "sign")
_CHOICES = ("argmax", "argmin", "top_k", "approx_top_k", "sort", "convert_element_type")
_GATES = ("select_n", "cond", "gather", "scatter", "dynamic_slice", "dynamic_update_slice")
_SUMS = (*(name for name in MOVES if name not in _GATES), "add", "sub", "neg", "reduce_sum")


class Reach(enum.Flag):
    NOTHING = 0
    # A gradient can come back to it.
    SMOOTH = enum.auto()
    # It is summed into an output, whatever the inputs. No gradient then means that the distance
    # ignores it.
    DIRECT = enum.auto()
    # A choice is made from it, as from a router's scores, with no other weight in between.
    CHOICE = enum.auto()


def reach_of(
    operations: Sequence[Operation],
    results: Sequence[int],
    types: Sequence[ValueType],
    active: frozenset[int],
) -> Mapping[int, Reach]:
    """For the results of the products and lookups among `operations`, and for other values."""
    reach: dict[int, Reach] = collections.defaultdict(lambda: Reach.NOTHING)
    reach.update(dict.fromkeys(active.intersection(results), Reach.SMOOTH | Reach.DIRECT))
    is_read = {n for operation in operations for n in operation.inputs}.union(results)
    for function, inputs, outputs in reversed(operations):
        found = Reach.NOTHING
        for n in outputs:
            found |= reach[n]
            is_integer = n in is_read and jnp.issubdtype(types[n].dtype, jnp.integer)
            if is_integer and function.name in _CHOICES:
                found |= Reach.CHOICE
        is_scaling = function.name in ("mul", "div") and any(
            math.prod(types[n].shape) == 1 and n not in active for n in inputs
        )
        if function.name in FLAT:
            found &= ~(Reach.SMOOTH | Reach.DIRECT)
        if function.name not in _SUMS and not is_scaling:
            found &= ~Reach.DIRECT
        if function == MULTIPLY:
            found &= ~Reach.CHOICE
        for n in active.intersection(inputs):
            reach[n] |= found
    return reach


def probed_values(operations: Sequence[Operation], reach: Mapping[int, Reach]) -> frozenset[int]:
    """Those between a matrix that no gradient reaches, and the output or a value that one does."""
    probed: set[int] = set()
    for function, inputs, outputs in operations:
        if function in (MULTIPLY, READ) or probed.intersection(inputs):
            probed.update(n for n in outputs if Reach.SMOOTH not in reach[n])
    return frozenset(probed)
