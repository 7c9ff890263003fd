"""How quantized arrays are sharded.

The sharding of a float array maps onto the leaves of its `QArray`, which cannot be cut through a
chunk of codes.
"""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from jaxquant.formats.basis import basis_leaves
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.mesh import known_sharding, mesh_axes, shard_count
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import (
    PermutedQArray,
    QArray,
    depth_of,
    group_length_of,
    grouped_axes,
    is_qarray,
    kept_axes,
    stack_ndim,
)
from jaxquant.formats.rotation import BLOCK
from jaxquant.formats.trees import path_name
from jaxquant.formats.trellis import RUN

# The size of each mesh axis. None stands for an unknown mesh, which is trusted to divide any axis
# that can be cut at all. If it does not, JAX or `validate` raises.
MeshShape = Mapping[str, int] | None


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

    Example:
      >>> mesh = jax.make_mesh((1,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
      >>> by_columns = jax.NamedSharding(mesh, jax.P(None, "model"))
      >>> q = jq.quantize(jnp.ones((64, 8)), "int4")
      >>> q = jax.device_put(q, jq.shardings(q, by_columns))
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


def _unit_of_codes(fmt: Format) -> int:
    """The codes can be cut along the depth only at multiples of so many weights."""
    return RUN if element_of(fmt).trellis else CHUNK


def unit_count(fmt: Format, depth: int) -> int:
    """The most equal parts into which the codes can be cut along the depth."""
    # Under `shard_map` each shard would count any padding as its own.
    units, left_over = divmod(depth, _unit_of_codes(fmt))
    return 1 if left_over else units


def _most_depth_shards(q: QArray) -> int:
    """The most equal parts into which the depth can be cut between both groups and chunks."""
    if isinstance(q, PermutedQArray):  # A run of its codes is no run of its weights.
        return 1
    group = q.format.group_size if q.scales.shape[-1] > 1 else 1
    block = BLOCK if q.format.rotate else 1
    unit = math.lcm(int(group) * (q.format.scale_block or 1), block, _unit_of_codes(q.format))
    return depth_of(q) // unit if depth_of(q) % unit == 0 else 1


def leaf_specs(q: QArray, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> QArray | None:
    """A `QArray` of `PartitionSpec`s, given one entry for each axis of `q`.

    Returns None if the shards would cut through a group or a chunk. Block scales are
    replicated, so a shard is a valid `QArray` only after `with_plain_scales`.
    """
    first, *inner = [spec[axis] for axis in grouped_axes(q)] or [None]
    counts = [shard_count(entry, mesh_shape) for entry in spec]
    if (
        any(size % count for size, count in zip(q.shape, counts, strict=True))
        or any(shard_count(entry, mesh_shape) > 1 for entry in inner)
        or _most_depth_shards(q) % shard_count(first, mesh_shape)
    ):
        return None
    return fitted_specs(q, PartitionSpec(*spec), mesh_shape)


def fitted_specs(q: QArray, spec: PartitionSpec, mesh_shape: MeshShape) -> QArray:
    """A `QArray` of `PartitionSpec`s, each as close to `spec` as its leaf allows."""
    entries = _fitted_entries(q, spec, mesh_shape)
    kept = [entries[axis] for axis in kept_axes(q)]
    depth = entries[grouped_axes(q)[0]] if q.ndim else None
    # With a short last group, equal shares of the scales are not those of equal shares of codes.
    parts, left_over = divmod(depth_of(q), group_length_of(q) * (q.format.scale_block or 1))
    groups = _dividing_part(depth, 1 if left_over else max(1, parts), mesh_shape)
    scales = [e if n > 1 else None for e, n in zip([*kept, groups], q.scales.shape, strict=True)]
    # Blocks of scales run across channels and groups, so every shard of a matrix holds them all.
    blocks = [*kept[: stack_ndim(q)], None]
    by_leaf = {
        "codes": [*kept, depth],
        "scales": scales,
        "offsets": scales,
        "block_scales": scales if q.format.scale_bits else blocks,
        "centre": blocks,
    }
    for name, leaf in basis_leaves(q).items():
        whole_blocks = depth_of(q) // BLOCK if q.format.rotate and depth_of(q) % BLOCK == 0 else 1
        pairs = zip(kept, leaf.shape, strict=False)
        by_leaf[name] = [
            *(entry if n > 1 else None for entry, n in pairs),
            _dividing_part(depth, whole_blocks, mesh_shape),
        ]
    specs: dict[str, Any] = {
        name: spec.update(partitions=partitions)
        for name, partitions in by_leaf.items()
        if getattr(q, name) is not None
    }
    return dataclasses.replace(q, **specs)


def fitted_shardings(q: QArray, sharding: NamedSharding) -> QArray:
    specs = fitted_specs(q, sharding.spec, sharding.mesh.shape)
    return jax.tree.map(lambda spec: sharding.update(spec=spec), specs)


def warn_if_replicated(
    name: str, q: QArray, spec: PartitionSpec, mesh_shape: MeshShape, stacklevel: int
) -> None:
    """Warns of each axis along which the codes cannot be sharded as `spec` asks."""
    fitted = _fitted_entries(q, spec, mesh_shape)
    for axis, (wanted, kept) in enumerate(zip(spec.partitions, fitted, strict=False)):
        dropped = mesh_axes(wanted)[len(mesh_axes(kept)) :]
        if not dropped or (mesh_shape is not None and shard_count(dropped, mesh_shape) == 1):
            continue
        if axis in grouped_axes(q)[1:]:
            reason = f"of the axes {q.axis} that groups run along, only the first can be sharded"
        elif axis in grouped_axes(q):
            unit = _unit_of_codes(q.format)
            reason = f"its shards would not be equal runs of a multiple of {unit} weights"
        else:
            reason = "its size does not divide among the devices"
        warnings.warn(
            f"The codes of {name} are replicated over the mesh axes {dropped}, and not sharded "
            f"along axis {axis} of {q.shape}: {reason}. To save that memory, shard another axis.",
            stacklevel=stacklevel + 1,
        )


def _fitted_entries(q: QArray, spec: PartitionSpec, mesh_shape: MeshShape) -> list[Any]:
    """For each axis of `q`, the part of its entry that the codes can follow."""
    parts = list(q.shape)
    for i, axis in enumerate(grouped_axes(q)):
        parts[axis] = math.gcd(parts[axis], unit_count(q.format, depth_of(q))) if i == 0 else 1
    pairs = itertools.zip_longest(spec.partitions, parts)
    return [_dividing_part(entry, count, mesh_shape) for entry, count in pairs]


def _dividing_part(entry: Any, parts: int, mesh_shape: MeshShape) -> Any:
    """The longest start of `entry` whose devices can share `parts` equally."""
    names = mesh_axes(entry)
    if not names:
        return entry
    if mesh_shape is None:
        return None if parts == 1 else entry
    while parts % shard_count(names, mesh_shape):
        names = names[:-1]
    return names or None


def keep_sharding(name: str, q: QArray, w: ArrayLike, stacklevel: int = 2) -> QArray:
    """Moves `q` to where `w` is. A warning that its codes are replicated calls it by `name`.

    `stacklevel` is as if the caller itself warned.
    """
    sharding = known_sharding(w)
    if sharding is None:
        return q
    warn_if_replicated(name, q, sharding.spec, sharding.mesh.shape, stacklevel + 1)
    if isinstance(q.codes, jax.core.Tracer):
        return q
    return jax.device_put(q, fitted_shardings(q, sharding))
