"""`explain`: which kernel each use of each weight runs on, or why it has none."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxquant.compat import open_jaxpr
from jaxquant.formats.qarray import QArray
from jaxquant.formats.trees import path_name
from jaxquant.kernels.dispatch import Description
from jaxquant.kernels.interface import Compute
from jaxquant.ops import explain as one_product
from jaxquant.ops import rounded_product
from jaxquant.ops.product import kernel_types, operands_of, product_p
from jaxquant.ops.spec import Options, checked_options
from jaxquant.transform.attention import fused
from jaxquant.transform.attention.rewrite import unfused_in
from jaxquant.transform.jaxprs import ATTENTION, equations, inner_jaxprs
from jaxquant.transform.low_precision import LowPrecision
from jaxquant.transform.quantized import checked_argnums, interpret
from jaxquant.transform.tables import fold, table
from jaxquant.transform.tracing import array_paths, is_quantized, split_arrays, trace
from jaxquant.transform.weight import ATTEND, LOOKUP, MARK, REWRITE, ROUNDED, UNFUSED, WRITE

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_OUR_OWN = ("_quantize", "_dequantize")  # The products in these are rotations, and not the model's.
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
    if callable(x):
        options = checked_options(compute, backend)
        return _explain_function(x, q, args, options, checked_argnums(state_argnums))
    if state_argnums != ():
        raise TypeError(f"state_argnums needs a function, but got a {type(x).__name__}.")
    if args:
        raise TypeError(
            f"explain takes a function and its arguments, or two operands, but got a "
            f"{type(x).__name__} and {1 + len(args)} more arguments."
        )
    return one_product.explain(x, q, compute=compute, backend=backend)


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
    summary = _precisions(rounding) if rounding else _summary(*_multiply_adds(jaxpr))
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


def _multiply_adds(jaxpr: Any) -> tuple[int, int]:
    """Those that run on kernels, and all of them."""
    on_kernels = total = 0
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        if eqn.primitive.name == "jit" and eqn.params["name"] in _OUR_OWN:
            continue
        counts = list(map(_multiply_adds, inner_jaxprs(eqn))) or [_own_multiply_adds(eqn)]
        if eqn.primitive.name == "cond":
            counts = [max(counts, key=lambda count: count[1])]
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        if eqn.primitive.name == "shard_map":
            repeats = math.prod(
                eqn.params["mesh"].shape[a] for a in eqn.params["newly_manual_axes"]
            )
        on_kernels += repeats * sum(count[0] for count in counts)
        total += repeats * sum(count[1] for count in counts)
    return on_kernels, total


def _own_multiply_adds(eqn: JaxprEqn) -> tuple[int, int]:
    if eqn.primitive is product_p:
        spec, types = eqn.params["spec"], kernel_types(operands_of(eqn), eqn.params["spec"])
        count = math.prod(spec.rows_shape(types.x)) * spec.outer(types.w)
        return count * isinstance(types.w, QArray), count
    if eqn.primitive.name == ATTENTION:
        return (count := fused.multiply_adds(eqn)), count
    if eqn.primitive.name not in _PRODUCTS:
        return 0, 0
    avals: list[Any] = [var.aval for var in (eqn.invars[1], *eqn.outvars)]
    right, result = avals
    if eqn.primitive.name == "conv_general_dilated":
        contracted = eqn.params["dimension_numbers"].rhs_spec[1:]
    elif eqn.primitive.name == "dot_general":
        contracted = eqn.params["dimension_numbers"][0][1]
    else:
        contracted = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1]
    return 0, result.size * math.prod(right.shape[axis] for axis in contracted)


def _summary(on_kernels: int, total: int) -> str:
    if on_kernels == total:
        return f"All {total:,} multiply-adds run on kernels." if total else "It has no products."
    share = math.floor(1000 * on_kernels / total) / 10  # Rounded down, so that it never says 100.
    return f"{share}% of the {total:,} multiply-adds run on kernels. The rest are float products."
