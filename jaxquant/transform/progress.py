"""A progress bar that shows only when the work is long."""

from typing import Any

from tqdm import tqdm

_SECONDS_BEFORE_PROGRESS_BAR = 2


def progress_bar(*args: Any, **options: Any) -> tqdm:
    return tqdm(*args, leave=False, delay=_SECONDS_BEFORE_PROGRESS_BAR, **options)
