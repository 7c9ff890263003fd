"""Checks an operation's options, dtypes and axes, and makes of them the `Spec` of a product."""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats.format import float_dtype
from jaxquant.formats.qarray import QArray, grouped_axes, kept_axes
from jaxquant.formats.rearrange import axes_of_several_bases
from jaxquant.kernels import dispatch
from jaxquant.kernels.device import current_device
from jaxquant.kernels.interface import Compute, Epilogue, Product

Precision = Literal["int8", "fp8"] | None

# A `jax.named_scope` for products whose precision has been chosen, which `autocast` leaves alone.
OWN_PRECISION = "jaxquant.own_precision"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec(Product):
    """A `Product` of a weight as the caller holds it, and not yet flattened to matrices."""

    request: dispatch.Request
    batch: tuple[int, ...] = ()  # The axes of the weight that stack matrices, indexed ones first.
    # What a backward pass rounds the cotangent to. By default, the result's dtype.
    gradient_dtype: np.dtype | None = None
    label: str | None = None  # The weight's path, for `explain`.


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that the operations and `quantized` share."""

    compute: Compute
    request: dispatch.Request
    backward: Precision = None  # Of the product that gives the gradient of `x`.


def check_options(compute: Compute, backend: str) -> None:
    if not (compute is None or (isinstance(compute, str) and compute == "int8")):
        raise ValueError(f"compute={compute!r} is not allowed; use None or 'int8'.")
    dispatch.resolve(backend)


def checked_options(compute: Compute, backend: str) -> Options:
    """Also reads the environment and the device, so call it at trace time."""
    check_options(compute, backend)
    return Options(compute, dispatch.Request(dispatch.resolve(backend), current_device()))


def array_dtype(name: str, a: Any) -> np.dtype:
    """The dtype that JAX gives the argument `name`, which must be an array or stand for one."""
    if not hasattr(a, "shape") or not hasattr(a, "dtype"):
        raise TypeError(f"{name} must be an array, not {type(a).__name__}.")
    return jax.dtypes.canonicalize_dtype(a.dtype)


def operand_dtype(name: str, a: Any) -> np.dtype:
    return float_dtype(f"{name}.dtype", array_dtype(name, a))


def result_dtype(preferred: DTypeLike | None, default: np.dtype) -> np.dtype:
    return default if preferred is None else float_dtype("preferred_element_type", preferred)


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The axes of a weight, in the order in which the kernels flatten them."""

    batch: tuple[int, ...]
    inner: tuple[int, ...]
    outer: tuple[int, ...]
    transposed: bool  # The channels are contracted, and not the axes that groups run along.
    interleaved: int = 0

    @classmethod
    def of(cls, q: QArray, contracted: Collection[int], batch: Collection[int]) -> Self | None:
        """Returns None unless `contracted` is exactly the grouped axes, or exactly the channels."""
        grouped = grouped_axes(q)
        if any(axis in batch for axis in grouped):
            return None
        channels = tuple(axis for axis in kept_axes(q) if axis not in batch)
        if axes_of_several_bases(q).intersection(channels):
            return None

        def longer_than_one(axes: Collection[int]) -> set[int]:
            return {axis for axis in axes if q.shape[axis] != 1}

        interleaved = sum(axis > max(longer_than_one(channels), default=q.ndim) for axis in batch)
        for inner, outer, transposed in ((grouped, channels, False), (channels, grouped, True)):
            if longer_than_one(inner) == longer_than_one(contracted):
                return cls(tuple(sorted(batch)), inner, outer, transposed, interleaved)
        return None

    def spec(self, options: Options, epilogue: Epilogue) -> Spec:
        """int8 compute needs groups that run along the contracted axes, and is float otherwise."""
        return Spec(
            transposed=self.transposed,
            compute=None if self.transposed else options.compute,
            epilogue=epilogue,
            request=options.request,
            batch=self.batch,
            interleaved=self.interleaved,
        )
