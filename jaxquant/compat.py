"""Everything that differs between the supported versions of JAX."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

MOSAIC_VERSION = "0.11.2"  # The oldest JAX for which the Pallas kernels compile.
HAS_MOSAIC = jax.__version_info__ >= tuple(map(int, MOSAIC_VERSION.split(".")))
# In older versions the interpreter cannot take the left operand of `wgmma` from registers.
INTERPRETS_GPU_KERNELS = jax.__version_info__ >= (0, 12)


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr and its constants. Older versions keep those in a separate `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def replaced(closed: Jaxpr, **parts: Any) -> Jaxpr:
    """The same jaxpr, with its constants, but with other equations or results."""
    jaxpr, _ = open_jaxpr(closed)
    new = jaxpr.replace(**parts)
    return new if jaxpr is closed else closed.replace(jaxpr=new)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many carries.

    The parameters for them differ by version, but a scanned value has one more axis than its slice.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def count_whole(outer: Any, inner: Any) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in pairs)

    carries = count_whole(eqn.outvars, body.outvars)
    return count_whole(eqn.invars, body.invars) - carries, carries


def on_one_device(device: Any) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return make(device) if make else jax.sharding.SingleDeviceSharding(device)


def mapped_axis(a: Any) -> int | None:
    """If `vmap` is mapping `a`, the axis of `unmapped(a)` that holds the examples."""
    axis = getattr(a, "batch_dim", None)
    return axis if isinstance(axis, int) else None


def unmapped(a: Any) -> Any:
    """What one of `vmap`'s tracers wraps, or None for any other value."""
    return a.val if isinstance(a, jax.core.Tracer) and hasattr(a, "batch_dim") else None


def read_only(ref_type: Any) -> Any:
    """Marks a Mosaic GPU `RefType` as not written to, in the versions that want to be told."""
    return dataclasses.replace(ref_type, write=False) if hasattr(ref_type, "write") else ref_type
