"""Chooses a back end for a product."""

import dataclasses
import functools
import importlib
import math
import os
import sys
from typing import Any, Literal, NoReturn, cast

import jax
from jax import lax

from jaxquant import compat
from jaxquant.formats.qarray import is_qarray
from jaxquant.kernels.device import ASSUMED, CPU, Device, as_configured
from jaxquant.kernels.interface import Backend, Matrices, Product
from jaxquant.kernels.lowering import Site, at_lowering

# Each back end's module, and the platform that it is confined to.
BACKENDS = {
    "native": ("native", "cpu"),
    "pallas_gpu": ("pallas_gpu", "cuda"),
    "pallas_tpu": ("pallas_tpu", "tpu"),
    "jnp": ("portable", None),
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """None matches anything."""

    platform: str | None
    generations: range | None
    weights: Literal["float", "quantized"] | None
    compute: Literal["float", "int8"] | None
    matrix_size: range | None
    rows: range | None
    backend: str
    reason: str


_TINY, _SLIGHT, _SMALL = range(2048), range(64 * 64 + 1), range(128 * 128)
_ONE, _DOZENS, _MANY = range(2), range(64, sys.maxsize), range(257, sys.maxsize)
_CALL_COSTS_MORE = "so small a product gains less from the native kernel than calling it costs"

# `auto` takes the first rule that matches. If its back end refuses the product, jnp serves.
# The CPU's rules follow from `make bench ARGS="--only sweep"`.
# fmt: off
TABLE = (
    #    platform generations      weights      compute  size     rows     back end
    Rule(None,    None,            "float",     None,    None,    None,    "jnp",
         "no kernel of ours has been measured to beat XLA's own matmul on float weights"),
    Rule("cpu",   None,            "quantized", "float", _SLIGHT, _ONE,    "jnp", _CALL_COSTS_MORE),
    Rule("cpu",   None,            "quantized", "float", _TINY,   _DOZENS, "jnp", _CALL_COSTS_MORE),
    Rule("cpu",   None,            "quantized", "int8",  _TINY,   _ONE,    "jnp", _CALL_COSTS_MORE),
    Rule("cpu",   None,            "quantized", "int8",  _TINY,   _MANY,   "jnp", _CALL_COSTS_MORE),
    Rule("cpu",   None,            "quantized", None,    None,    None,    "native",
         "it is the fastest on cpu"),
    Rule(None,    None,            "quantized", None,    _SMALL,  None,    "jnp",
         "the weight is too small to fill a kernel's tile"),
    Rule("cuda",  range(100, 120), "quantized", None,    None,    _MANY,   "jnp",
         "with so many rows it pays to use this GPU's own tensor-core instructions, as XLA does"),
    Rule("cuda",  range(80, 130),  "quantized", None,    None,    None,    "pallas_gpu",
         "it decodes the weight in registers"),
    Rule("tpu",   range(5, 7),     "quantized", None,    None,    None,    "pallas_tpu",
         "it decodes the weight in VMEM"),
    Rule(None,    None,            None,        None,    None,    None,    "jnp",
         "no other back end has kernels for this device"),
)
# fmt: on

SEVERAL_TPUS = "on several TPUs a kernel runs only inside `shard_map`"

_ENVIRONMENT_VARIABLE = "JAXQUANT_BACKEND"


@dataclasses.dataclass(frozen=True)
class Request:
    """What decides the choice, besides the product. It is read at trace time."""

    backend: str
    device: Device


def resolve(backend: str) -> str:
    """Checks a `backend` argument, and lets the environment replace `"auto"`."""
    source = "backend"
    if backend == "auto" and os.environ.get(_ENVIRONMENT_VARIABLE):
        source, backend = _ENVIRONMENT_VARIABLE, os.environ[_ENVIRONMENT_VARIABLE]
    allowed = ["auto", *BACKENDS]
    if backend not in allowed:
        raise ValueError(f"{source}={backend!r} is not allowed; use one of {allowed}.")
    return backend


def load(name: str) -> Backend:
    """Imports late, since Pallas is slow to import and an old JAX lacks parts of it."""
    return cast(Backend, importlib.import_module(f"jaxquant.kernels.{BACKENDS[name][0]}"))


def choose(x: Any, w: Matrices, product: Product, request: Request) -> tuple[str, str]:
    """The back end to run on `request.device`, and why. Raises if one asked for by name cannot."""
    device = request.device
    if request.backend != "auto":
        if refusal := _refusal(request.backend, x, w, product, device):
            raise ValueError(_cannot_run(request.backend, refusal))
        return request.backend, "it was asked for by name"
    rule = _rule_for(x, w, product, device)
    if refusal := _refusal(rule.backend, x, w, product, device):
        return "jnp", f"{rule.backend} cannot run: {refusal}"
    return rule.backend, rule.reason


def _rule_for(x: Any, w: Matrices, product: Product, device: Device) -> Rule:
    size, rows = math.prod(w.shape[-2:]), math.prod(x.shape[w.ndim - 2 : -1])

    def within(value: Any, values: range | None) -> bool:
        return values is None or (not jax.export.is_symbolic_dim(value) and value in values)

    return next(
        rule
        for rule in TABLE
        if rule.platform in (None, device.platform)
        and within(device.generation, rule.generations)
        and rule.weights in (None, "quantized" if is_qarray(w) else "float")
        and rule.compute in (None, product.compute or "float")
        and within(size, rule.matrix_size)
        and within(rows, rule.rows)
    )


def _refusal(name: str, x: Any, w: Matrices, product: Product, device: Device) -> str | None:
    if BACKENDS[name][1] not in (None, device.platform):
        return _elsewhere(name, device.platform)
    if name.startswith("pallas"):
        if not compat.HAS_MOSAIC:
            return f"it needs JAX {compat.MOSAIC_VERSION} or later, not {jax.__version__}"
        if any(map(jax.export.is_symbolic_dim, (*x.shape, *w.shape))):
            return "its tiles cannot be chosen for a symbolic shape"
    return load(name).refusal(x, w, product, device)


def _elsewhere(name: str, platform: str) -> str:
    return f"it runs on {BACKENDS[name][1]} and has no kernel for {platform}"


def _cannot_run(name: str, why: str) -> str:
    return f"backend={name!r} cannot run this product: {why}. Use 'auto'."


def is_left_to_xla(x: Any, w: Matrices, product: Product, request: Request) -> bool:
    """Whether the product is one plain dot on every platform, which needs no rules of ours."""
    if is_qarray(w):
        return False
    if request.backend != "auto":
        return request.backend == "jnp"
    return all(_rule_for(x, w, product, d).backend == "jnp" for d in candidates(request))


def candidates(request: Request) -> list[Device]:
    """The devices for which to choose. On any other platform `auto` takes jnp."""
    if request.backend == "auto":
        # A process with an accelerator may still keep arrays on its CPU.
        is_alone = request.device == CPU or request.device.interpreted
        return [request.device] if is_alone else [request.device, CPU]
    platform = BACKENDS[request.backend][1]
    return [request.device if platform in (None, request.device.platform) else _assumed(platform)]


def _assumed(platform: str) -> Device:
    return as_configured(ASSUMED[platform])


def run(
    x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product, request: Request
) -> jax.Array:
    """Multiplies `x[*batch, *rows, inner]` by `w[*batch, channels, depth]` on one device.

    The platform is chosen at lowering. Each platform's back end is chosen here, beforehand, because
    `platform_dependent` traces every branch.
    """
    batch = w.ndim - 2
    rows = x.shape[batch:-1]
    x = x.reshape(*x.shape[:batch], math.prod(rows), x.shape[-1])

    def branch(name: str, device: Device) -> Any:
        return functools.partial(load(name).run, product=product, device=device)

    branches = {}
    for device in candidates(request):
        name, _ = choose(x, w, product, Request(request.backend, device))
        if name != "jnp":
            branches["cpu" if device.interpreted else device.platform] = branch(name, device)
    if request.backend in ("auto", "jnp"):
        default = branch("jnp", request.device)
    else:
        default = functools.partial(_refuse, request.backend, product)
    by_platform = functools.partial(lax.platform_dependent, default=default, **branches)
    y = (by_platform if branches else default)(x, w, bias)
    return y.reshape(*y.shape[:-2], *rows, y.shape[-1])


class _WrongPlatformError(ValueError, NotImplementedError):
    """A ValueError as other refusals are, and what JAX raises for a platform with no branch."""


def _refuse(name: str, product: Product, x: jax.Array, w: Matrices, bias: Any) -> jax.Array:
    def refuse(site: Site, x: jax.Array) -> NoReturn:
        raise _WrongPlatformError(_cannot_run(name, _elsewhere(name, " and ".join(site.platforms))))

    return at_lowering(refuse, product.result_type(x, w), x)


def on_several_tpus(request: Request) -> Request:
    """What a request comes to in a program that the compiler spreads over several TPUs."""
    if request.backend not in ("auto", "jnp"):
        raise ValueError(_cannot_run(request.backend, SEVERAL_TPUS))
    return Request("jnp", request.device)
