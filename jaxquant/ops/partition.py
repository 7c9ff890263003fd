"""Runs a product shard by shard. A sharded weight is gathered only if that moves fewer bytes.

The depth is first reshaped to `[units, unit]`, where a unit is a chunk of codes or one float. The
activations and the weight then have the same `units` axis, which a sharding rule needs to cut them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jaxquant.formats.mesh import mesh_axes, shard_count
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import with_plain_scales, with_unpacked_scales
from jaxquant.formats.sharding import unit_count
from jaxquant.formats.trees import nbytes_of
from jaxquant.kernels.interface import Multiply, Operands, Product

# A name for each axis of an array. One that ends in `_` is never cut.
Names = tuple[str, ...]
# The mesh axes over which each named axis is cut.
Cuts = dict[str, tuple[str, ...]]


def partitioned(multiply: Multiply, operands: Operands, product: Product) -> jax.Array:
    """`multiply(operands, product)`, for operands that may be sharded along any axis."""
    if product.window:
        rows = operands._replace(x=product.rows(operands.x))
        return product.finish(partitioned(multiply, rows, product.of_rows()))
    w = operands.w
    units = w.shape[-1]
    if isinstance(w, QArray):
        # A shard may cut a block of packed scales. XLA decodes them where they lie.
        operands = operands._replace(w=with_unpacked_scales(w))
        units = 1 if w.layout.padding else units // CHUNK

    def split(a: jax.Array) -> jax.Array:
        return a.reshape(*a.shape[:-1], units, -1)

    operands = _map_depth(split, operands, product)
    y = _partitionable(multiply, product, jax.tree.structure(operands))(operands)
    return _merge(y) if product.transposed else y


def _merge(a: jax.Array) -> jax.Array:
    return lax.collapse(a, a.ndim - 2)


def _map_depth(fn: Callable[[jax.Array], jax.Array], operands: Operands, product: Product) -> Any:
    """Applies `fn` to each array whose last axes run along the depth."""
    operands = operands._replace(w=_map_values(fn, operands.w))
    if product.transposed:
        return operands._replace(bias=jax.tree.map(fn, operands.bias))
    return operands._replace(x=fn(operands.x))


def _map_values(fn: Callable[[jax.Array], jax.Array], w: Any) -> Any:
    return dataclasses.replace(w, codes=fn(w.codes)) if isinstance(w, QArray) else fn(w)


@functools.partial(jax.jit, static_argnums=(0, 1))  # `custom_partitioning` allows no constants.
def _on_one_shard(multiply: Multiply, product: Product, operands: Operands) -> jax.Array:
    units = jax.tree.leaves(operands.w)[0].shape[-2]
    y = multiply(_map_depth(_merge, operands, product), product)
    return y.reshape(*y.shape[:-1], units, -1) if product.transposed else y


def _name_axes(product: Product, operands: Operands) -> list[Names]:
    """Names the axes of each leaf, and last those of the result."""
    x, w, bias, index, bounds = operands
    codes, *others = (tuple(leaf.shape) for leaf in jax.tree.leaves(w))

    def numbered(name: str, count: int) -> Names:
        return tuple(f"{name}{i}" for i in range(count))

    stack = numbered("stack", 0 if index is None else index.shape[-1])
    batch = numbered("batch", len(codes) - 3 - len(stack))
    lookups = () if index is None or product.ragged else numbered("lookups", len(index.shape) - 1)
    depth: Names = ("units", "unit_")
    inner, outer = (("channels",), depth) if product.transposed else (depth, ("channels",))
    rows = numbered("rows", len(x.shape) - len(lookups) - len(batch) - len(inner))

    names = [(*lookups, *batch, *rows, *inner), (*stack, *batch, "channels", "units", "words_")]
    for i, shape in enumerate(others):
        if len(shape) == len(codes) - 2:
            names.append((*stack, *batch, f"blocks{i}_"))
        else:  # A scale that all channels share has a 1 there.
            channels = "channels" if shape[-2] == codes[-3] else "all_"
            names.append((*stack, *batch, channels, "groups"))
    if bias is not None:
        names.append(outer)
    if bounds is not None:
        names += [("parts_", "axes_"), ("parts_", "ends_")]
    elif index is not None:
        names.append((*lookups, "axes_"))
    kept = batch[:-1] if product.summed else batch
    return [*names, (*lookups, *kept, *rows, *outer)]


def _summed_axes(names: list[Names]) -> Names:
    """A shard gives zeros for an index that it does not hold, so a stack's axes are summed too."""
    candidates = dict.fromkeys((*names[0], *names[1]))
    return tuple(name for name in candidates if name not in names[-1] and not name.endswith("_"))


def _sharding_rule(product: Product, tree: PyTreeDef, mesh: Mesh, leaves: Any, _: Any) -> Any:
    names = _name_axes(product, tree.unflatten(leaves))
    text = f"{', '.join(map(' '.join, names[:-1]))} -> {' '.join(names[-1])}"
    return text, {"reduction_factors": _summed_axes(names)}


