"""Looks inside traced and compiled programs."""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxquant import QArray
from jaxquant.ops.product import operands_of


def count_calls(fn: Callable[..., Any], *args: Any) -> collections.Counter[str]:
    """How often each primitive, and each jitted function by name, stands in the trace of `fn`."""
    counts = collections.Counter()

    def visit(jaxpr: Jaxpr) -> None:
        for eqn in jaxpr.eqns:
            name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
            counts[name] += 1
            if name == "jaxquant_product" and isinstance(operands_of(eqn).w, QArray):
                counts["quantized_product"] += 1
            if name not in ("jaxquant_product", "_dequantize"):
                for inner in jaxprs_in_params(eqn.params):
                    visit(inner)

    visit(jax.make_jaxpr(fn)(*args).jaxpr)
    return counts


def temporary_bytes(fn: Callable[..., Any], *args: Any) -> int:
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def residuals(fn: Callable[..., Any], *args: Any) -> list[jax.ShapeDtypeStruct]:
    """The arrays that the backward pass of `fn` keeps."""
    return jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args))


def moved_dtypes(fn: Callable[..., Any], *args: Any) -> set[str]:
    """The dtypes that the compiled program sends between devices, other than to sum them."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    lines = re.findall(r"= (.*?) (?:all-gather|all-to-all|collective-permute)[a-z-]*\(", text)
    return {dtype for line in lines for dtype in re.findall(r"(\w+)\[", line)}


def moved_bytes(fn: Callable[..., Any], *args: Any) -> int:
    """The size of what one device receives, over all collectives of the compiled program."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    kinds = "all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter"
    results = " ".join(re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", text))
    return sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"[a-z](\d+)\[([\d,]*)\]", results)
    )
