"""One run of fine-tuning: what it checks, what it writes, and how it resumes."""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from jaxquant import io
from jaxquant.atomic import DRAFT_PREFIX
from jaxquant.formats.qarray import is_qarray
from jaxquant.io.huggingface.folder import ADAPTER_WEIGHTS
from jaxquant.io.huggingface.new_folder import CHECKPOINT, new_folder, written_files
from jaxquant.io.settings import read_json, write_json
from jaxquant.llm import adapters
from jaxquant.llm.finetuning import batches, examples, models
from jaxquant.llm.finetuning.trainer import State, Trainer, fastest_safe_dtype
from jaxquant.llm.model import Model, load
from jaxquant.llm.source import RECORD
from jaxquant.transform.adapted import Adapted

MERGED = "merged"
LEAST_STEPS = 40  # By default. Fewer hardly move the adapters.
_HELD_OUT_CHECKS = 10
_MOST_UNSAVED_SECONDS = 60
_MOST_DEFAULT_LENGTH = 2048
# What each entry of the record comes from, for an error that says what has changed.
_ORIGINS = {
    "source": "model",
    "data": "data file",
    "length": "--length",
    "rows": "number of devices",
    "steps": "--steps",
    "rank": "--rank",
    "learning_rate": "--learning-rate",
}


@dataclasses.dataclass(frozen=True)
class Options:
    """None stands for a default that depends on the model, the data or the device."""

    rank: int
    learning_rate: float
    steps: int | None = None
    length: int | None = None
    dtype: str | None = None


class Progress(NamedTuple):
    steps_done: int
    training_loss: float | None
    held_out_loss: float | None


class Run:
    """Making one checks the model, the data and the folder, and writes nothing."""

    def __init__(self, model: str, data: Path, output: Path, options: Options) -> None:
        self._name, self._output, self._options = model, output, options
        self._given = load(model)
        if any(isinstance(w, Adapted) for w in self._given.params.values()):
            raise ValueError(f"{model} holds adapters. To train it further, give its merged model.")
        if self._given.path.resolve().is_relative_to(output.resolve()):
            raise ValueError(f"{output} is or holds the model. Name another place for the output.")
        self.makes_base = not any(map(is_qarray, self._given.params.values()))
        self.is_chat_model = self._given.is_chat_model
        self.length = _checked_length(self._given, options.length)
        self.data = examples.read(self._given, data, self.length)
        self.shape = batches.shape_for(self.data, self.length, jax.local_device_count())
        self.steps_in_pass = sum(1 for _ in batches.one_pass(self.data.training, self.shape, 0))
        self.steps = options.steps or max(LEAST_STEPS, self.steps_in_pass)
        self._record = {
            "source": adapters.fingerprint(self._given.path),
            "data": self.data.fingerprint,
            "length": self.length,
            "rows": self.shape.rows,
            "steps": self.steps,
            "rank": options.rank,
            "learning_rate": options.learning_rate,
        }
        self._check_output()

    @property
    def is_finished(self) -> bool:
        return (self._output / ADAPTER_WEIGHTS).exists()

    @property
    def base_name(self) -> str:
        """As PEFT takes it, from any working folder."""
        if self.makes_base:
            return os.path.abspath(self._output / adapters.BASE)
        return os.path.abspath(self._name) if os.path.exists(self._name) else self._name

    def _check_output(self) -> None:
        output = self._output
        if RECORD not in written_files(output):
            names = [
                path.name for path in output.glob("*") if not path.name.startswith(DRAFT_PREFIX)
            ]
            if names:
                raise FileExistsError(
                    f"Cannot write {output}: it holds {max(names)}. Name a new or empty folder."
                )
            return
        old = read_json(output / RECORD)
        changed = [name for name in _ORIGINS if old.get(name) != self._record[name]]
        has_progress = self.is_finished or (output / CHECKPOINT).exists()
        if changed and (has_progress or "source" in changed):
            raise FileExistsError(
                f"{output} holds a {'finished' if self.is_finished else 'stopped'} run with "
                f"another {_ORIGINS[changed[0]]}. Give the same as then, or name a new folder."
            )

    def train(self) -> Iterator[Progress]:
        """Yields where it starts, and then each step. The adapters are written at the end."""
        base, options = self._base(), self._options
        trainer = Trainer(
            base.architecture,
            rank=options.rank,
            learning_rate=options.learning_rate,
            steps=self.steps,
            dtype=options.dtype or fastest_safe_dtype(),
        )
        frozen, checkpoint = trainer.on_devices(base.params), self._output / CHECKPOINT
        del base  # Its float weights are mapped, and would stay in memory beside their copies.
        if checkpoint.exists():
            state: State = io.load(checkpoint, like=jax.eval_shape(trainer.start, frozen))
        else:
            state = trainer.start(frozen)
        state, first = trainer.on_devices(state), int(state.steps_done)
        held_out = [
            batches.as_arrays(rows, self.shape)
            for rows in batches.packed(self.data.held_out, self.shape)
        ]

        def held_out_loss() -> float | None:
            if not held_out:
                return None
            return _finite(trainer.mean_loss(state.adapters, frozen, held_out))

        yield Progress(first, None, held_out_loss())
        remaining = itertools.islice(
            batches.endless(self.data.training, self.shape), first, self.steps
        )
        step, saved_at = None, time.monotonic()
        for done, rows in enumerate(remaining, first + 1):
            batch = trainer.sharded(batches.as_arrays(rows, self.shape))
            step = step or trainer.compiled_step(state, frozen, batch)
            state, value = step(state, frozen, batch)
            training_loss = _finite(float(value))
            is_checked = (self.steps - done) % math.ceil(self.steps / _HELD_OUT_CHECKS) == 0
            if is_checked or time.monotonic() - saved_at > _MOST_UNSAVED_SECONDS:
                io.save(checkpoint, state)
                saved_at = time.monotonic()
            yield Progress(done, training_loss, held_out_loss() if is_checked else None)
        config = {"base_model_name_or_path": self.base_name, "task_type": "CAUSAL_LM"}
        io.save_peft(self._output, state.adapters, config=config)
        checkpoint.unlink()

    def _base(self) -> Model:
        """Writes the record, and the base if that is needed and not there."""
        if not self.makes_base:
            self._write_record(self._record["source"])
            return self._given
        path, record = self._output / adapters.BASE, self._output / RECORD
        written = read_json(record).get("base") if record.exists() else None
        if not path.exists() or adapters.fingerprint(path) != written:
            self._write_record(None)  # It claims the folder, in case the next step is stopped.
            models.write_base(self._given, path)
        self._write_record(adapters.fingerprint(path))
        return load(path)

    def _write_record(self, of_base: object) -> None:
        with new_folder(self._output) as draft:
            write_json(draft / RECORD, self._record | {"base": of_base})

    def merge(self) -> None:
        base = load(adapters.locate(self._given.path, self._output).base)
        trained = io.load_peft(self._output, like=base.params)
        models.write_merged(base, trained, self._output / MERGED)


def _checked_length(model: Model, length: int | None) -> int:
    context = model.architecture.context
    if length is None:
        return min(_MOST_DEFAULT_LENGTH, context or _MOST_DEFAULT_LENGTH)
    if context and length > context:
        raise ValueError(f"--length is {length}, and the model's context holds {context} tokens.")
    return length


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise ValueError(
            "The loss is not finite. Under --dtype float16, run it again without that. Otherwise "
            "name a new folder, and lower --learning-rate."
        )
    return loss
