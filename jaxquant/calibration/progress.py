"""A progress bar that shows only when the work is long."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BEFORE_PROGRESS_BAR = 2


def progress_bar(items: Iterable[Any] = (), **options: Any) -> tqdm:
    return tqdm(items, leave=False, delay=_SECONDS_BEFORE_PROGRESS_BAR, **options)
