"""The product behind every operation: one JAX primitive, with all of its rules.

Its operands are the leaves of an `Operands`, and a `Spec` says what to compute. The weight's leaves
are the caller's own, and are reshaped to matrices only in lowering. A backward pass therefore keeps
the very arrays that the caller holds, and `scan` has nothing to copy.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla
from jax.tree_util import PyTreeDef

from jaxquant.formats.basis import has_basis, stored_values
from jaxquant.formats.mesh import vary, varying_axes
from jaxquant.formats.qarray import QArray, RotatedQArray
from jaxquant.formats.rearrange import as_matrices
from jaxquant.formats.trees import Shape, types_of
from jaxquant.kernels import dispatch
from jaxquant.kernels.interface import Epilogue, Matrices, Operands
from jaxquant.kernels.routing import run_on_stored
from jaxquant.kernels.scale_gradient import float_leaves, scale_gradient
from jaxquant.ops.partition import partitioned
from jaxquant.ops.spec import Spec

product_p = Primitive("jaxquant_product")


@functools.partial(jax.jit, static_argnums=1)
def product(operands: Operands, spec: Spec) -> jax.Array:
    """Multiplies as `Operands` describes, with the axes `spec.batch` of the weight leading."""
    # A cotangent must vary under `shard_map` as its primal does. A packed weight is left as it is,
    # since it would become a new array for a backward pass to keep. Its tangent is cast instead.
    axes = varying_axes(operands)
    x, w, bias, index, bounds = operands
    w = w if isinstance(w, QArray) else vary(w, axes)
    operands = Operands(vary(x, axes), w, vary(bias, axes), index, bounds)

    types = kernel_types(operands, spec)
    shape = spec.result_shape(types.x, types.w)
    if not x.size or not w.size or not math.prod(shape):
        return spec.epilogue(spec.zeros(operands.x, types.w), operands.bias)
    dispatch.check(types, spec, spec.request)
    is_one_shard = jax.sharding.get_abstract_mesh().are_all_axes_manual
    body = _trace_body(operands, types, spec, is_one_shard)
    return _bind(operands, spec, shape, body, is_one_shard)


def _bind(operands: Operands, spec: Spec, shape: Shape, body: Any, is_one_shard: bool) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    return product_p.bind(
        *leaves, spec=spec, tree=tree, shape=shape, body=body, is_one_shard=is_one_shard
    )


def _with_matrices(operands: Operands, spec: Spec) -> Operands:
    if not isinstance(operands.w, QArray):
        return operands
    return operands._replace(w=as_matrices(operands.w, spec.batch))


def kernel_types(operands: Operands, spec: Spec) -> Operands:
    """The types of the operands as a back end gets them. They may be types themselves."""
    return jax.eval_shape(functools.partial(_with_matrices, spec=spec), types_of(operands))


def operands_of(eqn: JaxprEqn) -> Operands:
    """The types of a traced product's operands."""
    return eqn.params["tree"].unflatten(var.aval for var in eqn.invars)


def as_xla_operations(eqn: JaxprEqn) -> Any:
    """The jaxpr of a traced product if its weight is a float array that XLA multiplies."""
    spec, tree = eqn.params["spec"], eqn.params["tree"]
    if isinstance(operands_of(eqn).w, QArray) or spec.request.backend not in ("auto", "jnp"):
        return None
    request = dataclasses.replace(spec.request, backend="jnp")
    run = jax.make_jaxpr(lambda *leaves: _on_one_device(tree.unflatten(leaves), spec, request))
    return run(*(var.aval for var in eqn.invars))


@product_p.def_effectful_abstract_eval
def _result_type(x: Any, *_: Any, spec: Spec, shape: Shape, body: Any, **__: Any) -> Any:
    sharding = x.sharding.update(spec=jax.P(*[None] * len(shape)))
    result = x.update(shape=shape, dtype=spec.result_dtype(x), weak_type=False, sharding=sharding)
    return result, set() if body is None else body.effects


