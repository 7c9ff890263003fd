"""Traces a model again, with each use of a weight replaced by one of two primitives.

The interpreter of `quantized` does this, so it follows weights through the same control flow. In
the result a weight is only the number of a matrix, which calibration supplies when it gets there.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Primitive
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree import static

from jaxquant.calibration.matrices import Matrices, WeightLeaf
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.mesh import shard_count, vary, varying_axes
from jaxquant.formats.rearrange import Selector
from jaxquant.formats.trees import Shape
from jaxquant.kernels.routing import rows_in_groups
from jaxquant.transform.axes import AxisMap, Factor
from jaxquant.transform.dot import Dot
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.tracing import Traced
from jaxquant.transform.weight import Multiplier, SliceLimits, Value, Weight, values_of

# Takes float32 `x[parts, paired, rows, depth]`, the matrix of each part or -1, and optionally
# `channels[sets, paired, outer]`, each set of which serves an equal run of the parts.
# Gives `[parts, paired, rows, outer]`.
multiply_p = Primitive("jaxquant_multiply_by_matrices")
# Takes the matrix of each part, and optionally `channels[sets, 1, outer]`. Gives the weights
# themselves, as float32 `[parts, outer, depth]`.
read_p = Primitive("jaxquant_read_matrices")


def _result_type(first: Any, *_: Any, shape: Shape) -> Any:
    sharding = NamedSharding(first.sharding.mesh, PartitionSpec(*[None] * len(shape)))
    return first.update(shape=shape, dtype=np.dtype(np.float32), weak_type=False, sharding=sharding)


multiply_p.def_abstract_eval(_result_type)
read_p.def_abstract_eval(_result_type)


def _bind(primitive: Primitive, operands: Sequence[Any], shape: Shape) -> jax.Array:
    given = [a for a in operands if a is not None]
    return primitive.bind(*vary(given, varying_axes(given)), shape=shape)


def intercepted(traced: Traced, matrices: Matrices) -> tuple[Jaxpr, list[int]]:
    """The new jaxpr, and which operands of `traced` it takes: all but the weights."""
    leaves = {place: leaf for leaf in matrices.leaves for place in leaf.places}
    places = [place for place in range(len(traced.arrays)) if place not in leaves]
    avals = traced.jaxpr.in_avals

    def run(arrays: list[Any]) -> list[jax.Array]:
        operands: dict[int, Value] = dict(zip(places, arrays, strict=True))
        for place, leaf in leaves.items():
            operands[place] = InterceptedWeight.of(leaf, matrices.ids_of(leaf), avals[place])
        results = evaluate(traced.jaxpr, [operands[place] for place in range(len(avals))])
        return [values_of(result, "being returned") for result in results]

    return jax.make_jaxpr(run)([dequantize(traced.arrays[place]) for place in places]), places


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """The parts of a leaf that are left after the model has sliced, indexed or sharded it."""

    ids: jax.Array  # Of its matrices, in the shape of their stack.
    # For each axis of a matrix, the indices that are kept, or None for all of them. They are
    # repeated as `[*stack, kept]`, so that slicing the leaves slices the stack.
    picks: tuple[jax.Array | None, ...]
    sizes: Shape = static()  # Of a whole matrix.

    @property
    def shape(self) -> Shape:
        pairs = zip(self.sizes, self.picks, strict=True)
        return (*self.ids.shape, *(n if kept is None else kept.shape[-1] for n, kept in pairs))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def picks_along(self, axis: int) -> jax.Array:
        if (kept := self.picks[axis]) is not None:
            return kept
        return jnp.zeros_like(self.ids)[..., None] + lax.broadcasted_iota(
            np.int32, (*self.ids.shape, self.sizes[axis]), self.ids.ndim
        )

    def with_picks(self, axis: int, kept: jax.Array) -> "Selection":
        picks = list(self.picks)
        picks[axis] = kept
        return dataclasses.replace(self, picks=tuple(picks))

    def is_whole(self, axes: Sequence[int]) -> bool:
        return all(self.picks[axis] is None for axis in axes)

    def flat_indices(self, axes: Sequence[int]) -> jax.Array:
        """Where each kept position lies if these axes of a whole matrix are flattened."""
        indices = jnp.zeros((), np.int32)
        for axis in axes:
            kept = self.picks_along(axis)[(0,) * self.ids.ndim]
            indices = indices[..., None] * self.sizes[axis] + lax.broadcast(kept, indices.shape)
        return indices


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class InterceptedWeight(Weight):
    source: Selection
    grouped: tuple[int, ...] = static()
    dtype: np.dtype = static()

    @classmethod
    def of(cls, leaf: WeightLeaf, ids: range, aval: Any) -> "InterceptedWeight":
        shape, sizes = leaf.values.shape, leaf.values.shape[len(leaf.stack) :]
        numbers: Any = np.array(ids, np.int32).reshape(leaf.stack)
        if aval.sharding.mesh.explicit_axes:  # The rules then give each result its sharding.
            with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
                numbers = jax.sharding.reshard(numbers, PartitionSpec())
        grouped = tuple(axis - len(shape) for axis in leaf.use.axis)
        source = Selection(numbers, (None,) * len(sizes), sizes)
        return cls(source, AxisMap.identity(shape), grouped, leaf.dtype)

    @property
    def channel_axes(self) -> list[int]:
        return [axis for axis in range(-len(self.source.sizes), 0) if axis not in self.grouped]

    @property
    def depth(self) -> int:
        return math.prod(self.source.sizes[axis] for axis in self.grouped)

    def slice_limits(self) -> SliceLimits:
        return SliceLimits(self.source.ids.ndim, self.grouped)

    def source_values(self, use: str) -> jax.Array:
        chosen, axes = self.source, [*self.channel_axes, *self.grouped]
        parts, outer = chosen.ids.size, math.prod(chosen.shape[axis] for axis in self.channel_axes)
        channels = None
        if not chosen.is_whole(self.channel_axes):
            channels = chosen.flat_indices(self.channel_axes).reshape(1, 1, outer)
        rows = _bind(read_p, [chosen.ids, channels], (parts, outer, self.depth))
        if not chosen.is_whole(self.grouped):
            rows = jnp.take(rows, chosen.flat_indices(self.grouped).ravel(), axis=-1, mode="clip")
        rows = rows.astype(self.dtype).reshape(*chosen.ids.shape, *(chosen.shape[a] for a in axes))
        return jnp.moveaxis(rows, range(-len(axes), 0), axes)

    def select_source(self, source_axis: int, selector: Selector) -> Selection:
        chosen = self.source
        if source_axis < -len(chosen.sizes):
            return jax.tree.map(lambda a: selector(a, source_axis + chosen.ndim), chosen)
        kept = selector(chosen.picks_along(source_axis), chosen.ids.ndim)
        return chosen.with_picks(source_axis, kept)

    def gathered(self, source_axis: int, gather: Selector) -> Selection:
        return self.select_source(source_axis, gather)

    def shard_source(
        self, spec: Sequence[Any], mesh_shape: Mapping[str, int], self_contained: bool
    ) -> tuple[Selection, Selection]:
        chosen, stack = self.source, spec[: self.source.ids.ndim]
        if not self_contained:  # It is a hint, and the matrices keep their own shardings.
            return chosen, jax.tree.map(lambda _: PartitionSpec(), chosen)
        axes = range(-len(chosen.sizes), 0)
        for axis in axes:
            if shard_count(spec[axis], mesh_shape) > 1:
                chosen = chosen.with_picks(axis, chosen.picks_along(axis))
        picks: Any = tuple(
            None if chosen.picks[axis] is None else PartitionSpec(*stack, spec[axis])
            for axis in axes
        )
        ids: Any = PartitionSpec(*stack)
        return chosen, Selection(ids, picks, chosen.sizes)

    def stacked(self, parts: Sequence[Value], axis: int) -> Self | None:
        """Experts that are leaves of their own become one stack, and so need one product."""
        alike = [a.with_source(a.source) if isinstance(a, Weight) else a for a in parts]
        ids, structure = jax.tree.flatten(alike[0])
        is_one_matrix = len(ids) == 1 and not self.source.ids.shape and self.shape[axis] == 1
        if (
            not is_one_matrix
            or len(parts) == 1
            or set(map(jax.tree.structure, alike)) != {structure}
        ):
            return None
        factors = list(self.axes.factors)
        factors[axis] = (Factor(-self.source.ndim - 1, 1, len(parts)),)
        source = dataclasses.replace(self.source, ids=jnp.stack(jax.tree.leaves(alike)))
        return self.with_source(source).with_axes(AxisMap(tuple(factors)))

    def multiplier(self, dot: Dot) -> Multiplier | None:
        grouped = {axis for axis in self.grouped if self.source.shape[axis] > 1}
        if dot.inner_axes != grouped or dot.batch_axes is None or 0 in dot.shape:
            return None
        stack = range(-self.source.ndim, -len(self.source.sizes))
        is_by_matrix = dot.batch_axes == {axis for axis in stack if self.source.shape[axis] > 1}
        return _multiply if dot.bounds is None or is_by_matrix else None


def _multiply(weight: InterceptedWeight, dot: Dot) -> jax.Array:
    chosen, axes = weight.source, weight.channel_axes
    stack = range(-chosen.ndim, -len(chosen.sizes))
    paired = [axis for axis in axes if axis in (dot.batch_axes or ())]
    outer = [axis for axis in axes if axis not in paired]
    pairs, width = (math.prod(chosen.shape[axis] for axis in own) for own in (paired, outer))
    channels = None
    if paired or not chosen.is_whole(axes):
        order = [axes.index(axis) for axis in (*paired, *outer)]
        channels = chosen.flat_indices(axes).transpose(order).reshape(1, pairs, width)

    def kernel(x: jax.Array, window: Any) -> jax.Array:
        ids = chosen.ids
        if dot.bounds is not None:
            is_inside = rows_in_groups(dot.bounds_of(stack), len(x))
            ids = jnp.where(is_inside, ids.reshape(-1, 1), -1).max(0)
        parts = jnp.asarray(x, jnp.float32).reshape(ids.size, pairs, -1, x.shape[-1])
        if not chosen.is_whole(weight.grouped):  # A shard has only some of the inputs.
            whole = jnp.zeros_like(parts, shape=(*parts.shape[:-1], weight.depth))
            parts = whole.at[..., chosen.flat_indices(weight.grouped).ravel()].add(parts)
        y = _bind(multiply_p, [parts, ids, channels], (*parts.shape[:-1], width))
        return y.reshape(*x.shape[:-1], width)

    return dot.compute(kernel, [*stack, *paired], weight.grouped, outer)
