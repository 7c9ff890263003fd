"""`Observed`: a `Weight` that reports the inputs of its products.

They leave the program through a callback, which works from inside any loop, branch or shard.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant.formats.explicit import explicit_mesh, with_result_sharding
from jaxquant.formats.rearrange import Selector
from jaxquant.formats.sharding import shard_count
from jaxquant.transform.axes import arrange_inputs
from jaxquant.transform.moments import Sums
from jaxquant.transform.weight import (
    Weight,
    select_unless_broadcast,
    specs_unless_broadcast,
    static,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tagged:
    values: Any
    ids: Any  # Traced, so that layers of one shape share a program.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Observed(Weight):
    """A float weight that reports the inputs of the products that contract its grouped axes."""

    source: Tagged
    sums: Sums = static()
    grouped: tuple[int, ...] = static()

    def source_values(self) -> jax.Array:
        return self.source.values

    def can_select(self, source_axis: int) -> bool:
        return source_axis not in self.grouped

    def select_source(self, source_axis: int, selector: Selector) -> Tagged:
        return select_unless_broadcast(self.source, source_axis + self.source.ndim, selector)

    def is_stacked(self) -> bool:
        return len(self.source.ids) == self.source.shape[0] and self.can_select(-self.source.ndim)

    def source_specs(self, spec: Sequence[Any], mesh_shape: Mapping[str, int]) -> Tagged | None:
        if any(shard_count(spec[axis], mesh_shape) > 1 for axis in self.grouped):
            return None  # A shard would not see how its inputs go with those of the others.
        return specs_unless_broadcast(self.source, spec)

    def note_product(self, dimensions: Any, inputs: Callable[[], jax.Array]) -> None:
        (_, contracted), (_, batch) = dimensions
        shape, shared = self.source.shape, self.axes.source_axes(batch)
        if self.axes.source_axes(contracted) != {a for a in self.grouped if shape[a] > 1}:
            return
        if shared is None:  # Only a part of an axis is paired, so pool the inputs of all its parts.
            dimensions, shared = (dimensions[0], ((), ())), frozenset()
        front = sorted(shared)

        def measure(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
            x, _ = arrange_inputs(x, dimensions, self.axes, front, self.grouped)
            count = math.prod(shape[a] for a in front)
            ids = jnp.broadcast_to(ids, [shape[a] if a in front else ids.shape[a] for a in axes])
            ids = jnp.moveaxis(ids, front, range(len(front))).reshape(count, -1)
            return self._moments(x.reshape(count, -1, x.shape[-1]).astype(jnp.float32), ids)

        axes, operands = range(-len(shape), 0), (inputs(), self.source.ids)
        if not operands[0].size:
            return
        if explicit_mesh(operands):
            measure = functools.partial(with_result_sharding, measure, PartitionSpec())
        jax.debug.callback(self.sums.add, *measure(*operands))

    def _moments(self, x: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
        """What `Sums.add` takes, for `x[n, rows, depth]`."""
        counts = jnp.full(len(x), x.shape[1])
        if not self.sums.full:
            return ids, jnp.square(x).sum(1), counts
        gram = functools.partial(jnp.einsum, "brk,brl->bkl", precision=lax.Precision.HIGHEST)
        if len(x) <= self.sums.deepest_stack or ids.shape[1] > 1:
            return ids, gram(x, x), counts
        # Routed experts pair each token with a matrix. A moment for each token would be vast.
        distinct, uses = jnp.unique(ids, size=self.sums.deepest_stack, return_counts=True)
        rows = x.reshape(1, -1, x.shape[-1])

        def of_matrix(matrix: jax.Array) -> jax.Array:
            return gram(jnp.where(ids[..., None] == matrix, x, 0).reshape(rows.shape), rows)[0]

        sums = lax.map(of_matrix, jnp.where(uses > 0, distinct, -1))
        return distinct[:, None], sums, uses * x.shape[1]
