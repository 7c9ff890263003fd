"""Carries `Weight`s into the primitives that hold jaxprs of their own.

Each rule rebuilds its primitive with JAX's public function, around a body that is interpreted.
It takes the interpreter, the equation and the operands, and may return None as in `rules`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding

from jaxquant.compat import scan_counts
from jaxquant.ops.product import as_xla_operations, product_p
from jaxquant.transform.axes import AxisMap, Factor
from jaxquant.transform.rules import constrain, take_dynamic_range
from jaxquant.transform.weight import Origin, Weight, values_of

Evaluate = Callable[[Any, Sequence[Any]], list[Any]]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Runs an equation as it is, on plain arrays."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def last_uses(jaxpr: Any) -> dict[Any, int]:
    """The last equation that reads each variable, after which its value can be freed."""
    users = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    return {v: i for i, used in enumerate(users) for v in used if not isinstance(v, Literal)}


def _floats(eqn: JaxprEqn, values: Sequence[Any]) -> list[Any]:
    return [values_of(value, eqn.primitive.name) for value in values]


def _jit(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    shardings = eqn.params["in_shardings"], eqn.params["out_shardings"]
    return _jitted(evaluate, eqn.params["jaxpr"], *shardings, args)


# Keyed on the jaxpr, so a layer that the user jitted is still traced and compiled only once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _jitted(
    evaluate: Evaluate, jaxpr: Any, inputs: Any, outputs: Any, args: list[Any]
) -> list[Any]:
    def place(value: Any, sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return value
        move = jax.sharding.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
        if isinstance(value, Weight):
            return constrain(value, sharding, move) or value
        return move(value, sharding)

    return list(map(place, evaluate(jaxpr, list(map(place, args, inputs))), outputs))


def _remat(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    prevent_cse = eqn.params["prevent_cse"]
    return jax.checkpoint(
        lambda args: evaluate(eqn.params["jaxpr"], args),
        prevent_cse=prevent_cse if isinstance(prevent_cse, bool) else any(prevent_cse),
        policy=eqn.params["policy"],
    )(args)


def _cond(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any] | None:
    if eqn.params.get("branches_platforms"):  # `switch` would lower every platform's branch.
        return None
    index, *operands = args

    def branch(jaxpr: Any, operands: list[Any]) -> list[Any]:
        return _floats(eqn, evaluate(jaxpr, operands))

    return lax.switch(
        index, [functools.partial(branch, b) for b in eqn.params["branches"]], operands
    )


def _while(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    # JAX has already turned every carry that the body leaves alone into a constant.
    split = eqn.params["cond_nconsts"]
    end = split + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: evaluate(eqn.params["cond_jaxpr"], [*args[:split], *carry])[0],
        lambda carry: _floats(eqn, evaluate(eqn.params["body_jaxpr"], [*args[split:end], *carry])),
        _floats(eqn, args[end:]),
    )


def _scan(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    consts, carries = scan_counts(eqn)
    scanned = [_as_scanned(arg) for arg in args[consts + carries :]]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        xs = [rebuild(x) for (_, rebuild), x in zip(scanned, slices, strict=True)]
        results = _floats(eqn, evaluate(eqn.params["jaxpr"], [*args[:consts], *carry, *xs]))
        return results[:carries], results[carries:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    initial = _floats(eqn, args[consts : consts + carries])
    carry, ys = lax.scan(step, initial, [xs for xs, _ in scanned], **options)
    return [*carry, *ys]


def _as_scanned(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What `scan` should slice, and the function that turns one slice into one step's operand."""
    if not isinstance(value, Weight):
        return value, lambda x: x
    weight, length = value.as_indexed(0), value.shape[0]
    whole_first_axis = (Factor(-weight.source.ndim, 1, weight.source.shape[0]),)
    is_stacked = weight.structure().stack_ndim > 0 and weight.fill is None
    if is_stacked and weight.axes.factors[0] == whole_first_axis:
        stack, index = weight.origin_over(1)

        def rebuild(slices: tuple[Any, jax.Array]) -> Weight:
            source, origin = slices[0], Origin(stack, slices[1])
            axes = AxisMap(weight.axes.factors[1:])
            return dataclasses.replace(weight, source=source, axes=axes, origin=origin)

        return (weight.source, index), rebuild
    if length > 1 and not weight.is_selectable(0):
        return _as_scanned(weight.values("scan"))

    def take(index: jax.Array) -> Any:
        taken = take_dynamic_range(weight, 0, index, 1)
        return taken and taken.reshape(weight.shape[1:])

    return jnp.arange(length), take


