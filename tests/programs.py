"""Looks inside traced and compiled programs."""

import collections
import re

import jax
from jax.extend.core import jaxprs_in_params


def count_calls(fn, *args):
    """How often each primitive, and each jitted function by name, stands in the trace of `fn`."""
    counts = collections.Counter()

    def visit(jaxpr):
        for eqn in jaxpr.eqns:
            name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
            counts[name] += 1
            if name not in ("quantized_product", "_dequantize"):
                for inner in jaxprs_in_params(eqn.params):
                    visit(inner)

    visit(jax.make_jaxpr(fn)(*args).jaxpr)
    return counts


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def residuals(fn, *args):
    """The arrays that the backward pass of `fn` keeps."""
    return jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args))


def moved_dtypes(fn, *args):
    """The dtypes that the compiled program sends between devices, other than to sum them."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    lines = re.findall(r"= (.*?) (?:all-gather|all-to-all|collective-permute)[a-z-]*\(", text)
    return {dtype for line in lines for dtype in re.findall(r"(\w+)\[", line)}
