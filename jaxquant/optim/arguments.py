"""Checks hyperparameters, which `optax.inject_hyperparams` may have turned into traced arrays."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

# What a value must be, in words and as a test that NaN fails.
Range = tuple[str, Callable[[Any], Any]]

NOT_NEGATIVE: Range = ("a finite number that is not negative", lambda v: (v >= 0) & (v < np.inf))
POSITIVE: Range = ("a positive number", lambda v: v > 0)
DECAY: Range = ("a number from 0 up to, but not including, 1", lambda v: (v >= 0) & (v < 1))
COUNT: Range = ("a positive integer", lambda v: (v >= 1) & (v < 2**31) & (v.dtype.kind in "iu"))
SCALE: Range = ("a positive number that float32 can hold", lambda v: (v > 1e-37) & (v < 1e38))


def check(name: str, value: Any, allowed: Range) -> None:
    """Raises unless `value` is in the range, as far as can be known while tracing."""
    words, is_allowed = allowed
    if isinstance(value, bool) or not isinstance(value, numbers.Real | jax.Array | np.ndarray):
        raise TypeError(f"{name}={value!r} is not allowed; use {words}.")
    dtype = getattr(value, "dtype", np.dtype(float))
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} is {dtype}, which is too coarse: 0.999 becomes 1 in bfloat16. Use float32; "
            "with `optax.inject_hyperparams`, pass `hyperparam_dtype=jnp.float32`."
        )
    if not isinstance(value, jax.core.Tracer) and not np.all(is_allowed(np.asarray(value))):
        raise ValueError(f"{name}={value} is not allowed; use {words}.")


def check_choice(name: str, value: Any, *choices: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name}={value!r} is not allowed; use {' or '.join(map(repr, choices))}.")


def checked_inner(inner: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"inner must be an optax transformation, such as optax.sgd(1e-3), not {inner!r}."
        )
    if isinstance(inner, optax.MultiSteps):  # It takes extra arguments, but is not marked so.
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    return optax.with_extra_args_support(inner)
