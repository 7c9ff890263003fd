"""Reads the compressed-tensors checkpoints of llm-compressor, transformers and vLLM."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats.elements import E4M3, E8M0
from jaxquant.formats.format import FLOAT_DTYPES, Format, element_of, has_byte_scales
from jaxquant.formats.from_codes import from_codes
from jaxquant.formats.qarray import QArray
from jaxquant.io import bit_fields
from jaxquant.io.bit_fields import WORD_BITS, words_for
from jaxquant.io.errors import naming, type_name
from jaxquant.io.folder import json_object
from jaxquant.io.names import is_embedding
from jaxquant.io.tensor import Tensor
from jaxquant.io.unread import Unread, flag, take, take_scales, whole_number

Settings = dict[str, Any]

_LAYOUTS = (
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
)


def take_weights(tensors: dict[str, Tensor], settings: Settings) -> dict[str, Unread]:
    """Takes the quantized layers' tensors out of `tensors`, and returns their weights."""
    if settings.get("transform_config"):
        raise ValueError("it has a transform_config, which needs changes to the model.")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its sparse format, {sparsity!r}, is not read.")
    schemes = list(json_object(settings.get("config_groups") or {}, "config_groups").values())
    for part in (settings, *schemes):
        if (layout := part.get("format") or "dense") not in _LAYOUTS:
            raise ValueError(f"format is {layout!r}; those that are read are {list(_LAYOUTS)}.")
    schemes = [scheme for scheme in schemes if scheme.get("weights")]
    weights = {}
    for layer in _layers(tensors):
        with naming(f"at {layer!r}"):
            weights[f"{layer}.weight"] = _take(tensors, layer, _scheme_of(layer, schemes))
    return weights


def take_block_fp8(tensors: dict[str, Tensor], settings: Settings) -> dict[str, Unread]:
    """For transformers' `quant_method="fp8"`, which stores the same under other names."""
    for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
        tensors[name.removesuffix("_inv")] = tensors.pop(name)
    block = settings.get("weight_block_size")
    weights = {"type": "float", "num_bits": 8, "strategy": "block" if block else "tensor"}
    scheme = {"targets": ["Linear"], "weights": weights | {"block_structure": block}}
    return take_weights(tensors, {"config_groups": {"all": scheme}})


def _layers(tensors: dict[str, Tensor]) -> list[str]:
    """A weight that is still in floats is not quantized, even with a scale beside it."""
    layers = []
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part == "weight_packed" or (part == "weight" and tensor.dtype in (np.int8, E4M3)):
            layers.append(layer)
    return layers


def _scheme_of(layer: str, schemes: list[Settings]) -> Settings:
    """A target is a name, a pattern or a class, which win in that order. A file shows no class."""
    by_target = {target: scheme["weights"] for scheme in schemes for target in scheme["targets"]}
    if layer in by_target:
        return by_target[layer]
    for target in sorted(by_target):
        if target.startswith("re:") and re.match(target.removeprefix("re:"), layer):
            return by_target[target]
    classes = [target for target in by_target if target.isidentifier() and target[0].isupper()]
    for target in sorted(classes, key=lambda name: ("Embedding" in name) != is_embedding(layer)):
        return by_target[target]
    raise ValueError("it is quantized, but is no target of config_groups.")


