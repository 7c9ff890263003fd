"""Checks the dtypes of an operation's arguments."""

from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats.format import float_dtype


def array_dtype(name: str, a: Any) -> np.dtype:
    """The dtype that JAX gives the argument `name`, which must be an array or stand for one."""
    if not hasattr(a, "shape") or not hasattr(a, "dtype"):
        raise TypeError(f"{name} must be an array, not {type(a).__name__}.")
    return jax.dtypes.canonicalize_dtype(a.dtype)


def operand_dtype(name: str, a: Any) -> np.dtype:
    return float_dtype(f"{name}.dtype", array_dtype(name, a))


def result_dtype(preferred: DTypeLike | None, default: np.dtype) -> np.dtype:
    return default if preferred is None else float_dtype("preferred_element_type", preferred)
