"""`quantized`: runs an unchanged function on quantized weights."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax.tree_util import DictKey, SequenceKey

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import element_of, is_integer
from jaxquant.formats.qarray import is_qarray
from jaxquant.formats.trees import Path
from jaxquant.kernels.interface import Compute
from jaxquant.ops.spec import Options, check_options, checked_options
from jaxquant.transform.adapted import Adapted, AdaptedWeight
from jaxquant.transform.attention.rewrite import with_fused_attention
from jaxquant.transform.autocast.function import Autocast, autocast
from jaxquant.transform.axes import AxisMap
from jaxquant.transform.interpreter import evaluate
from jaxquant.transform.lineage import lineage_of
from jaxquant.transform.packed import PackedWeight
from jaxquant.transform.results import OldState, as_arrays
from jaxquant.transform.state import StateWeight
from jaxquant.transform.tracing import Traced, is_quantized, stands_for_array, trace_with_updates


def quantized(
    fn: Callable[..., Any],
    *,
    compute: Compute = None,
    backend: str = "auto",
    state_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """Returns a function like `fn` that accepts a `QArray` wherever `fn` takes a float array.

    Products with a quantized weight run on the kernels, and lookups decode only the rows that they
    take. Any other use dequantizes the weight. It also takes what `lora.attach` returns. On a CPU,
    attention runs as one fused kernel. Wrap the result in `jax.jit` for speed.

    Args:
      fn: any JAX function. Only arrays are traced; other arguments reach it as they are.
      compute: as in `matmul`. Products that int8 compute cannot apply to use float compute.
      backend: as in `matmul`.
      state_argnums: the positional arguments that `fn` updates and returns, such as a KV cache.
        Rows that it writes into their `QArray`s are quantized, and those come back as `QArray`s of
        the same format. State that is computed from its old values, as in `c * 0.999 + x`, comes
        back as floats, and so does any other `QArray` that `fn` returns.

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
    argnums = checked_argnums(state_argnums)
    if isinstance(fn, Autocast):  # Its checkpoints would hide attention, and scale a packed weight.
        inner = quantized(fn.fn, compute=compute, backend=backend, state_argnums=argnums)
        return autocast(inner, fn.dtype)

    # Copying `__dict__` would expose a jitted function's `lower`, which knows no QArray.
    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        options = checked_options(compute, backend)
        state = _paths_of_state(argnums, len(args))
        traced = trace_with_updates(fn, args, kwargs, "quantized", state=state)
        if compute and not any(map(is_quantized, traced.arrays)):
            warnings.warn(
                "compute='int8' does nothing here, since no argument holds a QArray. Pass what "
                "`compress` or `quantize_params` returned.",
                stacklevel=2,
            )
        return traced.rebuild_result(interpret(traced, traced.arrays, options, argnums, len(args)))

    return run


def checked_argnums(value: Any) -> tuple[int, ...]:
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(map(is_integer, given)):
        raise TypeError(f"state_argnums={value!r} is not allowed; use an integer or a tuple.")
    return given


def _paths_of_state(state_argnums: Sequence[int], count: int) -> set[Path]:
    if not all(-count <= argnum < count for argnum in state_argnums):
        raise ValueError(
            f"state_argnums={state_argnums} is out of range for a call with {count} positional "
            "arguments. Pass the state by position."
        )
    return {(DictKey("args"), SequenceKey(argnum % count)) for argnum in state_argnums}


def interpret(
    traced: Traced,
    arrays: Sequence[Any],
    options: Options,
    state_argnums: Sequence[int],
    count: int,
    is_labelled: bool = False,
) -> list[Any]:
    """The arrays of the result. The function was traced with `count` positional arguments."""
    places = _paths_of_state(state_argnums, count)
    state = {
        i: OldState(path[2:], as_operand(array, options, True, str(i) if is_labelled else None))
        for i, (path, array) in enumerate(zip(traced.paths, arrays, strict=True))
        if path[:2] in places and is_qarray(array)
    }
    if places and not state:
        warnings.warn(
            f"state_argnums={state_argnums} does nothing here, since no such argument holds a "
            "QArray. Make the state with `zeros_like` or `quantize`, or leave the option out.",
            stacklevel=3,
        )
    lineage = lineage_of(traced.jaxpr, len(arrays), {i: arrays[i] for i in state})
    # An accumulator is treated as an ordinary weight, so a write decodes it and rounds nothing.
    operands = [
        state[i].weight
        if i in state and i not in lineage.accumulators
        else as_operand(array, options, False, str(i) if is_labelled else None)
        for i, array in enumerate(arrays)
    ]
    results = evaluate(with_fused_attention(traced.jaxpr, options), operands)
    return as_arrays(results, traced.result_paths, state, lineage)


def as_operand(array: Any, options: Options, is_state: bool, label: str | None) -> Any:
    """What the interpreter follows in place of one of the function's arrays."""
    is_adapted = isinstance(array, Adapted)
    base = array.base if is_adapted else array
    if not stands_for_array(array) or not (array.size or is_state):
        return dequantize(base)
    if is_qarray(base) and element_of(base.format).float8 is not None:
        options = dataclasses.replace(options, compute=None)
    kind = AdaptedWeight if is_adapted else StateWeight if is_state else PackedWeight
    return kind(array, AxisMap.identity(array.shape), options, label=label)
