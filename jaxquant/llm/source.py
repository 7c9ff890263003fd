"""Finds a model by its path or its hub name, and opens it in Hugging Face's layout."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxquant import lora
from jaxquant.calibration.progress import progress_bar
from jaxquant.io import errors
from jaxquant.io.gguf import model as gguf_model
from jaxquant.io.gguf import reader as gguf
from jaxquant.io.huggingface import folder, peft, peft_settings, pretrained
from jaxquant.io.huggingface.new_folder import MANIFEST
from jaxquant.io.settings import Settings, read_json
from jaxquant.io.unread import Unread
from jaxquant.llm.companions import COMPANIONS

# `finetune` writes this beside its adapters. It fingerprints their "base" and its "source".
RECORD = "finetune.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings_file: Path
    settings: Settings
    weights: dict[str, Unread]  # By their names in transformers.

    def read(self, name: str) -> Any:
        """A `QArray`, or a read-only NumPy array that is mapped from its file where it can be."""
        with errors.naming(f"Cannot load {self.path}: at {name!r}"):
            return self.weights[name].map()

    def read_all(self, names: Sequence[str]) -> dict[str, Any]:
        with progress_bar(names, desc="Loading", unit=" tensors", disable=None) as progress:
            return {name: self.read(name) for name in progress}

    def end_tokens(self) -> set[int]:
        """transformers prefers those of the generation settings."""
        path, settings = self.settings_file.with_name("generation_config.json"), self.settings
        if self.path.suffix != ".gguf" and path.exists():
            settings = settings | read_json(path)
        given = settings.get("eos_token_id")
        tokens = [] if given is None else given if isinstance(given, list) else [given]
        if not all(isinstance(token, int | float) for token in tokens):
            raise ValueError(f"In {self.path}, eos_token_id is {given!r}, and must hold numbers.")
        return set(tokens)


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder or file `model`, or else a download: `owner/name`, or `owner/name/file.gguf`."""
    if Path(model).exists():
        return Path(model)
    model = os.fspath(model)
    parts = model.split("/")
    is_file = model.endswith((".gguf", ".safetensors", ".json"))
    is_hub_file = model.endswith(".gguf") and len(parts) > 2
    if Path(model).is_absolute() or model.startswith(".") or (is_file and not is_hub_file):
        raise FileNotFoundError(f"There is no {'file' if is_file else 'folder'} {model}.")
    if is_hub_file:
        return _download_gguf("/".join(parts[:2]), "/".join(parts[2:]))
    return _download_model(model)


def _download_model(repository: str) -> Path:
    if not _gguf_models(repository):
        path = _download_safetensors(repository)  # It also lists the repository's files.
        if not _gguf_models(repository):
            return path
    first, *others = _gguf_models(repository)
    if others:
        raise ValueError(
            f"{repository} has several GGUF files. Name one, as in {repository}/{first}. "
            f"The others are {', '.join(others)}."
        )
    return _download_gguf(repository, first)


def _gguf_models(repository: str) -> list[str]:
    """The first file of each, if the repository is known to have no safetensors files."""
    names = _cached_listing(repository)
    if any(name.endswith(".safetensors") for name in names):
        return []
    return sorted({gguf.part_names(name)[0] for name in names if name.endswith(".gguf")})


def _download_safetensors(repository: str) -> Path:
    # Some repositories hold the model twice, so other names are tried only if the usual ones fail.
    for weights in ("model*.safetensors*", "*.safetensors*"):
        wanted = ["config.json", "quant*_config.json", MANIFEST, *COMPANIONS, weights]
        path = _snapshot(
            repository, [*wanted, peft_settings.CONFIG, folder.ADAPTER_WEIGHTS, RECORD]
        )
        if any(file.name != folder.ADAPTER_WEIGHTS for file in folder.weight_files(path)):
            break
    return path


def _download_gguf(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # It is an extra.

    parts = list(dict.fromkeys([name, *gguf.part_names(name)]))
    cached = [try_to_load_from_cache(repository, part) for part in parts]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0]))
    first, *_ = [hf_hub_download(repository, part) for part in parts]
    return Path(first)


def _snapshot(repository: str, patterns: list[str]) -> Path:
    """The hub is not asked if the cache is known to hold every file that matches."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    download = functools.partial(snapshot_download, repository, allow_patterns=patterns)
    if _cached_listing(repository):  # Without one, a partial download would pass for a whole one.
        with contextlib.suppress(LocalEntryNotFoundError):
            return Path(download(local_files_only=True))
    return Path(download())


def _cached_listing(repository: str) -> list[str]:
    """The names of all the repository's files, if an earlier download has recorded them."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repository)]
    except CachedRepoTreeNotFoundError:
        return []


def list_weights(model: str | os.PathLike[str]) -> dict[str, Unread]:
    """The arrays by the names that the files give them. The files are closed, so none loads."""
    path = locate(model)
    with contextlib.ExitStack() as files:
        if path.suffix == ".gguf":
            return {name: entry.weight() for name, entry in gguf.open_entries(path, files).items()}
        weights = pretrained.open_weights(path, files, will_load=False)
        return {name: w for name, w in weights.items() if w.is_array}


def holds_only_adapters(path: Path) -> bool:
    weights = [file.name for file in folder.weight_files(path)]
    return weights == [folder.ADAPTER_WEIGHTS] and (path / peft_settings.CONFIG).exists()


def open_checkpoint(
    path: Path, files: contextlib.ExitStack, needs_settings: bool = True
) -> Checkpoint:
    if path.suffix == ".gguf":
        metadata, entries = gguf.gguf_metadata(path), gguf.open_entries(path, files)
        with errors.naming(f"Cannot load {path}"):
            return Checkpoint(path, path, *gguf_model.translate(metadata, entries))
    if holds_only_adapters(path):
        raise ValueError(
            f"{path} holds adapters, and no whole model. `jaxquant finetune --merge` writes one."
        )
    file = folder.directory_of(path) / "config.json"
    with errors.naming(f"Cannot load {path}"):
        settings = read_json(file) if needs_settings or file.exists() else {}
    weights = pretrained.open_weights(path, files)
    if (path / peft_settings.CONFIG).exists():
        return Checkpoint(path, file, settings, weights | _adapted_weights(path, weights))
    return Checkpoint(path, file, settings, weights)


def _adapted_weights(path: Path, weights: dict[str, Unread]) -> dict[str, Unread]:
    """transformers applies the adapters that lie beside a model. These weights become floats."""
    try:
        adapters = peft.load_peft(path, like=weights)
    except ValueError as error:
        raise ValueError(f"{error} To leave the adapters out, move them out of {path}.") from None

    def merge(name: str) -> Any:
        return lora.merge(weights[name].load(), adapters[name])

    return {
        name: dataclasses.replace(w, source=functools.partial(merge, name), format=None)
        for name, w in weights.items()
        if adapters[name] is not None
    }
