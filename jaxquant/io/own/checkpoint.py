"""`save` and `load`: a tree in one safetensors file. docs/file_format.md specifies it."""

import collections
import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxquant.formats.basis import has_basis
from jaxquant.formats.format import element_of
from jaxquant.formats.qarray import is_qarray
from jaxquant.io import safetensors_file
from jaxquant.io.errors import naming
from jaxquant.io.own import structure
from jaxquant.io.own.leaves import Record
from jaxquant.io.own.like import fit, tie
from jaxquant.io.own.placement import place
from jaxquant.io.unread import OpenFile, Unread, crc32

_METADATA_KEY = "jaxquant"
_VERSION = 5


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes `tree` to one safetensors file. If that fails or is killed, the old file stays whole.

    Args:
      path: the file, in a folder that exists.
      tree: any pytree of QArrays, arrays, PRNG keys, numbers and strings. Leaves that are code,
        such as an Equinox module's activation, are left out, and `load` takes them from `like`.
        An NNX variable or module that is in several places is stored once, and comes back tied.

    Example:
      >>> jq.save("model.safetensors", {"w": jq.quantize(jnp.ones((64, 8)), "nf4"), "step": 7})
    """
    path = Path(path)
    arrays: dict[str, np.ndarray] = {}
    repeats: collections.Counter[str] = collections.Counter()

    def store(wanted: str, array: np.ndarray) -> str:
        name = wanted
        while name in arrays or name == safetensors_file.METADATA:  # "a/b" may be one key or two.
            repeats[wanted] += 1
            name = f"{wanted}#{repeats[wanted]}"
        arrays[name] = array
        return name

    with naming(f"Cannot save {path}"):
        describer = structure.Describer(store)
        described = describer.describe(tree)
        contents = {"version": _least_version(tree, describer.shares_a_node), "tree": described}
        of_tensors = {name: crc32([array]) for name, array in arrays.items()}
        contents["checksums"] = {"tree": _checksum_of_tree(described), "tensors": of_tensors}
        text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
        safetensors_file.write(path, arrays, {_METADATA_KEY: text})


def _least_version(tree: Any, is_shared: bool) -> int:
    """2 added rotated and permuted arrays, 3 shared nodes, 4 integer scales, and 5 trellises."""
    leaves = jax.tree.leaves(tree, is_leaf=is_qarray)
    if any(is_qarray(leaf) and element_of(leaf.format).trellis for leaf in leaves):
        return 5
    if any(is_qarray(leaf) and leaf.format.scale_bits for leaf in leaves):
        return 4
    if is_shared:
        return 3
    return 2 if any(map(has_basis, leaves)) else 1


def load(path: str | os.PathLike[str], *, like: Any = None, shardings: Any = None) -> Any:
    """Reads a tree that `save` wrote. Its structure is checked before the first array is read.

    Args:
      path: the file.
      like: a tree of the same structure, shapes and dtypes, concrete or from `jax.eval_shape`,
        whose node types and static fields the result takes. It may have a float array where the
        file has a QArray. Without it, a custom node comes back as a dict or a tuple.
      shardings: where the arrays go: what `jaxquant.shardings` takes, or what it returns. Each
        device is given only its shard. By default, the default device.

    Raises:
      ValueError: if the file is damaged, foreign or too new, or does not fit `like` or `shardings`.

    Example:
      >>> jq.save("model.safetensors", {"w": jq.quantize(jnp.ones((64, 8)), "nf4")})
      >>> jq.load("model.safetensors")
      {'w': QArray(float32[64, 8], Format('nf4', group_size=64), axis=0)}
    """
    with Path(path).open("rb") as file, naming(f"Cannot load {path}"):
        saved = parse(*safetensors_file.read_header(OpenFile(file)))
        if like is None:
            return place(structure.plain(saved), shardings)
        return tie(place(fit(saved, like), shardings), saved, like)


def is_checkpoint(metadata: dict[str, str]) -> bool:
    return _METADATA_KEY in metadata


def parse(tensors: dict[str, Unread], metadata: dict[str, str]) -> Any:
    """The saved tree, with its tensors checked but unread."""
    if not is_checkpoint(metadata):
        raise ValueError(
            "it is a safetensors file that `jaxquant.save` did not write. For another library's "
            "checkpoint, use `jaxquant.io.load_pretrained`."
        )
    with naming("its metadata is damaged"):
        contents = json.loads(metadata[_METADATA_KEY])
        if type(version := contents["version"]) is not int or version < 1:
            raise ValueError(f"{version!r} is not a format version.")
    if version > _VERSION:
        raise ValueError(
            f"it has format version {version}, and this jaxquant reads up to version {_VERSION}. "
            "Upgrade jaxquant."
        )

    if "checksums" in contents:
        with naming("its checksums are damaged"):
            of_tensors = contents["checksums"]["tensors"]
            tensors = {
                name: _with_checksum(w, int(of_tensors[name])) for name, w in tensors.items()
            }

    def take(name: str) -> Unread:
        if name not in tensors:
            raise ValueError(f"the tensor {name!r} is missing, or belongs to another leaf.")
        return tensors.pop(name)

    saved = structure.parse(tree := contents["tree"], take)
    if tensors:
        raise ValueError(f"its metadata has no leaf for the tensor {min(tensors)!r}.")
    if "checksums" in contents and contents["checksums"]["tree"] != _checksum_of_tree(tree):
        raise ValueError("its metadata is damaged: it does not match its checksum.")
    return saved


def _with_checksum(tensor: Unread, checksum: int) -> Unread:
    """The tensor then checks itself when it is read."""
    location = dataclasses.replace(tensor.location, checksum=checksum)
    return dataclasses.replace(tensor, source=location)


def _checksum_of_tree(tree: Record) -> int:
    """The tree holds values too: Python's numbers and strings, and the tables of formats."""
    return zlib.crc32(json.dumps(tree, separators=(",", ":")).encode())
