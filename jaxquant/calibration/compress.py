"""`compress`: the most accurate model that fits a budget."""

import contextlib
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant.calibration import plan
from jaxquant.calibration.batches import read_batches
from jaxquant.calibration.distances import Distance, check_distance, is_float, split_result
from jaxquant.calibration.matrices import WeightLeaf
from jaxquant.calibration.menu import USUAL_CHOICES, Choices, Menu, checked_menu
from jaxquant.calibration.pipeline import Calibration
from jaxquant.calibration.plan import Option
from jaxquant.calibration.weights import FloatModel, check_finite
from jaxquant.formats.format import Format
from jaxquant.formats.trees import PyTree
from jaxquant.transform.tracing import Traced

DEFAULT_BITS = 4.5


def compress(
    fn: Callable[..., Any],
    params: PyTree,
    calibration: Iterable[tuple[Any, ...]],
    *,
    bits: float | None = None,
    max_bytes: int | None = None,
    distance: Distance = "mse",
    where: Callable[[str, Any], bool] | None = None,
    formats: Iterable[Format | str | None] | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> PyTree:
    """Returns `params` quantized to fit a budget, with `fn`'s outputs changed as little as it can.

    It measures how much each weight matters, gives more bits to those that matter most, and rounds
    them in the order in which `fn` uses them, each making up for the errors before it. Embeddings
    count as weights. Run the result with `quantized`; `report` shows what was chosen.

    It holds about one layer at a time, on the default device or on the mesh of `params`.

    Args:
      fn: any JAX function of `params` and more arguments.
      params: any pytree. It is not changed. Its weights may be NumPy arrays or memory maps.
      calibration: real inputs, each a tuple of `fn`'s arguments after `params`. Their shapes may
        differ. Some thousands of tokens, or a hundred images, are enough.
      bits: the most bits for a weight on average, scales included. By default 4.5, and for
        most models at least 2.1.
      max_bytes: in place of `bits`, the most bytes for all the arrays of the result.
      distance: what to keep small: `"mse"`; `"kl"` if `fn` returns logits; or a differentiable
        function of the float model's output and the quantized model's, which returns a number.
      where: a function `(path, leaf)` that says whether a weight may be quantized.
      formats: those to choose from, where None stands for float. By default, float and all that
        are fast on the default device, and under 4 bits the trellises on any device.
      workdir: a folder for what does not fit in memory, in place of a temporary one. A call that
        was stopped goes on from there, and one with another budget reuses the measurements.

    Example:
      >>> apply = lambda params, x: jnp.tanh(x @ params["up"]) @ params["down"]
      >>> up, down, x = jax.random.normal(jax.random.key(0), (3, 128, 128)) / 8
      >>> qparams = jq.compress(apply, {"up": up, "down": down}, [(x,)], max_bytes=18_000)
      >>> sum(q.nbytes for q in qparams.values()) <= 18_000
      True
    """
    budget, menu = Budget(bits, max_bytes), checked_menu(formats)
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of (path, leaf), not {type(where).__name__}.")

    def menu_of(path: str, w: Any) -> Menu:
        return menu if where is None or where(path, w) else ()

    folder = None if workdir is None else Path(workdir).expanduser()
    choices = USUAL_CHOICES._replace(menu_of=menu_of) if formats is None else Choices(menu_of)
    with compressing(fn, params, calibration, budget, distance, choices, folder) as calibrated:
        return calibrated.params()


class Budget(NamedTuple):
    bits: float | None = None
    max_bytes: int | None = None


class TooFewBytesError(ValueError):
    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


@contextlib.contextmanager
def compressing(
    fn: Callable[..., Any],
    params: PyTree,
    calibration: Iterable[tuple[Any, ...]],
    budget: Budget,
    distance: Distance,
    choices: Choices,
    workdir: Path | None,
    on_start: Callable[[], None] = lambda: None,
) -> Iterator[Calibration]:
    """`compress` for a writer of files, which takes the weights one at a time.

    It calls `on_start` when the arguments have passed their checks, and the long work begins.
    """
    _check_budget(budget)
    model = FloatModel.of(fn, params)
    batches = read_batches(calibration, params, "compress")
    traced, products, tables = model.discover(batches[0])
    _check_distance(distance, traced)
    uses = dict(sorted((products | tables).items()))
    by_place = {i: choices.menu_of(model.paths[i], model.arrays[i]) for i in uses}
    leaves = model.leaves(uses, by_place)
    menus = {leaf: menu for leaf in leaves if (menu := by_place[leaf.places[0]])}
    if not menus:
        raise ValueError(
            f"`where` chose none of the weights, whose paths begin {[w.path for w in leaves[:5]]}."
            if uses
            else "No leaf of `params` reaches a matrix product or a lookup in `fn`. Check that "
            "`fn` takes its weights from its first argument."
        )
    options = {leaf.path: _sizes(leaf, menu, budget, choices) for leaf, menu in menus.items()}
    first_path = {model.paths[place]: leaf.path for leaf in menus for place in leaf.places}
    sets = [[first_path.get(path, path) for path in paths] for paths in choices.shared]
    nbytes = _bytes_for_weights(model, menus, budget, plan.least_bytes(options, sets))
    for leaf in menus:
        check_finite(leaf, "have `where` leave it out")

    on_start()
    with Calibration(model, traced, leaves, batches, workdir) as calibrated:
        formats = {leaf: tuple(filter(None, menu)) for leaf, menu in menus.items()}
        calibrated.measure(list(menus), distance, formats, choices.input_rounding)
        for leaf, own in calibrated.distances().items():
            of_format: dict[Any, float] = dict(zip(formats[leaf], own.tolist(), strict=True))
            options[leaf.path] = [
                option._replace(distance=of_format.get(option.format, 0.0))
                for option in options[leaf.path]
            ]
        bits = _mean_bits(budget, nbytes, menus)
        preferences = [functools.partial(own, budget_bits=bits) for own in choices.preferences]
        calibrated.round(plan.choose(options, nbytes, sets, preferences), choices.allows_underflow)
        yield calibrated


def _mean_bits(budget: Budget, nbytes: int, leaves: Iterable[WeightLeaf]) -> float:
    if budget.max_bytes is None:
        return budget.bits or DEFAULT_BITS
    return 8 * nbytes / max(1, sum(leaf.values.size * len(leaf.places) for leaf in leaves))


def _check_budget(budget: Budget) -> None:
    if None not in budget:
        raise TypeError("compress takes bits or max_bytes, not both.")
    for name, value in budget._asdict().items():
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 < value < math.inf):
            raise ValueError(f"{name}={value!r} is not allowed; use a positive number.")


