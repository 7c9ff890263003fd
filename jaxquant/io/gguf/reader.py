"""Reads llama.cpp's GGUF files."""

import contextlib
import importlib.util
import os
import re
import types
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxquant.formats.qarray import QArray
from jaxquant.io.errors import naming
from jaxquant.io.gguf.blocks import Entry
from jaxquant.io.unread import OpenFile


def load_gguf(path: str | os.PathLike[str]) -> dict[str, QArray | jax.Array]:
    """Reads the tensors of a GGUF model. Needs the `gguf` extra.

    Args:
      path: the file, or any part of a split model.

    Returns:
      The tensors by name, with matrices as `[out, in]`, to be used as `x @ w.T`. Q4_0, Q4_1, Q5_0,
      Q5_1, Q8_0, IQ4_NL, IQ4_XS, MXFP4, and Q2_K to Q6_K become float32 QArrays of the same size
      and values. Other quantized types become float32 arrays, with one warning. The rest keep
      their saved dtype.

    Example:
      >>> weights = jq.io.load_gguf("model.gguf")
      >>> floats = jq.dequantize(weights)
    """
    with contextlib.ExitStack() as files:
        entries = open_entries(Path(path), files)
        with naming(f"Cannot load {path}"):
            # The largest go first, while their temporaries add least to the peak.
            by_size = sorted(entries, key=lambda name: -entries[name].data.nbytes)
            loaded = {name: entries[name].weight().load() for name in by_size}
            for name in entries:
                _apply_overall_scale(name, entries[name], loaded)
        return {name: loaded[name] for name in entries if name in loaded}


def _apply_overall_scale(name: str, entry: Entry, weights: dict[str, Any]) -> None:
    """NVFP4's blocks have no room for the scale of a whole matrix, which is a tensor of its own."""
    scale_name = f"{name.removesuffix('.weight')}.scale"
    if entry.type == "NVFP4" and scale_name in weights:
        scale = weights.pop(scale_name)  # One, or one for each expert.
        weights[name] *= scale.reshape(-1, *[1] * (len(entry.shape) - 1))


def gguf_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads the settings and the tokenizer of a GGUF model. Needs the `gguf` extra.

    Args:
      path: the file, or any part of a split model.

    Returns:
      The values by key, as Python's numbers, strings and lists.

    Example:
      >>> jq.io.gguf_metadata("model.gguf")["llama.embedding_length"]
      512
    """
    with naming(f"Cannot load {path}"):
        header = _header_module().Header(path := Path(path))
        if (first := _parts(path, header.number("split.count", 1))[0]) != path:
            with naming(first.name):  # Only the first part of a split model has the metadata.
                header = _header_module().Header(first)
        return header.metadata()


def part_names(name: str) -> list[str]:
    """The names of all the files of the model that has a file of this name."""
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{match[1]}-{i:05}-of-{match[2]}.gguf" for i in range(1, int(match[2]) + 1)]


def open_entries(path: Path, files: contextlib.ExitStack) -> dict[str, Entry]:
    """The tensors of `path`, and of the other parts if the model is split."""
    with naming(f"Cannot load {path}"):
        entries = _entries_of_all_parts(path, files)
        expanded: dict[str, list[str]] = {}
        for name, entry in entries.items():
            if entry.is_expanded:
                if not _header_module().can_decode(entry.type):
                    raise ValueError(f"at {name!r}: the gguf package cannot decode {entry.type}.")
                expanded.setdefault(entry.type, []).append(name)
    if expanded:
        kinds = ", ".join(
            f"{kind} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for kind, names in sorted(expanded.items())
        )
        warnings.warn(
            f"{path} has types that no Format holds, which are loaded as float32: {kinds}.",
            stacklevel=3,
        )
    return entries


def _entries_of_all_parts(path: Path, files: contextlib.ExitStack) -> dict[str, Entry]:
    header = _header_module().Header(path)
    entries: dict[str, Entry] = {}
    for number, part in enumerate(_parts(path, header.number("split.count", 1))):
        with naming(part.name):
            file = OpenFile(files.enter_context(part.open("rb")))
            part_header = header if part == path else _header_module().Header(part)
            if (found := part_header.number("split.no", number)) != number:
                raise ValueError(f"it holds part {found + 1} of the model, not {number + 1}.")
            added = part_header.entries(file)
            if twice := added.keys() & entries.keys():
                raise ValueError(f"it holds {min(twice)!r}, and so does an earlier part.")
            entries |= added
    if (count := header.number("split.tensors.count", 0)) > len(entries):
        raise ValueError(f"the model has {count} tensors, but its files hold only {len(entries)}.")
    return entries


def _parts(path: Path, count: int) -> list[Path]:
    if count <= 1:
        return [path]
    if len(names := part_names(path.name)) != count:
        raise ValueError(
            f"it is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf."
        )
    return [path.with_name(name) for name in names]


def check_installed() -> None:
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("GGUF files need the gguf package: run `pip install gguf`.")


def _header_module() -> types.ModuleType:
    check_installed()
    return importlib.import_module("jaxquant.io.gguf.header")
