"""Runs a product shard by shard, so that a sharded weight is never gathered.

The depth is first reshaped to `[units, unit]`, where a unit is a chunk of codes or one float. The
activations and the weight then have the same `units` axis, which a sharding rule needs to cut them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import with_plain_scales
from jaxquant.formats.sharding import mesh_axes, shard_count
from jaxquant.kernels import dispatch
from jaxquant.kernels.dispatch import Request
from jaxquant.kernels.interface import Epilogue, Matrices, Product
from jaxquant.kernels.lowering import Site, at_lowering


def shardable(
    x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product, request: Request
) -> jax.Array:
    """`dispatch.run`, for operands that may be sharded along any axis."""
    # XLA partitions jnp's operations itself, and `jax.export` can then serialise them. The
    # interpreters' callbacks would not survive partitioning.
    is_one_shard = jax.sharding.get_abstract_mesh().are_all_axes_manual
    if request.backend == "jnp" or request.device.interpreted or is_one_shard:
        return dispatch.run(x, w, bias, product, request)
    if dispatch.candidates(request)[0].platform != "tpu":
        return _partitioned(x, w, bias, product, request)

    def on_tpus(site: Site, x: jax.Array, w: Matrices, bias: jax.Array | None) -> jax.Array:
        # libtpu has no `custom_partitioning` (jax-ml/jax#38196).
        chosen = dispatch.on_several_tpus(request) if site.is_partitioned else request
        return dispatch.run(x, w, bias, product, chosen)

    return at_lowering(on_tpus, product.result_type(x, w), x, w, bias)


def _partitioned(
    x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product, request: Request
) -> jax.Array:
    units = w.shape[-1]
    if isinstance(w, QArray):
        units = 1 if w.layout.padding else units // CHUNK

    def split(a: jax.Array) -> jax.Array:
        return a.reshape(*a.shape[:-1], units, -1)

    x, bias = _map_depth_side(split, x, bias, product)
    y = _partitionable(product, request, bias is not None)(x, _map_values(split, w), bias)
    return _merge(y) if product.transposed else y


def _merge(a: jax.Array) -> jax.Array:
    return lax.collapse(a, a.ndim - 2)


def _map_depth_side(fn: Any, x: jax.Array, bias: Any, product: Product) -> tuple[jax.Array, Any]:
    """Applies `fn` to whichever of the two ends in the depth."""
    return (x, jax.tree.map(fn, bias)) if product.transposed else (fn(x), bias)


def _map_values(fn: Any, w: Any) -> Any:
    return dataclasses.replace(w, codes=fn(w.codes)) if isinstance(w, QArray) else fn(w)


@functools.partial(jax.jit, static_argnums=(0, 1))  # `custom_partitioning` allows no constants.
def _on_one_shard(
    product: Product, request: Request, x: jax.Array, w: Matrices, bias: jax.Array | None
) -> jax.Array:
    units = jax.tree.leaves(w)[0].shape[-2]
    x, bias = _map_depth_side(_merge, x, bias, product)
    y = dispatch.run(x, _map_values(_merge, w), bias, product, request)
    return y.reshape(*y.shape[:-1], units, -1) if product.transposed else y


def _name_axes(product: Product, has_bias: bool, operands: Any) -> list[tuple[str, ...]]:
    """Names the axes of each leaf and of the result. `_` marks one that is never cut."""
    x, codes, *others = (tuple(leaf.shape) for leaf in operands[: -1 if has_bias else None])
    batch = tuple(f"batch{i}" for i in range(len(codes) - 3))
    sides = [("units", "unit_"), ("channels",)]
    inner, outer = sides[::-1] if product.transposed else sides
    rows = tuple(f"rows{i}" for i in range(len(x) - len(batch) - len(inner)))
    names = [(*batch, *rows, *inner), (*batch, "channels", "units", "words_")]
    for i, shape in enumerate(others):
        if len(shape) == len(batch) + 1:
            names.append((*batch, f"blocks{i}_"))
        else:  # A scale that all channels share has a 1 there.
            names.append((*batch, "channels" if shape[-2] == codes[-3] else "all_", "groups"))
    kept = batch[:-1] if product.summed else batch
    return [*names, *[outer] * has_bias, (*kept, *rows, *outer)]


def _summed_axes(names: list[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(name for name in names[0] if name not in names[-1] and not name.endswith("_"))


def _sharding_rule(product: Product, has_bias: bool, mesh: Mesh, operands: Any, _: Any) -> Any:
    names = _name_axes(product, has_bias, operands)
    text = f"{', '.join(map(' '.join, names[:-1]))} -> {' '.join(names[-1])}"
    return text, {"reduction_factors": _summed_axes(names)}


def _partition(product: Product, request: Request, mesh: Mesh, operands: Any, _: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    names = _name_axes(product, operands[2] is not None, leaves)
    # The weight stays as it is sharded, and the activations move to meet it.
    cuts: dict[str, Any] = {}
    for leaf, axes in ((leaves[1], names[1]), (leaves[0], names[0])):
        spec = getattr(leaf.sharding, "spec", ())
        for name, size, entry in zip(axes, leaf.shape, spec, strict=False):
            taken = {axis for other in cuts.values() for axis in mesh_axes(other)}
            is_free = entry is not None and name not in cuts and taken.isdisjoint(mesh_axes(entry))
            if is_free and not name.endswith("_") and size % shard_count(entry, mesh.shape) == 0:
                cuts[name] = entry
    whole = operands[1]
    if isinstance(whole, QArray) and "units" in cuts and whole.scales.shape[-1] > 1:
        shard_depth = CHUNK * whole.codes.shape[-2] // shard_count(cuts["units"], mesh.shape)
        if shard_depth % int(whole.format.group_size) == 0:
            cuts["groups"] = cuts["units"]
    *inputs, output = (NamedSharding(mesh, PartitionSpec(*map(cuts.get, axes))) for axes in names)
    summed = tuple(axis for name in _summed_axes(names) for axis in mesh_axes(cuts.get(name)))

    def per_shard(x: jax.Array, w: Matrices, bias: jax.Array | None) -> jax.Array:
        # This is traced during compilation, where a mesh from `set_mesh` must not annotate it.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            if isinstance(w, QArray) and cuts.keys() & {"channels", "units"}:
                w = _with_own_scales(w, whole.scales.shape[-2:], cuts)
            if not summed:
                return _on_one_shard(product, request, x, w, bias)
            plain = dataclasses.replace(product, epilogue=Epilogue())
            sums = lax.psum(_on_one_shard(plain, request, x, w, None), summed)
            return product.epilogue(sums, bias)

    return mesh, per_shard, output, jax.tree.unflatten(tree, inputs)


def _with_own_scales(q: QArray, whole: tuple[int, ...], cuts: dict[str, Any]) -> QArray:
    """Makes a shard stand alone, though it may cut a group or a second-level block."""
    channels, groups = (jnp.arange(size) for size in q.scales.shape[-2:])
    if len(channels) < whole[0]:
        channels += lax.axis_index(cuts["channels"]) * len(channels)
    if "groups" in cuts:
        groups += lax.axis_index(cuts["groups"]) * len(groups)
    elif "units" in cuts and whole[1] > 1:
        # Smaller groups, which repeat the scales, fit the shard.
        depth, size = CHUNK * q.codes.shape[-2], int(q.format.group_size)
        smaller = math.gcd(depth, size)
        groups = (lax.axis_index(cuts["units"]) * depth + jnp.arange(0, depth, smaller)) // size
        scales, offsets = jax.tree.map(lambda a: a[..., groups], (q.scales, q.offsets))
        fmt = dataclasses.replace(q.format, group_size=smaller)
        q = dataclasses.replace(q, scales=scales, offsets=offsets, format=fmt)
    positions = channels[:, None] * whole[1] + groups[None]
    return dataclasses.replace(with_plain_scales(_map_values(_merge, q), positions), codes=q.codes)


@functools.cache
def _partitionable(product: Product, request: Request, has_bias: bool) -> Any:
    # Closures, since `static_argnums` would keep the tracers of a call alive.
    call = custom_partitioning(lambda x, w, bias: _on_one_shard(product, request, x, w, bias))
    call.def_partition(
        functools.partial(_partition, product, request),
        sharding_rule=functools.partial(_sharding_rule, product, has_bias),
    )
    return call
