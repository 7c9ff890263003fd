"""The steps that Pallas cannot express, written in Mosaic GPU itself.

The interpreter cannot run these. `stand_ins.py` has the same functions for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from jaxquant import compat
from jaxquant.formats.packing import CHUNK
from jaxquant.kernels.pallas_gpu.layouts import (
    PANEL_ROWS,
    PANEL_SUMS,
    QUADS,
    SCALAR,
    Ref,
    matrix_layout,
    source_layout,
)
from jaxquant.kernels.pallas_gpu.unpack import Word

mma = plgpu.mma


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def _constant(value: Word) -> ir.Value:
    return mgpu.c(int(np.uint32(value).view(np.int32)), _i32()) if isinstance(value, int) else value


def ptx(text: str, *operands: Word) -> ir.Value:
    """One instruction on 32-bit registers, without side effects."""
    return llvm.inline_asm(
        _i32(), list(map(_constant, operands)), text, "=r" + ",r" * len(operands)
    )


class _PtxOps:
    def shift(self, a: Word, bits: int) -> Word:
        return (arith.shli if bits > 0 else arith.shrui)(a, _constant(abs(bits))) if bits else a

    def add(self, a: Word, b: Word) -> Word:
        return arith.addi(_constant(a), _constant(b))

    def logic(self, fn: Callable[[Any, Any, Any], Any], a: Word, b: Word, c: Word) -> Word:
        return ptx(f"lop3.b32 $0, $1, $2, $3, {fn(0xF0, 0xCC, 0xAA) & 0xFF};", a, b, c)

    def permute(self, low: Word, high: Word, selector: Word) -> Word:
        return ptx("prmt.b32 $0, $1, $2, $3;", low, high, selector)


def _array(registers: list[ir.Value], result: Any) -> mgpu.FragmentedArray:
    zero = mgpu.c(0, mgpu.utils.dtype_to_ir_type(result.dtype))
    array = mgpu.FragmentedArray.splat(
        zero, result.shape, result.layout.to_mgpu(), is_signed=mgpu.utils.is_signed(result.dtype)
    )
    for index, register in zip(np.ndindex(array.registers.shape), registers, strict=True):
        array.registers[index] = register
    return array


def _vector_type(dtype: Any, length: int) -> ir.Type:
    return ir.VectorType.get((length,), mgpu.utils.dtype_to_ir_type(dtype))


def _as_word(register: ir.Value) -> ir.Value:
    bits = mgpu.bitwidth(register.type)
    word = mgpu.utils.bitcast(register, ir.IntegerType.get_signless(bits))
    return word if bits == 32 else arith.extui(_i32(), word)


def map_words(
    fn: Callable[..., list[Word]],
    panel: jax.Array,
    dtype: np.dtype,
    words: int,
    table: Sequence[jax.Array] = (),
    layout: Any = None,
) -> jax.Array:
    """Replaces each register of a panel by the `words` results of `fn(ops, word, *table)`.

    Four threads hold neighbouring registers of a row. All their first words come first.
    """
    columns = words * panel.shape[1] * max(1, panel.dtype.itemsize // dtype.itemsize)
    result = plgpu.ShapeDtypeStruct((len(panel), columns), dtype, layout or matrix_layout(dtype))
    return _map_registers(fn, [panel], source_layout(panel.dtype, dtype), table, result)


def map_quads(
    fn: Callable[..., list[Word]],
    quads: Sequence[jax.Array],
    dtype: np.dtype,
    table: Sequence[jax.Array] = (),
) -> jax.Array:
    """One chunk's weights, from `fn(ops, *words, *table)` with a thread's words of `quads`."""
    result = plgpu.ShapeDtypeStruct((len(quads[0]), CHUNK), dtype, matrix_layout(dtype))
    return _map_registers(fn, quads, QUADS, table, result)


def _map_registers(
    fn: Callable[..., list[Word]],
    panels: Sequence[jax.Array],
    layout: Any,
    table: Sequence[jax.Array],
    result: Any,
) -> jax.Array:
    arg_types = (*[layout] * len(panels), *[SCALAR] * len(table))

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=result)
    def inline(_: Any, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        entries = [word.registers.item() for word in arrays[len(panels) :]]
        register_type, registers = _vector_type(result.dtype, 4 // result.dtype.itemsize), []
        sources = np.stack([panel.registers for panel in arrays[: len(panels)]], axis=-1)
        for two_rows in sources.reshape(-1, 2, len(panels)):
            top, bottom = (fn(_PtxOps(), *map(_as_word, row), *entries) for row in two_rows)
            for pair in zip(top, bottom, strict=True):
                registers += [mgpu.utils.bitcast(word, register_type) for word in pair]
        return _array(registers, result)

    return inline(*panels, *table)


def gather(ref: Ref, indices: jax.Array, layout: Any) -> jax.Array:
    """`ref[indices]`, for a vector in global memory and indices that lie within it."""
    result = plgpu.ShapeDtypeStruct(indices.shape, ref.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(compat.read_only(plgpu.RefType()), layout), return_type=result)
    def inline(_: Any, ref: ir.Value, indices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        length = layout.to_mgpu().vector_length

        def load(register: ir.Value, lane: int) -> ir.Value:
            index = arith.index_castui(ir.IndexType.get(), vector.extract(register, [], [lane]))
            return memref.load(ref, [index])

        register_type = _vector_type(result.dtype, length)
        registers = [
            vector.from_elements(register_type, [load(register, i) for i in range(length)])
            for register in indices.registers.flat
        ]
        return _array(registers, result)

    return inline(ref, indices)


def column(quads: jax.Array, index: int) -> jax.Array:
    """`quads[:, index]` of a 32-bit panel, passed from the one thread of a row that holds it."""
    return _shared(quads, index, plgpu.ShapeDtypeStruct(quads.shape[:1], quads.dtype, PANEL_ROWS))


def repeated_column(quads: jax.Array, index: int) -> jax.Array:
    """The same, in all four columns."""
    return _shared(quads, index, plgpu.ShapeDtypeStruct(quads.shape, quads.dtype, QUADS))


def _shared(quads: jax.Array, index: int, result: Any) -> jax.Array:
    @plgpu.inline_mgpu(arg_types=(QUADS,), return_type=result)
    def inline(_: Any, quads: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def share(register: ir.Value) -> ir.Value:
            word = _as_word(register)
            # 0x1c1f keeps the source lane within the thread's own four.
            text = f"shfl.sync.idx.b32 $0, $1, {index}, 0x1c1f, 0xffffffff;"
            word = llvm.inline_asm(_i32(), [word], text, "=r,r", has_side_effects=True)
            return mgpu.utils.bitcast(word, register.type)

        return _array([share(r) for r in quads.registers.flat], result)

    return inline(quads)


def synchronize() -> None:
    """Orders the warps' own use of shared memory."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def store_transposed(ref: Ref, panel: jax.Array) -> None:
    """`ref[...] = panel.T`, in global memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PANEL_SUMS))
    def inline(_: Any, ref: ir.Value, panel: mgpu.FragmentedArray) -> None:
        panel = panel.to_layout(mgpu.WGMMA_TRANSPOSED_LAYOUT)
        panel.store_untiled(mgpu.memref_transpose(ref, (1, 0)), optimized=False)

    inline(ref, panel)
