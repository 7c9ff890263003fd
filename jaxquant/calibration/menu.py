"""The formats that `compress` chooses from, and the bytes that each takes."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxquant.calibration.costs import InputRounding
from jaxquant.calibration.matrices import WeightLeaf
from jaxquant.formats.block_scales import block_count, bytes_in_block, floats_in_block
from jaxquant.formats.elements import E4M3
from jaxquant.formats.format import Format, as_format, element_of, group_count, has_byte_scales
from jaxquant.formats.packing import CHUNK, ceil_div, round_up
from jaxquant.formats.rotation import BLOCK, SCALE_DTYPE
from jaxquant.kernels.device import current_device
from jaxquant.native import library

Menu = tuple[Format | None, ...]  # None leaves a weight in float.

# The 16 levels with the least squared error for groups of normal values, which rotated weights
# nearly are. They come from Lloyd's algorithm, in steps of 1/63. So int8 compute has them exactly,
# and a CPU without VNNI can multiply them as bytes.
NORMAL_LEVELS = tuple(
    step / 63 for step in (-58, -45, -34, -26, -19, -12, -6, 0, 5, 10, 16, 22, 29, 37, 47, 63)
)
# Every back end has kernels for these. Their groups are short enough for int8 compute.
FORMATS = (
    *(Format("nf4", group_size=n, double_quant=256) for n in (128, 64, 32)),
    *(Format(NORMAL_LEVELS, group_size=n, double_quant=256, rotate=True) for n in (128, 64, 32)),
    *(Format("int8", double_quant=256, rotate=rotate) for rotate in (False, True)),
    Format("int8", group_size=32, double_quant=256),
)
# The native and the GPU kernels take these too.
ODD_WIDTHS = tuple(
    Format(f"int{n}", double_quant=256, rotate=rotate) for n in (5, 6) for rotate in (False, True)
)
# Nothing else is usable below 4 bits, so every device has these.
TRELLISES = tuple(
    Format(f"trellis{bits}", **scales)
    for bits in range(2, 6)
    for scales in ({"group_size": "channel"}, {"group_size": 64, "double_quant": 256})
)


class Preference(Protocol):
    def __call__(self, fmt: Format | None, budget_bits: float) -> bool:
        """Whether a plan should have this format, given the budget's mean bits for a weight."""


def default_formats() -> tuple[Format, ...]:
    device = current_device()
    has_odd_widths = _runs_native() or device.platform == "cuda"
    return FORMATS + ODD_WIDTHS * has_odd_widths + TRELLISES


def _runs_native() -> bool:
    return current_device().platform == "cpu" and not library.load_failure()


def _is_wide_enough(fmt: Format | None, budget_bits: float) -> bool:
    """A weight that did not matter in calibration may matter for other inputs.

    There, very few bits would lose more than the saved bytes gain elsewhere.
    """
    return fmt is None or element_of(fmt).bits > min(3, budget_bits - 1.5)


def _is_fast_enough(fmt: Format | None, budget_bits: float) -> bool:
    """Only with VNNI is a trellis known to decode nearly as fast as an integer of its width."""
    if fmt is None or not element_of(fmt).trellis or budget_bits < 4:
        return True
    return _runs_native() and library.instructions() == "AVX-512 VNNI"


def checked_menu(formats: Any) -> Menu:
    if formats is None:
        return (*default_formats(), None)
    if isinstance(formats, str) or not isinstance(formats, Iterable):
        raise TypeError(f"formats must be a list, such as ['int4', 'int8'], not {formats!r}.")
    try:
        menu = tuple(dict.fromkeys(None if own is None else as_format(own) for own in formats))
    except (TypeError, ValueError) as error:
        raise type(error)(f"In formats, {error}") from None
    if not any(menu):
        raise ValueError("formats holds no format. Name some, such as ['int4', 'int8'].")
    return menu


def nbytes_in(fmt: Format | None, leaf: WeightLeaf) -> int:
    """Those of the leaves of its `QArray`. Tracing `quantize` for each would take seconds."""
    if fmt is None:
        return leaf.values.size * leaf.dtype.itemsize
    scales = 1 if fmt.group_size == "tensor" else leaf.channels * group_count(fmt, leaf.depth)
    scale_bytes = 1 if has_byte_scales(fmt) else fmt.scale_dtype.itemsize
    offset_bytes = {None: 0, "int": 1, "float": fmt.scale_dtype.itemsize}[fmt.offset]
    total = leaf.channels * round_up(leaf.depth, CHUNK) * element_of(fmt).bits // 8
    if fmt.scale_bits:
        in_block = floats_in_block(fmt) * (bytes_in_block(fmt) + scale_bytes)
        total += leaf.channels * block_count(fmt, leaf.depth) * in_block
    else:
        total += scales * (scale_bytes + offset_bytes)
    if fmt.double_quant:  # The block scales, and the float32 centre.
        total += ceil_div(scales, fmt.double_quant) * fmt.scale_dtype.itemsize + 4
    if fmt.scale_dtype == E4M3:
        total += 4
    if fmt.rotate:
        total += round_up(leaf.depth, BLOCK) * SCALE_DTYPE.itemsize
    return math.prod(leaf.stack) * total


class Choices(NamedTuple):
    """What a plan may do. The writer of each kind of file has its own."""

    # The formats for each weight, by its path and leaf. With none, a budget of bits leaves it out.
    menu_of: Callable[[str, Any], Menu]
    shared: Sequence[Collection[str]] = ()  # Sets of paths, whose weights must have one format.
    nbytes_in: Callable[[Format | None, WeightLeaf], int] = nbytes_in
    preferences: Sequence[Preference] = ()  # Each is kept to if the budget can still be met.
    time_of: Callable[[Format | None], float] = lambda fmt: 0.0  # For each weight, in any unit.
    # Whether a matrix that is too small for its scales may round to zeros. A model can have dead
    # experts, and another program's file has no wider scales to offer them.
    allows_underflow: bool = False
    input_rounding: InputRounding = InputRounding.INT8_COMPUTE


# Those of `compress` by default.
USUAL_CHOICES = Choices(
    lambda *_: checked_menu(None), preferences=(_is_wide_enough, _is_fast_enough)
)
