"""The options that the operations and `quantized` share."""

import dataclasses
from typing import Literal

from jaxquant.kernels import dispatch
from jaxquant.kernels.device import current_device

Compute = Literal["int8"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    compute: Compute
    request: dispatch.Request


def check_options(compute: Compute, backend: str) -> None:
    if not (compute is None or (isinstance(compute, str) and compute == "int8")):
        raise ValueError(f"compute={compute!r} is not allowed; use None or 'int8'.")
    dispatch.resolve(backend)


def checked_options(compute: Compute, backend: str) -> Options:
    """Also reads the environment and the device, so call it at trace time."""
    check_options(compute, backend)
    return Options(compute, dispatch.Request(dispatch.resolve(backend), current_device()))
