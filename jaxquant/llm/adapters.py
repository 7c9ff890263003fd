"""Finds the base that a folder of adapters needs. On any other, they would work less well."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from jaxquant.io.errors import naming
from jaxquant.io.huggingface import folder, peft_settings
from jaxquant.io.settings import read_json
from jaxquant.llm import source
from jaxquant.llm.source import RECORD

BASE = "base"  # The folder, inside that of the adapters, with a base that was made for them.
_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclasses.dataclass(frozen=True)
class Paths:
    base: Path
    adapters: Path | None


def locate(model: Path, adapters: Path | None) -> Paths:
    """`model` may itself be a folder of adapters, or the float model behind their base."""
    if adapters is None:
        is_only_adapters = source.holds_only_adapters(model)
        return locate(_base_of(model), model) if is_only_adapters else Paths(model, None)
    if not (adapters / peft_settings.CONFIG).is_file():
        raise FileNotFoundError(f"{adapters} holds no adapters: it has no {peft_settings.CONFIG}.")
    if not (adapters / RECORD).exists():
        return Paths(model, adapters)
    with naming(f"Cannot load {adapters / RECORD}"):
        record = read_json(adapters / RECORD)
        wanted, made_from = record["base"], record["source"]
    if (given := fingerprint(model)) == wanted:
        return Paths(model, adapters)
    if given == made_from and fingerprint(base := _base_of(adapters)) == wanted:
        return Paths(base, adapters)
    raise ValueError(
        f"The adapters in {adapters} were trained on other weights than those of {model}. They "
        f"need {_name_of_base(adapters)} as it was then. To move them to another format, give "
        "`jaxquant finetune` --merge, and quantize the merged model."
    )


def _name_of_base(adapters: Path) -> str:
    if (adapters / BASE / "config.json").exists():  # The folder may have moved since it was named.
        return str(adapters / BASE)
    with naming(f"Cannot load {adapters}"):
        name = read_json(adapters / peft_settings.CONFIG).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ValueError(f"{adapters} holds only adapters, and names no base. Give that model too.")
    return name


def _base_of(adapters: Path) -> Path:
    name = _name_of_base(adapters)
    with naming(f"Cannot find the base of {adapters}"):
        return source.locate(name)


def fingerprint(model: Path) -> str:
    """Of bytes from all over the weights' files. Reading all of a large model would be slow."""
    digest = hashlib.sha256()
    is_one_file = model.is_file() and model.suffix != ".json"  # That would be an index of shards.
    for path in [model] if is_one_file else folder.weight_files(folder.directory_of(model)):
        with path.open("rb") as file:
            for offset in np.linspace(0, path.stat().st_size, _SAMPLES, dtype=np.int64):
                file.seek(int(offset))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
