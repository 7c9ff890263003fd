"""Choices that must wait until lowering, when the platform and the number of devices are known."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class Site:
    platforms: tuple[str, ...]
    is_partitioned: bool  # The compiler is left to spread the operation over several devices.


def at_lowering(fn: Callable[..., jax.Array], result: Any, x: jax.Array, *others: Any) -> jax.Array:
    """`fn(site, x, *others)`, traced only then. It must return an array like `result`."""
    leaves, tree = jax.tree.flatten((x, *others))
    return _primitive.bind(*leaves, fn=fn, tree=tree, shape=result.shape, dtype=result.dtype)


def _type(x: Any, *_: Any, shape: tuple[int, ...], dtype: Any, **__: Any) -> Any:
    """Under `shard_map` the result varies as `x` does."""
    sharding = x.sharding.update(spec=jax.P(*[None] * len(shape)))
    return x.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _lower(ctx: Any, *leaves: Any, fn: Callable[..., jax.Array], tree: Any, **_: Any) -> Any:
    module = ctx.module_context
    is_partitioned = getattr(module.axis_context, "num_devices", None) != 1
    site = Site(tuple(ctx.platforms or module.platforms), is_partitioned)
    return mlir.lower_fun(lambda *leaves: [fn(site, *tree.unflatten(leaves))])(ctx, *leaves)


_primitive = Primitive("jaxquant_at_lowering")
_primitive.def_abstract_eval(_type)
mlir.register_lowering(_primitive, _lower)
