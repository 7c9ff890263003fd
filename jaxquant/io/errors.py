"""Says where in which file a problem lies."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxquant.formats.trees import path_name


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Turns whatever malformed data raises into a `ValueError` that starts with `subject`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{subject}: {error} is missing.") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ValueError(f"{subject}: {error}") from None


def at(path: Any) -> str:
    return f"at {path_name(path)!r}" if path else "at the root"


def type_name(a: Any) -> str:
    return f"{a.dtype}{list(a.shape)}"
