"""Cuts a jaxpr into checkpoints, so that the backward pass keeps little more than 16-bit values.

A region is one product, with the float32 arithmetic that leads up to it. Its inputs are all that is
kept: the results of earlier products, and the few values that several regions share, such as a
residual stream. The backward pass repeats the arithmetic, but has no need to repeat the product.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxquant.transform.autocast.choice import factors_of
from jaxquant.transform.eager import is_concrete
from jaxquant.transform.jaxprs import (
    ATTENTION,
    PRODUCTS,
    Atom,
    Run,
    equations,
    inner_jaxprs,
    result_type,
    run_equations,
    variables,
)

# Their gradients sum nothing, so rounding before them is the same as rounding after.
_REARRANGEMENTS = (
    *("transpose", "reshape", "squeeze", "slice", "split", "unstack", "concatenate", "stack"),
    *("rev", "copy", "sharding_constraint", "reshard"),
)
_TOO_SLOW_TO_REPEAT = (
    *(*PRODUCTS, ATTENTION, "scan", "while", "shard_map", "remat2", "sort", "top_k", "fft"),
    *("random_bits", "threefry2x32", "pallas_call", "ffi_call", "pure_callback"),
)


class _Part(NamedTuple):
    eqns: list[JaxprEqn]
    is_repeated: bool


class _Narrow(NamedTuple):
    """A float32 value as it passes between regions."""

    values: jax.Array
    # Under float16, the value itself. Only its gradient is used, so it is not kept.
    wide: jax.Array | None


def evaluate(
    eqns: Sequence[JaxprEqn],
    env: dict[Var, Any],
    results: Sequence[Atom],
    run: Run,
    is_rounded: Callable[[JaxprEqn], bool],
    dtype: np.dtype,
) -> list[Any]:
    """As `run_equations`. `is_rounded` says which equations `run` computes in `dtype`."""
    parts = list(_parts(eqns, results, is_rounded))
    needs = [variables(a for eqn in part.eqns for a in eqn.invars) for part in parts]
    last_use = {var: i for i, own in enumerate([*needs, variables(results)]) for var in own}
    may_be_narrow = _may_be_narrow(eqns, results, is_rounded)

    def run_part(part: _Part, outputs: list[Var], inputs: list[Var], args: list[Any]) -> list[Any]:
        own = dict(zip(inputs, map(_widened, args), strict=True))
        found = run_equations(part.eqns, own, outputs, run)
        pairs = zip(outputs, found, strict=True)
        return [_narrowed(a, dtype) if var in may_be_narrow else a for var, a in pairs]

    for i, part in enumerate(parts):
        inputs = [var for var in needs[i] if var in env]
        outputs = [var for eqn in part.eqns for var in eqn.outvars if last_use.get(var, i) > i]
        call = functools.partial(run_part, part, outputs, inputs)
        args = [env.pop(var) if last_use[var] == i else env[var] for var in inputs]
        # Outside any transform there is no backward pass, and nothing to gain by tracing.
        is_checkpoint = part.is_repeated and not is_concrete(args)
        found = (jax.checkpoint(call) if is_checkpoint else call)(args)
        env.update(zip(outputs, found, strict=True))
    return [a.val if isinstance(a, Literal) else _widened(env[a]) for a in results]


def _parts(
    eqns: Sequence[JaxprEqn], results: Sequence[Atom], is_rounded: Callable[[JaxprEqn], bool]
) -> Iterator[_Part]:
    """Arithmetic waits until something needs it, so that few of its results leave their region."""
    waiting: dict[Var, int] = {}

    def take(atoms: Iterable[Atom]) -> list[JaxprEqn]:
        taken, needed = [], variables(atoms)
        while needed:
            if (i := waiting.get(needed.pop())) is not None:
                taken.append(i)
                needed += variables(eqns[i].invars)
                for var in eqns[i].outvars:
                    del waiting[var]
        return [eqns[i] for i in sorted(taken)]

    for i, eqn in enumerate(eqns):
        if is_rounded(eqn) and not eqn.effects:
            yield _Part([*take(eqn.invars), eqn], is_repeated=True)
        elif _may_be_repeated(eqn):
            waiting |= dict.fromkeys(eqn.outvars, i)
        else:
            if before := take(eqn.invars):
                yield _Part(before, is_repeated=True)
            yield _Part([eqn], is_repeated=False)
    if last := take(results):
        yield _Part(last, is_repeated=True)


def _may_be_repeated(eqn: JaxprEqn) -> bool:
    within = [eqn, *(own for inner in inner_jaxprs(eqn) for own in equations(inner))]
    if any(own.primitive.name in _TOO_SLOW_TO_REPEAT for own in within):
        return False
    are_arrays = all(type(a.aval) is jax.core.ShapedArray for a in (*eqn.invars, *eqn.outvars))
    # A collective's effect only records the axis that it uses.
    return are_arrays and all(type(effect).__name__ == "NamedAxisEffect" for effect in eqn.effects)


def _may_be_narrow(
    eqns: Sequence[JaxprEqn], results: Sequence[Atom], is_rounded: Callable[[JaxprEqn], bool]
) -> set[Var]:
    """The float32 values that are rounded already, or that every use will round."""
    needs_width = set(variables(results))
    found: set[Var] = set()
    for eqn in reversed(eqns):
        narrow = [var for var in eqn.outvars if is_rounded(eqn) or var not in needs_width]
        found.update(var for var in narrow if getattr(var.aval, "dtype", None) == jnp.float32)
        rounds: Iterable[int] = ()
        if is_rounded(eqn) and eqn.primitive.name in PRODUCTS:
            rounds = factors_of(eqn)
        elif eqn.primitive.name in _REARRANGEMENTS and len(narrow) == len(eqn.outvars):
            rounds = range(len(eqn.invars)) if result_type(eqn).dtype == jnp.float32 else ()
        wide = (a for i, a in enumerate(eqn.invars) if i not in rounds)
        needs_width.update(variables(wide))
    return found


def _narrowed(a: jax.Array, dtype: np.dtype) -> _Narrow:
    return _Narrow(jnp.asarray(a, dtype), a if dtype == jnp.float16 else None)


def _widened(a: Any) -> Any:
    if not isinstance(a, _Narrow):
        return a
    return a.values.astype(jnp.float32) if a.wide is None else _with_wide_gradient(*a)


@jax.custom_jvp
def _with_wide_gradient(values: jax.Array, wide: jax.Array) -> jax.Array:
    """Most gradients are too small for float16, so they pass between regions in float32."""
    return values.astype(jnp.float32)


@_with_wide_gradient.defjvp
def _wide_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0].astype(jnp.float32), tangents[1]
