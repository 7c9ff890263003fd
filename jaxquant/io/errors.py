"""Says where in which file a problem lies."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from jaxquant.formats.trees import path_name

_KEYS_SHOWN = 32


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Turns whatever malformed data raises into a `ValueError` that starts with `subject`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{subject}: {error} is missing.") from None
    except RecursionError:
        raise ValueError(
            f"{subject}: it is nested too deeply. The limit is a little under Python's recursion "
            f"limit, which is {sys.getrecursionlimit()} levels."
        ) from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, re.error) as error:
        raise ValueError(f"{subject}: {error}") from None


def at(path: Any) -> str:
    name = path_name(path[:_KEYS_SHOWN]) + "/..." * (len(path) > _KEYS_SHOWN)
    return f"at {name!r}" if path else "at the root"


def type_name(a: Any) -> str:
    return f"{a.dtype}{list(a.shape)}"