# Differentiation


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, spec: Spec, tree: PyTreeDef, **params: Any
) -> tuple[jax.Array, jax.Array | ad.Zero]:
    """The sums are linear in `x`, and apart from that, in the float leaves of the weight together.

    Tangents use float compute, so the rounding of `x` under int8 compute is straight-through.
    """
    operands: Operands = tree.unflatten(primals)
    tangent: Operands = tree.unflatten(tangents)
    unbiased = operands._replace(bias=None)
    dtype = spec.result_dtype(operands.x)
    wide = spec.without_epilogue()
    linear = dataclasses.replace(wide, compute=None, gradient_dtype=spec.gradient_dtype or dtype)

    terms = []
    if _is_perturbed(tangent.x):
        terms.append(product(unbiased._replace(x=tangent.x), linear))
    if _is_perturbed(stored_values(tangent.w) if has_basis(tangent.w) else tangent.w):
        dw = vary(_tangent_weight(operands.w, tangent.w), varying_axes(operands.x))
        terms.append(product(unbiased._replace(w=dw), linear))
    if _is_perturbed(tangent.bias):
        dbias = jnp.asarray(tangent.bias, jnp.float32)
        terms.append(jnp.broadcast_to(dbias, params["shape"]))

    if terms and spec.epilogue.activation:  # Its derivative needs its input.
        sums = product(operands, wide)
        return jax.jvp(spec.epilogue, (sums,), (functools.reduce(jnp.add, terms),))
    y = product_p.bind(*primals, spec=spec, tree=tree, **params)
    if not terms:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, functools.reduce(jnp.add, terms).astype(dtype)


def _is_perturbed(tangent: Any) -> bool:
    leaves = jax.tree.leaves(tangent, is_leaf=lambda a: isinstance(a, ad.Zero))
    return any(not isinstance(a, ad.Zero) and a.dtype != jax.dtypes.float0 for a in leaves)


def _tangent_weight(w: Matrices, tangent: Matrices) -> Matrices:
    """The weight's codes, with the tangents in place of its float leaves."""

    def choose(leaf: jax.Array, leaf_tangent: Any) -> jax.Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return ad.instantiate_zeros(leaf_tangent) if is_float else leaf

    dw = jax.tree.map(choose, w, tangent)
    if isinstance(w, RotatedQArray):  # Its input scales are constants, as its codes are.
        return dataclasses.replace(dw, input_scales=w.input_scales)
    return dw


def _transpose(g: Any, *leaves: Any, spec: Spec, tree: PyTreeDef, **_: Any) -> list[Any]:
    """The backward pass. Its only residual is the packed weight, and it runs on the kernels."""
    if spec.epilogue.activation or tree.unflatten(leaves).bias is not None:
        raise ValueError("A product with a bias or an activation is not linear; use `jax.vjp`.")
    cotangents: list[Any] = [None] * len(leaves)
    if isinstance(g, ad.Zero):
        return cotangents
    g = g.astype(spec.gradient_dtype or g.dtype)
    is_linear = [ad.is_undefined_primal(leaf) for leaf in leaves]
    # A cotangent does not depend on the value of its own operand, so zeros stand in for that.
    operands: Operands = tree.unflatten(
        jnp.zeros_like(g, leaf.aval.dtype, leaf.aval.shape) if linear else leaf
        for leaf, linear in zip(leaves, is_linear, strict=True)
    )
    spec = dataclasses.replace(spec, compute=None, epilogue=Epilogue(), gradient_dtype=None)
    if is_linear[0]:
        cotangents[0] = _x_cotangent(g, operands, spec)
        return cotangents
    dw = iter(jax.tree.leaves(_weight_cotangent(g, operands, spec)))
    for i, leaf in enumerate(jax.tree.leaves(operands.w), start=1):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            cotangent = next(dw)
            cotangents[i] = cotangent if is_linear[i] else None
    return cotangents


