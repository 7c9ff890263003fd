"""Names a calibration's folder by all that its result depends on, and keeps other runs out."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from jaxquant import atomic
from jaxquant.calibration.devices import Devices
from jaxquant.calibration.matrices import release_pages
from jaxquant.compat import open_jaxpr
from jaxquant.transform.eager import jaxpr_key

_PREFIX = "jaxquant-"
_BYTES_HASHED_AT_ONCE = 1 << 26
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(description: Any, devices: Devices) -> str:
    """Of a tree of arrays, jaxprs and plain values, together with the software and the devices."""
    digest = hashlib.sha256(_software())
    mesh = devices.mesh and tuple(devices.mesh.shape.items())
    with jax.set_mesh(None):  # Each shard is sliced on its own device.
        _add(digest, (description, devices.first.device_kind, mesh))
    words = np.unique(devices.from_each_process(np.frombuffer(digest.digest(), np.uint32)), axis=0)
    return hashlib.sha256(words.tobytes()).hexdigest()[:24]


@functools.cache
def _software() -> bytes:
    """The version number of a checkout does not change with its code, so the code is hashed."""
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def _add(digest: Any, value: Any) -> None:
    if hasattr(value, "eqns"):
        jaxpr, consts = open_jaxpr(value)
        _add(digest, (jaxpr_key(jaxpr), consts))
    elif isinstance(value, tuple | list):
        digest.update(f"({len(value)}".encode())
        for item in value:
            _add(digest, item)
    elif isinstance(value, frozenset):
        _add(digest, sorted(map(repr, value)))
    elif isinstance(value, jax.Ref):
        _add(digest, value[...])
    elif isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        shards = {repr(shard.index): shard.data for shard in value.addressable_shards}
        for index in sorted(shards):
            _add_array(digest, shards[index])
    elif isinstance(value, np.ndarray):
        _add_array(digest, value)
    else:
        digest.update(_ADDRESS.sub("", repr(value)).encode())


def _add_array(digest: Any, a: Any) -> None:
    """It takes copies of slices, since a JAX array keeps what NumPy makes of it."""
    digest.update(f"{a.dtype}{a.shape}".encode())
    rows = a if a.ndim else a.reshape(1)
    step = max(1, _BYTES_HASHED_AT_ONCE * len(rows) // max(1, a.nbytes))
    for start in range(0, len(rows), step):
        piece = np.ascontiguousarray(rows[start : start + step].copy())
        digest.update(piece.reshape(-1).view(np.uint8).data)
        release_pages(a)


@contextlib.contextmanager
def temporary() -> Iterator[Path]:
    with atomic.draft_in(Path(tempfile.gettempdir())) as draft:
        yield draft.folder


@contextlib.contextmanager
def lasting(workdir: Path, name: str, devices: Devices) -> Iterator[Path]:
    """Only its owner can read it, since activations give away the data."""
    process = f"-{jax.process_index()}" if devices.spans_processes else ""
    folder = workdir / f"{_PREFIX}{name}{process}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(folder) as is_free:
        if not is_free:
            raise OSError(f"Another run is using {folder}. Wait for it, or name another workdir.")
        os.utime(folder)
        yield folder


def remove_oldest(workdir: Path, kept: int) -> None:
    """Deletes the calibrations that were used longest ago, unless they are running."""
    with contextlib.suppress(FileNotFoundError):  # Another process may be doing the same.
        folders = sorted(workdir.glob(f"{_PREFIX}*/"), key=lambda folder: -folder.stat().st_mtime)
        for folder in folders[kept:]:
            with _locked(folder) as is_free:
                if is_free:
                    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """False if another run has the folder. The lock ends with its process, however that ends."""
    with (folder / "lock").open("w") as file:
        yield _try_to_lock(file)


def _try_to_lock(file: IO[str]) -> bool:
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):  # Windows and some network drives have no such lock.
        pass
    return True
