"""Keeps the user's `custom_jvp` or `custom_vjp` rule, which inlining the call would drop.

The rule is traced on floats and then interpreted, so its products run on the kernels too.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import JaxprEqn

from jaxquant.compat import open_jaxpr
from jaxquant.formats.trees import PyTree
from jaxquant.rounding.fake_quantize import marked_format
from jaxquant.transform.jaxprs import bind, bind_with
from jaxquant.transform.nested import Evaluate
from jaxquant.transform.weight import Value, Weight, has_linear_products, values_of


def _floats(eqn: JaxprEqn, values: Sequence[Value]) -> list[jax.Array]:
    return [values_of(value, eqn.primitive.name) for value in values]


def _without_origins(args: Sequence[Value]) -> list[Value]:
    """With an origin among the residuals, `scan` might save a slice's whole stack at every step."""
    return [a.with_source(a.source) if isinstance(a, Weight) else a for a in args]


def _custom_derivative(evaluate: Evaluate, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    if fmt := marked_format(open_jaxpr(eqn.params["call_jaxpr"])[0]):
        (values,) = bind(eqn, _floats(eqn, args))
        return [args[-1].fake_quantized(values, fmt)]
    if eqn.primitive.name == "custom_jvp_call" and all(map(has_linear_products, args)):
        return with_forward_rule(evaluate, eqn, args)
    return with_reverse_rule(evaluate, eqn, args)


def with_forward_rule(evaluate: Evaluate, eqn: JaxprEqn, args: list[Value]) -> list[Any]:
    avals = [var.aval for var in eqn.invars]

    @jax.custom_jvp
    def call(args: list[Value]) -> list[jax.Array]:
        return _floats(eqn, evaluate(eqn.params["call_jaxpr"], args))

    def on_floats(args: list[Any], tangents: dict[int, Any]) -> Any:
        with_inputs = functools.partial(bind_with, eqn, args)
        return jax.jvp(with_inputs, ({i: args[i] for i in tangents},), (tangents,))

    def rule(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[list[Any], list[Any]]:
        args = _without_origins(primals[0])
        changes = map(_tangent_of_values, primals[0], tangents[0])
        nonzero = {i: change for i, change in enumerate(changes) if change is not None}
        jaxpr = jax.make_jaxpr(on_floats)(avals, nonzero)
        results = _floats(eqn, evaluate(jaxpr, [*args, *nonzero.values()]))
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    call.defjvp(rule, symbolic_zeros=True)
    return call(args)


def _tangent_of_values(value: Value, tangent: PyTree) -> jax.Array | None:
    """The tangent of `values_of(value)`, from those of its leaves, or None if they are all zero."""
    leaves, structure = jax.tree.flatten(value)
    pairs = enumerate(jax.tree.leaves(tangent))
    nonzero = {i: leaf for i, leaf in pairs if not isinstance(leaf, SymbolicZero)}
    if not nonzero:
        return None

    def values(varied: dict[int, Any]) -> jax.Array:
        whole = jax.tree.unflatten(structure, [varied.get(i, a) for i, a in enumerate(leaves)])
        return values_of(whole, "a custom rule")

    return jax.jvp(values, ({i: leaves[i] for i in nonzero},), (nonzero,))[1]


def with_reverse_rule(evaluate: Evaluate, eqn: JaxprEqn, args: list[Value]) -> list[Any]:
    avals = [var.aval for var in eqn.invars]

    def differentiate(args: list[Any], inputs: Sequence[int], cotangents: dict[int, Any]) -> Any:
        def vjp(args: list[Any], cotangents: dict[int, Any]) -> list[Any]:
            def call(varied: dict[int, Any]) -> Any:
                results = bind_with(eqn, args, varied)
                return {i: results[i] for i in cotangents}, results

            _, pull_back, results = jax.vjp(call, {i: args[i] for i in inputs}, has_aux=True)
            return jax.tree.leaves(pull_back(cotangents)) if cotangents else results

        jaxpr = jax.make_jaxpr(vjp)(avals, cotangents)
        return _floats(eqn, evaluate(jaxpr, [*args, *jax.tree.leaves(cotangents)]))

    @jax.custom_vjp
    def call(args: list[Value]) -> list[jax.Array]:
        return _floats(eqn, evaluate(eqn.params["call_jaxpr"], args))

    def forward(args: list[Any]) -> Any:
        perturbed = [any(leaf.perturbed for leaf in jax.tree.leaves(arg)) for arg in args]
        # A dictionary's keys are static, so they carry the positions to the backward pass.
        inputs = dict.fromkeys(i for i, flag in enumerate(perturbed) if flag)
        args = _without_origins(custom_vjp_primal_tree_values(args))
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


RULES = {"custom_jvp_call": _custom_derivative, "custom_vjp_call": _custom_derivative}