def _choose_cuts(mesh: Mesh, operands: Operands, result: Any, names: list[Names]) -> Cuts:
    """If the weight and the rows of `x` are sharded over one mesh axis, the smaller is gathered."""
    x, w = operands.x, operands.w
    codes = jax.tree.leaves(w)[0]
    cuts: Cuts = {}

    def follow(leaf: Any, axes: Names, prefixes: tuple[str, ...] = ("",)) -> None:
        spec = getattr(leaf.sharding, "spec", ())
        for name, size, entry in zip(axes, leaf.shape, spec, strict=False):
            taken = {axis for other in cuts.values() for axis in other}
            free = tuple(axis for axis in mesh_axes(entry) if axis not in taken)
            is_open = name.startswith(prefixes) and not name.endswith("_") and name not in cuts
            if name == "units" and isinstance(w, QArray):  # A trellis's run cannot be cut.
                size = unit_count(w.format, CHUNK * size)
            if free and is_open and size % shard_count(free, mesh.shape) == 0:
                cuts[name] = free

    if nbytes_of(w) < nbytes_of((x, result)):
        follow(x, names[0], prefixes=("rows", "lookups"))
    follow(codes, names[1])
    follow(x, names[0])
    if isinstance(w, QArray) and "units" in cuts and w.scales.shape[-1] > 1:
        shard_depth = CHUNK * codes.shape[-2] // shard_count(cuts["units"], mesh.shape)
        if shard_depth % int(w.format.group_size) == 0:
            cuts["groups"] = cuts["units"]
    return cuts


def _partition(multiply: Multiply, product: Product, mesh: Mesh, args: Any, result: Any) -> Any:
    (whole,) = args
    names = _name_axes(product, whole)
    cuts = _choose_cuts(mesh, whole, result, names)
    *inputs, output = (NamedSharding(mesh, PartitionSpec(*map(cuts.get, axes))) for axes in names)
    summed = tuple(axis for name in _summed_axes(names) for axis in cuts.get(name, ()))

    def per_shard(operands: Operands) -> jax.Array:
        # This is traced during compilation, where a mesh from `set_mesh` must not annotate it.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            operands = _with_local_routing(operands, cuts)
            if isinstance(operands.w, QArray) and cuts.keys() & {"channels", "units"}:
                own = _with_local_scales(operands.w, whole.w.scales.shape[-2:], cuts)
                operands = operands._replace(w=own)
            if not summed:
                return _on_one_shard(multiply, product, operands)
            wide = product.without_epilogue()
            sums = _on_one_shard(multiply, wide, operands._replace(bias=None))
            return product.epilogue(lax.psum(sums, summed), operands.bias)

    return mesh, per_shard, output, jax.tree.unflatten(jax.tree.structure(args), inputs)


def _with_local_routing(operands: Operands, cuts: Cuts) -> Operands:
    """Counts the index from a shard's first matrix, and the bounds from its first row."""
    x, w, _, index, bounds = operands
    if index is None:
        return operands

    def first(name: str, length: int) -> jax.Array:
        return lax.axis_index(cuts[name]) * length if name in cuts else jnp.int32(0)

    lengths = jax.tree.leaves(w)[0].shape
    firsts = jnp.stack([first(f"stack{i}", lengths[i]) for i in range(index.shape[-1])])
    index = index - lax.broadcast_to_rank(firsts, index.ndim)
    if bounds is not None:
        bounds = jnp.maximum(bounds, 0) - first("rows0", len(x))
    return operands._replace(index=index, bounds=bounds)


def _with_local_scales(q: QArray, whole: tuple[int, ...], cuts: Cuts) -> QArray:
    """Gives a shard scales of its own, even where it cuts a group or a block of scales."""
    channels, groups = (jnp.arange(size) for size in q.scales.shape[-2:])
    if len(channels) < whole[0]:
        channels += lax.axis_index(cuts["channels"]) * len(channels)
    if "groups" in cuts:
        groups += lax.axis_index(cuts["groups"]) * len(groups)
    elif "units" in cuts and whole[1] > 1:
        # The shard cuts groups, so use smaller ones that repeat their scales.
        depth, size = CHUNK * q.codes.shape[-2], int(q.format.group_size)
        smaller = math.gcd(depth, size)
        groups = (lax.axis_index(cuts["units"]) * depth + jnp.arange(0, depth, smaller)) // size
        scales, offsets = jax.tree.map(lambda a: a[..., groups], (q.scales, q.offsets))
        fmt = dataclasses.replace(q.format, group_size=smaller)
        q = dataclasses.replace(q, scales=scales, offsets=offsets, format=fmt)
    positions = channels[:, None] * whole[1] + groups[None]
    return dataclasses.replace(with_plain_scales(_map_values(_merge, q), positions), codes=q.codes)


@functools.cache
def _partitionable(multiply: Multiply, product: Product, tree: PyTreeDef) -> Any:
    # Closures, since `static_argnums` would keep the tracers of a call alive.
    call = custom_partitioning(lambda operands: _on_one_shard(multiply, product, operands))
    call.def_partition(
        functools.partial(_partition, multiply, product),
        sharding_rule=functools.partial(_sharding_rule, product, tree),
    )
    return call
