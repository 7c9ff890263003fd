"""`low_precision`: runs the weight products of an unchanged function in 8 bits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.tree import static

from jaxquant.formats.format import FLOAT_DTYPES, Format
from jaxquant.formats.trees import path_name
from jaxquant.kernels.window import Window
from jaxquant.ops import eight_bit
from jaxquant.ops.rounded_product import Recipe
from jaxquant.ops.spec import Contraction, Precision, check_options, checked_options
from jaxquant.transform.autocast.function import Autocast, autocast
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.dot import Dot, from_end
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.jaxprs import equations
from jaxquant.transform.quantized import as_operand
from jaxquant.transform.tracing import Traced, is_in_params, stands_for_array, trace_with_updates
from jaxquant.transform.weight import ROUNDED, FloatWeight, Multiplier, Weight, values_of


def low_precision(
    fn: Callable[..., Any],
    *,
    forward: Precision = "int8",
    backward: Precision = "int8",
    where: Callable[[str, Any], bool] | None = None,
    backend: str = "auto",
) -> Callable[..., Any]:
    """Returns a function like `fn(params, *args)` whose products with weights run in 8 bits.

    The weights stay in floats, and are rounded anew on each call. Differentiate the result in
    reverse mode, and train as usual. Products of two activations, as in attention, stay in floats.

    Args:
      fn: any JAX function. Its weights are the float leaves of `params` that have two or more axes
        and reach a matrix product or a convolution. `params` may also hold frozen `QArray`s, with
        or without adapters.
      forward: `"int8"`, `"fp8"` for E4M3, or None for floats.
      backward: the same, for the gradients of both the input and the weight. Under `"fp8"` the
        incoming gradient is rounded to E5M2. With None, this is quantization-aware training.
      where: a function `(path, leaf)` that says whether a weight's products are to be rounded.
      backend: as in `matmul`. `"jnp"` uses XLA's own 8-bit dot.

    Example:
      >>> loss = lambda params, x: jnp.square(x @ params["w"]).mean()
      >>> params, x = {"w": jnp.ones((64, 2))}, jnp.ones((8, 64))
      >>> value, grads = jax.value_and_grad(jq.low_precision(loss))(params, x)
      >>> round(float(value)), round(float(grads["w"][0, 0]))
      (4096, 64)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    for name, value in {"forward": forward, "backward": backward}.items():
        if not (value is None or (isinstance(value, str) and value in ("int8", "fp8"))):
            raise ValueError(f"{name}={value!r} is not allowed; use 'int8', 'fp8' or None.")
    if forward is None and backward is None:
        raise ValueError("forward and backward are both None, so nothing would be rounded.")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of (path, leaf), not {type(where).__name__}.")
    check_options(None, backend)
    if isinstance(fn, Autocast):  # It then gets the products that are left in floats.
        inner = low_precision(
            fn.fn, forward=forward, backward=backward, where=where, backend=backend
        )
        return autocast(inner, fn.dtype)
    wrapped = LowPrecision(fn, forward, backward, where, backend)
    # Copying `__dict__` would expose a jitted function's `lower`, which rounds nothing.
    return functools.update_wrapper(wrapped, fn, updated=())


