"""`quantized`: runs an unchanged function on quantized weights."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import element_of
from jaxquant.formats.qarray import is_qarray
from jaxquant.kernels.interface import Compute
from jaxquant.ops.spec import Options, check_options, checked_options
from jaxquant.transform.adapted import Adapted, AdaptedWeight
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.packed import PackedWeight
from jaxquant.transform.tracing import is_quantized, stands_for_array, trace
from jaxquant.transform.weight import values_of


def quantized(
    fn: Callable[..., Any], *, compute: Compute = None, backend: str = "auto"
) -> Callable[..., Any]:
    """Returns a function like `fn` that accepts a `QArray` wherever `fn` takes a float array.

    Products with a quantized weight run on the kernels, and lookups decode only the rows that they
    take. Any other use dequantizes the weight. It also takes what `lora.attach` returns. Wrap the
    result in `jax.jit` for speed.

    Args:
      fn: any JAX function. Only arrays are traced; other arguments reach it as they are.
      compute: as in `matmul`. Products that int8 compute cannot apply to use float compute.
      backend: as in `matmul`.

    Example:
      >>> apply = lambda params, x: x @ params["w"].T
      >>> params, x = {"w": jnp.ones((2, 64))}, jnp.ones(64)
      >>> qparams = jq.quantize_params(apply, params, x, format="nf4")
      >>> qparams["w"]
      QArray(float32[2, 64], Format('nf4', group_size=64), axis=1)
      >>> jax.jit(jq.quantized(apply))(qparams, x).tolist()
      [64.0, 64.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    check_options(compute, backend)

    # Copying `__dict__` would expose a jitted function's `lower`, which knows no QArray.
    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        options = checked_options(compute, backend)
        traced = trace(fn, args, kwargs)
        if lost := traced.lost_updates():
            raise ValueError(
                f"The function changed its argument at {lost[0]!r}, and `quantized` "
                "would lose that change. Return the new value instead; for Flax NNX, pass the "
                "state from `nnx.split`, call `nnx.merge` inside, and return `nnx.state(...)`."
            )
        if compute and not any(map(is_quantized, traced.arrays)):
            warnings.warn(
                "compute='int8' does nothing here, since no argument holds a QArray. Pass what "
                "`compress` or `quantize_params` returned.",
                stacklevel=2,
            )
        results = evaluate(traced.jaxpr, [as_operand(a, options) for a in traced.arrays])
        return traced.rebuild_result(values_of(result, "being returned") for result in results)

    return run


def as_operand(array: Any, options: Options, label: str | None = None) -> Any:
    """What the interpreter follows in place of one of the function's arrays."""
    is_adapted = isinstance(array, Adapted)
    base = array.base if is_adapted else array
    if not stands_for_array(array) or not array.size:
        return dequantize(base)
    if is_qarray(base) and element_of(base.format).float8 is not None:
        options = dataclasses.replace(options, compute=None)
    kind = AdaptedWeight if is_adapted else PackedWeight
    return kind(array, AxisMap.identity(array.shape), options, label=label)
