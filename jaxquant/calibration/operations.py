"""The operations of a flattened model, which act on numbered values."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxquant.calibration.devices import with_type
from jaxquant.formats.trees import Shape
from jaxquant.transform.eager import equation_key
from jaxquant.transform.jaxprs import bind, inner_jaxprs, is_float


@dataclasses.dataclass(frozen=True)
class Function:
    """What an operation does. It is compared by its name and key, so like layers share programs."""

    name: str
    key: Hashable
    run: Callable[..., Sequence[Any]] = dataclasses.field(compare=False)
    # Those of its equation, if it is just one primitive.
    params: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.name, self.key))

    def __hash__(self) -> int:
        return self._hash


class Operation(NamedTuple):
    function: Function
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class ValueType(NamedTuple):
    shape: Shape
    dtype: np.dtype
    varying: frozenset[str] = frozenset()  # Under `shard_map`, the mesh axes that it varies over.


# Calibration runs these two itself. `intercepted.py` describes them.
MULTIPLY, READ = Function("multiply", None, list), Function("read", None, list)
# The name of any operation that JAX cannot differentiate.
NO_GRADIENT = "no gradient"


def helper(fn: Callable[..., Any], *static: Hashable) -> Function:
    """`fn(*static, *operands)`, which returns one array."""
    return Function("helper", (fn, *static), lambda *operands: [fn(*static, *operands)])


def function_of(eqn: JaxprEqn) -> Function:
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    shardings = [getattr(atom.aval, "sharding", None) for atom in (*eqn.invars, *eqn.outvars)]
    mesh = next((s.mesh for s in shardings if s is not None and not s.mesh.empty), None)
    refs = [i for i, aval in enumerate(avals) if is_ref(aval)]

    def run(*operands: Any) -> list[Any]:
        args = list(operands)
        with eqn.ctx.manager:
            if mesh is not None:
                args = [
                    with_type(a, mesh, t.sharding.spec) for a, t in zip(args, avals, strict=True)
                ]
            # A mutable array comes in as its contents, and its new contents are a further result.
            for i in refs:
                args[i] = jax.new_ref(args[i])
            return bind(eqn, args) + [jax.freeze(args[i]) for i in refs]

    key = equation_key(eqn), *avals
    if refs or _is_differentiable(eqn, is_in_shard=bool(mesh and mesh.manual_axes)):
        return Function(eqn.primitive.name, key, run, eqn.params)
    return Function(NO_GRADIENT, key, lambda *operands: run(*lax.stop_gradient(operands)))


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _is_differentiable(eqn: JaxprEqn, is_in_shard: bool) -> bool:
    """A callback is not, for instance, nor a foreign kernel that has no rule."""
    is_elementary = hasattr(lax, eqn.primitive.name) and not inner_jaxprs(eqn)
    if is_elementary or not any(map(is_float, eqn.invars)):
        return True

    def pull_back(*args: Any) -> None:
        def run(floats: dict[int, Any]) -> list[Any]:
            with eqn.ctx.manager:
                results = bind(eqn, [floats.get(i, a) for i, a in enumerate(args)])
            return [a for a, var in zip(results, eqn.outvars, strict=True) if is_float(var)]

        floats = {i: args[i] for i, atom in enumerate(eqn.invars) if is_float(atom)}
        results, backward = jax.vjp(run, floats)
        backward(results)

    if is_in_shard:  # Its axis names are bound only under `shard_map`.
        return eqn.primitive.name not in ("pure_callback", "io_callback", "ffi_call", "pallas_call")
    try:
        jax.eval_shape(pull_back, *(atom.aval for atom in eqn.invars))
    except Exception:  # Each such primitive raises in a way of its own.
        return False
    return True