@dataclasses.dataclass(eq=False)
class LowPrecision:
    """A class, so that `explain` can tell it from other functions."""

    fn: Callable[..., Any]
    forward: Precision
    backward: Precision
    where: Callable[[str, Any], bool] | None
    backend: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args:
            raise TypeError("The weights must be the first positional argument.")
        traced = trace_with_updates(self.fn, args, kwargs, "low_precision")
        # The program is traced before it runs, to see whether any product is rounded.
        program = jax.make_jaxpr(functools.partial(self.interpret, traced))(traced.arrays)
        if not any(map(eight_bit.is_rounded_product, equations(program))):
            raise ValueError(
                "low_precision found no product with a weight. The weights must be float leaves of "
                "the first argument, with two or more axes, that reach a matrix product or a "
                "convolution with no arithmetic but scaling on the way."
                + (" `where` may have left them all out." if self.where else "")
            )
        return traced.rebuild_result(evaluate(program, jax.tree.leaves(traced.arrays)))

    def interpret(self, traced: Traced, arrays: Sequence[Any], labelled: bool = False) -> list[Any]:
        plain = checked_options(None, self.backend)
        recipe = Recipe(self.forward, self.backward, plain.request)
        # A frozen weight's forward product is its own kernel's, which has no FP8 compute.
        compute: Any = "int8" if self.forward == "int8" else None
        rounding = dataclasses.replace(plain, compute=compute, backward=self.backward)

        def operand(i: int, path: Any, array: Any) -> Any:
            label = str(i) if labelled else None
            is_chosen = is_in_params(path) and _may_be_a_weight(array)
            is_chosen = is_chosen and (not self.where or self.where(path_name(path[2:]), array))
            if stands_for_array(array) or not is_chosen:
                return as_operand(array, rounding if is_chosen else plain, False, label)
            return TrainedWeight(array, AxisMap.identity(array.shape), recipe, label=label)

        operands = [
            operand(i, *pair) for i, pair in enumerate(zip(traced.paths, arrays, strict=True))
        ]
        return [values_of(result, "a result") for result in evaluate(traced.jaxpr, operands)]


def _may_be_a_weight(array: Any) -> bool:
    if stands_for_array(array):
        return True
    return array.ndim >= 2 and array.dtype in FLOAT_DTYPES and array.size > 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainedWeight(FloatWeight):
    """A float weight, whose products are rounded to 8 bits."""

    recipe: Recipe = static()

    def multiplier(self, dot: Dot) -> Multiplier | None:
        contraction = dot.float_contraction(self.source.ndim)
        if contraction is None or not dot.contracted or 0 in dot.shape:
            return None
        return functools.partial(_multiply, contraction)

    def fake_quantized(self, values: jax.Array, fmt: Format) -> Weight:
        recipe = dataclasses.replace(self.recipe, format=fmt)
        return TrainedWeight(values, AxisMap.identity(values.shape), recipe, label=self.label)


def _multiply(contraction: Contraction, weight: TrainedWeight, dot: Dot) -> jax.Array:
    axes = from_end(contraction, weight.source.ndim)
    is_transposed = max(contraction.inner) < max(contraction.outer, default=0)
    recipe = dataclasses.replace(
        weight.recipe, label=weight.label, is_transposed=is_transposed, second_byte=dot.second_byte
    )
    is_ragged = dot.bounds is not None
    matrices = functools.partial(_as_matrices, contraction, weight.casts, is_ragged)

    def kernel(x: jax.Array, window: Window | None) -> jax.Array:
        bounds = None
        if is_ragged:
            bounds = (dot.bounds_of(axes[0]) * math.prod(x.shape[1:-1])).astype(np.int32)
        rows = lax.collapse(x, 0 if is_ragged else len(contraction.batch), -1)
        y = eight_bit.multiply(rows, weight.source, bounds, matrices, recipe)
        return weight.marked(y.reshape(*x.shape[:-1], -1), ROUNDED)

    return dot.compute(kernel, *axes)


def _as_matrices(
    contraction: Contraction, casts: Sequence[np.dtype], is_ragged: bool, w: jax.Array
) -> jax.Array:
    """As `[*batch, outer, inner]`, with one batch axis if it is ragged."""
    for dtype in casts:  # The casts round its gradient as the float function's would.
        w = w.astype(dtype)
    batch, outer, inner = contraction.batch, contraction.outer, contraction.inner
    sizes = (math.prod(w.shape[axis] for axis in axes) for axes in (outer, inner))
    stack = [-1] if is_ragged else [w.shape[axis] for axis in batch]
    return w.transpose(*batch, *outer, *inner).reshape(*stack, *sizes)
