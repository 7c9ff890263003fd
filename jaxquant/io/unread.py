"""What the readers of other libraries' files share: weights that are checked but not yet read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import FLOAT_DTYPES, Format, is_integer
from jaxquant.formats.trees import Shape
from jaxquant.io.errors import type_name
from jaxquant.io.tensor import Tensor, aligned_empty

_PIECE_WEIGHTS = 1 << 19


@dataclasses.dataclass(frozen=True)
class Unread:
    """Like `Tensor`, but for a weight that takes some work to make."""

    shape: Shape
    dtype: np.dtype
    format: Format | None  # None if it becomes a float array.
    nbytes: int  # In its file.
    load: Callable[[], Any]


def take(tensors: dict[str, Tensor], name: str, shape: Shape, dtypes: Sequence[Any]) -> Tensor:
    """Removes a tensor, which must have the shape that the settings imply."""
    tensor = tensors.pop(name)
    if tensor.shape != shape or tensor.dtype not in dtypes:
        wanted = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
        raise ValueError(
            f"{name} is {type_name(tensor)}, but the settings need {wanted}{list(shape)}."
        )
    return tensor


def take_scales(tensors: dict[str, Tensor], name: str, shape: Shape) -> Tensor:
    return take(tensors, name, shape, FLOAT_DTYPES)


def scales_beside(name: str, tensors: dict[str, Any]) -> list[str]:
    """The names of the tensors that may be the scales of the codes `name`."""
    stem = name.removesuffix("_blocks").removesuffix("_packed")
    names = [stem + suffix for suffix in ("_scale_inv", "_scale", "_scales")]
    layer, dot, part = name.rpartition(".")
    if part == "weight":
        names += [layer + dot + part for part in ("scale", "qscale_weight", "scale_weight")]
    return [name for name in names if name in tensors]


def block_shape(sizes: Any) -> tuple[int, int]:
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise ValueError(f"the shape of a block is {sizes!r}, and must be two numbers.")
    return group_size(sizes[0]), group_size(sizes[1])


def group_size(size: Any) -> int:
    if (size := whole_number({"a group's size": size}, "a group's size")) < 1:
        raise ValueError(f"the size of a group or block is {size!r}, and must be 1 or more.")
    return size


def whole_number(settings: dict[str, Any], name: str, allowed: Sequence[int] = ()) -> int:
    value = settings[name]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not is_integer(value) or (allowed and value not in allowed):
        wanted = f"one of {list(allowed)}" if allowed else "a whole number"
        raise ValueError(f"{name} is {value!r}, and must be {wanted}.")
    return value


def flag(settings: dict[str, Any], name: str, default: bool) -> bool:
    """A string such as "false" would count as true, so it is refused."""
    value = settings.get(name)
    if value not in (None, True, False):
        raise ValueError(f"{name} is {value!r}, and must be true or false.")
    return default if value is None else bool(value)


def by_rows(
    shape: Shape, convert: Callable[[int, int], Sequence[Any]], piece_weights: int | None = None
) -> list[np.ndarray]:
    """Joins the `[rows, n]` arrays of `convert(start, stop)` into `[*shape[:-1], n]` arrays.

    Working in pieces keeps the temporaries of `convert` small.
    """
    rows = math.prod(shape[:-1])
    step = max(1, (piece_weights or _PIECE_WEIGHTS) // max(1, shape[-1]))
    results: list[np.ndarray] = []
    for start in range(0, max(1, rows), step):
        pieces = convert(start, min(rows, start + step))
        results = results or [aligned_empty((rows, a.shape[1]), a.dtype) for a in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result[start : start + step] = piece
    return [a.reshape(*shape[:-1], a.shape[1]) for a in results]
