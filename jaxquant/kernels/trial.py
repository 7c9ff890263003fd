"""Tries a Pallas kernel on the device, before `auto` trusts it with a product.

A driver or a compiler may be older or newer than any that the kernels were checked with. So the
kernel runs on a miniature of the product, and is then compiled for the real shapes. The real
operands are never needed, and nothing of their size is allocated.
"""

import concurrent.futures
import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxquant.formats.format import Format
from jaxquant.formats.qarray import QArray
from jaxquant.formats.trees import Shape, Shaped
from jaxquant.kernels import portable
from jaxquant.kernels.activations import bytes_per_value
from jaxquant.kernels.device import Device, local_device
from jaxquant.kernels.interface import Epilogue, Operands, Product
from jaxquant.kernels.miniature import Miniature
from jaxquant.rounding.quantize import quantize_for_kernel

# The error allowed, relative to the largest result, by the narrowest dtype that the kernel rounds
# to. Rounding alone causes up to a third of it.
_TOLERANCES = {"int8": 0.03, "bfloat16": 0.03, "float16": 0.005, "float32": 0.0005}
# The standard deviation of the sums and the bias. An activation bends them, but does not saturate.
_SPREAD = 1 / 3
_EDGE = 8  # This many values at the end of the inner axis are also tried alone.
_OUTLIERS, _OUTLIER_SIZE = slice(5, None, 256), 100

# Each back end warns once, since one cause, such as an old compiler, fails every product.
_warned: set[str] = set()


class TiledBackend(Hashable, Protocol):
    """What a trial needs of a Pallas back end."""

    def miniature(self, x: Shaped, q: QArray, product: Product, device: Device) -> Miniature: ...

    def run(
        self, operands: Operands, product: Product, device: Device, tile: Hashable = None
    ) -> jax.Array: ...


class Trial(NamedTuple):
    """Everything that decides a trial's result, so that like products share one run."""

    miniature: Miniature
    stack: Shape  # Of the miniature: two matrices if the real product has several.
    format: Format
    x_dtype: np.dtype
    leaf_dtypes: tuple[np.dtype, ...]  # Of the weight, whose scales may have been cast.
    bias_dtype: np.dtype | None
    product: Product
    device: Device
    has_x64: bool


def failure(
    backend: TiledBackend, name: str, types: Operands, product: Product, device: Device
) -> str | None:
    """Why the kernel cannot be trusted with this product, or None if it can.

    `types` and `product` are as the kernel gets them, with no index, window or basis.
    """
    x, w, bias, _, _ = types
    if not isinstance(w, QArray) or (target := local_device(device)) is None:
        return None  # The program is being lowered for a device that is elsewhere.
    trial = Trial(
        miniature=backend.miniature(x, w, product, device),
        stack=(2,) if math.prod(w.shape[:-2]) > 1 else (),
        format=w.format,
        x_dtype=x.dtype,
        leaf_dtypes=tuple(leaf.dtype for leaf in jax.tree.leaves(w)),
        bias_dtype=None if bias is None else bias.dtype,
        product=_as_product(product),
        device=device,
        has_x64=jax.config.jax_enable_x64,
    )
    leaves, tree = jax.tree.flatten(types)
    if not (problem := _verdict(backend, trial, target, tree, tuple(leaves))):
        return None
    if name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"jaxquant's {name} kernel for {w.format} and {x.shape[-2]} rows of {x.dtype} "
            f"failed a trial on {target.device_kind}: {problem}. The slower jnp back end takes "
            "such products, and any other kind that fails. `jaxquant.explain` names them, and "
            "`jaxquant tune` prints a table for a report.",
            stacklevel=1,
        )
    return f"it failed a trial on this device: {problem}"


def _as_product(product: Product) -> Product:
    """Without the fields of a subclass, such as a label, which would give each weight a trial."""
    return Product(**{f.name: getattr(product, f.name) for f in dataclasses.fields(Product)})


@functools.cache
def _verdict(
    backend: TiledBackend,
    trial: Trial,
    target: jax.Device,
    tree: PyTreeDef,
    leaves: tuple[Shaped, ...],
) -> str | None:
    def attempt() -> str | None:
        with (
            jax.default_device(target),
            jax.default_matmul_precision(trial.device.precision),
            jax.enable_x64(trial.has_x64),
            jax.transfer_guard("allow"),
        ):
            problem = _run_miniature(backend, trial, target)
            return problem or _compile(backend, trial, tree.unflatten(leaves))

    # The caller is being traced. A new thread has no trace, mesh or transformation in progress.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


