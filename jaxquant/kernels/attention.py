"""Calls the native kernel for `softmax(steps(queries @ keys.T)) @ values`.

It reads every operand where it lies, by strides. The scores have some leading axes, and then one
for the keys. The first leading axes count heads, each of which has keys and values of its own, and
the rest count the rows of a head.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant.formats.format import element_of, has_byte_scales
from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import byte_scale_values
from jaxquant.formats.trees import Shape
from jaxquant.kernels.native import settings_of
from jaxquant.native import library
from jaxquant.native.library import Unit

MOST_AXES, MOST_HEAD_SIZE = 8, 512  # As in attention_problem.h.
MOST_STEPS = 32  # As in attention_call.cc.
MOST_FEW_ROWS = 16  # As in attention_few_rows.h. So few are always multiplied in floats.

# In values: one for each leading axis, then that of the keys, then that of a head's depth.
Strides = tuple[int, ...]


class Strided(NamedTuple):
    array: jax.Array
    strides: Strides


class PackedCache(NamedTuple):
    """A `QArray` whose rows are keys or values. It is seen as a stack of `[keys, depth]`."""

    q: QArray
    strides: Strides  # In matrices.
    interleaved: int  # How many rows lie from one key to the next.
    layer_matrices: int
    layer: jax.Array | None  # Which run of `layer_matrices` to read, if `q` holds several.


class Kind(enum.IntEnum):
    """As `ScoreStep::Kind`."""

    MULTIPLY, ADD, TANH, MASK, COMPARE = range(5)


class Relation(enum.IntFlag):
    """Of a row's integer to a key's."""

    LESS, EQUAL, GREATER = 1, 2, 4


class Step(NamedTuple):
    kind: Kind
    operand: Strided | None = None  # Floats, a mask, or an int32 for each row.
    # A score that a mask or a comparison does not keep becomes `fill`, or has it added.
    fill: jax.Array | None = None
    adds: bool = False
    of_keys: Strided | None = None
    relations: Relation = Relation(0)  # Those in which a score is kept.


class Sizes(NamedTuple):
    heads: Shape
    rows: Shape
    keys: int
    key_depth: int
    value_depth: int


def attend(
    sizes: Sizes,
    queries: Strided,
    caches: Sequence[Strided | PackedCache],
    scale: ArrayLike,
    steps: Sequence[Step],
    result_strides: Strides,
    unit: Unit,
) -> jax.Array:
    """The flat float32 result, from the `caches` of keys and values. `scale` precedes `steps`."""
    call = _Call()
    call.numbers += [library.INSTRUCTIONS.index(library.instructions()), unit]
    call.numbers += [len(sizes.heads), len(sizes.rows), *sizes.heads, *sizes.rows, *sizes[2:]]
    call.add_array(queries)
    for cache in caches:
        call.add_cache(cache, sizes.keys)
    call.numbers += result_strides
    call.add_scalar(scale)
    call.numbers.append(len(steps))
    for step in steps:
        call.add_step(step)
    size = math.prod((*sizes.heads, *sizes.rows, sizes.value_depth))
    run = jax.ffi.ffi_call(library.ATTENTION_TARGET, jax.ShapeDtypeStruct((size,), np.float32))
    return run(*call.buffers, settings=np.array(call.numbers, np.int64))


class _Call:
    """Lists the numbers and the buffers in the order in which attention_call.cc reads them."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.buffers: list[ArrayLike] = []

    def add_array(self, strided: Strided) -> None:
        self.buffers.append(strided.array)
        self.numbers += strided.strides

    def add_scalar(self, value: ArrayLike) -> None:
        self.buffers.append(jnp.asarray(value, jnp.float32))

    def add_optional(self, buffer: ArrayLike | None) -> None:
        self.numbers.append(buffer is not None)
        self.buffers += [] if buffer is None else [buffer]

    def add_cache(self, cache: Strided | PackedCache, keys: int) -> None:
        self.numbers.append(isinstance(cache, PackedCache))
        if isinstance(cache, Strided):
            return self.add_array(cache)
        q, table = cache.q, element_of(cache.q.format).table
        self.numbers += settings_of(q)._replace(interleaved=cache.interleaved)
        codes, scales, offsets = jax.tree.map(
            lambda leaf: leaf.reshape(-1, keys, leaf.shape[-1]), (q.codes, q.scales, q.offsets)
        )
        self.buffers += [codes, scales]
        self.add_optional(offsets)
        self.add_optional(np.array(table, np.float32) if table else None)
        tree = (
            np.array(byte_scale_values(q.format), np.float32) if has_byte_scales(q.format) else None
        )
        self.add_optional(tree)
        self.numbers.append(cache.layer_matrices)
        self.add_optional(cache.layer)
        self.numbers += cache.strides

    def add_step(self, step: Step) -> None:
        self.numbers.append(step.kind)
        if step.operand:
            self.add_array(step.operand)
        if step.fill is not None:
            self.add_scalar(step.fill)
            self.numbers.append(step.adds)
        if step.of_keys:
            self.add_array(step.of_keys)
            self.numbers.append(step.relations)
