"""Outside `jit`, compiles a loop or a branch once, although each call traces it anew."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxquant.compat import open_jaxpr
from jaxquant.transform.jaxprs import CUSTOM_CALLS, Atom
from jaxquant.transform.weight import Value

Apply = Callable[[JaxprEqn, list[Value]], list[Value]]

_MOST_PROGRAMS = 128


def is_concrete(args: list[Value]) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))


def run_compiled(apply: Apply, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    """`apply(eqn, args)` for concrete `args`, as a program that equal equations share."""
    return compiled(apply, eqn, equation_key(eqn))(args)


def compiled(apply: Callable[..., Any], subject: Any, key: Hashable) -> Callable[..., Any]:
    """`apply` under `jit`, with `subject` as its first argument. Equal keys share a program."""
    return _program(apply, _Keyed(key, subject))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    subject: Any = dataclasses.field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(apply: Callable[..., Any], keyed: _Keyed) -> Callable[..., Any]:
    return jax.jit(lambda *args: apply(keyed.subject, *args))


def equation_key(eqn: JaxprEqn) -> Hashable:
    """Equal for two equations that do the same to their operands."""
    # Custom rules are new objects in each trace, and only a derivative needs those.
    names = ["call_jaxpr"] if eqn.primitive.name in CUSTOM_CALLS else eqn.params
    return eqn.primitive, eqn.ctx, tuple((name, _parameter_key(eqn.params[name])) for name in names)


def _parameter_key(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_parameter_key, value))
    if not hasattr(value, "eqns"):
        return value
    jaxpr, consts = open_jaxpr(value)
    return value if consts else jaxpr_key(jaxpr)


def jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    """Equal for two jaxprs that differ only in the identity of their variables."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def operand(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    steps = tuple((equation_key(eqn), *map(operand, eqn.invars)) for eqn in jaxpr.eqns)
    return tuple(var.aval for var in inputs), steps, tuple(map(operand, jaxpr.outvars))
