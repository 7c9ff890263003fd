"""The rules of `autocast`. Calls, loops and branches are rebuilt by those of `nested`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxquant.compat import open_jaxpr
from jaxquant.kernels.dispatch import Request
from jaxquant.transform import custom_rules, eager, nested
from jaxquant.transform.attention.fused import attention_p
from jaxquant.transform.autocast import choice, products, regions
from jaxquant.transform.inlining import inlined
from jaxquant.transform.jaxprs import (
    ATTENTION,
    CUSTOM_CALLS,
    PRODUCTS,
    bind,
    equations,
    live_equations,
    run_equations,
)

KEPT = "jaxquant.float32."  # Starts the scope that tells `explain` why a product is not rounded.


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates a jaxpr. Equal ones share their traces and programs."""

    dtype: np.dtype
    request: Request
    makes_regions: bool = True  # Not where the function itself says what is kept.
    has_gradients: bool = False  # Whether any value may be one, and so too small for float16.

    def __call__(self, closed: Jaxpr, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        eqns = live_equations(inlined(jaxpr.eqns, _is_one_product), jaxpr.outvars)
        kept = choice.kept_products(jaxpr.replace(eqns=eqns), self.request)

        def run(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
            if eqn.outvars and (reason := kept.get(eqn.outvars[0])):
                with jax.named_scope(KEPT + reason.name):
                    return bind(eqn, args)
            if not any(choice.candidates_under(eqn)):
                return bind(eqn, args)
            own = self._for_gradients() if choice.is_backward(eqn) else self
            if eqn.primitive.name not in PRODUCTS and eager.is_concrete(args):
                return eager.run_compiled(_Apply(own), eqn, args)
            return own.apply(eqn, args)

        def is_rounded(eqn: JaxprEqn) -> bool:
            is_forward = choice.is_candidate(eqn) and not choice.is_backward(eqn)
            return is_forward and eqn.outvars[0] not in kept

        if self.makes_regions:
            return regions.evaluate(eqns, env, jaxpr.outvars, run, is_rounded, self.dtype)
        return run_equations(eqns, env, jaxpr.outvars, run)

    def apply(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        """Runs a product, or an equation that holds one."""
        name, plain = eqn.primitive.name, dataclasses.replace(self, makes_regions=False)
        if name in PRODUCTS:
            return [self._product(eqn, args)]
        if name == ATTENTION:
            body = jax.make_jaxpr(lambda *args: plain(eqn.params["body"], args))(*args)
            may_round = eqn.params["may_round"] or self.dtype == jnp.bfloat16
            return [attention_p.bind(*args, **eqn.params | {"body": body, "may_round": may_round})]
        if name == "custom_jvp_call" and self.dtype == jnp.bfloat16:
            return custom_rules.with_forward_rule(plain, eqn, args)
        if name in CUSTOM_CALLS:
            return custom_rules.with_reverse_rule(self._for_gradients(), eqn, args)
        rule = nested.RULES.get(name)
        return (rule and rule(plain if name == "remat2" else self, eqn, args)) or bind(eqn, args)

    def _for_gradients(self) -> "Interpreter":
        return dataclasses.replace(self, makes_regions=False, has_gradients=True)

    def _product(self, eqn: JaxprEqn, args: list[Any]) -> jax.Array:
        if self.dtype == jnp.bfloat16:
            return products.rounded(eqn, args, self.dtype, self.request)
        if self.has_gradients:
            return products.normalized(eqn, args, self.request)
        return products.with_normalized_gradients(eqn, args, self.request, self._for_gradients())


@dataclasses.dataclass(frozen=True)
class _Apply:
    """Unlike bound methods, those of equal interpreters are equal."""

    interpreter: Interpreter

    def __call__(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        return self.interpreter.apply(eqn, args)


def _is_one_product(call: JaxprEqn) -> bool:
    """Such a call is opened, since its operands and results would otherwise be kept in float32."""
    inner = list(equations(call.params["jaxpr"]))
    if any(map(choice.has_own_precision, [call, *inner])) or any(map(choice.is_backward, inner)):
        return False
    return sum(eqn.primitive.name in PRODUCTS for eqn in inner) == 1
