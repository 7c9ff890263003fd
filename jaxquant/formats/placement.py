"""Gives a result the sharding of the float array that it was made from."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxquant.formats.explicit import explicit_mesh, with_result_sharding
from jaxquant.formats.qarray import QArray
from jaxquant.formats.sharding import fitted_shardings, fitted_specs, warn_if_replicated


def keep_sharding(name: str, q: QArray, w: ArrayLike) -> QArray:
    """Moves `q` to where `w` is. A warning that its codes are replicated calls it by `name`."""
    sharding = _known_sharding(w)
    if sharding is None:
        return q
    warn_if_replicated(name, q, sharding.spec, sharding.mesh.shape, stacklevel=3)
    return q if _is_traced(q.codes) else jax.device_put(q, fitted_shardings(q, sharding))


def placed_like(a: jax.Array, w: ArrayLike) -> jax.Array:
    """Moves `a` to where `w` is, which has the same shape."""
    sharding = _known_sharding(w)
    if sharding is None:
        return a
    if not _is_traced(a):
        return jax.device_put(a, sharding)
    return jax.sharding.reshard(a, jax.typeof(w).sharding) if explicit_mesh(w) else a


def in_device_memory(w: jax.Array) -> jax.Array:
    device = jax.memory.Space.Device
    return w if jax.typeof(w).memory_space == device else jax.device_put(w, device)


def typed_like(fn: Callable[..., QArray], w: jax.Array, *others: Any) -> QArray:
    """`fn(w, *others)`, with leaves that are sharded over explicit mesh axes as `w` is."""
    mesh = explicit_mesh(w)
    if mesh is None:
        return fn(w, *others)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (w, *others))
        shapes = jax.eval_shape(fn, *types)
    specs = fitted_specs(shapes, jax.typeof(w).sharding.spec, mesh.shape)
    return with_result_sharding(fn, specs, w, *others)


def with_whole_rows(a: jax.Array) -> jax.Array:
    """Keeps automatic mesh axes from cutting the last axis."""
    mesh = jax.typeof(a).sharding.mesh
    if not mesh.auto_axes:
        return a
    spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (a.ndim - 1), None)
    return lax.with_sharding_constraint(a, NamedSharding(mesh, spec))


def _known_sharding(w: ArrayLike) -> NamedSharding | None:
    """The sharding of `w` over a mesh. While tracing, only its explicit axes are known."""
    sharding = getattr(jax.typeof(w) if _is_traced(w) else w, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def _is_traced(a: ArrayLike) -> bool:
    return isinstance(a, jax.core.Tracer)
