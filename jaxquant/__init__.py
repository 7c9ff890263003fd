"""Make an ordinary JAX model smaller and faster without rewriting it."""

import importlib
import typing

from jaxquant import io, llm, lora
from jaxquant.calibration.compare import compare
from jaxquant.calibration.compress import compress
from jaxquant.calibration.quantize_params import quantize_params
from jaxquant.calibration.report import report
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import Format
from jaxquant.formats.from_codes import from_codes
from jaxquant.formats.qarray import QArray
from jaxquant.formats.sharding import shardings
from jaxquant.io import load, save
from jaxquant.ops import operators as _operators
from jaxquant.ops.brgemm import brgemm
from jaxquant.ops.dense import dense
from jaxquant.ops.elementwise import add, multiply
from jaxquant.ops.matmul import matmul
from jaxquant.rounding.fake_quantize import fake_quantize
from jaxquant.rounding.quantize import quantize, zeros_like
from jaxquant.transform.autocast.function import autocast
from jaxquant.transform.explain import explain
from jaxquant.transform.low_precision import low_precision
from jaxquant.transform.quantized import quantized

if typing.TYPE_CHECKING:
    from jaxquant import optim
else:

    def __getattr__(name: str) -> object:
        if name == "optim":  # It waits for its first use, since optax slows each command's start.
            return importlib.import_module("jaxquant.optim")
        raise AttributeError(f"module 'jaxquant' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Format",
    "QArray",
    "add",
    "autocast",
    "brgemm",
    "compare",
    "compress",
    "dense",
    "dequantize",
    "explain",
    "fake_quantize",
    "from_codes",
    "io",
    "llm",
    "load",
    "lora",
    "low_precision",
    "matmul",
    "multiply",
    "optim",
    "quantize",
    "quantize_params",
    "quantized",
    "report",
    "save",
    "shardings",
    "zeros_like",
]

_operators.register()
