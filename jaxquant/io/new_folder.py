"""Writes a folder whole or not at all, and never over files that jaxquant did not write."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant.io.folder import read_json
from jaxquant.io.tensor import crc32

# Lists the files that jaxquant wrote, with their checksums.
MANIFEST = ".jaxquant.json"
_PIECE_BYTES = 1 << 20


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, which takes the place of `folder` if nothing is raised."""
    target = folder.resolve()
    check_replaceable(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxquant-", dir=target.parent) as scratch:
        draft, old = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        write_json(draft / MANIFEST, {path.name: _crc32(path) for path in sorted(draft.iterdir())})
        check_replaceable(folder)  # Writing may have taken an hour.
        try:
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"Cannot write {folder}: it exists, and is not a folder.")
    if folder.samefile(Path.cwd()):
        raise FileExistsError(f"Cannot replace the current folder, {folder}. Name a new one.")
    written = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    for path in sorted(folder.iterdir()):
        is_ours = path.name in written and path.is_file() and written[path.name] == _crc32(path)
        if not is_ours and not (path.name == MANIFEST and written):
            raise FileExistsError(
                f"Cannot write {folder}: it holds {path.name}, which jaxquant did not write or "
                "which has changed since. Name a new or empty folder."
            )


def write_json(path: Path, contents: Any) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(contents, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _crc32(path: Path) -> int:
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(_PIECE_BYTES), b"")
        return crc32(np.frombuffer(piece, np.uint8) for piece in pieces)
