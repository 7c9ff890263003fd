"""`QArray`: a pytree of packed codes and scales that stands for a float array."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np

from jaxquant.compat import mapped_axis, unmapped
from jaxquant.formats.format import Format, element_of, group_count, group_length, is_integer
from jaxquant.formats.packing import CHUNK, words_per_chunk
from jaxquant.formats.trees import nbytes_of, register_with_flax


@dataclasses.dataclass(frozen=True)
class MappedArray:
    """Describes the scales while `vmap` maps them, without keeping their tracer alive.

    `vmap` does not tell a pytree its `out_axes`. So this record travels in the tree's structure,
    and is compared with the scales of the `QArray` that `vmap` builds as its result.
    """

    shape: tuple[int, ...]  # Of one example.
    axis: int
    size: int
    nesting: int  # How many calls of `vmap` are mapping it.
    stacked_id: int  # Of the array that holds all the examples.

    @classmethod
    def of(cls, a: Any) -> MappedArray | None:
        if (axis := mapped_axis(a)) is None:
            return None
        return cls(a.shape, axis, unmapped(a).shape[axis], _vmap_nesting(a), id(unmapped(a)))

    def axes_in(self, result: Any) -> set[int]:
        """The `out_axes` that could have stacked this array into `result`, which may be none."""
        shape = getattr(result, "shape", ())
        if len(shape) != len(self.shape) + 1 or _vmap_nesting(result) != self.nesting - 1:
            return set()
        if id(result) == self.stacked_id:
            return {self.axis}
        return {
            axis
            for axis in range(len(shape))
            if axis != self.axis and shape == (*self.shape[:axis], self.size, *self.shape[axis:])
        }


def _vmap_nesting(a: Any) -> int:
    return 0 if unmapped(a) is None else 1 + _vmap_nesting(unmapped(a))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the axes of the array lie in the leaves.

    An array has stack axes (the leading ones), grouped axes (which groups run along) and channel
    axes (the rest). The leaves keep the stack and channel axes, in order, and flatten the grouped
    ones into a last axis. Nothing here depends on how many stack axes there are, or on a size that
    sharding changes, so `vmap`, `scan` and `shard_map` can slice the leaves.
    """

    grouped: tuple[int, ...]  # Counted from the end, in the order in which they are flattened.
    inner_sizes: tuple[int, ...]  # Of all grouped axes but the first, whose size is derived.
    channel_ndim: int
    padding: int  # Weights added to each channel to fill its last chunk.
    # Under `vmap`, a note on the scales. It is not compared, so the tree's structure is the same.
    mapped: MappedArray | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, shape: Sequence[int], axes: Sequence[int], batch_dims: int) -> Layout:
        """For an array of `shape` whose groups run along `axes`, after `batch_dims` stack axes."""
        return cls(
            grouped=tuple(axis - len(shape) for axis in axes),
            inner_sizes=tuple(shape[axis] for axis in axes[1:]),
            channel_ndim=len(shape) - len(axes) - batch_dims,
            padding=-math.prod(shape[axis] for axis in axes) % CHUNK,
        )


def checked_layout(shape: tuple[int, ...], axis: Any, batch_dims: Any) -> Layout:
    """The layout that the arguments of `quantize` ask for."""
    axes = _checked_axes(axis, shape)
    most = min(axes, default=0)
    if batch_dims is None:
        batch_dims = max(0, min(most, len(shape) - 2))
    elif not (is_integer(batch_dims) and 0 <= batch_dims <= most):
        raise ValueError(
            f"batch_dims={batch_dims!r} is not allowed for shape {shape} and axis={axes}; stacking "
            f"axes come before `axis`, so use an integer from 0 to {most}."
        )
    return Layout.of(shape, axes, int(batch_dims))


