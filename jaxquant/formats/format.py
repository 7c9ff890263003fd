"""`Format`: the description of how an array is quantized."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant.formats.elements import E4M3, E8M0, ELEMENTS, Element, Table, find_element
from jaxquant.formats.packing import OCTET, ceil_div, round_up

FLOAT_DTYPES = (jnp.dtype("float32"), jnp.dtype("bfloat16"), jnp.dtype("float16"))

_TABLE_RANGE = (1e-6, 1e6)  # So that a weight divided by it still has a float32 scale.
_WEIGHTS_IN_BLOCK = 256  # By default, under `scale_bits`.

GroupSize = int | Literal["channel", "tensor"]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Format:
    """How weights are stored. Frozen and hashable, so it can be a static argument.

    Args:
      element: `"int2"` to `"int8"`, `"nf4"`, `"fp4_e2m1"`, `"fp4_bnb"`, `"fp8_e4m3"`,
        `"fp8_e5m2"`, `"mxfp4"`, `"mxfp8"`, `"nvfp4"`, `"trellis2"` to `"trellis5"`, or a tuple of
        16 values. A trellis is the most accurate for its size, and the slowest to quantize.
      group_size: how many consecutive weights share a scale: a number, `"channel"` (the whole
        quantized axis) or `"tensor"` (the whole matrix). By default the standard's for MX and
        NVFP4, `"channel"` for FP8, 256 for a trellis, and else 64.
      offset: `None` for a symmetric range, `"int"` for a zero point per group, or `"float"` for
        a float added per group, as in GGUF. Integer elements only.
      scale_dtype: float32, bfloat16 or float16, which also hold float offsets and the block scales
        of double quantization; `float8_e8m0fnu`, a power of two; or `float8_e4m3fn`, under one
        float32 scale for the matrix. By default the standard's for MX and NVFP4, bfloat16 for a
        trellis, and else float32.
      double_quant: store each scale in one byte. `True` uses blocks of `group_size` scales (256
        for `"channel"`), and a number sets that block size.
      rotate: mix each run of 64 weights before rounding, which spreads out the large ones. Products
        undo it on the activations. It pays with calibration, which also scales each input.
        A trellis is always rotated, and by default nothing else is.
      scale_bits: store each scale and float offset as an integer of 2 to 8 bits, which multiplies
        a float of `scale_dtype` for each block of groups, as in GGUF's K types.
      scale_block: the groups in such a block, a multiple of 8. By default they hold 256 weights.

    Example:
      >>> fmt = jq.Format("int4", group_size=128, scale_dtype="bfloat16")
      >>> jq.quantize(jnp.ones((256, 8)), fmt).bits_per_weight
      4.125
    """

    element: str | Table
    group_size: GroupSize
    offset: Literal["int", "float"] | None
    scale_dtype: np.dtype
    double_quant: int
    rotate: bool = False
    scale_bits: int = 0
    scale_block: int = 0

    def __init__(
        self,
        element: str | Sequence[float] | ArrayLike,
        *,
        group_size: GroupSize | None = None,
        offset: Literal["int", "float"] | None = None,
        scale_dtype: DTypeLike | None = None,
        double_quant: bool | int = False,
        rotate: bool | None = None,
        scale_bits: int = 0,
        scale_block: int = 0,
    ) -> None:
        element = _checked_element(element)
        entry = find_element(element)
        group_size = _checked_group_size(group_size, entry)
        scale_dtype = entry.scale_dtype if scale_dtype is None else scale_dtype
        dtype = float_dtype("scale_dtype", scale_dtype, (*FLOAT_DTYPES, E8M0, E4M3))
        if offset not in (None, "int", "float"):
            raise ValueError(f"offset={offset!r} is not allowed; use None, 'int' or 'float'.")
        if offset and not entry.is_integer:
            raise ValueError(
                f"offset={offset!r} needs an integer element; use offset=None with {element!r}."
            )
        if dtype not in FLOAT_DTYPES and (double_quant or offset == "float"):
            option = f"double_quant={double_quant!r}" if double_quant else "offset='float'"
            raise ValueError(
                f"{option} needs a scale_dtype of float32, bfloat16 or float16, not {dtype}."
            )
        rotate = bool(entry.trellis) if rotate is None else rotate
        if not isinstance(rotate, bool):
            raise TypeError(f"rotate={rotate!r} is not allowed; use True or False.")
        vars(self).update(
            element=element,
            group_size=group_size,
            offset=offset,
            scale_dtype=dtype,
            double_quant=_checked_block_size(double_quant, group_size),
            rotate=rotate,
        )
        vars(self).update(_checked_scale_codes(self, scale_bits, scale_block))

    def __repr__(self) -> str:
        options = [repr(self.element), f"group_size={self.group_size!r}"]
        if self.offset:
            options.append(f"offset={self.offset!r}")
        if self.scale_dtype != element_of(self).scale_dtype:
            options.append(f"scale_dtype={self.scale_dtype.name!r}")
        if self.double_quant:
            options.append(f"double_quant={self.double_quant}")
        if self.rotate != bool(element_of(self).trellis):
            options.append(f"rotate={self.rotate}")
        if self.scale_bits:
            options.append(f"scale_bits={self.scale_bits}, scale_block={self.scale_block}")
        return f"Format({', '.join(options)})"


def as_format(value: Format | str) -> Format:
    """Lets a name such as `"int4"` stand for `Format("int4")`."""
    if isinstance(value, Format):
        # `Format` itself allows it, for the stored values of a rotated array.
        if element_of(value).trellis and not value.rotate:
            raise ValueError(f"{value} is not allowed: a trellis is always rotated.")
        return value
    if isinstance(value, str) and value in ELEMENTS:
        return Format(value)
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"format={value!r} is not allowed; use a Format or one of {list(ELEMENTS)}.")


def element_of(fmt: Format) -> Element:
    return find_element(fmt.element)


def has_byte_scales(fmt: Format) -> bool:
    """Whether each scale is stored as a uint8: double-quantized, or the bits of an 8-bit float."""
    return bool(fmt.double_quant) or fmt.scale_dtype not in FLOAT_DTYPES


def has_block_scales(fmt: Format) -> bool:
    return bool(fmt.double_quant or fmt.scale_bits) or fmt.scale_dtype == E4M3


def with_float32_scales(fmt: Format) -> Format:
    plain: dict[str, Any] = {"double_quant": False, "scale_bits": 0, "scale_block": 0}
    return dataclasses.replace(fmt, scale_dtype=jnp.dtype("float32"), **plain)


def group_length(fmt: Format, depth: int) -> int:
    """The weights in a full group of one channel that is `depth` long."""
    return max(1, min(fmt.group_size, depth) if isinstance(fmt.group_size, int) else depth)


def group_count(fmt: Format, depth: int) -> int:
    """The groups in one channel that is `depth` long. An empty channel has one."""
    return max(1, ceil_div(depth, group_length(fmt, depth)))


def float_dtype(name: str, value: Any, allowed: Sequence[np.dtype] = FLOAT_DTYPES) -> np.dtype:
    """Returns `value` as one of `allowed`, or raises an error about the argument `name`."""
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in allowed:
        shown, names = value if dtype is None else dtype, ", ".join(map(str, allowed[:-1]))
        raise TypeError(f"{name}={shown} is not allowed; use {names} or {allowed[-1]}.")
    return dtype


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _checked_element(value: Any) -> str | Table:
    if isinstance(value, str) and value in ELEMENTS:
        return value
    table = np.asarray(value, object)
    if table.shape != (16,) or not all(isinstance(v, numbers.Real) for v in table):
        raise ValueError(
            f"element={value!r} is not a format; use one of {list(ELEMENTS)}, or 16 numbers."
        )
    largest = np.abs(table.astype(float)).max()
    if not _TABLE_RANGE[0] <= largest <= _TABLE_RANGE[1] or len(set(table)) < 2:
        raise ValueError(
            f"element={value!r} is not a usable table: its values must be finite and not all "
            f"equal, and the largest magnitude must be between {_TABLE_RANGE[0]:g} and "
            f"{_TABLE_RANGE[1]:g}."
        )
    return tuple(table.astype(np.float32).tolist())


def _checked_group_size(value: Any, element: Element) -> GroupSize:
    if value is None:
        return element.group_size
    if is_integer(value) and value > 0:
        return int(value)
    if value in ("channel", "tensor"):
        return value
    raise ValueError(
        f"group_size={value!r} is not allowed; use a positive integer, 'channel' or 'tensor'."
    )


def _checked_block_size(value: Any, group_size: GroupSize) -> int:
    if value is False:
        return False
    if value is not True and not (is_integer(value) and value > 1):
        raise ValueError(
            f"double_quant={value!r} is not allowed; use True, False or a block size of 2 or more."
        )
    if group_size == "tensor":
        raise ValueError(
            f"double_quant={value!r} has nothing to compress with group_size='tensor', which has "
            "one scale; use a number or 'channel'."
        )
    if value is True:
        return max(group_size, 2) if isinstance(group_size, int) else 256
    return int(value)


def _checked_scale_codes(fmt: Format, bits: Any, block: Any) -> dict[str, int]:
    if not is_integer(bits) or bits not in (0, *range(2, 9)):
        raise ValueError(f"scale_bits={bits!r} is not allowed; use an integer from 2 to 8.")
    if not is_integer(block) or block < 0 or block % OCTET or (block and not bits):
        raise ValueError(
            f"scale_block={block!r} is not allowed; use a multiple of {OCTET}, with scale_bits."
        )
    if not bits:
        return {"scale_bits": 0, "scale_block": 0}
    if not isinstance(fmt.group_size, int) or has_byte_scales(fmt) or fmt.offset == "int":
        raise ValueError(
            f"scale_bits does not go with {fmt}. It needs a number for group_size, a scale_dtype "
            "of float32, bfloat16 or float16, no double_quant, and offset=None or 'float'."
        )
    if element_of(fmt).trellis:
        raise ValueError(
            "scale_bits does not go with a trellis. Use double_quant for small scales."
        )
    usual = round_up(ceil_div(_WEIGHTS_IN_BLOCK, fmt.group_size), OCTET)
    return {"scale_bits": int(bits), "scale_block": int(block or usual)}
