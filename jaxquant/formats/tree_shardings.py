"""`shardings`: maps the shardings of a float tree onto a quantized one."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxquant.formats.paths import path_name
from jaxquant.formats.qarray import QArray, is_qarray
from jaxquant.formats.sharding import (
    MeshShape,
    fitted_shardings,
    fitted_specs,
    mesh_axes,
    warn_if_replicated,
)


def shardings(qparams: Any, param_shardings: Any) -> Any:
    """Returns the shardings of `qparams`, given those of the float tree that it stands for.

    The result suits `jax.device_put`, `jit`'s `in_shardings` and `out_shardings` and, if specs were
    given, `shard_map`'s `in_specs`. An axis that does not divide among its devices is replicated:
    in the scales alone if that is enough, and otherwise in the codes too, with a warning.

    Args:
      qparams: a `QArray` or any tree that holds some, concrete or from `jax.eval_shape`.
      param_shardings: a matching tree, or a prefix of one, of `NamedSharding`, `PartitionSpec`,
        single-device shardings or None. A spec is fitted to the mesh of `jax.set_mesh`, or else to
        the one that the leaf is on. With neither, JAX refuses what does not divide when it is used.
    """
    given = dict(jax.tree.leaves_with_path(param_shardings, is_leaf=lambda a: a is None))
    unused = {path for path, sharding in given.items() if sharding is not None}
    leaves, structure = jax.tree.flatten_with_path(
        qparams, is_leaf=lambda a: is_qarray(a) or _is_empty(a)
    )
    results = []
    for path, leaf in leaves:
        name = repr(path_name(path)) if path else "qparams"
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in given), None)
        unused -= {prefix}
        if _is_empty(leaf):
            results.append(leaf)
        elif prefix is None:
            raise ValueError(
                f"param_shardings has no sharding for {name}. It must match the float parameters, "
                "or be a prefix of them."
            )
        else:
            results.append(_for_leaf(name, leaf, given[prefix]))
    if unused:
        raise ValueError(
            f"param_shardings has shardings for {sorted(map(path_name, unused))}, which qparams "
            "lacks. It must match the float parameters, or be a prefix of them."
        )
    return jax.tree.unflatten(structure, results)


def _is_empty(tree: Any) -> bool:
    return not jax.tree.leaves(tree)


def _for_leaf(name: str, leaf: Any, sharding: Any) -> Any:
    if not hasattr(leaf, "shape"):
        return sharding
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if not isinstance(spec, PartitionSpec):
        is_whole = isinstance(sharding, Sharding) and sharding.is_fully_replicated
        if is_qarray(leaf) and not (is_whole or sharding is None):
            raise TypeError(
                f"The sharding for {name} is {sharding!r}; use a NamedSharding, a PartitionSpec, "
                "a single-device sharding or None."
            )
        return jax.tree.map(lambda _: sharding, leaf)
    if len(spec.partitions) > len(leaf.shape):
        raise ValueError(
            f"The sharding for {name} is {spec}, which has more entries than the shape "
            f"{leaf.shape} has axes."
        )
    if not is_qarray(leaf):
        return sharding
    is_named = isinstance(sharding, NamedSharding)
    mesh_shape = sharding.mesh.shape if is_named else _implied_mesh_shape(leaf, spec)
    warn_if_replicated(name, leaf, spec, mesh_shape, stacklevel=3)
    return fitted_shardings(leaf, sharding) if is_named else fitted_specs(leaf, spec, mesh_shape)


def _implied_mesh_shape(q: QArray, spec: PartitionSpec) -> MeshShape:
    names = {name for entry in spec.partitions for name in mesh_axes(entry)}
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(q.codes).sharding.mesh
    return next((mesh.shape for mesh in meshes if names <= set(mesh.axis_names)), None)