def _checked_axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    ndim = len(shape)
    if axis is None:
        return (max(0, ndim - 2),) if ndim else ()
    given = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if all(is_integer(a) and -ndim <= a < ndim for a in given):
        axes = tuple(int(a) % ndim for a in given)
        if len(set(axes)) == len(axes) and (axes or not ndim):
            # The size of the first is derived by dividing by the others, so a zero goes first.
            return tuple(sorted(axes, key=lambda a: shape[a] > 0))
    raise ValueError(
        f"axis={axis!r} is not allowed for shape {shape}; use an integer from {-ndim} to "
        f"{ndim - 1}, or a tuple of distinct ones."
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A quantized array. Make one with `quantize`; use it with `@`, `quantized` or `dequantize`.

    It passes through `jit`, `vmap`, `scan`, `device_put` and checkpointers like any pytree.
    Its public attributes are `shape`, `ndim`, `size`, `dtype`, `format`, `axis`, `nbytes`,
    `bits_per_weight` and `T`; the leaves are not.

    Each weight is stored as an integer `level`, and each group of weights has one `scale`:

      weight = value(level) * scale        # offset=None
      weight = (level - offset) * scale    # offset="int"
      weight = level * scale + offset      # offset="float"

    `value(level)` is `level - 2**(bits - 1)` for an integer element, and otherwise an entry of its
    table or an 8-bit float. In a trellis it also depends on the levels before it. A scale that is
    stored in a byte is `table[byte] * block_scale + centre`, where the format may leave out the
    last two. Under `scale_bits`, a scale or an offset is a small integer times its block's float.
    A rotation or a permutation is undone last.

    These always hold:

    - No leaf holds float weights. The codes of each channel are one row, padded to a multiple of 32
      weights. `shape` is derived from the leaves.
    - Every leaf starts with the axes that stack matrices, so slicing the leaves slices the stack.
    - If a weight was NaN or infinite, its whole group decodes as NaN.

    Example:
      >>> q = jq.quantize(jnp.ones((128, 8)), "int4")
      >>> q.shape, q.axis, q.nbytes
      ((128, 8), 0, 576)
      >>> (jnp.ones(128) @ q).shape
      (8,)
    """

    # Under `scale_bits`, the scales, offsets and block scales are as `block_scales.py` describes.
    codes: jax.Array  # [*stack, *channels, words]
    scales: jax.Array  # [*stack, *channels, groups], with ones for a per-tensor scale.
    offsets: jax.Array | None  # Shaped as `scales`: uint8 zero points, or floats.
    block_scales: jax.Array | None  # [*stack, blocks], under double quantization or FP8 scales.
    centre: jax.Array | None  # [*stack, 1], under double quantization.
    format: Format = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})

    if TYPE_CHECKING:  # `ops/operators.py` supplies these, since they build on this class.

        @property
        def T(self) -> QArray: ...
        def __matmul__(self, x: jax.typing.ArrayLike) -> jax.Array: ...
        def __rmatmul__(self, x: jax.typing.ArrayLike) -> jax.Array: ...

    # Makes `numpy_array @ q` defer to `__rmatmul__`.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        register_with_flax(type(self))
        # This runs whenever a tree is unflattened, so the usual case is kept short.
        if self.layout.mapped or isinstance(self.scales, jax.core.Tracer):
            _check_in_axis(self)
            _check_out_axis(self)
            if (mapped := MappedArray.of(self.scales)) != self.layout.mapped:
                vars(self)["layout"] = dataclasses.replace(self.layout, mapped=mapped)

    @property
    def ndim(self) -> int:
        return len(self.codes.shape) - 1 + len(self.layout.grouped)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float array."""
        inner = self.layout.inner_sizes
        first = depth_of(self) // max(1, math.prod(inner))
        sizes = dict(zip(grouped_axes(self), (first, *inner), strict=False))
        sizes.update(zip(kept_axes(self), self.codes.shape[:-1], strict=True))
        return tuple(sizes[axis] for axis in range(self.ndim))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int | tuple[int, ...]:
        """The axis that groups run along, or a tuple if there are several."""
        axes = grouped_axes(self)
        return axes[0] if len(axes) == 1 else axes

    @property
    def nbytes(self) -> int:
        """The bytes of everything stored: codes, scales, offsets and padding."""
        return nbytes_of(self)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.size if self.size else 0.0

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A QArray is not converted to an array implicitly. Wrap the function that uses it in "
            "`jaxquant.quantized`, or call `jaxquant.dequantize` for the float values."
        )

    def __repr__(self) -> str:
        if not getattr(self.codes, "shape", None):  # JAX also puts placeholders in the leaves.
            return f"QArray({self.format}, codes={self.codes!r})"
        return f"QArray({self.dtype}{list(self.shape)}, {self.format}, axis={self.axis})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RotatedQArray(QArray):
    """A `QArray` whose format has `rotate=True`. See `rotation.py`.

    It is a class of its own because checkpointers record even the leaves that are None, so a new
    field of `QArray` would not fit the checkpoints that users have.
    """

    # [*stack, *ones, depth], padded to whole blocks, so that `validate` sees a shard that cuts one.
    # `T` can make a stack axis a channel axis.
    # None stands for the fixed signs. A cache would otherwise hold them for every token.
    input_scales: jax.Array | None
    # Without input scales: the depth, or 0 if that is whole blocks. In a trellis, the same for its
    # runs. `validate` compares it with the codes, to catch a shard that cuts a block or a run.
    uneven_depth: int = dataclasses.field(default=0, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PermutedQArray(QArray):
    """A `QArray` whose depth is stored in the order that makes each of its groups a run."""

    order: jax.Array  # int32 [*stack, *ones, depth]. Place `k` of a row holds weight `order[k]`.


def _check_in_axis(q: QArray) -> None:
    """`vmap` slices each leaf along the same axis, whatever that axis means for the leaf."""
    mapped = mapped_axis(q.codes)
    if mapped is None or not q.layout.grouped:
        return
    is_valid = mapped <= min(grouped_axes(q))
    if not q.format.scale_bits and (blocks_axis := mapped_axis(q.block_scales)) is not None:
        is_valid &= mapped == blocks_axis <= stack_ndim(q)
    if not is_valid:
        raise ValueError(
            f"vmap cannot map over axis {mapped} of this QArray's leaves. It takes a stack axis, "
            "counted from the front. Move the axis to the front before you quantize, or call vmap "
            "inside the function that `jaxquant.quantized` wraps."
        )


def _check_out_axis(q: QArray) -> None:
    """`vmap` stacks each leaf along the same axis, which must be a stack axis of the array."""
    if q.layout.mapped is None or not q.layout.grouped:
        return
    axes = q.layout.mapped.axes_in(q.scales)
    if not axes or 0 in axes:
        return
    last = min(grouped_axes(q)) - 1 if q.block_scales is None else stack_ndim(q) - 1
    if max(axes) > last:
        raise ValueError(
            "vmap can stack QArrays only along a stack axis, counted from the front, so leave "
            "out_axes at 0. For another order, quantize the whole stack at once, with `axis=`."
        )


def is_qarray(value: object) -> bool:
    return isinstance(value, QArray)


def padded_depth_of(q: QArray) -> int:
    return q.codes.shape[-1] * CHUNK // words_per_chunk(element_of(q.format))


def depth_of(q: QArray) -> int:
    """The weights in one channel: the product of the grouped axes."""
    return padded_depth_of(q) - q.layout.padding


def group_length_of(q: QArray) -> int:
    """The weights of one channel that share a scale. Its last group may be shorter."""
    return group_length(q.format, depth_of(q))


def group_count_of(q: QArray) -> int:
    """The groups in one channel."""
    return group_count(q.format, depth_of(q)) if q.format.scale_bits else q.scales.shape[-1]


def row_leaves(q: QArray) -> dict[str, jax.Array]:
    """By name, the leaves that have the channel axes."""
    names = ("codes", "scales", "offsets", *["block_scales"] * bool(q.format.scale_bits))
    return {name: leaf for name in names if (leaf := getattr(q, name)) is not None}


def group_length_or_zero(q: QArray) -> int:
    """The length of a group, or 0 if a channel has one scale. Any length divides 0, as in `gcd`."""
    return group_length_of(q) if group_count_of(q) > 1 else 0


def groups_fill_chunks(q: QArray) -> bool:
    """Whether all the weights of each chunk share a scale, as the fast kernels need."""
    return group_length_or_zero(q) % CHUNK == 0


def stack_ndim(q: QArray) -> int:
    return len(q.codes.shape) - 1 - q.layout.channel_ndim


def grouped_axes(q: QArray) -> tuple[int, ...]:
    return tuple(axis + q.ndim for axis in q.layout.grouped)


def kept_axes(q: QArray) -> tuple[int, ...]:
    """The stack and channel axes. Axis `i` of the codes is `kept_axes(q)[i]` of the array."""
    grouped = grouped_axes(q)
    return tuple(axis for axis in range(q.ndim) if axis not in grouped)
