"""Evaluates a jaxpr in which some values are `Weight`s."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxquant.compat import open_jaxpr
from jaxquant.transform import custom_rules, eager, nested, rules, writes
from jaxquant.transform.attention import fused
from jaxquant.transform.jaxprs import ATTENTION, bind, run_equations
from jaxquant.transform.state import is_state
from jaxquant.transform.weight import Value, Weight, values_of
from jaxquant.transform.writes import VaryingAxes

_COMPILED_WHOLE = ("scan", "cond", "while", "shard_map", ATTENTION)
_NESTED_RULES = nested.RULES | custom_rules.RULES | {ATTENTION: fused.with_weights}


def evaluate(closed: Jaxpr, args: Sequence[Value], varying: Sequence[set[int]] = ()) -> list[Value]:
    """Like `jax.core.eval_jaxpr`. The results may be `Weight`s too.

    `varying` has the axes along which each argument may vary, if those are known.
    """
    jaxpr, consts = open_jaxpr(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    varying_axes = VaryingAxes(jaxpr, varying) if any(map(is_state, args)) else None

    def run(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        selected = varying_axes and _select_from_state(eqn, operands, varying_axes)
        return selected or _run(eqn, operands)

    return run_equations(jaxpr.eqns, env, jaxpr.outvars, run)


def _select_from_state(
    eqn: JaxprEqn, args: list[Value], varying_axes: VaryingAxes
) -> list[Value] | None:
    """Runs a `where` between state and new rows, or returns None for any other equation."""
    if eqn.primitive.name not in ("select_n", "jit") or not any(map(is_state, args)):
        return None
    varying = list(map(varying_axes.of, eqn.invars))
    if eqn.primitive.name == "select_n":
        chosen = writes.select(eqn, args, varying)
        return [chosen] if chosen else None
    inner, _ = open_jaxpr(eqn.params["jaxpr"])
    is_where = inner.eqns and inner.eqns[-1].primitive.name == "select_n"
    return evaluate(eqn.params["jaxpr"], args, varying) if is_where else None


def _run(eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    name, has_weight = eqn.primitive.name, any(isinstance(arg, Weight) for arg in args)
    if (name in _COMPILED_WHOLE or (name == "jit" and has_weight)) and eager.is_concrete(args):
        return eager.run_compiled(_apply, eqn, args)
    return _apply(eqn, args)


def _apply(eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    if not any(isinstance(arg, Weight) for arg in args):
        return bind(eqn, args)
    args = list(map(_in_traced_dtype, args))
    name, result = eqn.primitive.name, None
    if name in writes.RULES and any(map(is_state, args)):
        result = writes.RULES[name](eqn, *args)
    # The rules cannot follow the axes of an empty weight, such as a cache before its first write.
    has_empty = any(isinstance(arg, Weight) and 0 in arg.shape for arg in args)
    if name in rules.RULES and result is None and not has_empty:
        result = rules.RULES[name](eqn, *args)
    elif name in _NESTED_RULES:
        result = _NESTED_RULES[name](evaluate, eqn, args)
    if result is not None:
        return list(result) if eqn.primitive.multiple_results else [result]

    def on_floats(args: list[Value]) -> list[Value]:
        return bind(eqn, [values_of(arg, rules.describe(eqn)) for arg in args])

    # Under the checkpoint, a backward pass keeps the packed weight and decodes it again.
    return on_floats(args) if eqn.effects else jax.checkpoint(on_floats)(args)


def _in_traced_dtype(value: Value) -> Value:
    """A NumPy operand may be in 64 bits, where the function was traced in 32."""
    if isinstance(value, np.ndarray):
        return value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    return value
