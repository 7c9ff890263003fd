"""The third step of calibration: spends a budget of bytes where it lowers the distance most."""

import heapq
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxquant.calibration.costs import Costs
from jaxquant.calibration.reach import Reach
from jaxquant.formats.format import Format, element_of

Plan = dict[str, Format | None]  # By each weight's path. None leaves it in float.


class Option(NamedTuple):
    format: Format | None
    nbytes: int
    distance: float = 0.0
    time: float = 0.0  # Of its product, in any unit.


def expected_distances(
    costs: Mapping[int, Costs], reach: Mapping[int, Reach]
) -> dict[int, np.ndarray]:
    """For each matrix and format. `reach` lacks the matrices that no batch used.

    No gradient does not mean no effect, so such a matrix is taken to matter as much as the median
    one. If a choice is made from its results, an error changes that choice with a probability in
    proportion to the error itself, and not to its square.
    """
    typical = statistics.median([c.sensitivity for c in costs.values() if c.sensitivity] or [1.0])

    def distances(own: Costs, ways: Reach | None) -> np.ndarray:
        if ways is None:
            return typical * own.errors
        if Reach.CHOICE in ways or Reach.SMOOTH not in ways:
            return max(typical, own.sensitivity) * np.sqrt(own.errors)
        return (own.sensitivity or (0.0 if Reach.DIRECT in ways else typical)) * own.errors

    return {matrix: distances(own, reach.get(matrix)) for matrix, own in costs.items()}


def least_bytes(options: Mapping[str, Sequence[Option]], shared: Iterable[Collection[str]]) -> int:
    return _least_bytes(_joined(options, shared).values())


def choose(
    options: Mapping[str, Sequence[Option]],
    budget: int,
    shared: Iterable[Collection[str]] = (),
    preferences: Iterable[Callable[[Format | None], bool]] = (),
) -> Plan:
    """The weights of each set in `shared` get one format.

    Each of the `preferences` in turn narrows the formats, unless the budget then cannot be met.
    If the options have times, then 1% more time must buy 1% less distance.
    """
    joined = _joined(options, shared)
    menus = list(joined.values())
    # What calibration did not see cannot be ruled out. So a budget that has room for 8 bits
    # everywhere gives no weight fewer, and then does at least as well as int8.
    for is_kept in (lambda fmt: fmt is None or element_of(fmt).bits >= 8, *preferences):
        menus = _narrowed(menus, is_kept, budget)
    chosen = _knapsack(menus, budget)
    if time := sum(option.time for option in chosen):
        price = sum(option.distance for option in chosen) / time
        chosen = _knapsack([_with_time_priced(own, price) for own in menus], budget)
    return {path: own.format for paths, own in zip(joined, chosen, strict=True) for path in paths}


def _narrowed(
    menus: list[list[Option]], is_kept: Callable[[Format | None], bool], budget: int
) -> list[list[Option]]:
    """With only the formats that are kept, if the budget can be met with those."""
    narrowed = [[option for option in own if is_kept(option.format)] for own in menus]
    return narrowed if all(narrowed) and _least_bytes(narrowed) <= budget else menus


def _with_time_priced(menu: Sequence[Option], price: float) -> list[Option]:
    return [option._replace(distance=option.distance + price * option.time) for option in menu]


def _joined(
    options: Mapping[str, Sequence[Option]], shared: Iterable[Collection[str]]
) -> dict[tuple[str, ...], list[Option]]:
    set_of: dict[str, tuple[str, ...]] = {path: (path,) for path in options}
    for paths in shared:
        if unknown := set(paths) - options.keys():
            raise ValueError(f"{min(unknown)!r} cannot share a format: it is not being quantized.")
        whole = tuple(sorted({other for path in paths for other in set_of[path]}))
        set_of |= dict.fromkeys(whole, whole)

    def in_common(paths: tuple[str, ...]) -> list[Option]:
        menus = [{option.format: option for option in options[path]} for path in paths]
        formats = [fmt for fmt in menus[0] if all(fmt in own for own in menus)]
        if not formats:
            raise ValueError(
                f"The weights {list(paths)} must share a format, but none suits them all."
            )
        return [_summed([own[fmt] for own in menus]) for fmt in formats]

    return {paths: in_common(paths) for paths in dict.fromkeys(set_of.values())}


def _summed(options: Sequence[Option]) -> Option:
    formats, sizes, distances, times = zip(*options, strict=True)
    return Option(formats[0], sum(sizes), sum(distances), sum(times))


def _least_bytes(menus: Iterable[Sequence[Option]]) -> int:
    return sum(min(option.nbytes for option in own) for own in menus)


def _knapsack(menus: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """A greedy knapsack, which starts each weight at its smallest format.

    It repeats the change that lowers the distance most for each extra byte, while one fits.
    """
    chosen = [min(own, key=lambda o: (o.nbytes, o.distance)) for own in menus]
    spare = budget - sum(option.nbytes for option in chosen)
    changes: list[tuple[float, int, int]] = []

    def offer_best_change(i: int) -> None:
        now = chosen[i]
        own = [
            ((other.distance - now.distance) / max(1, other.nbytes - now.nbytes), i, place)
            for place, other in enumerate(menus[i])
            if other.distance < now.distance and other.nbytes - now.nbytes <= spare
        ]
        if own:
            heapq.heappush(changes, min(own))

    for i in range(len(menus)):
        offer_best_change(i)
    while changes:
        _, i, place = heapq.heappop(changes)
        if (extra := menus[i][place].nbytes - chosen[i].nbytes) <= spare:
            chosen[i], spare = menus[i][place], spare - extra
        offer_best_change(i)
    return chosen
