"""The primitive that stands for one attention. It carries the equations that it replaced.

Those run wherever the native kernel cannot: for a derivative, under `vmap`, on another platform, on
several devices, and under `jax.export`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla
from jax.tree_util import PyTreeDef

from jaxquant.kernels.attention import MOST_FEW_ROWS
from jaxquant.native import library
from jaxquant.native.library import Unit
from jaxquant.native.native_or_jnp import may_call_native
from jaxquant.transform.attention.layout import Layout
from jaxquant.transform.attention.pattern import Pattern, UnknownPatternError
from jaxquant.transform.jaxprs import ATTENTION
from jaxquant.transform.nested import Evaluate
from jaxquant.transform.weight import ATTEND, UNFUSED, Value, Weight

attention_p = Primitive(ATTENTION)


def parameters(
    body: Jaxpr, pattern: Pattern, may_round: bool, tree: PyTreeDef | None = None
) -> dict[str, Any]:
    """`tree` makes the pattern's operands of the primitive's, if some are `Weight`s."""
    return {"body": body, "pattern": pattern, "may_round": may_round, "tree": tree}


def with_weights(evaluate: Evaluate, eqn: JaxprEqn, args: list[Value]) -> Any:
    """The interpreter's rule, for a quantized cache."""
    params, weights = eqn.params, [arg for arg in args if isinstance(arg, Weight)]
    leaves, tree = jax.tree.flatten(args)

    def as_written(*leaves: jax.Array) -> list[Any]:
        return evaluate(params["body"], jax.tree.unflatten(tree, leaves))

    try:
        if params["tree"] is not None:
            raise UnknownPatternError("`quantized` is applied twice")
        Layout(params["pattern"], args)
    except UnknownPatternError as error:
        y, use = as_written(*leaves)[0], f"{UNFUSED}{error}"
    else:
        body = jax.make_jaxpr(as_written)(*leaves)
        own = parameters(body, params["pattern"], params["may_round"], tree)
        y, use = attention_p.bind(*leaves, **own), ATTEND
    return functools.reduce(lambda y, weight: weight.marked(y, use), weights, y)


def describe(eqn: JaxprEqn) -> str:
    layout = _layout([atom.aval for atom in eqn.invars], **eqn.params)
    unit = _unit(layout, **eqn.params)
    return f"native ({library.instructions()}, fused, in {unit})"


def multiply_adds(eqn: JaxprEqn) -> int:
    pattern: Pattern = eqn.params["pattern"]
    return math.prod(pattern.shape) * (pattern.keys.depth.size + pattern.values.depth.size)


def _layout(leaves: Sequence[Any], pattern: Pattern, tree: PyTreeDef | None, **_: Any) -> Layout:
    return Layout(pattern, leaves if tree is None else tree.unflatten(leaves))


def _unit(layout: Layout, pattern: Pattern, may_round: bool, **_: Any) -> Unit:
    is_worthwhile = (may_round or pattern.is_bfloat16) and layout.rows > MOST_FEW_ROWS
    return library.bfloat16_unit() if is_worthwhile else Unit.NONE


def _as_written(*leaves: Any, body: Jaxpr, **_: Any) -> jax.Array:
    return jaxpr_as_fun(body)(*leaves)[0]


def _native(*leaves: jax.Array, **params: Any) -> jax.Array:
    layout = _layout(leaves, **params)
    return layout.attend(_unit(layout, **params))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def run(own: dict[int, Any]) -> jax.Array:
        return _as_written(*(own.get(i, a) for i, a in enumerate(primals)), **params)

    # Under the checkpoint, a backward pass keeps the operands, and computes the scores again.
    _, tangent = jax.jvp(jax.checkpoint(run), ({i: primals[i] for i in varied},), (varied,))
    return attention_p.bind(*primals, **params), tangent


def _batch(leaves: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    return jax.vmap(functools.partial(_as_written, **params), tuple(axes))(*leaves), 0


def _lower(ctx: mlir.LoweringRuleContext, *leaves: Any, is_cpu: bool = False, **params: Any) -> Any:
    run = _native if is_cpu and may_call_native(ctx) else _as_written
    return mlir.lower_fun(functools.partial(run, **params), multiple_results=False)(ctx, *leaves)


attention_p.def_impl(functools.partial(xla.apply_primitive, attention_p))
attention_p.def_abstract_eval(lambda *_, body, **__: body.out_avals[0])
ad.primitive_jvps[attention_p] = _jvp
batching.primitive_batchers[attention_p] = _batch
mlir.register_lowering(attention_p, _lower)
mlir.register_lowering(attention_p, functools.partial(_lower, is_cpu=True), "cpu")
