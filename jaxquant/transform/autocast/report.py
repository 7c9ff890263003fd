"""What `explain` says of a function from `autocast`."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxquant.ops import explain as one_product
from jaxquant.ops.product import operands_of, product_p
from jaxquant.transform import multiply_adds
from jaxquant.transform.attention import fused
from jaxquant.transform.autocast.choice import Reason, candidates_in, factors_of
from jaxquant.transform.autocast.interpreter import KEPT
from jaxquant.transform.jaxprs import ATTENTION, MERGES, MOVES, PRODUCTS, Tags, propagate, union
from jaxquant.transform.tables import fold, table

_KEEP_A_WEIGHT = set(MOVES) - {*MERGES, "gather"} | {"concatenate", "stack"}


def describe(jaxpr: Jaxpr, names: Sequence[str | None], dtype: np.dtype) -> str:
    """A line for each product. `names` has the path of each argument that is a parameter."""
    uses: dict[tuple[str, str, str], None] = {}

    def step(eqn: JaxprEqn, operands: list[Tags]) -> Tags:
        if eqn.primitive.name == ATTENTION:
            uses["attention", _shape(eqn.params["pattern"]), fused.describe(eqn)] = None
        elif eqn.primitive.name in PRODUCTS:
            weights = sorted(operands[1] or operands[0])
            side = 0 if operands[0] and not operands[1] else 1
            shown = operands_of(eqn).w if eqn.primitive is product_p else eqn.invars[side].aval
            for name in weights or ["activations"]:
                uses[name, _shape(shown), _in_words(eqn)] = None
        is_same = eqn.primitive.name in _KEEP_A_WEIGHT or eqn.primitive.name == "cond"
        return union(operands) if is_same else frozenset()

    propagate(jaxpr, [frozenset([name] if name else []) for name in names], step)
    if not uses:
        return "It has no products."
    paths, kinds = [use[0] for use in uses], [use[1:] for use in uses]
    rows = [(path, *kinds[members[0]]) for path, members in fold(paths, kinds)]
    narrow, total = multiply_adds.count(jaxpr, _is_narrow)
    share = "All" if narrow == total else f"{math.floor(1000 * narrow / total) / 10}% of the"
    summary = f"{share} {total:,} multiply-adds run in {dtype.name} or fewer bits."
    return f"{table(rows)}\n{summary} All other arithmetic is as the function has it."


def _shape(a: Any) -> str:
    return "x".join(map(str, a.shape))


def _widest(eqn: JaxprEqn) -> np.dtype:
    avals: list[Any] = [eqn.invars[i].aval for i in factors_of(eqn)]
    return max((aval.dtype for aval in avals), key=lambda dtype: dtype.itemsize)


def _is_narrow(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == ATTENTION:
        return not any(candidates_in(eqn.params["body"]))
    return _widest(eqn).itemsize <= 2 or bool(getattr(eqn.params.get("spec"), "compute", None))


def _in_words(eqn: JaxprEqn) -> str:
    words, scopes = _widest(eqn).name, str(eqn.source_info.name_stack)
    if eqn.primitive is product_p:
        kernel = one_product.describe_product(operands_of(eqn), eqn.params["spec"], None)
        words += f", on {kernel.backend} ({', '.join(kernel.details)})" if kernel else ""
    if _widest(eqn) != jnp.float32:
        return words
    reasons = (reason.value for reason in Reason if KEPT + reason.name in scopes)
    return f"{words}, because {next(reasons, 'this part sets its own precision')}"
