"""Runs a product shard by shard, so that a sharded weight is never gathered.

The depth is first reshaped to `[units, unit]`, where a unit holds whole groups and chunks. Every
operand then has the same `units` axis, which is all that a sharding rule needs to cut it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import with_plain_scales
from jaxquant.formats.sharding import depth_units, mesh_axes, shard_count
from jaxquant.kernels import dispatch
from jaxquant.kernels.interface import Product


def partitioned(x: jax.Array, q: QArray, product: Product, backend: str) -> jax.Array:
    """`dispatch.run`, for operands that may be sharded along any axis."""
    units = depth_units(q)

    def split(a: jax.Array) -> jax.Array:
        return a.reshape(*a.shape[:-1], units if a.shape[-1] > 1 else 1, -1)

    x = x if product.transposed else split(x)
    y = _partitionable(product, backend)(x, _map_matrix_leaves(split, q))
    return _merge(y) if product.transposed else y


def _merge(a: jax.Array) -> jax.Array:
    return lax.collapse(a, a.ndim - 2)


def _map_matrix_leaves(fn: Any, q: QArray) -> QArray:
    codes, scales, offsets = jax.tree.map(fn, (q.codes, q.scales, q.offsets))
    return dataclasses.replace(q, codes=codes, scales=scales, offsets=offsets)


@functools.partial(jax.jit, static_argnums=(0, 1))  # `custom_partitioning` allows no constants.
def _on_one_shard(product: Product, backend: str, x: jax.Array, q: QArray) -> jax.Array:
    units = q.codes.shape[-2]
    x = x if product.transposed else _merge(x)
    y = dispatch.run(x, _map_matrix_leaves(_merge, q), product, backend)
    return y.reshape(*y.shape[:-1], units, -1) if product.transposed else y


def _name_axes(product: Product, shapes: list[tuple[int, ...]]) -> list[tuple[str, ...]]:
    """Names the axes of x, of each leaf of q and of the result. `_` marks one that is never cut."""
    x, codes, *others = shapes
    batch = tuple(f"batch{i}" for i in range(len(codes) - 3))
    sides = [("units", "unit_"), ("channels",)]
    inner, outer = sides[::-1] if product.transposed else sides
    rows = tuple(f"rows{i}" for i in range(len(x) - len(batch) - len(inner)))
    names = [(*batch, *rows, *inner)]
    for i, shape in enumerate([codes, *others]):
        shared = ["channels", "units"] if len(shape) == len(codes) else []
        # A scale that all channels or all units share has a 1 there.
        matrix = tuple(
            name if shape[j] == codes[j] else f"{name}{i}_"
            for j, name in enumerate(shared, len(batch))
        )
        names.append((*batch, *matrix, f"last{i}_"))
    return [*names, (*batch, *rows, *outer)]


def _sharding_rule(product: Product, mesh: Mesh, operands: Any, results: Any) -> Any:
    *inputs, output = _name_axes(product, [tuple(operand.shape) for operand in operands])
    text = f"{', '.join(map(' '.join, inputs))} -> {' '.join(output)}"
    return text, {"reduction_factors": ("channels" if product.transposed else "units",)}


def _partition(product: Product, backend: str, mesh: Mesh, operands: Any, result: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    names = _name_axes(product, [leaf.shape for leaf in leaves])
    # The weight stays as it is sharded, and the activations move to meet it.
    cuts: dict[str, Any] = {}
    for leaf, axes in ((leaves[1], names[1]), (leaves[0], names[0])):
        spec = getattr(leaf.sharding, "spec", ())
        for name, size, entry in zip(axes, leaf.shape, spec, strict=False):
            taken = {axis for other in cuts.values() for axis in mesh_axes(other)}
            is_free = entry is not None and name not in cuts and taken.isdisjoint(mesh_axes(entry))
            if is_free and not name.endswith("_") and size % shard_count(entry, mesh.shape) == 0:
                cuts[name] = entry
    *inputs, output = (NamedSharding(mesh, PartitionSpec(*map(cuts.get, axes))) for axes in names)

    def per_shard(x: jax.Array, q: QArray) -> jax.Array:
        # This is traced during compilation, where a mesh from `set_mesh` must not annotate it.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            if q.format.double_quant and ("channels" in cuts or "units" in cuts):
                q = _decode_shard_scales(q, operands[1].scales.shape[-3:], cuts)
            y = _on_one_shard(product, backend, x, q)
            summed = cuts.get("channels" if product.transposed else "units")
            return lax.psum(y, summed) if summed else y

    return mesh, per_shard, output, jax.tree.unflatten(tree, inputs)


def _decode_shard_scales(q: QArray, whole: tuple[int, ...], cuts: dict[str, Any]) -> QArray:
    """A shard may cut a second-level block, so decode its scales by their place in the whole."""
    indices = [jnp.arange(size) for size in q.scales.shape[-3:]]
    for i, name in enumerate(("channels", "units")):
        if len(indices[i]) < whole[i]:
            indices[i] += lax.axis_index(cuts[name]) * len(indices[i])
    positions = jnp.ravel_multi_index(jnp.ix_(*indices), whole, mode="clip")
    plain = with_plain_scales(_map_matrix_leaves(_merge, q), _merge(positions))
    offsets = plain.offsets if plain.offsets is None else plain.offsets.reshape(q.scales.shape)
    scales = plain.scales.reshape(q.scales.shape)
    return dataclasses.replace(plain, codes=q.codes, scales=scales, offsets=offsets)


@functools.cache
def _partitionable(product: Product, backend: str) -> Any:
    # Closures, since `static_argnums` would keep the tracers of a call alive.
    call = custom_partitioning(lambda x, q: _on_one_shard(product, backend, x, q))
    call.def_partition(
        functools.partial(_partition, product, backend),
        sharding_rule=functools.partial(_sharding_rule, product),
    )
    return call
