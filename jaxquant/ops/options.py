"""The options that `matmul` and `quantized` share."""

import dataclasses
from typing import Literal

from jaxquant.kernels import dispatch

Compute = Literal["int8"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    compute: Compute
    backend: str


def checked_options(compute: Compute, backend: str) -> Options:
    if not (compute is None or (isinstance(compute, str) and compute == "int8")):
        raise ValueError(f"compute={compute!r} is not allowed; use None or 'int8'.")
    return Options(compute, dispatch.resolve(backend))
