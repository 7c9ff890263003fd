"""Support for meshes with explicit axes, where every operation must know its result's sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxquant.formats.qarray import QArray, grouped_axes, kept_axes


def explicit_mesh(tree: Any) -> Any:
    """The mesh of the first leaf whose type has explicit axes, or None."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def float_type(a: jax.Array | QArray) -> jax.ShapeDtypeStruct:
    """The type of `dequantize(a)`, with its sharding and the mesh axes over which it varies."""
    aval = jax.typeof(a.codes if isinstance(a, QArray) else a)
    sharding = aval.sharding
    if isinstance(a, QArray):
        entries = dict(zip(kept_axes(a) + grouped_axes(a), sharding.spec, strict=False))
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*map(entries.get, range(a.ndim))))
    if sharding.mesh.empty:
        return jax.ShapeDtypeStruct(a.shape, a.dtype)
    return jax.ShapeDtypeStruct(
        a.shape, a.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type
    )


def with_result_sharding(fn: Callable[..., Any], sharding: Any, *operands: Any) -> Any:
    """Calls `fn`, leaving to the compiler how everything but its result is sharded."""
    mesh = explicit_mesh(operands) or getattr(sharding, "mesh", jax.sharding.get_abstract_mesh())
    axes = tuple(mesh.explicit_axes)
    if not axes:
        result = fn(*operands)
        return result if sharding is None else jax.lax.with_sharding_constraint(result, sharding)
    mesh = mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        spec = getattr(sharding, "spec", sharding)
        return jax.sharding.auto_axes(fn, axes=axes, out_sharding=spec)(*operands)
