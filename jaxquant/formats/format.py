"""`Format`: the description of how an array is quantized."""

import dataclasses
import numbers
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats.elements import ELEMENTS, Element

FLOAT_DTYPES = (jnp.dtype("float32"), jnp.dtype("bfloat16"), jnp.dtype("float16"))

GroupSize = int | Literal["channel", "tensor"]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Format:
    """How weights are stored. Frozen and hashable, so it can be a static argument.

    Args:
      element: `"int4"`, `"int8"` or `"nf4"`.
      group_size: how many consecutive weights share a scale: a number, `"channel"` (the whole
        quantized axis) or `"tensor"` (the whole matrix). By default `"channel"` at 8 bits, else 64.
      offset: `None` for a symmetric range, `"int"` for a zero point per group, or `"float"` for
        a float added per group, as in GGUF. Integer elements only.
      scale_dtype: float32, bfloat16 or float16. It also holds float offsets, and the block scales
        of double quantization.
      double_quant: store each scale in one byte. `True` uses blocks of `group_size` scales (256
        for `"channel"`), and a number sets that block size.
    """

    element: str
    group_size: GroupSize
    offset: Literal["int", "float"] | None
    scale_dtype: np.dtype
    double_quant: int

    def __init__(
        self,
        element: str,
        *,
        group_size: GroupSize | None = None,
        offset: Literal["int", "float"] | None = None,
        scale_dtype: DTypeLike = jnp.float32,
        double_quant: bool | int = False,
    ) -> None:
        if not isinstance(element, str) or element not in ELEMENTS:
            raise ValueError(f"element={element!r} is not a format; use one of {list(ELEMENTS)}.")
        group_size = _checked_group_size(group_size, ELEMENTS[element])
        if offset not in (None, "int", "float"):
            raise ValueError(f"offset={offset!r} is not allowed; use None, 'int' or 'float'.")
        if offset and ELEMENTS[element].table:
            raise ValueError(
                f"offset={offset!r} needs an integer element; use offset=None with {element!r}."
            )
        vars(self).update(
            element=element,
            group_size=group_size,
            offset=offset,
            scale_dtype=float_dtype("scale_dtype", scale_dtype),
            double_quant=_checked_block_size(double_quant, group_size),
        )

    def __repr__(self) -> str:
        options = [repr(self.element), f"group_size={self.group_size!r}"]
        if self.offset:
            options.append(f"offset={self.offset!r}")
        if self.scale_dtype != jnp.float32:
            options.append(f"scale_dtype={self.scale_dtype.name!r}")
        if self.double_quant:
            options.append(f"double_quant={self.double_quant}")
        return f"Format({', '.join(options)})"


def as_format(value: Format | str) -> Format:
    """Lets a name such as `"int4"` stand for `Format("int4")`."""
    if isinstance(value, Format):
        return value
    if isinstance(value, str) and value in ELEMENTS:
        return Format(value)
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"format={value!r} is not allowed; use a Format or one of {list(ELEMENTS)}.")


def element_of(fmt: Format) -> Element:
    return ELEMENTS[fmt.element]


def group_length(fmt: Format, depth: int) -> int:
    """The weights in a full group of one channel that is `depth` long."""
    return max(1, min(fmt.group_size, depth) if isinstance(fmt.group_size, int) else depth)


def float_dtype(name: str, value: Any) -> np.dtype:
    """Returns `value` as one of `FLOAT_DTYPES`, or raises an error about the argument `name`."""
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in FLOAT_DTYPES:
        shown = value if dtype is None else dtype
        raise TypeError(f"{name}={shown} is not allowed; use float32, bfloat16 or float16.")
    return dtype


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _checked_group_size(value: Any, element: Element) -> GroupSize:
    if value is None:
        return "channel" if element.bits == 8 else 64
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
