"""Describes and packs weights as compressed-tensors stores them."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxquant.formats.elements import E4M3, Element
from jaxquant.formats.format import Format, element_of, has_byte_scales
from jaxquant.formats.packing import unpack
from jaxquant.formats.qarray import PermutedQArray, QArray
from jaxquant.formats.trees import Shape
from jaxquant.io import bit_fields
from jaxquant.io.unread import by_rows

# Formats whose group size and scales are fixed by a standard, and their names in the library.
_STANDARD = {
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_USUAL_GROUPS = (128, 64, 32, 16)


def why_not_writable(name: str, shape: Shape, fmt: Format) -> str | None:
    if len(shape) != 2 or not name.endswith(".weight"):
        return "compressed-tensors quantizes only matrices whose names end in '.weight'"
    nearest = _nearest(fmt, shape[1])
    if nearest == fmt:
        return None
    return (
        f"compressed-tensors cannot express {fmt} for rows of {shape[1]}. The nearest format "
        f"that it can is {nearest}"
    )


def check_layout(q: QArray) -> None:
    if q.axis != 1:
        raise ValueError(
            f"its groups run along axis {q.axis}. A matrix must be [out, in] with axis=1; for one "
            "that is [in, out], pass its `.T`."
        )
    if isinstance(q, PermutedQArray):
        raise ValueError(
            "compressed-tensors has dropped the act-order whose groups are not runs. Quantize it "
            f"again as {q.format}, or use `jaxquant.save`."
        )


def _nearest(fmt: Format, inputs: int) -> Format:
    element = element_of(fmt)
    if isinstance(fmt.element, str) and fmt.element in _STANDARD:
        standard = Format(fmt.element)
        if inputs % int(standard.group_size) == 0:
            return standard
    name = str(fmt.element) if element.is_integer else "int4" if element.table else "fp8_e4m3"
    group = fmt.group_size
    if isinstance(group, int) and group < inputs and inputs % group:
        dividing = [size for size in _USUAL_GROUPS if inputs % size == 0]
        group = min(dividing, key=lambda size: abs(size - int(group))) if dividing else "channel"
    return Format(
        name,
        group_size=group,
        offset="int" if fmt.offset else None,
        scale_dtype=None if has_byte_scales(fmt) and not fmt.double_quant else fmt.scale_dtype,
    )


def describe(types: dict[str, tuple[Shape, Format | None]]) -> dict[str, Any]:
    """The `quantization_config` of tensors with these shapes and formats."""
    targets: dict[Format, list[str]] = {}
    ignored = [] if "lm_head.weight" in types else ["lm_head"]
    for name, (shape, fmt) in types.items():
        layer = name.removesuffix(".weight")
        if fmt is not None:
            is_one_group = isinstance(fmt.group_size, int) and fmt.group_size > shape[1]
            fmt = dataclasses.replace(fmt, group_size="channel") if is_one_group else fmt
            targets.setdefault(fmt, []).append(layer)
        elif len(shape) == 2 and layer != name:
            ignored.append(layer)
    layouts = {_layout(fmt) for fmt in targets}
    groups = {
        f"group_{i}": {"targets": layers, "weights": _scheme(fmt), "format": _layout(fmt)}
        for i, (fmt, layers) in enumerate(targets.items())
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    }


def _layout(fmt: Format) -> str:
    if element_of(fmt).is_integer:
        return "pack-quantized"
    return _STANDARD.get(str(fmt.element), "float-quantized")


def _scheme(fmt: Format) -> dict[str, Any]:
    element, is_grouped = element_of(fmt), isinstance(fmt.group_size, int)
    grouped = "tensor_group" if fmt.scale_dtype == E4M3 else "group"
    scheme = {
        "type": "int" if element.is_integer else "float",
        "num_bits": element.bits,
        "symmetric": fmt.offset is None,
        "strategy": grouped if is_grouped else fmt.group_size,
        "group_size": fmt.group_size if is_grouped else None,
    }
    if has_byte_scales(fmt):
        scheme["scale_dtype"] = "torch.float8_e4m3fn" if fmt.scale_dtype == E4M3 else "torch.uint8"
    return scheme


def tensors_of(name: str, q: QArray) -> dict[str, np.ndarray]:
    fmt, element, (_, inputs) = q.format, element_of(q.format), q.shape
    codes, is_one_scale = np.asarray(q.codes), fmt.group_size == "tensor"

    def repack(start: int, stop: int) -> list[np.ndarray]:
        levels = np.asarray(_levels(codes[start:stop], element))[:, :inputs]
        return [bit_fields.pack(levels, element.bits)]

    scales = np.asarray(q.scales)
    parts = {"_scale": scales.reshape(1) if is_one_scale else scales}
    if element.float8 is not None:
        parts[""] = codes[:, :inputs].view(element.float8)
    elif element.is_integer:
        parts |= {"_packed": by_rows(q.shape, repack)[0], "_shape": np.array(q.shape, np.int64)}
    else:
        parts["_packed"] = by_rows(q.shape, repack)[0].view(np.uint8)
    if fmt.offset and is_one_scale:
        parts["_zero_point"] = (np.asarray(q.offsets, int) - element.middle).astype("i1").ravel()
    elif fmt.offset:
        parts["_zero_point"] = bit_fields.pack(np.asarray(q.offsets).T, element.bits).T
    if fmt.scale_dtype == E4M3:
        parts["_scale"] = scales.view(E4M3)
        parts["_global_scale"] = 1 / np.asarray(q.block_scales, np.float32)
    return {name + suffix: np.ascontiguousarray(part) for suffix, part in parts.items()}


@functools.partial(jax.jit, static_argnums=1)
def _levels(codes: jax.Array, element: Element) -> jax.Array:
    return lax.collapse(unpack(codes, element), 1).astype(np.uint8)