def _take(tensors: dict[str, Tensor], layer: str, scheme: Settings) -> Unread:
    parts = {name: tensors[name] for name in tensors if name.startswith(f"{layer}.weight")}
    kind, bits = scheme.get("type", "int"), whole_number(scheme, "num_bits", range(2, 9))
    if kind != "int" and (kind, bits) not in (("float", 4), ("float", 8)):
        raise ValueError(f"weights of type {kind!r} with {bits} bits are not read.")
    (outputs, inputs), read_levels = _take_codes(tensors, layer, kind, bits)
    group, rows_in_block = _grouping(scheme, outputs)
    groups = -(-inputs // group) if isinstance(group, int) else 1
    shape = (-(-outputs // rows_in_block), groups)

    def per_row(a: np.ndarray) -> np.ndarray:
        return a if group == "tensor" else a.repeat(rows_in_block, axis=0)[:outputs]

    for name in (f"{layer}.weight_scale", f"{layer}.weight_zero_point"):
        if group == "tensor" and name in tensors and math.prod(tensors[name].shape) == 1:
            tensors[name] = tensors[name].view(shape, tensors[name].dtype)
    allowed = [*FLOAT_DTYPES, *([np.dtype(np.uint8), E4M3] if kind == "float" else [])]
    scales = take(tensors, f"{layer}.weight_scale", shape, allowed)
    fmt = Format(
        _element(kind, bits, scales.dtype),
        group_size=group,
        offset=None if flag(scheme, "symmetric", True) else "int",
        scale_dtype=E8M0 if scales.dtype == np.uint8 else scales.dtype,
    )
    read_zeros = _take_zero_points(tensors, f"{layer}.weight_zero_point", fmt, shape)
    divisor = None
    if fmt.scale_dtype == E4M3:
        divisor = take_scales(tensors, f"{layer}.weight_global_scale", (1,))
    group_of = tensors.pop(f"{layer}.weight_g_idx", None)
    if left := [name for name in parts if name in tensors]:
        raise ValueError(f"its settings have no use for {left[0]}.")
    dtype = jnp.dtype(jnp.bfloat16) if has_byte_scales(fmt) else scales.dtype

    def load() -> QArray:
        order = None if group_of is None else group_of.read()
        return from_codes(
            read_levels(),
            per_row(scales.read()),
            fmt,
            axis=1,
            offsets=None if read_zeros is None else per_row(read_zeros()),
            groups=None if order is None or (order == -1).all() else order,  # -1 stands for unset.
            block_scales=None if divisor is None else 1 / divisor.read().astype(np.float32),
            dtype=dtype,
        )

    return Unread((outputs, inputs), dtype, fmt, sum(a.nbytes for a in parts.values()), load)


def _element(kind: str, bits: int, scale_dtype: np.dtype) -> str:
    if kind == "int":
        return f"int{bits}"
    if scale_dtype == np.uint8:
        return f"mxfp{bits}"
    if bits == 8:
        return "fp8_e4m3"
    return "nvfp4" if scale_dtype == E4M3 else "fp4_e2m1"


def _grouping(scheme: Settings, outputs: int) -> tuple[Any, int]:
    """The `group_size` of the format, and how many rows share a scale."""
    size = scheme.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match scheme.get("strategy") or implied:
        case "tensor":
            return "tensor", max(1, outputs)
        case "channel":
            return "channel", 1
        case "group" | "tensor_group":
            return _positive(whole_number(scheme, "group_size")), 1
        case "block":
            rows, columns = map(_positive, scheme["block_structure"])
            return columns, rows
    raise ValueError(f"the strategy {scheme['strategy']!r} is not one for weights.")


def _positive(size: Any) -> int:
    if type(size) is not int or size < 1:
        raise ValueError(f"the size of a group or block is {size!r}, and must be 1 or more.")
    return size


def _take_codes(
    tensors: dict[str, Tensor], layer: str, kind: str, bits: int
) -> tuple[tuple[int, int], Callable[[], np.ndarray]]:
    """The weight's shape, and a function that reads its levels."""
    name = f"{layer}.weight_packed" if f"{layer}.weight_packed" in tensors else f"{layer}.weight"
    if len(tensors[name].shape) != 2 or not tensors[name].nbytes:
        raise ValueError(f"{name} is {type_name(tensors[name])}, and only matrices are read.")
    outputs, width = tensors[name].shape
    if name.endswith(".weight"):
        is_float8 = (kind, bits) == ("float", 8)
        codes = take(tensors, name, (outputs, width), [E4M3 if is_float8 else np.int8])
        if kind == "float" and not is_float8:
            raise ValueError("its settings say FP4, but its weight is not packed.")
        return (outputs, width), codes.read if is_float8 else lambda: _unsigned(codes, bits)
    if kind == "float":
        codes = take(tensors, name, (outputs, width), [np.uint8])
        inputs = width * 8 // bits
        return (outputs, inputs), lambda: bit_fields.unpack(codes.read(), bits, inputs)
    shape = take(tensors, f"{layer}.weight_shape", (2,), [np.int64, np.int32])
    outputs, inputs = shape.read().tolist()
    words, per_word = _packing(inputs, bits, width)
    codes = take(tensors, name, (outputs, words), [np.int32])
    return (outputs, inputs), lambda: bit_fields.unpack(codes.read(), bits, inputs, per_word)


def _packing(count: int, bits: int, found: int) -> tuple[int, int | None]:
    """The words for `count` levels, and the levels in each if none lies in two words.

    Older versions of the library leave a word's last bits unused when the width is odd.
    """
    per_word = WORD_BITS // bits
    is_older = found != words_for(count, bits) and found == -(-count // per_word)
    return (found, per_word) if is_older else (words_for(count, bits), None)


def _unsigned(signed: Tensor, bits: int) -> np.ndarray:
    levels = signed.read().view(np.uint8)
    levels += np.uint8(1 << bits - 1)
    return levels


def _take_zero_points(
    tensors: dict[str, Tensor], name: str, fmt: Format, shape: tuple[int, int]
) -> Callable[[], np.ndarray] | None:
    bits, (rows, groups) = element_of(fmt).bits, shape
    if not fmt.offset:
        if name in tensors and tensors.pop(name).read().view(np.uint8).any():
            raise ValueError(f"its settings say symmetric, but {name} is not zero.")
        return None
    if tensors[name].dtype == np.int8:
        return functools.partial(_unsigned, take(tensors, name, shape, [np.int8]), bits)
    words, per_word = _packing(rows, bits, tensors[name].shape[0])
    packed = take(tensors, name, (words, groups), [np.int32])
    return lambda: bit_fields.unpack(packed.read().T, bits, rows, per_word).T
