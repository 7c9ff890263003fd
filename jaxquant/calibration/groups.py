"""Finds the matrices that always meet the same rows, as those of queries, keys and values do."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxquant.calibration.steps import MatrixUse, is_product
from jaxquant.calibration.tape import Tape

Place = tuple[int, int]  # A batch, and a step or a value of its tape.
Uses = list[tuple[Place, MatrixUse]]


class Group(NamedTuple):
    matrices: tuple[int, ...]
    batches: tuple[int, ...]  # Those that use them.
    # Whether each batch multiplies by them once. They can then be rounded for the inputs that the
    # quantized model gives them.
    is_sequential: bool


def groups_of(
    uses: Mapping[Place, Sequence[MatrixUse]], tapes: Sequence[Tape]
) -> dict[Group, dict[int, Uses]]:
    """Each with the uses of its matrices."""
    by_matrix: dict[int, Uses] = collections.defaultdict(list)
    for place in sorted(uses):
        for use in uses[place]:
            by_matrix[use.matrix].append((place, use))

    def rows_of(place: Place, use: MatrixUse) -> Hashable:
        step = tapes[place[0]].steps[place[1]]
        source = step.x if is_product(step) else step.outputs
        return place[0], source, None if use.parts is None else use.parts.tobytes()

    by_rows: dict[Hashable, dict[int, Uses]] = collections.defaultdict(dict)
    for matrix, own in by_matrix.items():
        by_rows[tuple(rows_of(place, use) for place, use in own)][matrix] = own
    return {_group(members, tapes): members for members in by_rows.values()}


def _group(members: Mapping[int, Uses], tapes: Sequence[Tape]) -> Group:
    places = [{place for place, _ in own} for own in members.values()]
    batches = tuple(sorted({batch for batch, _ in places[0]}))
    is_used_once = all(len(own) == len(batches) for own in places)
    only_multiply = all(is_product(tapes[batch].steps[i]) for batch, i in places[0])
    return Group(tuple(members), batches, is_used_once and only_multiply)
