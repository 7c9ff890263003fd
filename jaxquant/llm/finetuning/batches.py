"""Packs examples into batches of one shape, so that one compiled program serves every length."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxquant.formats.packing import round_up
from jaxquant.llm.finetuning.examples import Dataset, Example

_TOKENS_ON_EACH_DEVICE = 2048
_SHORT_ROW, _ROW_MULTIPLE = 512, 64  # Longer rows pack better, and shorter ones attend faster.
_LOOKAHEAD = 32  # So many examples may be passed over, for one that still fits.


class Shape(NamedTuple):
    rows: int
    length: int


class Batch(NamedTuple):
    """Each is `[rows, length]`."""

    tokens: np.ndarray
    is_learned: np.ndarray
    texts: np.ndarray  # The tokens of one example share a number, and see no others.


Rows = list[list[Example]]


def shape_for(data: Dataset, most_length: int, devices: int) -> Shape:
    longest = max(len(example.tokens) for example in (*data.training, *data.held_out))
    total = sum(len(example.tokens) for example in data.training)
    length = min(most_length, round_up(max(longest, min(_SHORT_ROW, total)), _ROW_MULTIPLE))
    return Shape(devices * max(1, min(_TOKENS_ON_EACH_DEVICE, total // devices) // length), length)


def packed(examples: Iterable[Example], shape: Shape) -> Iterator[Rows]:
    """Each example goes to the emptiest row. A batch ends when several in turn have not fitted."""
    waiting = collections.deque(examples)
    while waiting:
        rows: Rows = [[] for _ in range(shape.rows)]
        room, passed_over = [shape.length] * shape.rows, list[Example]()
        while waiting and len(passed_over) < _LOOKAHEAD:
            example, row = waiting.popleft(), room.index(max(room))
            if len(example.tokens) <= room[row]:
                rows[row].append(example)
                room[row] -= len(example.tokens)
            else:
                passed_over.append(example)
        waiting.extendleft(reversed(passed_over))
        yield rows


def one_pass(examples: Sequence[Example], shape: Shape, number: int) -> Iterator[Rows]:
    order = np.random.RandomState(number).permutation(len(examples))  # Its stream never changes.
    return packed((examples[i] for i in order), shape)


def endless(examples: Sequence[Example], shape: Shape) -> Iterator[Rows]:
    """The same on every call, so a run resumes by skipping the batches that it has had."""
    for number in itertools.count():
        yield from one_pass(examples, shape, number)


def as_arrays(rows: Rows, shape: Shape) -> Batch:
    batch = Batch(np.zeros(shape, np.int32), np.zeros(shape, bool), np.zeros(shape, np.int32))
    for row, examples in enumerate(rows):
        end = 0
        for number, example in enumerate(examples, 1):
            start, end = end, end + len(example.tokens)
            for array, values in zip(batch, (*example, number), strict=True):
                array[row, start:end] = values
    return batch
