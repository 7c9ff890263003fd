"""An error that waits until lowering, which is when the platform is known."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


class WrongPlatformError(ValueError, NotImplementedError):
    """A ValueError as other refusals are, and what JAX raises for a platform with no branch."""


def raise_when_lowered(
    x: jax.Array, result: jax.ShapeDtypeStruct, message: Callable[[str], str]
) -> jax.Array:
    """Traces to an array like `result` that varies as `x` does. `message` takes the platform."""
    return _primitive.bind(x, shape=result.shape, dtype=result.dtype, message=message)


def _type(x: Any, *, shape: tuple[int, ...], dtype: Any, message: Any) -> Any:
    spec = jax.sharding.PartitionSpec(*[None] * len(shape))
    return x.update(
        shape=shape, dtype=dtype, weak_type=False, sharding=x.sharding.update(spec=spec)
    )


def _lower(ctx: Any, x: Any, *, message: Callable[[str], str], **_: Any) -> NoReturn:
    raise WrongPlatformError(message(" and ".join(ctx.platforms or ctx.module_context.platforms)))


_primitive = Primitive("wrong_platform")
_primitive.def_abstract_eval(_type)
mlir.register_lowering(_primitive, _lower)
