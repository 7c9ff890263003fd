"""Puts the bodies of small jitted functions, such as jax.numpy's, in place of their calls."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from jaxquant.compat import open_jaxpr
from jaxquant.transform.jaxprs import Atom, equations

_MOST_EQUATIONS = 32  # `where`, `tril` and `softmax` have far fewer.


def inlined(eqns: Sequence[JaxprEqn], is_wanted: Callable[[JaxprEqn], bool]) -> list[JaxprEqn]:
    """`is_wanted` is asked of each `jit` that could be opened."""
    opened: list[JaxprEqn] = []
    for eqn in eqns:
        is_opened = _can_open(eqn) and is_wanted(eqn)
        opened += inlined(_body_of(eqn), is_wanted) if is_opened else [eqn]
    return opened


def _can_open(call: JaxprEqn) -> bool:
    if call.primitive.name != "jit" or call.effects:
        return False
    shardings = (*call.params["in_shardings"], *call.params["out_shardings"])
    body, consts = open_jaxpr(call.params["jaxpr"])
    if consts or not body.eqns or any(isinstance(own, NamedSharding) for own in shardings):
        return False
    is_small = len(list(equations(body))) <= _MOST_EQUATIONS
    return is_small and list(body.outvars) == list(body.eqns[-1].outvars)


def _body_of(call: JaxprEqn) -> list[JaxprEqn]:
    body, _ = open_jaxpr(call.params["jaxpr"])
    renamed: dict[Any, Any] = {var: Var(var.aval) for eqn in body.eqns for var in eqn.outvars}
    renamed |= zip((*body.invars, *body.outvars), (*call.invars, *call.outvars), strict=True)

    def rename(atoms: Sequence[Atom]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

    return [
        eqn.replace(
            invars=rename(eqn.invars), outvars=rename(eqn.outvars), source_info=call.source_info
        )
        for eqn in body.eqns
    ]
