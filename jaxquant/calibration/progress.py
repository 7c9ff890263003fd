"""A progress bar that shows only when the work is long."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BEFORE_PROGRESS_BAR = 2


def progress_bar(items: Iterable[Any] = (), **options: Any) -> tqdm:
    return tqdm(items, leave=False, delay=_SECONDS_BEFORE_PROGRESS_BAR, **options)


def weights_bar(total: int, initial: int = 0) -> tqdm:
    options: Any = {"unit": " weights", "unit_scale": True}
    return progress_bar(desc="Quantizing", total=total, initial=initial, **options)
