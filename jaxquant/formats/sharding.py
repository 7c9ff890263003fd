"""How the sharding of a float array maps onto the leaves of its `QArray`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import QArray, depth_of, grouped_axes, kept_axes, stack_ndim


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
    entries = [*(spec[axis] for axis in kept_axes(q)), first]
    scales = PartitionSpec(
        *(e if size > 1 else None for e, size in zip(entries, q.scales.shape, strict=True))
    )
    blocks = PartitionSpec(*entries[: stack_ndim(q)], None) if q.format.double_quant else None
    specs: dict[str, Any] = {
        "codes": PartitionSpec(*entries),
        "scales": scales,
        "offsets": scales if q.format.offset else None,
        "block_scales": blocks,
        "centre": blocks,
    }
    return dataclasses.replace(q, **specs)
