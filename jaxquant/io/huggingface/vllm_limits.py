"""Which compressed-tensors folders vLLM runs rightly on its usual kernels, as of version 0.36."""

import collections
import re
from collections.abc import Iterable

import numpy as np

from jaxquant.formats.format import Format, element_of
from jaxquant.io.huggingface import names
from jaxquant.io.huggingface.compressed_tensors_writer import Types, layers_by_format

MARLIN_GROUPS = (128, 64, 32)  # It also takes a whole channel.
_MARLIN_INTEGERS = (("int4", None), ("int4", "int"), ("int8", None))  # Elements and offsets.
# vLLM joins the layers of each of these sets into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
)


def fused_sets(weights: Iterable[str]) -> list[list[str]]:
    """The sets of weights that become one matrix, and so need one format and one global scale."""
    sets = collections.defaultdict(list)
    for name in weights:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        for fused in _FUSED:
            if layer in fused and name.endswith(".weight"):
                sets[parent, fused].append(name)
    return [own for own in sets.values() if len(own) > 1]


def formats_for(name: str, depth: int, scale_dtype: np.dtype) -> tuple[Format, ...]:
    """The integer formats that suit a linear layer whose rows are `depth` long."""
    groups: list = [size for size in MARLIN_GROUPS if depth % size == 0 and size < depth]
    is_expert = names.is_expert(name)
    # Some of the kernels for experts need groups, and transformers takes no zero points there.
    groups += [] if is_expert and groups else ["channel"]
    return tuple(
        Format(element, group_size=size, offset=offset, scale_dtype=scale_dtype)  # type: ignore[arg-type]
        for element, offset in _MARLIN_INTEGERS
        for size in groups
        if not (is_expert and offset)
    )


def why_not_vllm(types: Types) -> str | None:
    """The reason that vLLM cannot run a compressed-tensors folder of these types, or None."""
    format_of: dict[str, Format | None] = {}
    for fmt, layers in layers_by_format(types).items():
        format_of |= {f"{layer}.weight": fmt for layer in layers}
        if fmt and (reason := _why_not_format(fmt, any(map(names.is_expert, layers)))):
            return reason
    experts = collections.defaultdict(list)
    for name in filter(names.is_expert, format_of):
        experts[re.split(r"experts\.\d+\.", name)[0]].append(name)
    for first, *others in (*fused_sets(format_of), *experts.values()):
        if other := next((name for name in others if format_of[name] != format_of[first]), None):
            return f"vLLM needs one format for {first!r} and {other!r}"
    return None


def _why_not_format(fmt: Format, has_experts: bool) -> str | None:
    if element_of(fmt).is_integer:
        if (fmt.element, fmt.offset) not in _MARLIN_INTEGERS:
            return "vLLM's usual kernels take int8 with no offset, and int4, but no other integers"
        if fmt.group_size not in (*MARLIN_GROUPS, "channel"):
            return (
                "vLLM takes integers in groups of 32, 64, 128 or a channel, and not "
                f"{fmt.group_size!r}"
            )
    elif fmt.element == "fp8_e4m3":
        if has_experts:
            return "vLLM takes no experts in FP8 unless the activations are quantized too"
        if isinstance(fmt.group_size, int):
            return "vLLM takes FP8 with a scale for each channel or tensor, and not in groups"
    return None
