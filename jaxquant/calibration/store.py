"""Keeps arrays on the device up to a budget, and past it in files, from which a run can resume."""

import dataclasses
import io
import itertools
import pickle
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxquant import atomic
from jaxquant.calibration.devices import Devices
from jaxquant.formats.trees import Shape

_HELD_BYTES = 1 << 28  # On an accelerator, an eighth of its memory if that is more.
_LEAST_FILE_BYTES = 1 << 15  # Smaller arrays are always held, and are saved inside a checkpoint.
_CHECKPOINT = "checkpoint-"


class _Header(NamedTuple):
    number: int
    shape: Shape
    dtype: str
    spec: tuple[Any, ...]
    key_kind: str | None  # If the array holds random keys.


@dataclasses.dataclass(eq=False)
class Stored:
    """An array in a `Store`. Its memory and its file are given up some time after this is."""

    header: _Header
    array: jax.Array | None = None
    data: bytes | None = None  # Of a small array, once it has been saved.
    checksum: int | None = None  # Of a larger one, once it has a file.


class Store:
    def __init__(self, folder: Path, devices: Devices, can_resume: bool) -> None:
        self._folder, self._devices, self._can_resume = folder, devices, can_resume
        self._live = weakref.WeakValueDictionary[int, Stored]()
        self._held = weakref.WeakKeyDictionary[Stored, int]()  # The bytes that count to the budget.
        self._numbers, self._commits = itertools.count(), 0
        memory = devices.first.memory_stats() or {}
        self._budget = max(_HELD_BYTES, memory.get("bytes_limit", 0) // 8)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def put(self, array: jax.Array, is_needed_soon: bool = True) -> Stored:
        array, key_kind = self._devices.put(array), None
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array, key_kind = jax.random.key_data(array), str(jax.random.key_impl(array))
        spec = self._devices.spec_of(array)
        header = _Header(next(self._numbers), array.shape, array.dtype.name, spec, key_kind)
        stored = self._live[header.number] = Stored(header, array)
        if array.nbytes >= _LEAST_FILE_BYTES:
            held = sum(self._held.values())
            if is_needed_soon and held + array.nbytes <= self._budget:
                self._held[stored] = array.nbytes
            else:
                self._save(stored)
                stored.array = None
        return stored

    def get(self, stored: Stored) -> jax.Array:
        array = self._load(stored) if stored.array is None else stored.array
        kind = stored.header.key_kind
        return array if kind is None else jax.random.wrap_key_data(array, impl=kind)

    def put_tree(self, tree: Any) -> Any:
        """For what is not needed soon."""
        return jax.tree.map(lambda a: self.put(a, is_needed_soon=False), tree)

    def get_tree(self, tree: Any) -> Any:
        return jax.tree.map(self.get, tree)

    def commit(self, state: Any) -> None:
        """Makes `state` what `resume` returns, and deletes the files that nothing needs."""
        kept = set()
        if self._can_resume:
            _Pickler(contents := io.BytesIO(), self._saved_form).dump(state)
            self._commits += 1
            kept.add(name := f"{_CHECKPOINT}{self._commits}")
            with atomic.new_file(self._folder / name) as draft:
                draft.write_bytes(_checksum(contents.getvalue()) + contents.getvalue())
            # Until every process has this checkpoint, all may have to go back to the last one.
            self._devices.from_each_process(np.zeros(1, np.int32))
        kept.update(map(str, self._live))
        for path in self._folder.iterdir():
            if path.name not in kept and path.is_file():
                path.unlink()

    def resume(self, classes: Sequence[type]) -> Any:
        """The last state that is whole on all processes, or None. It may hold only `classes`."""
        found = {}
        for path in self._folder.glob(f"{_CHECKPOINT}*") if self._can_resume else ():
            if (checkpoint := self._read_checkpoint(path, classes)) is not None:
                found[int(path.name.removeprefix(_CHECKPOINT))] = checkpoint
        common = int(self._devices.from_each_process(np.int32([max(found, default=0)])).min())
        if not self._devices.from_each_process(np.int32([common in found])).all():
            common = 0
        for path in self._folder.glob(f"{_CHECKPOINT}*"):
            if path.name != f"{_CHECKPOINT}{common}":
                path.unlink()
        if not common:
            return None
        state, arrays = found[common]
        self._live.update(arrays)
        self._numbers, self._commits = itertools.count(max(arrays, default=0) + 1), common
        return state

    def _read_checkpoint(self, path: Path, classes: Sequence[type]) -> Any:
        """None if it is damaged, or one of its files is, as after a power cut."""
        whole = path.read_bytes()
        contents = whole[len(_checksum(b"")) :]
        if whole != _checksum(contents) + contents:
            return None
        unpickler = _Unpickler(io.BytesIO(contents), classes)
        state = unpickler.load()
        for stored in unpickler.arrays.values():
            file = self._file_of(stored)
            if stored.data is None and not (
                file.exists() and zlib.crc32(file.read_bytes()) == stored.checksum
            ):
                return None
        return state, unpickler.arrays

    def _saved_form(self, stored: Stored) -> tuple[Any, ...]:
        if stored.data is None and stored.checksum is None:
            self._save(stored)
        return tuple(stored.header), stored.data, stored.checksum

    def _file_of(self, stored: Stored) -> Path:
        return self._folder / str(stored.header.number)

    def _save(self, stored: Stored) -> None:
        """Each process saves the distinct shards that it has."""
        assert stored.array is not None
        shards = {_corner(shard.index): shard.data for shard in stored.array.addressable_shards}
        pieces = [
            np.asarray(shards[corner]).reshape(-1).view(np.uint8) for corner in sorted(shards)
        ]
        if stored.array.nbytes < _LEAST_FILE_BYTES:
            stored.data = b"".join(piece.tobytes() for piece in pieces)
            return
        try:
            with self._file_of(stored).open("wb") as file:
                file.writelines(piece.data for piece in pieces)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Calibration cannot write to {self._folder}: {error.strerror}. Make room, use "
                "less data, or name another disk with the workdir or TMPDIR",
            ) from None
        stored.checksum = 0
        for piece in pieces if self._can_resume else ():
            stored.checksum = zlib.crc32(piece.data, stored.checksum)

    def _load(self, stored: Stored) -> jax.Array:
        _, shape, dtype, spec, _ = stored.header
        sharding: Sharding = self._devices.sharding(spec)
        corners = sorted(
            set(map(_corner, sharding.addressable_devices_indices_map(shape).values()))
        )
        if stored.data is None:
            raw: Any = np.memmap(self._file_of(stored), np.uint8, mode="r")
        else:
            raw = np.frombuffer(stored.data, np.uint8)
        shards = (
            np.asarray(raw)
            .view(jnp.dtype(dtype))
            .reshape(len(corners), *sharding.shard_shape(shape))
        )
        return jax.make_array_from_callback(
            shape, sharding, lambda index: shards[corners.index(_corner(index))]
        )


def _corner(index: Any) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)


def _checksum(contents: bytes) -> bytes:
    return zlib.crc32(contents).to_bytes(4)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, saved_form: Any) -> None:
        super().__init__(file)
        self._saved_form = saved_form

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Stored):
            return "stored", *self._saved_form(value)
        if isinstance(value, np.ndarray):
            return "numpy", value.tobytes(), value.dtype.name, value.shape
        return None


class _Unpickler(pickle.Unpickler):
    """It builds only plain data and the given records, so a stranger's folder can run no code."""

    def __init__(self, file: io.BytesIO, classes: Sequence[type]) -> None:
        super().__init__(file)
        self._classes = {(own.__module__, own.__qualname__): own for own in classes}
        self.arrays: dict[int, Stored] = {}

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in self._classes:
            raise ValueError(f"The workdir holds a {module}.{name}, which jaxquant did not write.")
        return self._classes[module, name]

    def persistent_load(self, form: Any) -> Any:
        if form[0] == "numpy":
            return np.frombuffer(form[1], form[2]).reshape(form[3])
        _, fields, data, checksum = form
        header = _Header(*fields)
        return self.arrays.setdefault(header.number, Stored(header, None, data, checksum))
