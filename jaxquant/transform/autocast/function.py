"""`autocast` itself."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats.format import float_dtype
from jaxquant.formats.trees import is_module
from jaxquant.ops.spec import OWN_PRECISION, checked_options
from jaxquant.transform.autocast.interpreter import Interpreter
from jaxquant.transform.tracing import trace_with_updates


def autocast(fn: Callable[..., Any], dtype: DTypeLike = "bfloat16") -> Callable[..., Any]:
    """Returns a function like `fn` whose matrix products and convolutions run in 16 bits.

    All other arithmetic stays in float32, and results and gradients keep their dtypes. The backward
    pass keeps the products' results in 16 bits, and recomputes what lies between them. It scales
    float16 gradients itself, so it needs no loss scale.

    Args:
      fn: any JAX function, or one from `quantized` or `low_precision`.
      dtype: `"bfloat16"` or `"float16"`. Inside such a function, `autocast(part, "float32")` keeps
        that part's products in float32.

    Example:
      >>> loss = lambda params, x: jnp.square(x @ params["w"]).sum()
      >>> params, x = {"w": jnp.ones((64, 32))}, jnp.ones((8, 64))
      >>> value, grads = jax.value_and_grad(jq.autocast(loss, "float16"))(params, x)
      >>> float(value), grads["w"].dtype.name
      (1048576.0, 'float32')
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    # Copying `__dict__` would expose a jitted function's `lower`, which casts nothing.
    return functools.update_wrapper(Autocast(fn, float_dtype("dtype", dtype)), fn, updated=())


@dataclasses.dataclass(eq=False)
class Autocast:
    """A class, so that `explain` and the other transforms can tell it from other functions."""

    fn: Callable[..., Any]
    dtype: np.dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.dtype == jnp.float32:
            with jax.named_scope(OWN_PRECISION):
                return self.fn(*args, **kwargs)
        fn, args = _with_module_as_argument(self.fn, args)
        traced = trace_with_updates(fn, args, kwargs, "autocast", opens_qarrays=True)
        interpreter = Interpreter(self.dtype, checked_options(None, "auto").request)
        with jax.named_scope(OWN_PRECISION):  # An `autocast` around this one leaves it alone.
            return traced.rebuild_result(interpreter(traced.jaxpr, traced.arrays))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Lets it decorate a method."""
        return self if instance is None else types.MethodType(self, instance)


def _with_module_as_argument(
    fn: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A Flax NNX module can change its state under a trace only if it is an argument."""
    if is_module(fn):
        return type(fn).__call__, (fn, *args)
    if isinstance(fn, types.MethodType) and is_module(fn.__self__):
        return fn.__func__, (fn.__self__, *args)
    return fn, args