def _compile(backend: TiledBackend, trial: Trial, types: Operands) -> str | None:
    rows, channels, depth = trial.miniature[:3]
    if (types.x.shape[-2], types.w.shape) == (rows, (*trial.stack, channels, depth)):
        return None  # It is its own miniature, which has run.
    run = jax.jit(lambda operands: backend.run(operands, trial.product, trial.device))
    try:
        run.lower(types).compile()
    except Exception as error:  # Compilers and drivers raise many kinds.
        return f"it does not compile for a weight of shape {types.w.shape}: {summary_of(error)}"
    return None


@functools.cache
def _run_miniature(backend: TiledBackend, trial: Trial, target: jax.Device) -> str | None:
    product, device, rng = trial.product, trial.device, np.random.default_rng(0)
    roundings = (trial.miniature.arithmetic, product.epilogue.dtype or np.dtype(np.float32))
    tolerance = max(_TOLERANCES[dtype.name] for dtype in roundings)
    kernel = jax.jit(lambda operands: backend.run(operands, product, device, trial.miniature.tile))

    @jax.jit
    def reference(operands: Operands) -> jax.Array:
        wide = dataclasses.replace(product, epilogue=Epilogue(None, product.epilogue.activation))
        with jax.default_matmul_precision("highest"):
            return portable.run(operands._replace(x=operands.x.astype(np.float32)), wide, device)

    try:
        w = _weight(trial, rng)
        bias: Any = _SPREAD * rng.standard_normal(product.outer(w))
        bias = None if trial.bias_dtype is None else bias.astype(trial.bias_dtype)
        for x in _activations(trial, rng):
            operands = jax.device_put(Operands(x.astype(trial.x_dtype), w, bias), target)
            if problem := disagreement(kernel(operands), reference(operands), tolerance):
                return problem
    except Exception as error:  # As above, or the device has no memory left for a trial.
        return summary_of(error)
    return None


def _weight(trial: Trial, rng: np.random.Generator) -> QArray:
    w = _uneven_matrices(trial, rng, trial.miniature.channels, trial.miniature.depth)
    if trial.product.compute:
        w[..., _OUTLIERS] = 0  # Their own terms would hide what outliers do to their neighbours.
    leaves, tree = jax.tree.flatten(quantize_for_kernel(w, trial.format))
    pairs = zip(leaves, trial.leaf_dtypes, strict=True)
    return jax.tree.unflatten(tree, [leaf.astype(dtype) for leaf, dtype in pairs])


def _activations(trial: Trial, rng: np.random.Generator) -> Iterator[Any]:
    """Inputs of one shape, each of which shows faults that the others would hide."""
    rows, channels, depth = trial.miniature[:3]
    inner = channels if trial.product.transposed else depth
    x = _SPREAD * _uneven_matrices(trial, rng, rows, inner)
    yield x / math.sqrt(inner)
    # A ragged edge may be too small a part of a long sum to show in it.
    edge = np.zeros_like(x)
    edge[..., -_EDGE:] = x[..., -_EDGE:]
    yield edge / math.sqrt(_EDGE)
    if bytes_per_value(trial.product) > 1:  # Only an outlier shows a fault in the second bytes.
        x[..., ::2, _OUTLIERS] = _OUTLIER_SIZE * _SPREAD
        yield x / math.sqrt(inner)


def _uneven_matrices(trial: Trial, rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Random matrices that differ in magnitude, as do their rows, so that a wrong scale shows."""
    values = rng.standard_normal((*trial.stack, height, width), np.float32)
    values *= rng.uniform(0.5, 1.5, (*trial.stack, height, 1))
    if trial.stack:
        values[1] /= 2
    return values


def summary_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def disagreement(
    got: ArrayLike, want: ArrayLike, tolerance: float = _TOLERANCES["bfloat16"]
) -> str | None:
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    # A few results may all be near zero by chance, with rounding errors of the usual size.
    error, largest = np.abs(got - want).max(), max(np.abs(want).max(), _SPREAD)
    if error <= tolerance * largest:
        return None
    return f"its result differs from the jnp path's by {error:.2g}, in values up to {largest:.2g}"