def _x_cotangent(g: jax.Array, operands: Operands, spec: Spec) -> jax.Array:
    x, w = operands.x, operands.w
    flipped = dataclasses.replace(spec, transposed=not spec.transposed, epilogue=Epilogue(x.dtype))
    if not spec.summed:
        return _backward_product(operands._replace(x=g), flipped)
    # With the summed axis folded into the channels this is a plain product, and `g` not repeated.
    assert not isinstance(w, QArray)
    axis = w.ndim - 3
    folded = dataclasses.replace(flipped, summed=False, batch=spec.batch[:-1])
    dx = _backward_product(Operands(g, lax.collapse(w, axis, -1)), folded)
    return jnp.moveaxis(dx.reshape(*g.shape[:-1], *w.shape[axis:-1]), -2, axis)


def _weight_cotangent(g: jax.Array, operands: Operands, spec: Spec) -> Matrices:
    """For a `QArray`, the cotangents of its float leaves alone."""
    x, w = operands.x, operands.w
    if isinstance(w, QArray):
        operands = vary(operands, varying_axes(g))

        def flattened(floats: QArray) -> QArray:
            whole = jax.tree.map(lambda leaf, f: leaf if f is None else f, operands.w, floats)
            return float_leaves(as_matrices(whole, spec.batch))

        _, pull_back = jax.vjp(flattened, float_leaves(operands.w))
        return pull_back(scale_gradient(_with_matrices(operands, spec), g, spec))[0]
    by_channel, by_depth = (x, g) if spec.transposed else (g, x)
    batch = spec.batch[:-1] if spec.summed else spec.batch
    left = lax.collapse(by_channel, len(spec.batch), -1).mT
    right = lax.collapse(by_depth, len(batch), -1)
    over_rows = Spec(transposed=True, epilogue=Epilogue(w.dtype), request=spec.request, batch=batch)
    return _backward_product(Operands(left, right), over_rows)


def _backward_product(operands: Operands, spec: Spec) -> jax.Array:
    """A product with the cotangent, whose dtype may differ from the other operand's."""
    if not isinstance(operands.w, QArray) and operands.x.dtype != operands.w.dtype:
        # No kernel of ours takes that, and narrowing an operand could overflow.
        spec = dataclasses.replace(spec, request=dataclasses.replace(spec.request, backend="jnp"))
    return product(operands, spec)


# Batching


