"""The optional C++ back end for x86-64 CPUs with AVX2, and Arm CPUs with dot products."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.elements import Element, Packing, Table
from jaxquant.formats.format import element_of, group_length, has_byte_scales
from jaxquant.formats.packing import CHUNK
from jaxquant.formats.qarray import (
    QArray,
    RotatedQArray,
    depth_of,
    group_length_or_zero,
    groups_fill_chunks,
)
from jaxquant.formats.scales import byte_scale_values
from jaxquant.formats.trees import Shape, Shaped
from jaxquant.formats.trellis import value_table
from jaxquant.kernels import interface
from jaxquant.kernels.device import Device
from jaxquant.kernels.interface import Matrices, Operands, Product
from jaxquant.kernels.routing import flat_bounds, flat_index, plain_types
from jaxquant.kernels.window import Window
from jaxquant.native import library
from jaxquant.native.library import Unit

_MOST_GEMV_ROWS = 3  # kMostGemvRows in codes.h
_MOST_SUMMED_ROWS, _MOST_SUMMED_DEPTH = 4, 512  # As in weighted_sum.h
_LEAST_ROUNDED_ROWS = 32  # With fewer, decoding to bfloat16 costs more than it saves.


def refusal(x: Shaped, w: Matrices, product: Product, device: Device) -> str | None:
    if not isinstance(w, QArray):
        return library.load_failure() or _float_refusal(x, w, product)
    return group_refusal(w) or library.load_failure()


def _float_refusal(x: Shaped, w: jax.Array, product: Product) -> str | None:
    if not x.dtype == w.dtype == jnp.bfloat16:
        return "it takes only quantized weights, or two operands in bfloat16"
    if product.summed or product.window:
        return "it takes a float weight only in a plain product"
    if not library.bfloat16_unit():
        return "this CPU has no instructions for bfloat16"
    if jax.export.is_symbolic_dim(x.shape[-2]) or x.shape[-2] < _LEAST_ROUNDED_ROWS:
        return f"it takes a float weight only with {_LEAST_ROUNDED_ROWS} rows or more"
    return None


def group_refusal(q: QArray) -> str | None:
    if element_of(q.format).trellis:
        return interface.group_refusal(q)
    if groups_fill_chunks(q) or group_length_or_zero(q) == CHUNK // 2:
        return None
    return f"group_size={q.format.group_size} is not {CHUNK // 2} or a multiple of {CHUNK}"


def describe(x: Shaped, q: QArray, product: Product, device: Device) -> str:
    if unit := _unit(x.dtype, x.shape[-2], product):
        return f"{unit} GEMM"
    has_multirow_gemv = groups_fill_chunks(q) and (
        element_of(q.format).packing is Packing.NIBBLES or q.format.element == "int8"
    )
    if (
        product.transposed
        and x.shape[-2] <= _MOST_SUMMED_ROWS
        and q.shape[-1] <= _MOST_SUMMED_DEPTH
    ):
        return f"{library.instructions()} GEMV"
    most_rows = _MOST_GEMV_ROWS if has_multirow_gemv else 1
    is_gemv = x.shape[-2] <= most_rows and not product.transposed
    return f"{library.instructions()} {'GEMV' if is_gemv else 'batch-reduce GEMM'}"


def _unit(dtype: np.dtype, rows: int, product: Product) -> Unit:
    """A unit rounds both operands to bfloat16, so the caller must have accepted as much."""
    if rows < _LEAST_ROUNDED_ROWS or not (product.compute or dtype == jnp.bfloat16):
        return Unit.NONE
    unit = library.bfloat16_unit()
    return Unit.NONE if product.compute and unit is Unit.DOTS else unit  # Bytes are faster still.


def takes_rotation(operands: Operands, product: Product) -> bool:
    return not product.transposed


def run(operands: Operands, product: Product, device: Device) -> jax.Array:
    """Reads indexed matrices and the patches of an image in place, without copying them."""
    x, q, bias, index, bounds = operands
    if not isinstance(q, QArray):
        return product.finish(_in_bfloat16(x, q, product), bias)
    shape, parts = product.sums_shape(x, q), math.prod(operands.batch_shape)
    matrices = None if index is None else flat_index(index, q)
    bounds = None if bounds is None else flat_bounds(operands).ravel()
    positions, runs, run_length, inner = None, None, 0, x.shape[-1]
    if product.window and not product.transposed:
        positions, runs, run_length = _patch_offsets(product.window)
        inner = math.prod(product.window.image)
    rows = plain_types(operands, product, device)[0].shape[-2]
    bfloat16_unit = _unit(x.dtype, rows, product)
    # The kernels widen rows as they lay them out. A few weighted sums read x where it lies.
    is_widened = x.dtype == jnp.bfloat16 and positions is None and rows >= _LEAST_ROUNDED_ROWS
    x = (x if is_widened else x.astype(jnp.float32)).reshape(parts, -1, inner)

    element, is_int8 = element_of(q.format), product.compute == "int8" and not bfloat16_unit
    table, unit = _in_small_integers(element) if is_int8 else (element.table or (), 1.0)
    if element.trellis:
        table = (*element.trellis.coarse, *element.trellis.fine, *value_table(element).flat)
    centre = None if q.centre is None else q.centre.astype(jnp.float32)
    input_scales = q.input_scales if isinstance(q, RotatedQArray) else None
    has_float_scales = not has_byte_scales(q.format) and not q.format.scale_bits
    interleaved = product.interleaved if has_float_scales and q.scales.shape[-2] > 1 else 0
    by_row = jax.tree.map(lambda a: _as_stored(a, interleaved), (q.codes, q.scales, q.offsets))
    codes, scales, offsets, *by_matrix = jax.tree.map(
        lambda leaf: lax.collapse(leaf, 0, q.ndim - 2),
        (*by_row, q.block_scales, centre, input_scales),
    )
    optional = [offsets, *by_matrix, matrices, bounds, positions, runs]
    settings = settings_of(q)._replace(
        given=sum(1 << i for i, operand in enumerate(optional) if operand is not None),
        run_length=run_length,
        interleaved=math.prod(q.shape[q.ndim - 2 - interleaved : -2]),
        bfloat16_unit=bfloat16_unit,
        transposed=product.transposed,
        int8=is_int8,
        most_swamped=product.second_byte.value,
    )
    y = _call(x, (parts, math.prod(shape[:-1]) // parts, shape[-1]))(
        codes,
        scales,
        *(operand for operand in optional if operand is not None),
        settings=np.array(settings, np.int64),
        table=np.array(table, np.float32),
        unit=np.float32(unit),
        tree=np.array(byte_scale_values(q.format) if has_byte_scales(q.format) else (), np.float32),
    )
    return product.finish(y.reshape(shape), bias)


def _in_bfloat16(x: jax.Array, w: jax.Array, product: Product) -> jax.Array:
    matrices = w.reshape(-1, *w.shape[-2:])
    rows = x.reshape(len(matrices), -1, x.shape[-1])
    settings = library.Settings(
        instructions=library.INSTRUCTIONS.index(library.instructions()),
        bfloat16_unit=library.bfloat16_unit(),
        transposed=product.transposed,
    )
    absent = np.zeros(0, np.float32)
    y = _call(rows, (*rows.shape[:2], product.outer(w)))(
        matrices,
        absent,
        settings=np.array(settings, np.int64),
        table=absent,
        unit=np.float32(1),
        tree=absent,
    )
    return y.reshape(product.sums_shape(x, w))


def _call(x: jax.Array, shape: Shape) -> Callable[..., jax.Array]:
    """Under `shard_map` the result varies as x does, which its type must say."""
    result = jax.typeof(x).update(shape=shape, dtype=np.dtype(np.float32), weak_type=False)
    return functools.partial(jax.ffi.ffi_call(library.TARGET, result), x)


def settings_of(q: QArray) -> library.Settings:
    """Those that follow from the format and the CPU."""
    element = element_of(q.format)
    return library.Settings(
        bits=element.bits,
        exponent_bits=0 if element.float8 is None else jnp.finfo(element.float8).nexp,
        trellis=bool(element.trellis),
        group=group_length(q.format, depth_of(q)),
        block=q.format.double_quant or q.format.scale_block,
        scale_bits=q.format.scale_bits,
        instructions=library.INSTRUCTIONS.index(library.instructions()),
    )


def _as_stored(leaf: jax.Array, interleaved: int) -> jax.Array:
    """Undoes the transpose that put the batch axes first, so that XLA drops both."""
    return jnp.moveaxis(leaf, -2, -2 - interleaved).reshape(leaf.shape)


def _in_small_integers(element: Element) -> tuple[Table, float]:
    """The table of int8 compute and its unit. On AVX2, smaller integers are faster."""
    if not element.table:
        return (), 1.0
    factor = math.gcd(*element.int8_table)
    return tuple(step // factor for step in element.int8_table), element.int8_unit * factor


def _patch_offsets(window: Window) -> tuple[jax.Array, jax.Array, int]:
    """Where in a flat image each patch starts, where in a patch each run does, and a run's length.

    A run is as many of a patch's values as lie side by side in the image.
    """
    steps = [math.prod(window.image[axis + 1 :]) for axis in range(window.ndim)]
    strides = [step * stride for step, stride in zip(steps, window.strides, strict=True)]
    gaps = [step * dilation for step, dilation in zip(steps, window.dilations, strict=True)]
    sizes, run_length = list(window.sizes), 1
    while sizes and (sizes[-1] == 1 or gaps[-1] == run_length):
        run_length *= sizes.pop()
        gaps.pop()
    return _offsets(window.positions, strides), _offsets(sizes, gaps), run_length


def _offsets(counts: Sequence[int], steps: Sequence[int]) -> jax.Array:
    offsets = jnp.zeros(1, jnp.int32)
    for count, step in zip(counts, steps, strict=True):
        offsets = (offsets[:, None] + step * jnp.arange(count, dtype=jnp.int32)[None]).ravel()
    return offsets
