"""The folders that jaxquant writes: all their files appear or none, and a manifest lists them.

With its checksums, a writer knows which files it may replace, and a reader finds damaged weights.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxquant import atomic
from jaxquant.io.huggingface.folder import Shard
from jaxquant.io.settings import read_json, whole_number, write_json
from jaxquant.io.unread import Location, OpenFile, Unread, crc32

MANIFEST = ".jaxquant.json"
# The state of a run that is still filling the folder. It changes often, so no manifest lists it.
CHECKPOINT = ".checkpoint.safetensors"
_MODEL_WEIGHTS = re.compile(r"(model|jaxquant)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, whose files go to `folder` if nothing is raised.

    Each replaces the file of its name, and a model's weights replace all the shards of the last
    one. Other files stay, so a model, its tokenizer and its adapters may share a folder.
    """
    target = folder.resolve()
    written_files(folder)  # Raises before any work is done, if the folder is not ours.
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists is never swapped: it has its permissions, and may be a mount point.
    with atomic.draft_in(target if target.exists() else target.parent) as draft:
        (new := draft.folder / "new").mkdir()
        yield new
        _commit(draft, new, folder)


def _commit(draft: atomic.Draft, new: Path, folder: Path) -> None:
    """Adds the manifest to the files of `new`, and moves them to `folder`."""
    checksums = {name: _checksum_of(new / name) for name in _files(new)}
    old = written_files(folder)  # Again, since writing may have taken an hour.
    has_weights = any(map(is_model_weights, checksums))
    replaced = [n for n in old if n in checksums or (has_weights and is_model_weights(n))]
    check_unchanged(folder, replaced)
    kept = {name: checksum for name, checksum in old.items() if name not in replaced}
    write_json(new / MANIFEST, dict(sorted((kept | checksums).items())))
    if not folder.exists():
        draft.commit([(new, folder.resolve())], {})
        return

    if (folder / MANIFEST).exists():
        replaced.append(MANIFEST)
    # The manifest goes last and comes first, so it lists whatever a power cut leaves there.
    added = [MANIFEST, *checksums]
    permissions_of = {}
    for name in added:
        is_weights = is_model_weights(name)
        alike = [folder / n for n in replaced if n == name or (is_weights and is_model_weights(n))]
        if alike:
            permissions_of[new / name] = min(alike, key=_openness)
    leaving = [(folder / name, draft.folder / "old" / name) for name in replaced]
    draft.commit(leaving + [(new / name, folder / name) for name in added], permissions_of)


def _openness(path: Path) -> int:
    return (path.stat().st_mode & 0o077).bit_count()


def is_model_weights(name: str) -> bool:
    """Whether a file of this name is one of a model's shards, or their index."""
    return bool(_MODEL_WEIGHTS.fullmatch(name))


def written_files(folder: Path) -> dict[str, int]:
    """The files of `folder` and their checksums when written. Raises if one is not jaxquant's."""
    if not folder.exists():
        return {}
    if not folder.is_dir():
        raise FileExistsError(f"Cannot write {folder}: it exists, and is not a folder.")
    listed = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    found = {}
    for name in _files(folder):
        if name in listed and (folder / name).is_file():
            found[name] = listed[name]
        elif not (name == MANIFEST and listed):
            raise FileExistsError(
                f"Cannot write {folder}: it holds {name}, which jaxquant did not write. Name a new "
                "or empty folder."
            )
    return found


def check_unchanged(folder: Path, names: Iterable[str]) -> None:
    """Raises if replacing these files would lose a change that was made to one."""
    written = written_files(folder)
    for name in names:
        if _checksum_of(folder / name) != written[name]:
            raise FileExistsError(
                f"Cannot write {folder}: {name} has changed since jaxquant wrote it. Delete that "
                "file, or name a new or empty folder."
            )


def verified_tensors(shard: Shard) -> dict[str, Unread]:
    """The tensors of `shard`. Raises if jaxquant wrote its file, and that has changed since.

    Readers check only weights, since users edit the settings and the tokenizer.
    """
    name, manifest = shard.path.name, shard.path.with_name(MANIFEST)
    try:
        checksums = read_json(manifest) if manifest.exists() else {}
        checksum = whole_number(checksums, name) if name in checksums else None
    except ValueError as error:
        raise ValueError(
            f"its checksums are damaged ({error}). To load it unchecked, delete {manifest}."
        ) from None
    if checksum is not None and checksum != _checksum_of(shard.path):
        raise ValueError(
            f"{name} is damaged: it does not match its checksum. Copy or write it again. If you "
            f"changed it on purpose, delete {manifest}."
        )
    return shard.tensors


def _files(folder: Path) -> Iterator[str]:
    """The paths that a manifest lists. A link is a file, and a folder may have its own manifest."""
    for path in sorted(folder.iterdir()):
        is_unfinished = path.name.startswith(atomic.DRAFT_PREFIX) or path.name == CHECKPOINT
        if is_unfinished or (path / MANIFEST).is_file():
            continue
        if path.is_dir() and not path.is_symlink():
            yield from (f"{path.name}/{name}" for name in _files(path))
        else:
            yield path.name


def _checksum_of(path: Path) -> int:
    with path.open("rb") as handle:
        whole = Unread.raw((path.stat().st_size,), np.uint8, Location(OpenFile(handle), 0))
        return crc32(whole.pieces())
