"""Describes and packs weights as compressed-tensors stores them."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.elements import E4M3, Element
from jaxquant.formats.format import Format, element_of, has_byte_scales
from jaxquant.formats.packing import unpack
from jaxquant.formats.qarray import PermutedQArray, QArray, is_qarray
from jaxquant.formats.scales import decode_scales
from jaxquant.formats.trees import Shape
from jaxquant.io.huggingface import bit_fields
from jaxquant.io.huggingface.names import TIED_HEADS, is_expert
from jaxquant.io.unread import by_rows

# Formats whose group size and scales are fixed by a standard, and their names in the library.
_STANDARD = {
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_USUAL_GROUPS = (128, 64, 32, 16)

# The shape of each tensor by its name, and its format if it is quantized.
Types = dict[str, tuple[Shape, Format | None]]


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


def check_range(q: QArray) -> None:
    """Rounding may take a weight past float16's largest. We saturate, but others give infinity."""
    largest = float(np.finfo(np.float16).max)
    reach = 2 * float(np.abs(element_of(q.format).values).max())  # An offset doubles it.
    if q.dtype != np.float16 or not jnp.abs(decode_scales(q)).max(initial=0) * reach > largest:
        return
    values = dequantize(dataclasses.replace(q, dtype=np.dtype(np.float32)))
    if jnp.isinf(values.astype(np.float16)).any():
        raise ValueError(
            f"rounding takes a weight past {largest:.0f}, which is infinity in float16. Convert "
            "the model to bfloat16 or float32 first."
        )


def _nearest(fmt: Format, inputs: int) -> Format:
    element = element_of(fmt)
    if isinstance(fmt.element, str) and fmt.element in _STANDARD:
        standard = Format(fmt.element)
        if inputs % int(standard.group_size) == 0:
            return standard
    name = "int4" if element.table else f"int{element.bits}"
    name = name if element.float8 is None else "fp8_e4m3"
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


def with_dividing_int8_groups(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, with int8's groups cut shorter where that makes them divide every row."""
    grouped = {
        name: q
        for name, q in weights.items()
        if is_qarray(q) and q.ndim == 2 and q.axis == 1 and _is_grouped_int8(q.format)
    }
    if not any(q.shape[1] % q.format.group_size for q in grouped.values()):
        return dict(weights)
    size = math.gcd(*(n for q in grouped.values() for n in (q.shape[1], q.format.group_size)))
    if size < min(_USUAL_GROUPS):
        return dict(weights)

    def cut(q: QArray) -> QArray:
        scales = q.scales[:, np.arange(0, q.shape[1], size) // int(q.format.group_size)]
        fmt = dataclasses.replace(q.format, group_size=size)
        return dataclasses.replace(q, scales=scales, format=fmt)

    return {**weights, **{name: cut(q) for name, q in grouped.items()}}


def _is_grouped_int8(fmt: Format) -> bool:
    plain = Format("int8", group_size=fmt.group_size, scale_dtype=fmt.scale_dtype)
    return fmt == plain and isinstance(fmt.group_size, int) and not has_byte_scales(fmt)


def layers_by_format(types: Types) -> dict[Format | None, list[str]]:
    """Formats that the library describes alike count as one. None has the float matrices."""
    layers: dict[Format | None, list[str]] = {}
    for name, (shape, fmt) in types.items():
        if len(shape) != 2 or not name.endswith(".weight"):
            continue
        if fmt is not None and isinstance(fmt.group_size, int) and fmt.group_size > shape[1]:
            fmt = dataclasses.replace(fmt, group_size="channel")
        if fmt is not None and not has_byte_scales(fmt):
            fmt = dataclasses.replace(fmt, scale_dtype=np.dtype(np.float32))
        layers.setdefault(fmt, []).append(name.removesuffix(".weight"))
    return layers


def describe(types: Types) -> dict[str, Any]:
    """The `quantization_config` of tensors with these shapes and formats."""
    by_format = layers_by_format(types)
    every_layer = [layer for layers in by_format.values() for layer in layers]
    quantized = {fmt: layers for fmt, layers in by_format.items() if fmt}
    groups: list[tuple[list[str], Format]] = []
    if len(quantized) == 1:
        groups = [(["Linear"], fmt) for fmt in quantized]
    else:
        # transformers gives the experts the scheme of the first pattern that mentions them.
        for are_experts in (True, False):
            for fmt, layers in quantized.items():
                if chosen := [layer for layer in layers if is_expert(layer) == are_experts]:
                    groups.append((_patterns(chosen, every_layer), fmt))
    tied = [head for head in TIED_HEADS if not any(n.endswith(head) for n in every_layer)]
    layouts = {_layout(fmt) for fmt in quantized}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": {"targets": targets, "weights": _scheme(fmt), "format": _layout(fmt)}
            for i, (targets, fmt) in enumerate(groups)
        },
        "ignore": _patterns([*by_format.get(None, ()), *tied], every_layer),
        # transformers then decodes each tensor as it reads it, whatever its layer's name or class,
        # and not on the first call. It can do so only for one scheme.
        "dequantize": len(quantized) == 1,
    }


def _patterns(layers: list[str], every_layer: list[str]) -> list[str]:
    """Targets that match `layers` and no others, under any prefix.

    A module's name begins with "model." or the like in some classes, and not in others.
    """
    others = set(every_layer) - set(layers)
    taken = {ending for layer in others for ending in _endings(_any_expert(layer))}
    exact, endings = [], []
    for layer in layers:
        whole, *shorter = _endings(_any_expert(layer))
        # A name's last part alone, such as "dense", may be that of a layer that is not in the file.
        bare = [name for name in shorter[:1] if "." in name or name in TIED_HEADS]
        free = [name for name in (*bare, whole) if name not in taken]
        if free:
            endings.append(re.escape(free[0]).replace(r"\*", r"\d+"))
        else:
            exact.append(layer)
    return [f"re:(.*\\.)?({'|'.join(dict.fromkeys(endings))})$"] * bool(endings) + exact


def _any_expert(layer: str) -> str:
    return re.sub(r"\bexperts\.\d+\.", "experts.*.", layer)


def _endings(layer: str) -> Iterable[str]:
    parts = layer.split(".")
    return (".".join(parts[i:]) for i in range(len(parts)))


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
