"""Chooses a back end for a product."""

import functools
import math
import os

import jax
from jax import lax

from jaxquant.formats.qarray import QArray
from jaxquant.kernels import native, portable
from jaxquant.kernels.interface import Backend, Product

BACKENDS: dict[str, Backend] = {"native": native, "jnp": portable}

# For each platform, the back ends that `auto` tries, in order, before it settles for jnp.
PREFERRED = {"cpu": ("native",)}

_ENVIRONMENT_VARIABLE = "JAXQUANT_BACKEND"


def resolve(backend: str) -> str:
    """Checks a `backend` argument, and lets the environment replace `"auto"`."""
    source = "backend"
    if backend == "auto" and os.environ.get(_ENVIRONMENT_VARIABLE):
        source, backend = _ENVIRONMENT_VARIABLE, os.environ[_ENVIRONMENT_VARIABLE]
    allowed = ["auto", *BACKENDS]
    if backend not in allowed:
        raise ValueError(f"{source}={backend!r} is not allowed; use one of {allowed}.")
    return backend


def choose(backend: str, platform: str, q: QArray, product: Product) -> tuple[str, str]:
    """The name of the back end to run, and why. Raises if one asked for by name cannot run."""
    preferred = PREFERRED.get(platform, ())
    if backend != "auto":
        on_platform = backend == "jnp" or backend in preferred
        refusal = BACKENDS[backend].refusal(q, product)
        if refusal or not on_platform:
            why = refusal or f"it has no kernel for {platform}"
            raise ValueError(f"backend={backend!r} cannot run this product: {why}. Use 'auto'.")
        return backend, "it was asked for by name"
    refusals = []
    for name in preferred:
        if (refusal := BACKENDS[name].refusal(q, product)) is None:
            return name, f"it is the fastest on {platform}"
        refusals.append(f"{name} cannot run: {refusal}")
    return "jnp", "; ".join(refusals) or f"no other back end runs on {platform}"


def run(x: jax.Array, q: QArray, product: Product, backend: str) -> jax.Array:
    """Multiplies `x[*batch, *rows, inner]` by `q[*batch, channels, depth]` on one device.

    The platform is chosen at lowering. Each platform's back end is chosen here, beforehand, because
    `platform_dependent` traces every branch.
    """
    batch = q.ndim - 2
    rows = x.shape[batch:-1]
    x = x.reshape(*x.shape[:batch], math.prod(rows), x.shape[-1])
    names = {
        platform: choose(backend, platform, q, product)[0]
        for platform, preferred in PREFERRED.items()
        if backend in ("auto", *preferred)
    }
    names = {platform: name for platform, name in names.items() if name != "jnp"}
    if backend in ("auto", "jnp"):
        names["default"] = "jnp"
    branches = {
        key: functools.partial(BACKENDS[n].run, product=product) for key, n in names.items()
    }
    y = lax.platform_dependent(x, q, **branches)
    return y.reshape(*x.shape[:batch], *rows, y.shape[-1])