def _check_distance(distance: Distance, traced: Traced) -> None:
    outputs = [
        jax.ShapeDtypeStruct(a.shape, a.dtype) if is_float(a) else jnp.zeros(a.shape, a.dtype)
        for a in traced.jaxpr.out_avals
    ]
    check_distance(distance, *split_result(outputs, traced.rebuild_result))


def _sizes(leaf: WeightLeaf, menu: Menu, budget: Budget, choices: Choices) -> list[Option]:
    """Under `max_bytes` a tied weight counts in each place, as it does in a file."""
    copies = 1 if budget.max_bytes is None else len(leaf.places)
    return [
        Option(
            fmt, copies * choices.nbytes_in(fmt, leaf), time=leaf.values.size * choices.time_of(fmt)
        )
        for fmt in menu
    ]


def _bytes_for_weights(
    model: FloatModel, menus: Mapping[WeightLeaf, Menu], budget: Budget, least: int
) -> int:
    if budget.max_bytes is not None:
        places = {place for leaf in menus for place in leaf.places}
        other = sum(a.nbytes for place, a in enumerate(model.arrays) if place not in places)
        if budget.max_bytes < least + other:
            raise TooFewBytesError(
                f"max_bytes={budget.max_bytes} cannot be met. The least that can is "
                f"{least + other}, of which {other} are in other leaves.",
                least + other,
            )
        return int(budget.max_bytes) - other
    bits, count = budget.bits or DEFAULT_BITS, sum(leaf.values.size for leaf in menus)
    if bits * count < 8 * least:
        least_bits = math.ceil(800 * least / count) / 100
        raise ValueError(f"bits={bits} cannot be met. The least that can is {least_bits}.")
    return int(bits * count / 8)
