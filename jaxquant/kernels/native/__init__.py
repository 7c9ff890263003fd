"""The optional C++ back end for x86-64 CPUs with AVX2."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import element_of, group_length, has_byte_scales
from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import byte_scale_values
from jaxquant.kernels.device import Device
from jaxquant.kernels.interface import Matrices, Product, format_refusal
from jaxquant.kernels.native import library

_GEMV_ROWS = 3  # kGemvRows in gemv.h


def refusal(x: Any, w: Matrices, product: Product, device: Device) -> str | None:
    if not isinstance(w, QArray):
        return "it takes only quantized weights"
    return format_refusal(w) or library.load_failure()


def describe(x: Any, q: QArray, product: Product, device: Device) -> str:
    is_gemv = x.shape[-2] <= _GEMV_ROWS and not product.transposed
    return f"{library.instructions()} {'GEMV' if is_gemv else 'batch-reduce GEMM'}"


def run(
    x: jax.Array,
    q: QArray,
    bias: jax.Array | None,
    product: Product,
    device: Device,
    first: jax.Array | int = 0,
) -> jax.Array:
    """`q` may hold more matrices than `x`, which then meets those from number `first` on."""
    depth, batch_ndim = q.shape[-1], q.ndim - 2
    element, is_int8 = element_of(q.format), product.compute == "int8"
    centre = None if q.centre is None else q.centre.astype(jnp.float32)
    leaves = (q.codes, q.scales, q.offsets, q.block_scales, centre)
    absent = jnp.zeros(0, jnp.float32)
    rows = x.astype(jnp.float32).reshape(-1, *x.shape[-2:])
    # Under `shard_map` the result varies as x does, which its type must say.
    result = jax.typeof(rows).update(shape=(*rows.shape[:2], product.outer(q)), weak_type=False)
    y = jax.ffi.ffi_call(library.TARGET, result)(
        rows,
        *(absent if a is None else a.reshape(-1, *a.shape[batch_ndim:]) for a in leaves),
        jnp.asarray(first, jnp.int32),
        transposed=product.transposed,
        int8=is_int8,
        allow_vnni=library.instructions() != "AVX2",
        group=np.int64(group_length(q.format, depth)),
        block=np.int64(q.format.double_quant),
        table=np.array(element.int8_table if is_int8 else element.table or (), np.float32),
        unit=np.float32(element.int8_unit if is_int8 and element.table else 1),
        tree=np.array(byte_scale_values(q.format) if has_byte_scales(q.format) else (), np.float32),
    )
    return product.epilogue(y.reshape(*x.shape[:-1], -1), bias)
