"""Exchanges LoRA adapters with PEFT."""

import collections
import contextlib
import math
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.adapter import Adapter
from jaxquant.formats.format import FLOAT_DTYPES
from jaxquant.formats.qarray import is_qarray
from jaxquant.formats.trees import PyTree, Shape
from jaxquant.io import safetensors_file
from jaxquant.io.errors import naming
from jaxquant.io.folder import ADAPTER_WEIGHTS, json_object, open_shards, read_json
from jaxquant.io.leaves import on_host
from jaxquant.io.names import is_embedding
from jaxquant.io.new_folder import new_folder, write_json
from jaxquant.io.tensor import Tensor
from jaxquant.io.unread import flag, take, whole_number

_CONFIG, _PREFIX = "adapter_config.json", "base_model.model."
_LINEAR, _EMBEDDING = (
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_embedding_A", ".lora_embedding_B"),
)
# With any of these, the update is not just two factors added to the weight.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "arrow_config",
    "kasa_config",
)
# The other ways to start also change the base weights, which PEFT does again when it loads.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")

Settings = dict[str, Any]


def load_peft(folder: str | os.PathLike[str], *, like: PyTree) -> PyTree:
    """Reads PEFT's LoRA adapters, for `lora.attach` and `lora.merge`.

    It follows `lora_alpha`, `alpha_pattern`, `rank_pattern`, `use_rslora` and `fan_in_fan_out`.

    Args:
      folder: holds `adapter_config.json` and `adapter_model.safetensors`.
      like: the weights by their names in PyTorch, as `load_pretrained` returns them. In a nested
        tree, the keys of a leaf are joined with dots.

    Returns:
      A tree like `like`, with an adapter for each weight that has one, and None elsewhere.

    Example:
      >>> weights = {"up.weight": jq.quantize(jnp.ones((8, 64)), "nf4", axis=1)}
      >>> jq.io.save_peft("tuned", jq.lora.init(jax.random.key(0), weights, rank=2))
      >>> jq.io.load_peft("tuned", like=weights)["up.weight"].a.shape
      (64, 2)
    """
    leaves, tree = jax.tree.flatten_with_path(like, is_leaf=is_qarray)
    shapes = {_dotted(path): np.shape(leaf) for path, leaf in leaves}
    with contextlib.ExitStack() as files, naming(f"Cannot load {folder}"):
        settings = read_json(Path(folder, _CONFIG))
        with naming(_CONFIG):
            _check_plain(settings)
        (shard,) = open_shards(Path(folder, ADAPTER_WEIGHTS), files)
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in shard.tensors.items()}
        adapters = {}
        for suffixes in (_LINEAR, _EMBEDDING):
            for name in [name for name in tensors if name.endswith(suffixes[0])]:
                layer = name.removesuffix(suffixes[0])
                with naming(f"at {layer!r}"):
                    if (shape := shapes.get(f"{layer}.weight")) is None:
                        raise ValueError(
                            f"`like` has no {layer}.weight; its names begin {list(shapes)[:3]}."
                        )
                    adapters[f"{layer}.weight"] = _take(tensors, layer, suffixes, shape, settings)
        if tensors:
            raise ValueError(
                f"{ADAPTER_WEIGHTS} holds {min(tensors)!r}, which is no LoRA factor. Trained "
                "biases and modules_to_save need PEFT's `merge_and_unload`."
            )
    return jax.tree.unflatten(tree, [adapters.get(_dotted(path)) for path, _ in leaves])


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _check_plain(settings: Settings) -> None:
    if settings["peft_type"] != "LORA":
        raise ValueError(f"peft_type is {settings['peft_type']!r}, and only 'LORA' is read.")
    for name in _VARIANTS:
        if settings.get(name):
            raise ValueError(f"{name} is set, and only plain LoRA is read.")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ValueError(
            f"init_lora_weights is {start!r}, which changes the base weights. Have PEFT convert "
            "the adapters to plain LoRA as it saves them."
        )


def _setting_for(layer: str, settings: Settings, name: str, patterns: str) -> Settings:
    """The first pattern that matches the end of the layer's name wins over the setting."""
    for pattern, value in json_object(settings.get(patterns) or {}, patterns).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return {name: value}
    return {name: settings[name]}


