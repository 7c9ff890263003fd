"""Chooses a back end for a product."""

import dataclasses
import functools
import importlib
import math
import os
import sys
from typing import Literal, cast

import jax
import jax.numpy as jnp

from jaxquant import compat
from jaxquant.formats.basis import has_basis
from jaxquant.formats.qarray import PermutedQArray, RotatedQArray, is_qarray
from jaxquant.formats.trees import Shaped, types_of
from jaxquant.kernels import trial, tuned_choices
from jaxquant.kernels.device import ASSUMED, Device
from jaxquant.kernels.interface import Backend, Matrices, Operands, Product
from jaxquant.kernels.routing import plain_types, run_on_stored
from jaxquant.native import library
from jaxquant.native.library import BACKEND_VARIABLE, Unit

# Each back end's module, and the platform that it is confined to.
BACKENDS = {
    "native": ("native", "cpu"),
    "pallas_gpu": ("pallas_gpu", "cuda"),
    "pallas_tpu": ("pallas_tpu", "tpu"),
    "jnp": ("portable", None),
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """A back end for the products that meet some conditions. None matches anything."""

    backend: str
    reason: str
    platform: str | None = None
    generations: range | None = None
    weights: Literal["float", "bfloat16 on AMX", "quantized"] = "quantized"
    compute: Literal["float", "int8"] | None = None
    size: range | None = None  # The weights in a matrix.
    rows: range | None = None


_ONE_ROW, _MANY_ROWS = range(2), range(257, sys.maxsize)
_CALL_COSTS_MORE = "so small a product gains less from the native kernel than calling it costs"
_jnp_on_cpu = functools.partial(Rule, "jnp", _CALL_COSTS_MORE, "cpu")

# `auto` takes the first rule that matches. If its back end refuses the product, jnp serves.
# The CPU's rules follow from `make bench ARGS="--only sweep"`.
# fmt: off
TABLE = (
    Rule("native", "XLA does not use AMX", "cpu", weights="bfloat16 on AMX",
         size=range(64 * 64 + 1, sys.maxsize)),
    Rule("jnp", "no kernel of ours has been measured to beat XLA's own matmul on float weights",
         weights="float"),
    _jnp_on_cpu(compute="float", size=range(64 * 64 + 1), rows=_ONE_ROW),
    _jnp_on_cpu(compute="float", size=range(2048), rows=range(64, sys.maxsize)),
    _jnp_on_cpu(compute="int8", size=range(2048), rows=_ONE_ROW),
    _jnp_on_cpu(compute="int8", size=range(2048), rows=_MANY_ROWS),
    Rule("native", "it is the fastest on cpu", "cpu"),
    Rule("jnp", "the weight is too small to fill a kernel's tile", size=range(128 * 128)),
    Rule("jnp",
         "with so many rows it pays to use this GPU's own tensor-core instructions, as XLA does",
         "cuda", generations=range(100, 120), rows=_MANY_ROWS),
    Rule("pallas_gpu", "it decodes the weight in registers", "cuda", generations=range(80, 130)),
    Rule("pallas_tpu", "it decodes the weight in VMEM", "tpu", generations=range(5, 7)),
    Rule("jnp", "no other back end has kernels for this device"),
)
# fmt: on

_TUNED = "`jaxquant tune` found it the fastest here"
SEVERAL_TPUS = "on several TPUs a kernel runs only inside `shard_map`"


@dataclasses.dataclass(frozen=True)
class Request:
    """What decides the choice, besides the product. It is read at trace time."""

    backend: str
    device: Device
    reason: str = "it was asked for by name"  # Why `backend` is not "auto".


def resolve(backend: str) -> str:
    """Checks a `backend` argument, and lets the environment replace `"auto"`."""
    source = "backend"
    if backend == "auto" and os.environ.get(BACKEND_VARIABLE):
        source, backend = BACKEND_VARIABLE, os.environ[BACKEND_VARIABLE]
    allowed = ["auto", *BACKENDS]
    if backend not in allowed:
        raise ValueError(f"{source}={backend!r} is not allowed; use one of {allowed}.")
    return backend


def load(name: str) -> Backend:
    """Imports late, since Pallas is slow to import and an old JAX lacks parts of it."""
    return cast(Backend, importlib.import_module(f"jaxquant.kernels.{BACKENDS[name][0]}"))


def for_platform(request: Request, platform: str) -> Request:
    """The request with the device that applies when its product is lowered for `platform`.

    A process with an accelerator may still keep arrays on its CPU, and one with none may lower for
    an accelerator. Its generation is then unknown, unless its back end was asked for by name.
    """
    device = request.device
    if platform != device.platform and platform == _platform_of(request.backend):
        device = ASSUMED[platform]
    elif platform != ("cpu" if device.interpreted else device.platform):
        device = Device(platform)
    device = dataclasses.replace(device, precision=request.device.precision)
    return dataclasses.replace(request, device=device)


def _platform_of(backend: str) -> str | None:
    return None if backend == "auto" else BACKENDS[backend][1]


def check(operands: Operands, product: Product, request: Request) -> None:
    """Raises if a back end asked for by name could not run the product on its own platform."""
    if platform := _platform_of(request.backend):
        is_present = platform == request.device.platform
        choose(operands, product, request if is_present else for_platform(request, platform))


def choose(operands: Operands, product: Product, request: Request) -> tuple[str, str]:
    """The back end to run on `request.device`, and why. Raises if one asked for by name cannot."""
    if request.backend == "jnp":
        return "jnp", request.reason
    device = request.device
    x, w = plain_types(operands, product, device)
    if request.backend != "auto":
        if reason := refusal(request.backend, x, w, product, device):
            is_elsewhere = _platform_of(request.backend) != device.platform
            error = _WrongPlatformError if is_elsewhere else ValueError
            raise error(_cannot_run(request.backend, reason))
        return request.backend, request.reason
    tuned = None if operands.is_routed else tuned_choices.find(x, w, product, device)
    name, why = (tuned.backend, _TUNED) if tuned else usual_choice(operands, product, device)
    if reason := refusal(name, x, w, product, device):
        return "jnp", f"{name} cannot run: {reason}"
    if not name.startswith("pallas"):
        return name, why
    if product.window:
        return "jnp", f"{name} would copy out every patch of the image"
    if w.size > operands.w.size:
        return "jnp", f"{name} would copy out more matrices than the stack holds"
    bias = types_of(operands.bias)
    if has_basis(operands.w):  # XLA applies its epilogue.
        bias, product = None, product.without_epilogue()
    types = Operands(cast(jax.Array, x), w, bias)
    if reason := trial.failure(cast(trial.TiledBackend, load(name)), name, types, product, device):
        return "jnp", f"{name} cannot run: {reason}"
    return name, why


def usual_choice(operands: Operands, product: Product, device: Device) -> tuple[str, str]:
    """The back end that `auto` tries on a device that has not been tuned, and why."""
    x, w = plain_types(operands, product, device)
    # One call serves all the matrices of a routed product, so they count together.
    size = operands.w.size if operands.is_routed else math.prod(w.shape[-2:])
    kinds = ["quantized" if is_qarray(w) else "float"]
    # XLA is the faster with AVX-512's instructions for bfloat16.
    if kinds == ["float"] and w.dtype == jnp.bfloat16 and library.bfloat16_unit() >= Unit.AMX:
        kinds.append("bfloat16 on AMX")

    def within(value: int, values: range | None) -> bool:
        return values is None or (not jax.export.is_symbolic_dim(value) and value in values)

    return next(
        (rule.backend, rule.reason)
        for rule in TABLE
        if rule.platform in (None, device.platform)
        and within(device.generation, rule.generations)
        and rule.weights in kinds
        and rule.compute in (None, product.compute or "float")
        and within(size, rule.size)
        and within(x.shape[-2], rule.rows)
    )


class _WrongPlatformError(ValueError, NotImplementedError):
    """A ValueError as other refusals are, and what JAX raises for a platform with no rule."""


def refusal(name: str, x: Shaped, w: Matrices, product: Product, device: Device) -> str | None:
    """Why the back end of that name cannot take the product, or None if it can."""
    if BACKENDS[name][1] not in (None, device.platform):
        return f"it runs on {BACKENDS[name][1]} and has no kernel for {device.platform}"
    if name.startswith("pallas"):
        if not compat.HAS_MOSAIC:
            return f"it needs JAX {compat.MOSAIC_VERSION} or later, not {jax.__version__}"
        if any(map(jax.export.is_symbolic_dim, (*x.shape, *w.shape))):
            return "its tiles cannot be chosen for a symbolic shape"
    return load(name).refusal(x, w, product, device)


def _cannot_run(name: str, why: str) -> str:
    return f"backend={name!r} cannot run this product: {why}. Use 'auto'."


def run(operands: Operands, product: Product, request: Request) -> jax.Array:
    """Multiplies on `request.device` alone."""
    name, _ = choose(operands, product, request)
    backend = load(name)
    if _takes_basis(backend, operands, product):
        return backend.run(operands, product, request.device)
    return run_on_stored(
        functools.partial(backend.run, device=request.device), operands, product, request.device
    )


def _takes_basis(backend: Backend, operands: Operands, product: Product) -> bool:
    return backend.takes_rotation(operands, product) and not isinstance(operands.w, PermutedQArray)


@dataclasses.dataclass(frozen=True)
class Description:
    """What `run` would do with a product, and why."""

    backend: str
    details: tuple[str, ...]  # The kernel, its arithmetic, and what is special about the product.
    reason: str


def describe(operands: Operands, product: Product, request: Request) -> Description:
    name, why = choose(operands, product, request)
    x, w = plain_types(operands, product, request.device)
    if _takes_basis(load(name), operands, product):  # Then x is not widened first.
        x = x.update(dtype=operands.x.dtype)
    details = [load(name).describe(x, w, product, request.device)]
    is_xla_convolution = name == "jnp" and product.window and w.ndim == 2
    details.append(
        "int8 compute" if product.compute and not is_xla_convolution else "float compute"
    )
    if product.transposed and is_qarray(w):
        details.append("transposed")
    if isinstance(operands.w, RotatedQArray):
        details.append("rotated")
    if isinstance(operands.w, PermutedQArray):
        details.append("permuted")
    if product.window:
        details.append("convolution")
    if operands.is_routed:
        details.append("ragged" if product.ragged else "routed")
    if request.device.interpreted and name != "jnp":
        details.append("interpreted")
    return Description(name, tuple(details), why)


def on_several_tpus(request: Request) -> Request:
    """The request that applies in a program that the compiler spreads over several TPUs."""
    if request.backend not in ("auto", "jnp"):
        raise ValueError(_cannot_run(request.backend, SEVERAL_TPUS))
    return Request("jnp", request.device, SEVERAL_TPUS)
