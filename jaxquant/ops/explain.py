"""`explain`."""

import dataclasses
import functools
import math
from typing import Any

import jax

from jaxquant.formats.qarray import QArray
from jaxquant.formats.rearrange import as_matrices
from jaxquant.kernels import dispatch
from jaxquant.kernels.device import as_configured, from_jax
from jaxquant.kernels.interface import Epilogue, Matrices, Product
from jaxquant.ops.call import checked_call, misaligned, operand_dtype
from jaxquant.ops.dense import check_layer
from jaxquant.ops.options import Compute, Options, checked_options


def explain(x: Any, q: Any, *, compute: Compute = None, backend: str = "auto") -> str:
    """Says which kernel `matmul(x, q, ...)` would run, and why; for a float `q`, `dense`'s.

    Either array may be a `ShapeDtypeStruct`.
    """
    options = checked_options(compute, backend)
    if not isinstance(x, QArray) and not isinstance(q, QArray):
        check_layer(x, q, options)
        is_matrix = len(q.shape) == 2
        w = jax.ShapeDtypeStruct(q.shape if is_matrix else (1, *q.shape), operand_dtype("w", q))
        rows = math.prod(x.shape[:-1])
        return _explain(rows, operand_dtype("x", x), w, Product(is_matrix), options, q)

    call = checked_call(x, q, options)
    weight = x if call.weight_first else q
    if call.contraction is None:
        return f"dequantize, then multiply, because {misaligned(weight, call.axis)}."
    matrices = jax.eval_shape(functools.partial(as_matrices, batch=call.contraction.batch), weight)
    product = call.contraction.product(compute, Epilogue())
    return _explain(call.rows, call.dtype, matrices, product, options, weight.codes)


def _explain(
    rows: int, dtype: Any, w: Matrices | Any, product: Product, options: Options, stored: Any
) -> str:
    """`stored` is the weight's largest leaf, which says on which devices the product would run."""
    if not rows * w.size:
        return "no kernel, because an operand is empty."
    x = jax.ShapeDtypeStruct(
        (*w.shape[:-2], rows, w.shape[-2 if product.transposed else -1]), dtype
    )
    request = options.request
    is_concrete = isinstance(stored, jax.Array) and not isinstance(stored, jax.core.Tracer)
    devices = list(stored.devices()) if is_concrete and not request.device.interpreted else []
    if devices:
        request = dataclasses.replace(request, device=as_configured(from_jax(devices[0])))
    name, why = dispatch.choose(x, w, product, request)
    if name == "pallas_tpu" and len(devices) > 1:
        name, why = dispatch.on_several_tpus(request).backend, dispatch.SEVERAL_TPUS
    details = [dispatch.load(name).describe(x, w, product, request.device)]
    details += [f"{product.compute or 'float'} compute"]
    details += ["transposed"] * (product.transposed and isinstance(w, QArray))
    details += ["interpreted"] * (request.device.interpreted and name != "jnp")
    return f"{name} ({', '.join(details)}), because {why}."