def _take(
    tensors: dict[str, Tensor],
    layer: str,
    suffixes: tuple[str, str],
    shape: Shape,
    settings: Settings,
) -> Adapter:
    with naming(_CONFIG):
        rank = whole_number(_setting_for(layer, settings, "r", "rank_pattern"), "r")
        alpha = _setting_for(layer, settings, "lora_alpha", "alpha_pattern")["lora_alpha"]
        if not isinstance(alpha, numbers.Real) or not math.isfinite(alpha) or rank < 1:
            raise ValueError(f"r={rank} and lora_alpha={alpha!r} must be positive numbers.")
        if flag(settings, "use_rslora", False):  # It divides by the root of the rank.
            alpha *= math.sqrt(rank)
        inputs_lead = suffixes == _EMBEDDING or flag(settings, "fan_in_fan_out", False)
    # A convolution's kernel is [out, in, *window], and its window goes with the first factor.
    outputs, *inputs = shape[::-1] if inputs_lead else shape
    a = take(tensors, layer + suffixes[0], (rank, *inputs), FLOAT_DTYPES)
    b = take(tensors, layer + suffixes[1], (outputs, rank, *[1] * len(inputs[1:])), FLOAT_DTYPES)
    if (base := f"{layer}.base_layer.weight") in tensors:  # PEFT may store a frozen embedding too.
        take(tensors, base, shape, FLOAT_DTYPES)
    return Adapter(
        jnp.asarray(a.read().reshape(rank, -1).T, jnp.float32),
        jnp.asarray(b.read().reshape(-1, rank).T, jnp.float32),
        float(alpha),
        (0,) if inputs_lead else tuple(range(1, len(shape))),
    )


def save_peft(
    folder: str | os.PathLike[str], adapters: PyTree, *, config: Mapping[str, Any] | None = None
) -> None:
    """Writes adapters of matrices as a folder that PEFT opens.

    The folder appears whole or not at all. It must be new, empty, or as jaxquant wrote it.

    Args:
      folder: where to write.
      adapters: from `lora.init` or `load_peft`, for weights with their names and shapes in PyTorch.
      config: more entries for `adapter_config.json`, such as `base_model_name_or_path` and
        `task_type`. GPT-2, whose matrices are `[in, out]`, needs `{"fan_in_fan_out": True}`.

    Example:
      >>> weights = jq.io.load_pretrained("llama-nf4")
      >>> adapters = jq.lora.init(jax.random.key(0), weights)
      >>> jq.io.save_peft("tuned", adapters, config={"task_type": "CAUSAL_LM"})
    """
    extra = dict(config or {})
    leaves = jax.tree.leaves_with_path(adapters, is_leaf=lambda a: isinstance(a, Adapter))
    tensors: dict[str, np.ndarray] = {}
    scalings = {}
    with naming(f"Cannot save {folder}"):
        if not leaves:
            raise ValueError("there are no adapters.")
        for path, adapter in leaves:
            with naming(f"at {_dotted(path)!r}"):
                layer = _layer_of(_dotted(path), adapter)
                tensors |= _factors(layer, adapter, flag(extra, "fan_in_fan_out", False))
                scalings[layer] = adapter.a.shape[-1], adapter.alpha
        settings = _settings(scalings)
        if fixed := extra.keys() & settings.keys():
            raise ValueError(f"config cannot set {min(fixed)}, which follows from the adapters.")
        with new_folder(Path(folder)) as draft:
            write_json(draft / _CONFIG, settings | extra)
            safetensors_file.write(draft / ADAPTER_WEIGHTS, tensors, {"format": "pt"})


def _layer_of(name: str, adapter: Any) -> str:
    if not isinstance(adapter, Adapter):
        raise ValueError(f"a {type(adapter).__name__} is no adapter from `lora.init`.")
    if not name.endswith(".weight"):
        raise ValueError("PEFT needs the weight's name in PyTorch, which ends in '.weight'.")
    if adapter.a.ndim != 2 or adapter.axes not in ((0,), (1,)):
        raise ValueError("only the adapter of a single matrix can be written.")
    return name.removesuffix(".weight")


def _factors(layer: str, adapter: Adapter, fan_in_fan_out: bool) -> dict[str, np.ndarray]:
    # The weight's update is `left @ right`, whichever axis the adapter takes for its inputs.
    a, b = on_host(adapter.a), on_host(adapter.b)
    left, right = (a, b) if adapter.axes == (0,) else (b.T, a.T)
    factors = (left.T, right.T) if is_embedding(layer) or fan_in_fan_out else (right, left)
    suffixes = _EMBEDDING if is_embedding(layer) else _LINEAR
    return {
        _PREFIX + layer + suffix: np.ascontiguousarray(factor)
        for suffix, factor in zip(suffixes, factors, strict=True)
    }


def _settings(scalings: dict[str, tuple[int, float]]) -> Settings:
    """The commonest rank and alpha, and a pattern for each layer that has others."""
    ((rank, alpha), _), *_ = collections.Counter(scalings.values()).most_common()
    patterns = {f"^{re.escape(layer)}": scaling for layer, scaling in scalings.items()}
    return {
        "peft_type": "LORA",
        "target_modules": list(scalings),
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {pattern: r for pattern, (r, _) in patterns.items() if r != rank},
        "alpha_pattern": {pattern: a for pattern, (_, a) in patterns.items() if a != alpha},
        "use_rslora": False,
    }
