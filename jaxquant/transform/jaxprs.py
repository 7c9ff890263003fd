"""Tools for reading a jaxpr, and `propagate`, a dataflow analysis through its control flow."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxquant.compat import open_jaxpr, scan_counts
from jaxquant.ops.product import product_p

Atom: TypeAlias = Var | Literal
Tags: TypeAlias = frozenset[Any]
# From the tags of an equation's operands to those that all its results get. For a `cond` it is
# called once for each result, with the tags that each branch gives that result.
Step = Callable[[JaxprEqn, list[Tags]], Tags]
Run = Callable[[JaxprEqn, list[Any]], list[Any]]

# These compute nothing: each value of a result is a value of an operand.
MERGES = ("dynamic_update_slice", "scatter", "concatenate", "stack", "pad", "select_n", "cond")
MOVES = (
    *MERGES,
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "tile", "rev", "convert_element_type"),
    *("slice", "split", "unstack", "dynamic_slice", "gather", "stop_gradient", "copy", "name"),
    *("sharding_constraint", "reshard", "pvary", "all_gather"),
)
PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated", product_p.name)

ATTENTION = "jaxquant_attention"  # The primitive of attention/fused.py.
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
CALLS = ("jit", "remat2", *CUSTOM_CALLS)  # Each runs one jaxpr, once, on its operands.
_ONE_TO_ONE = ("device_put", "optimization_barrier")


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Runs an equation as it is, on plain arrays."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def bind_with(eqn: JaxprEqn, args: Sequence[Any], replaced: dict[int, Any]) -> list[Any]:
    """`bind`, with other operands at some places."""
    return bind(eqn, [replaced.get(i, arg) for i, arg in enumerate(args)])


def run_equations(
    eqns: Sequence[JaxprEqn], env: dict[Var, Any], results: Sequence[Atom], run: Run
) -> list[Any]:
    """Calls `run` on each equation and its operands. `env` has the values that they start from."""
    last_use = _last_uses(eqns, results)

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for i, eqn in enumerate(eqns):
        # Errors and profiles then point to the user's code, and not to this loop.
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        context = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with context, eqn.ctx.manager:
            found = run(eqn, list(map(read, eqn.invars)))
        env.update(zip(eqn.outvars, found, strict=True))
        for var in variables(eqn.invars):  # Outside `jit`, this frees the arrays.
            if last_use[var] == i:
                del env[var]
    return list(map(read, results))


def variables(atoms: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def last_uses(jaxpr: Jaxpr) -> dict[Var, int]:
    """The last equation that reads each variable, after which its value can be freed."""
    return _last_uses(jaxpr.eqns, jaxpr.outvars)


def _last_uses(eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> dict[Var, int]:
    users = [*(eqn.invars for eqn in eqns), results]
    return {var: i for i, used in enumerate(users) for var in variables(used)}


def live_equations(eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> list[JaxprEqn]:
    needed, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    is_kernel = eqn.primitive.name in (product_p.name, ATTENTION)
    return [] if is_kernel else list(jaxprs_in_params(eqn.params))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr, and of all the jaxprs inside it."""
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def called_jaxpr(eqn: JaxprEqn) -> Jaxpr:
    """The body of one of `CALLS`, with its constants."""
    return eqn.params["call_jaxpr" if eqn.primitive.name in CUSTOM_CALLS else "jaxpr"]


def propagate(
    closed: Jaxpr, inputs: Sequence[Tags], step: Step, of_constants: Tags = frozenset()
) -> list[Tags]:
    """Carries tags from a jaxpr's inputs to its results, through calls, loops and branches.

    `step` handles each plain equation. A loop is repeated until the tags of its carry stop growing.
    """
    jaxpr, _ = open_jaxpr(closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> Tags:
        return frozenset() if isinstance(atom, Literal) else known.get(atom, of_constants)

    for eqn in jaxpr.eqns:
        results = _through(eqn, list(map(read, eqn.invars)), step)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _through(eqn: JaxprEqn, operands: list[Tags], step: Step) -> list[Tags]:
    name = eqn.primitive.name
    if name in _ONE_TO_ONE:
        return operands
    if name in (*CALLS, "shard_map"):
        return propagate(inner_jaxprs(eqn)[0], operands, step)
    if name == "cond":
        branches = [propagate(branch, operands[1:], step) for branch in eqn.params["branches"]]
        return [step(eqn, list(cases)) for cases in zip(*branches, strict=True)]
    if name == "scan":
        return _through_loop(eqn.params["jaxpr"], operands, *scan_counts(eqn), step)
    if name == "while":
        operands, consts = operands[eqn.params["cond_nconsts"] :], eqn.params["body_nconsts"]
        return _through_loop(eqn.params["body_jaxpr"], operands, consts, len(eqn.outvars), step)
    return [step(eqn, operands)] * len(eqn.outvars)


def _through_loop(
    body: Jaxpr, operands: list[Tags], consts: int, carries: int, step: Step
) -> list[Tags]:
    end = consts + carries
    carry = operands[consts:end]
    while True:
        results = propagate(body, [*operands[:consts], *carry, *operands[end:]], step)
        widened = [old | new for old, new in zip(carry, results[:carries], strict=True)]
        if widened == carry:
            return [*carry, *results[carries:]]
        carry = widened


def union(tags: Sequence[Tags]) -> Tags:
    return frozenset().union(*tags)


def result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def size_of(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def is_float(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