def _batch(
    axis_data: Any,
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    spec: Spec,
    tree: PyTreeDef,
    **params: Any,
) -> tuple[jax.Array, int | None]:
    """A mapped `x` is more rows, a mapped weight a batch axis, and a mapped index more lookups."""
    if all(axis is None for axis in axes):
        return product_p.bind(*leaves, spec=spec, tree=tree, **params), None
    size = axis_data.size
    mapped = {
        i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def with_leaves(replacements: dict[int, jax.Array]) -> Operands:
        return tree.unflatten(replacements.get(i, leaf) for i, leaf in enumerate(leaves))

    operands, is_mapped = with_leaves(mapped), tree.unflatten(axis is not None for axis in axes)
    if list(mapped) == [0]:
        rows = len(kernel_types(operands, spec).batch_shape) + spec.ragged
        y = product(operands._replace(x=jnp.moveaxis(operands.x, 0, rows)), spec)
        return y, rows - spec.summed
    if spec.ragged:  # Each example has its own groups of rows.
        return lax.map(lambda parts: product(with_leaves(parts), spec), mapped), 0
    if is_mapped.bias:  # A kernel takes only one bias.

        def unfused(parts: dict[int, jax.Array]) -> jax.Array:
            one, wide = with_leaves(parts), spec.without_epilogue()
            return spec.epilogue(product(one._replace(bias=None), wide), one.bias)

        return jax.vmap(unfused)(mapped), 0

    def repeated(a: jax.Array, has_axis: bool) -> jax.Array:
        return a if has_axis else lax.broadcast(a, (size,))

    x, w, bias, index, _ = operands
    x, index = jax.tree.map(repeated, (x, index), (is_mapped.x, is_mapped.index))
    if any(jax.tree.leaves(is_mapped.w)):
        w = jax.tree.map(repeated, w, is_mapped.w)
        spec = dataclasses.replace(spec, batch=(0, *(axis + 1 for axis in spec.batch)))
        if index is not None:
            own = lax.broadcasted_iota(np.int32, (*index.shape[:-1], 1), 0)
            index = jnp.concatenate([own, index], axis=-1)
    return product(Operands(x, w, bias, index), spec), 0


# Partitioning and lowering


def _trace_body(operands: Operands, types: Operands, spec: Spec, is_one_shard: bool) -> Any:
    """Traces what lowering may need but cannot trace itself, or returns None if there is nothing.

    JAX must see an interpreter's callbacks beforehand, for their effects. It must also see
    `custom_partitioning` beforehand, or it does not tell the lowering which devices there are.
    """
    request = spec.request
    if request.device.interpreted:
        on_cpu = dispatch.for_platform(request, "cpu")
        return jax.make_jaxpr(lambda a: _on_one_device(a, spec, on_cpu))(operands)
    if is_one_shard or not _needs_partitioning(operands.x, types, spec):
        return None

    def by_shard(operands: Operands) -> jax.Array:
        multiply = functools.partial(partitioned, _on_one_shard)
        return run_on_stored(multiply, _with_matrices(operands, spec), spec, request.device)

    return jax.make_jaxpr(by_shard)(operands)


def _needs_partitioning(x: jax.Array, types: Operands, spec: Spec) -> bool:
    """XLA partitions its own operations, which `jax.export` can then serialise."""
    request = spec.request
    if jax.device_count() == 1 and jax.typeof(x).sharding.mesh.empty:
        return False
    if request.backend != "auto":
        return request.backend not in ("jnp", "pallas_tpu")
    if request.device.platform == "tpu":  # libtpu has no `custom_partitioning` (jax-ml/jax#38196).
        return False
    is_one_operation = spec.window or not isinstance(types.w, QArray)
    return not (is_one_operation and dispatch.choose(types, spec, request)[0] == "jnp")


def _on_one_shard(operands: Operands, spec: Spec) -> jax.Array:
    spec = dataclasses.replace(spec, batch=tuple(range(operands.w.ndim - 2)))
    shape = spec.result_shape(operands.x, operands.w)
    return _bind(operands, spec, shape, body=None, is_one_shard=True)


def _on_one_device(operands: Operands, spec: Spec, request: dispatch.Request) -> jax.Array:
    operands = vary(operands, varying_axes(operands))
    with jax.default_matmul_precision(request.device.precision):
        return dispatch.run(_with_matrices(operands, spec), spec, request)


def _lower(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *leaves: Any,
    spec: Spec,
    tree: PyTreeDef,
    body: Any,
    is_one_shard: bool,
    **_: Any,
) -> Any:
    """Only now are the platform and the number of devices known, so the back end is chosen here."""
    device_count = getattr(ctx.module_context.axis_context, "num_devices", None)
    is_spread = not is_one_shard and device_count != 1
    request = dispatch.for_platform(spec.request, platform)
    is_exported = ctx.module_context.lowering_parameters.for_export and request.backend == "auto"
    if is_spread and platform == "tpu":
        request = dispatch.on_several_tpus(request)
    elif is_exported and (is_spread or platform == "cpu"):
        # `jax.export` refuses the native kernel's call, and cannot serialise a partitioning rule.
        request = dataclasses.replace(request, backend="jnp")
    elif body is not None and (is_spread or request.device.interpreted):
        return mlir.lower_fun(jaxpr_as_fun(body))(ctx, *leaves)

    def run(*leaves: jax.Array) -> list[jax.Array]:
        return [_on_one_device(tree.unflatten(leaves), spec, request)]

    return mlir.lower_fun(run)(ctx, *leaves)


product_p.def_impl(functools.partial(xla.apply_primitive, product_p))
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
mlir.register_lowering(product_p, functools.partial(_lower, "this platform"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(product_p, functools.partial(_lower, _platform), _platform)
