"""Runs a step as a native call on a single CPU, and in jnp everywhere else.

It is a primitive because the platform and the number of devices are known only in lowering.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxquant.native import library

native_or_jnp_p = Primitive("jaxquant_native_or_jnp")
native_or_jnp_p.multiple_results = True


class NativeOrJnp(NamedTuple):
    """Two functions of the same trees of arrays and static keywords, with the same results."""

    portable: Callable[..., Any]
    native: Callable[..., Any]

    def __call__(self, *operands: Any, **static: Hashable) -> Any:
        flat, tree = jax.tree.flatten(operands)
        if (
            library.is_turned_off()
            or library.load_failure()
            or have_mesh_or_symbols(map(jax.typeof, flat))
        ):
            return self.portable(*operands, **static)
        # The native one is far quicker to trace.
        types = jax.eval_shape(functools.partial(self.native, **static), *operands)
        flat_types, result_tree = jax.tree.flatten(types)
        avals = tuple(jax.core.ShapedArray(t.shape, t.dtype) for t in flat_types)
        call = _Call(self, tree, tuple(static.items()), avals)
        return jax.tree.unflatten(result_tree, native_or_jnp_p.bind(*flat, call=call))


def have_mesh_or_symbols(avals: Iterable[Any]) -> bool:
    """A native call's result types could carry neither."""
    types = list(avals)
    has_mesh = not all(t.sharding.mesh.empty for t in types)
    is_symbolic = any(jax.export.is_symbolic_dim(n) for t in types for n in t.shape)
    return has_mesh or is_symbolic or not jax.sharding.get_abstract_mesh().empty


class _Call(NamedTuple):
    steps: NativeOrJnp
    tree: jax.tree_util.PyTreeDef
    static: tuple[tuple[str, Hashable], ...]
    results: tuple[jax.core.ShapedArray, ...]

    def run(self, *flat: jax.Array, is_native: bool = False) -> list[jax.Array]:
        fn = self.steps.native if is_native else self.steps.portable
        return jax.tree.leaves(fn(*self.tree.unflatten(flat), **dict(self.static)))


def _batch(flat: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call) -> Any:
    return jax.vmap(call.run, tuple(axes))(*flat), [0] * len(call.results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    return jax.jvp(call.run, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def may_call_native(ctx: mlir.LoweringRuleContext) -> bool:
    """`jax.export` refuses a foreign call, and XLA would gather a sharded operand for one."""
    context = ctx.module_context
    is_one_device = getattr(context.axis_context, "num_devices", None) == 1
    return is_one_device and not context.lowering_parameters.for_export


def _lower(ctx: mlir.LoweringRuleContext, *flat: Any, call: _Call, is_cpu: bool = False) -> Any:
    is_native = is_cpu and may_call_native(ctx)
    return mlir.lower_fun(functools.partial(call.run, is_native=is_native))(ctx, *flat)


native_or_jnp_p.def_impl(functools.partial(xla.apply_primitive, native_or_jnp_p))
native_or_jnp_p.def_abstract_eval(lambda *_, call: call.results)
batching.primitive_batchers[native_or_jnp_p] = _batch
ad.primitive_jvps[native_or_jnp_p] = _jvp
mlir.register_lowering(native_or_jnp_p, _lower)
mlir.register_lowering(native_or_jnp_p, functools.partial(_lower, is_cpu=True), "cpu")