def _shard_map(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    mesh = eqn.params["mesh"]

    def typed(leaf: jax.Array, spec: Any) -> jax.Array:
        if set(mesh.explicit_axes) != set(mesh.axis_names):
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(mesh, spec))

    def as_sharded(value: Any, spec: Any) -> tuple[Any, Any, Callable[[Any], Any]]:
        sharded = isinstance(value, Weight) and value.shard(spec, mesh.shape, alone=True)
        if sharded:
            source, specs, axes = sharded
            # Only the float weight's type is known to match, and not that of an adapter.
            source = jax.tree.map(typed, source, specs)
            return source, specs, lambda part: value.with_source(part).with_axes(axes)
        return values_of(value, "shard_map"), spec, lambda part: part

    operands, specs, rebuilds = zip(*map(as_sharded, args, eqn.params["in_specs"]), strict=True)

    def body(*parts: Any) -> tuple[Any, ...]:
        local = [rebuild(part) for rebuild, part in zip(rebuilds, parts, strict=True)]
        return tuple(_floats(eqn, evaluate(eqn.params["jaxpr"], local)))

    results = jax.shard_map(
        body,
        mesh=mesh,
        in_specs=specs,
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(*operands)
    return list(results)


def _custom_derivative(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    """Keeps the user's `custom_jvp` or `custom_vjp` rule, which inlining the call would drop.

    The rule is traced on floats and then interpreted, so its products run on the kernels too.
    """
    avals = [var.aval for var in eqn.invars]

    def differentiate(args: list[Any], inputs: Sequence[int], cotangents: dict[int, Any]) -> Any:
        def vjp(args: list[Any], cotangents: dict[int, Any]) -> list[Any]:
            def call(varied: dict[int, Any]) -> Any:
                results = bind(eqn, [varied.get(i, arg) for i, arg in enumerate(args)])
                return {i: results[i] for i in cotangents}, results

            _, pull_back, results = jax.vjp(call, {i: args[i] for i in inputs}, has_aux=True)
            return jax.tree.leaves(pull_back(cotangents)) if cotangents else results

        jaxpr = jax.make_jaxpr(vjp)(avals, cotangents)
        return _floats(eqn, evaluate(jaxpr, [*args, *jax.tree.leaves(cotangents)]))

    @jax.custom_vjp
    def call(args: list[Any]) -> list[Any]:
        return _floats(eqn, evaluate(eqn.params["call_jaxpr"], args))

    def forward(args: list[Any]) -> Any:
        perturbed = [any(leaf.perturbed for leaf in jax.tree.leaves(arg)) for arg in args]
        # A dictionary's keys are static, so they carry the positions to the backward pass.
        inputs = dict.fromkeys(i for i, flag in enumerate(perturbed) if flag)
        args = custom_vjp_primal_tree_values(args)
        # Only the source is kept: `scan` might save a slice's whole stack at every step.
        args = [a.with_source(a.source) if isinstance(a, Weight) else a for a in args]
        return differentiate(args, list(inputs), {}), (args, inputs)

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[list[Any]]:
        args, inputs = residuals
        nonzero = {i: g for i, g in enumerate(cotangents) if not isinstance(g, SymbolicZero)}
        gradients: list[Any] = [None] * len(args)
        if nonzero:
            for i, g in zip(inputs, differentiate(args, list(inputs), nonzero), strict=True):
                gradients[i] = jax.vjp(lambda a: values_of(a, "a custom rule"), args[i])[1](g)[0]
        return (gradients,)

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(args)


def _float_product(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> Any:
    """A model may itself call `dense` or `brgemm`, on what it takes for a float weight."""
    jaxpr = as_xla_operations(eqn)
    return None if jaxpr is None else evaluate(jaxpr, args)[0]


RULES: dict[str, Callable[[Evaluate, JaxprEqn, list[Any]], Any]] = {
    product_p.name: _float_product,
    "jit": _jit,
    "remat2": _remat,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
