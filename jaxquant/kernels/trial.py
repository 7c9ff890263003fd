"""Tries each kind of Pallas kernel on a small product, before `auto` trusts it on a device.

A driver or a compiler may be older or newer than any that the kernels were checked with.
"""

import concurrent.futures
import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant.formats.format import Format
from jaxquant.formats.qarray import QArray
from jaxquant.formats.quantize import quantize
from jaxquant.kernels import portable
from jaxquant.kernels.device import Device, local_device
from jaxquant.kernels.interface import Epilogue, Operands, Product

# More than one step and one tile, and neither is whole.
_CHANNELS, _DEPTH = 328, 608
_MOST_ROWS = 256
_TOLERANCE = 0.03  # Of the largest result. Rounding to bfloat16 takes up to a third of it.

_warned: set[str] = set()  # The back ends. One cause, such as an old compiler, fails every kind.


class Kind(NamedTuple):
    """Products of one kind take the same path through a kernel."""

    format: Format
    dtype: np.dtype  # Of the activations.
    rows: int  # The next power of two.
    product: Product
    tiles: tuple[Any, ...]  # The real product's, if its back end has one that a size decides.


def failure(
    backend: Any, name: str, x: Any, w: Any, product: Product, device: Device
) -> str | None:
    """Why the kernel for this product cannot be trusted, or None if it can."""
    if not isinstance(w, QArray) or (target := local_device(device)) is None:
        return None  # The program is being lowered for a device that is elsewhere.
    rows = min(1 << (x.shape[-2] - 1).bit_length(), _MOST_ROWS)
    epilogue = Epilogue(activation=product.epilogue.activation)
    plain = Product(product.transposed, product.compute, epilogue=epilogue)
    tiles = (backend.trial_tile(x, w, product, device),) if hasattr(backend, "trial_tile") else ()
    kind = Kind(w.format, x.dtype, rows, plain, tiles)
    return _verdict(backend, name, kind, dataclasses.replace(device, precision=None), target)


@functools.cache
def _verdict(backend: Any, name: str, kind: Kind, device: Device, target: jax.Device) -> str | None:
    # The caller is being traced. A new thread has no trace, mesh or transformation in progress.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        problem = pool.submit(_try, backend, kind, device, target).result()
    if problem and name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"jaxquant's {name} kernel for {kind.format} and {kind.rows} rows of {kind.dtype} "
            f"failed a trial on {target.device_kind}: {problem}. The slower jnp back end takes "
            "such products, and any other kind that fails. `jaxquant.explain` names them, and "
            "`jaxquant tune` prints a table for a report.",
            stacklevel=1,
        )
    return problem and f"it failed a trial on this device: {problem}"


def _try(backend: Any, kind: Kind, device: Device, target: jax.Device) -> str | None:
    product, rng = kind.product, np.random.default_rng(0)
    w = rng.standard_normal((_CHANNELS, _DEPTH), np.float32) / _DEPTH**0.5
    x = rng.standard_normal((kind.rows, _CHANNELS if product.transposed else _DEPTH))
    with jax.default_device(target):
        operands = Operands(jax.device_put(x.astype(kind.dtype)), quantize(w, kind.format, axis=1))
        want = jax.jit(lambda operands: portable.run(operands, product, device))(operands)
        try:
            run = jax.jit(lambda operands: backend.run(operands, product, device, *kind.tiles))
            got = np.asarray(run(operands))
        except Exception as error:  # Compilers and drivers raise many kinds.
            return summary_of(error)
    return disagreement(got, want)


def summary_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def disagreement(got: Any, want: Any) -> str | None:
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    error = np.abs(got - want).max() / np.abs(want).max()
    return None if error < _TOLERANCE else f"its result differs from the jnp path's by {error:.0%}"
