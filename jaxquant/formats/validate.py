"""Checks that the leaves of a `QArray` agree with one another."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxquant.formats.basis import basis_leaves
from jaxquant.formats.block_scales import block_count, bytes_in_block, floats_in_block
from jaxquant.formats.elements import E4M3
from jaxquant.formats.format import FLOAT_DTYPES, element_of, group_count, has_byte_scales
from jaxquant.formats.packing import ceil_div, round_up, word_dtype, words_per_chunk
from jaxquant.formats.qarray import QArray, RotatedQArray, depth_of, stack_ndim
from jaxquant.formats.rotation import BLOCK, SCALE_DTYPE, uneven_depth_of

_BYTES = (jnp.dtype("uint8"),)
_SHARD_MAP_ADVICE = (
    " Under `shard_map`, a shard must hold whole groups or blocks, and a multiple of 32 weights "
    "along them, or of 64 if they are rotated, or of 256 in a trellis. It cannot cut a matrix of "
    "double-quantized scales or the depth of a permuted weight. For those, "
    "call `shard_map` inside the function that `jaxquant.quantized` wraps, with the specs of the "
    "float weights."
)


def validate(q: QArray) -> None:
    """Raises if the leaves were sliced, stacked or cast in a way that no longer fits the format."""
    if problem := inconsistency(q):
        fmt = q.format
        per_channel = fmt if fmt.scale_bits else dataclasses.replace(fmt, group_size="channel")
        if not inconsistency(dataclasses.replace(q, format=per_channel)):
            # A checkpointer restores leaves into whatever format its template has.
            problem += f". If they come from a checkpoint, restore it as {per_channel}"
        raise ValueError(
            f"The leaves of this QArray do not belong together: {problem}. When mapping over a "
            "tree, pass `is_leaf=lambda a: isinstance(a, jaxquant.QArray)` to keep each one whole."
            + (_SHARD_MAP_ADVICE if jax.sharding.get_abstract_mesh().manual_axes else "")
        )


def inconsistency(q: QArray) -> str | None:
    fmt, element, shape = q.format, element_of(q.format), q.codes.shape
    if stack_ndim(q) < 0 or shape[-1] % words_per_chunk(element) or depth_of(q) < 0:
        return f"codes has shape {shape}, which is not whole channels of whole chunks"
    stack, channels = shape[: stack_ndim(q)], shape[stack_ndim(q) : -1]
    if fmt.group_size == "tensor":
        channels = (1,) * len(channels)
    groups = (*channels, group_count(fmt, depth_of(q)))
    expected = {
        "codes": (shape, (word_dtype(element),)),
        "scales": ((*stack, *groups), _BYTES if has_byte_scales(fmt) else FLOAT_DTYPES),
    }
    if fmt.offset:
        expected["offsets"] = ((*stack, *groups), _BYTES if fmt.offset == "int" else FLOAT_DTYPES)
    if fmt.scale_bits:
        count = block_count(fmt, depth_of(q))
        packed = ((*shape[:-1], count * bytes_in_block(fmt)), _BYTES)
        expected |= dict.fromkeys(expected.keys() - {"codes"}, packed)
        expected["block_scales"] = ((*shape[:-1], count * floats_in_block(fmt)), FLOAT_DTYPES)
    if fmt.double_quant:
        blocks = max(1, ceil_div(math.prod(groups), fmt.double_quant))
        expected["block_scales"] = ((*stack, blocks), FLOAT_DTYPES)
        expected["centre"] = ((*stack, 1), FLOAT_DTYPES)
    if fmt.scale_dtype == E4M3:
        expected["block_scales"] = ((*stack, 1), FLOAT_DTYPES)
    if isinstance(q, RotatedQArray) and q.uneven_depth != uneven_depth_of(q):
        cut = "a run of the trellis" if element.trellis else "a block of the rotation"
        return f"codes has shape {shape}, which cuts {cut}"
    for name, basis in basis_leaves(q).items():
        given = getattr(basis, "shape", ())
        varied = [n if given[i : i + 1] == (n,) else 1 for i, n in enumerate(shape[:-1])]
        sizes = (*stack, *varied[len(stack) :])
        if fmt.rotate:
            expected[name] = ((*sizes, round_up(depth_of(q), BLOCK)), (SCALE_DTYPE,))
        else:
            expected[name] = ((*sizes, depth_of(q)), (jnp.dtype("int32"),))
    for name, (wanted, dtypes) in expected.items():
        leaf = getattr(q, name)
        if getattr(leaf, "shape", None) != wanted:
            return f"{name} has shape {getattr(leaf, 'shape', None)}, and its codes need {wanted}"
        if leaf.dtype not in dtypes:
            return f"{name} has dtype {leaf.dtype}, not {' or '.join(d.name for d in dtypes)}"
    return None
