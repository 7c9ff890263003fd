"""`explain`: which kernel each use of each weight runs on, or why it has none."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxquant.formats.qarray import QArray
from jaxquant.formats.trees import path_name
from jaxquant.kernels.dispatch import Description
from jaxquant.kernels.interface import Compute
from jaxquant.ops import explain as one_product
from jaxquant.ops import rounded_product
from jaxquant.ops.product import operands_of, product_p
from jaxquant.ops.spec import Options, checked_options
from jaxquant.transform import multiply_adds
from jaxquant.transform.attention import fused
from jaxquant.transform.attention.rewrite import unfused_in
from jaxquant.transform.autocast import report
from jaxquant.transform.autocast.function import Autocast, autocast
from jaxquant.transform.jaxprs import ATTENTION, equations
from jaxquant.transform.low_precision import LowPrecision
from jaxquant.transform.quantized import checked_argnums, interpret, quantized
from jaxquant.transform.tables import fold, table
from jaxquant.transform.tracing import (
    array_paths,
    is_in_params,
    is_quantized,
    split_arrays,
    stands_for_array,
    trace,
    trace_with_updates,
)
from jaxquant.transform.weight import ATTEND, LOOKUP, MARK, REWRITE, ROUNDED, UNFUSED, WRITE

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_PACKED_USES = {
    ATTEND: "fused attention, which reads it packed",
    LOOKUP: "lookup, which decodes only the rows that it takes",
    WRITE: "write, which quantizes only the new rows",
    REWRITE: "replacement, which quantizes all of the new values",
}


@dataclasses.dataclass(frozen=True)
class _KernelUse:
    kernel: Description | None  # None for an empty product.


@dataclasses.dataclass(frozen=True)
class _MarkedUse:
    operation: str  # As `Weight.marked` was given it.


@dataclasses.dataclass(frozen=True)
class _NoUse:
    is_quantized: bool


_Use = _KernelUse | _MarkedUse | _NoUse


def explain(
    x: Any,
    q: Any,
    *args: Any,
    compute: Compute = None,
    backend: str = "auto",
    state_argnums: int | Sequence[int] = (),
) -> str:
    """Says which kernels would run, and why. It runs nothing.

    `explain(fn, qparams, *args)` traces `quantized(fn)(qparams, *args)`. It gives a line for each
    use of each weight, with its path, its shape, and its kernel or the operation that forces it to
    be dequantized. Layers that differ only in their number share a line. A line for attention has
    the shape of its scores, and says whether it is fused. The last line gives the share of all
    multiply-adds that run on kernels, counting a `while` loop's body once.

    If `fn` is from `low_precision`, its own options count, and the last line gives its precisions.
    If it is from `autocast`, each product has a line with its dtype, and the reason for float32.

    `explain(x, q)` does the same for `matmul(x, q)` alone, or for `dense` if `q` is a float array.

    Args:
      x: a function, or the first operand of one product.
      q: the function's first argument, or the second operand.
      *args: the function's other arguments. Any array may be a `ShapeDtypeStruct`.
      compute: as in `quantized`.
      backend: as in `quantized`.
      state_argnums: as in `quantized`. `q` is argument 0.

    Example:
      >>> apply = lambda params, x: x @ params["up"] @ jnp.tanh(params["down"])
      >>> qparams = {name: jq.quantize(jnp.ones((64, 64)), "int4") for name in ("up", "down")}
      >>> print(jq.explain(apply, qparams, jnp.ones(64), backend="jnp"))
      down  64x64  dequantized for tanh
      up    64x64  jnp (fused GEMV, float compute), because it was asked for by name
      50.0% of the 8,192 multiply-adds run on kernels. The rest are float products.
    """
    if isinstance(x, Autocast):
        options = {"compute": compute, "backend": backend, "state_argnums": state_argnums}
        return _explain_autocast(x, q, args, options)
    if callable(x):
        checked = checked_options(compute, backend)
        return _explain_function(x, q, args, checked, checked_argnums(state_argnums))
    if state_argnums != ():
        raise TypeError(f"state_argnums needs a function, but got a {type(x).__name__}.")
    if args:
        raise TypeError(
            f"explain takes a function and its arguments, or two operands, but got a "
            f"{type(x).__name__} and {1 + len(args)} more arguments."
        )
    return one_product.explain(x, q, compute=compute, backend=backend)


def _explain_autocast(
    fn: Autocast, params: Any, args: Sequence[Any], options: dict[str, Any]
) -> str:
    inner, before = fn.fn, ""
    has_codes = any(map(stands_for_array, split_arrays((params, *args))[0]))
    if has_codes or isinstance(inner, LowPrecision):
        before = f"{explain(inner, params, *args, **options)}\n\n"
    if has_codes and not isinstance(inner, LowPrecision):
        inner = quantized(inner, **options)
    cast = autocast(inner, fn.dtype)
    traced = trace_with_updates(cast, (params, *args), {}, "autocast", opens_qarrays=True)
    # Each leaf of a `QArray` goes by the name of the whole.
    whole = array_paths({"args": (params,)})
    names = [
        next(path_name(own[2:]) or "params" for own in whole if path[: len(own)] == own)
        if is_in_params(path)
        else None
        for path in traced.paths
    ]
    return before + report.describe(traced.jaxpr, names, fn.dtype)


def _explain_function(
    fn: Callable[..., Any],
    params: Any,
    args: Sequence[Any],
    options: Options,
    state_argnums: Sequence[int],
) -> str:
    rounding = fn if isinstance(fn, LowPrecision) else None
    traced = trace(rounding.fn if rounding else fn, (params, *args), {})

    def run(arrays: list[Any]) -> list[Any]:
        if rounding:
            return rounding.interpret(traced, arrays, labelled=True)
        return interpret(traced, arrays, options, state_argnums, 1 + len(args), is_labelled=True)

    jaxpr = jax.make_jaxpr(run)(traced.arrays)
    uses = _uses_in(jaxpr, traced.arrays)
    parameter_count = len(split_arrays(params)[0])
    names, kinds = [], []
    for i, (path, array) in enumerate(zip(_paths((params, *args)), traced.arrays, strict=True)):
        if is_quantized(array) or (rounding and uses[i]):
            shown = uses[i] or [_NoUse(is_quantized=True)]
        else:
            is_matrix = i < parameter_count and len(array.shape) >= 2
            shown = [_NoUse(is_quantized=False)] if is_matrix else []
        names += [path] * len(shown)
        kinds += [(array.shape, use) for use in shown]

    rows = []
    for path, members in fold(names, kinds):
        shape, use = kinds[members[0]]
        rows.append((path, "x".join(map(str, shape)), _in_words(use, rounding)))
    rows += [] if rounding else _attention_rows(traced.jaxpr, jaxpr, options)
    summary = (
        _precisions(rounding)
        if rounding
        else _summary(*multiply_adds.count(jaxpr, _runs_on_kernel))
    )
    return f"{table(rows)}\n{summary}" if rows else summary


def _attention_rows(written: Any, interpreted: Any, options: Options) -> list[tuple[str, str, str]]:
    found = [
        (eqn.params["pattern"].shape, fused.describe(eqn))
        for eqn in equations(interpreted)
        if eqn.primitive.name == ATTENTION
    ]
    found += [(own.shape, f"XLA, because {own.reason}") for own in unfused_in(written, options)]
    return [("attention", "x".join(map(str, shape)), how) for shape, how in dict.fromkeys(found)]


def _uses_in(jaxpr: Any, arrays: Sequence[Any]) -> dict[int, list[_Use]]:
    """The distinct uses of each array, by its index."""
    uses: dict[int, list[_Use]] = collections.defaultdict(list)
    for index, use in filter(None, (_use_in(eqn, arrays) for eqn in equations(jaxpr))):
        if use not in uses[index]:
            uses[index].append(use)
    for own in uses.values():
        # A rounded product is marked even if it runs on a kernel, whose description says more.
        if _MarkedUse(ROUNDED) in own and any(isinstance(use, _KernelUse) for use in own):
            own.remove(_MarkedUse(ROUNDED))
    return uses


def _in_words(use: _Use, rounding: LowPrecision | None) -> str:
    """Under `low_precision` the weights are floats, so there is nothing to decode."""
    if isinstance(use, _NoUse):
        return "not used" if use.is_quantized else "not quantized"
    if isinstance(use, _KernelUse):
        return one_product.in_words(use.kernel)
    if rounding and use.operation == ROUNDED:
        return f"XLA's dot, in {rounding.forward or 'floats'}"
    if rounding and use.operation == LOOKUP:
        return "lookup"
    if use.operation.startswith(UNFUSED):
        return f"keeps attention from being fused, because {use.operation.removeprefix(UNFUSED)}"
    if use.operation in _PACKED_USES:
        return _PACKED_USES[use.operation]
    words = f"{'in floats' if rounding else 'dequantized'} for {use.operation}"
    if use.operation in _PRODUCTS:
        return f"{words}, which no kernel can compute from groups along these axes"
    return words


def _precisions(rounding: LowPrecision) -> str:
    request = checked_options(None, rounding.backend).request

    def describe(precision: str | None) -> str:
        if precision == "fp8" and request.device.platform == "cpu":
            return "FP8, which a CPU only simulates"
        if precision == "int8":
            return f"int8, on {'kernels' if rounded_product.uses_kernels(request) else 'XLA'}"
        return "FP8" if precision else "floats"

    return f"Forward: {describe(rounding.forward)}. Backward: {describe(rounding.backward)}."


def _paths(arguments: tuple[Any, ...]) -> list[str]:
    def name(place: Any, *path: Any) -> str:
        prefix = f"arg{place.idx}" if place.idx else ""
        return "/".join(filter(None, (prefix, path_name(path)))) or "params"

    return [name(*path) for path in array_paths(arguments)]


def _use_in(eqn: JaxprEqn, arrays: Sequence[Any]) -> tuple[int, _Use] | None:
    """Which array an equation uses as a weight, if any, and how."""
    if eqn.primitive is product_p and (label := eqn.params["spec"].label):
        weight = arrays[int(label)]
        stored = None if eqn.params["is_one_shard"] else jax.tree.leaves(weight)[0]
        kernel = one_product.describe_product(operands_of(eqn), eqn.params["spec"], stored)
        return int(label), _KernelUse(kernel)
    if eqn.primitive.name != "name" or not eqn.params["name"].startswith(MARK):
        return None
    label, operation = json.loads(eqn.params["name"].removeprefix(MARK))
    return int(label), _MarkedUse(operation)


def _runs_on_kernel(eqn: JaxprEqn) -> bool:
    if eqn.primitive is product_p:
        return isinstance(operands_of(eqn).w, QArray)
    return eqn.primitive.name == ATTENTION


def _summary(on_kernels: int, total: int) -> str:
    if on_kernels == total:
        return f"All {total:,} multiply-adds run on kernels." if total else "It has no products."
    share = math.floor(1000 * on_kernels / total) / 10  # Rounded down, so that it never says 100.
    return f"{share}% of the {total:,} multiply-adds run on kernels. The rest are float products."
