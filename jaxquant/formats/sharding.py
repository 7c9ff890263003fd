"""How the sharding of a float array maps onto the leaves of its `QArray`."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant.formats.format import group_length
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import QArray, depth_of, grouped_axes, kept_axes, stack_ndim

# The size of each mesh axis. None stands for an unknown mesh, which is trusted to divide any axis
# that can be cut at all. If it does not, JAX or `validate` raises.
MeshShape = Mapping[str, int] | None


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """The names in one entry of a `PartitionSpec`."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def shard_count(entry: Any, mesh_shape: Mapping[str, int]) -> int:
    return math.prod(mesh_shape[name] for name in mesh_axes(entry))


def depth_units(q: QArray) -> int:
    """The most equal parts into which the depth can be cut between both groups and chunks."""
    group = q.format.group_size if q.scales.shape[-1] > 1 else 1
    unit = math.lcm(int(group), CHUNK)
    return depth_of(q) // unit if depth_of(q) % unit == 0 else 1


def leaf_specs(q: QArray, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> QArray | None:
    """A `QArray` of `PartitionSpec`s, given one entry for each axis of `q`.

    Returns None if the shards would cut through a group or a chunk. Second-level blocks are
    replicated, so a shard stands alone only after `with_plain_scales`.
    """
    first, *inner = [spec[axis] for axis in grouped_axes(q)] or [None]
    counts = [shard_count(entry, mesh_shape) for entry in spec]
    if (
        any(size % count for size, count in zip(q.shape, counts, strict=True))
        or any(shard_count(entry, mesh_shape) > 1 for entry in inner)
        or depth_units(q) % shard_count(first, mesh_shape)
    ):
        return None
    return fitted_specs(q, PartitionSpec(*spec), mesh_shape)


def fitted_specs(q: QArray, spec: PartitionSpec, mesh_shape: MeshShape) -> QArray:
    """A `QArray` of `PartitionSpec`s, each as close to `spec` as its leaf allows."""
    entries = _fitted_entries(q, spec, mesh_shape)
    kept = [entries[axis] for axis in kept_axes(q)]
    depth = entries[grouped_axes(q)[0]] if q.ndim else None
    # With a short last group, equal shares of the scales are not those of equal shares of codes.
    is_even = depth_of(q) % group_length(q.format, depth_of(q)) == 0
    groups = _dividing_part(depth, q.scales.shape[-1] if is_even else 1, mesh_shape)
    scales = [e if n > 1 else None for e, n in zip([*kept, groups], q.scales.shape, strict=True)]
    # Second-level blocks run across channels and groups, so every shard of a matrix holds them all.
    blocks = [*kept[: stack_ndim(q)], None]
    by_leaf = {
        "codes": [*kept, depth],
        "scales": scales,
        "offsets": scales,
        "block_scales": blocks,
        "centre": blocks,
    }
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
            reason = f"its shards would not be equal runs of a multiple of {CHUNK} weights"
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
        # Under `shard_map` each shard would count the padding as its own.
        can_cut = i == 0 and not q.layout.padding
        parts[axis] = math.gcd(parts[axis], depth_of(q) // CHUNK) if can_cut else 1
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
