"""Outside `jit`, compiles a loop or a branch once, although each call traces it anew."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxquant.compat import open_jaxpr

Apply = Callable[[JaxprEqn, list[Any]], list[Any]]

_MOST_PROGRAMS = 128
# Their rules are new objects in each trace, and only a derivative needs those.
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


def is_concrete(args: list[Any]) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))


def run_compiled(apply: Apply, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    """`apply(eqn, args)` for concrete `args`, as a program that all like equations share."""
    return _program(apply, _Keyed(_operation(eqn), eqn))(args)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    eqn: JaxprEqn = dataclasses.field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(apply: Apply, keyed: _Keyed) -> Callable[[list[Any]], list[Any]]:
    return jax.jit(lambda args: apply(keyed.eqn, args))


def _operation(eqn: JaxprEqn) -> Hashable:
    names = ["call_jaxpr"] if eqn.primitive.name in _CUSTOM_CALLS else eqn.params
    return eqn.primitive, eqn.ctx, tuple((name, _parameter(eqn.params[name])) for name in names)


def _parameter(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_parameter, value))
    if not hasattr(value, "eqns"):
        return value
    jaxpr, consts = open_jaxpr(value)
    return value if consts else _structure(jaxpr)


def _structure(jaxpr: Any) -> Hashable:
    """Equal for two jaxprs that differ only in the identity of their variables."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def operand(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    steps = tuple((_operation(eqn), *map(operand, eqn.invars)) for eqn in jaxpr.eqns)
    return tuple(var.aval for var in inputs), steps, tuple(map(operand, jaxpr.outvars))
