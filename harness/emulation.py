"""Sends the native kernel's calls to `emulated_call.cc`, built for another CPU."""

import functools
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.native.library import ATTENTION_TARGET, SEARCH_TARGET, Settings

# XLA's numbers for them.
_TYPES = {
    "bool": 1,
    "int8": 2,
    "int32": 4,
    "int64": 5,
    "uint8": 6,
    "uint16": 7,
    "uint32": 8,
    "float16": 10,
    "float32": 11,
    "bfloat16": 16,
}
_OPTIONAL_OPERANDS = 8
_on_host = jax.ffi.ffi_call


def ffi_call(command: Sequence[str], target: str, result: Any) -> Callable[..., jax.Array]:
    """In place of `jax.ffi.ffi_call`."""
    if target == SEARCH_TARGET:  # It has no code of its own for Arm.
        return _on_host(target, result)
    as_input = _attention_input if target == ATTENTION_TARGET else _matmul_input

    def run(attributes: dict[str, Any], *operands: Any) -> np.ndarray:
        given = as_input(np.full(result.shape, np.nan, np.float32), attributes, operands)
        process = subprocess.run([*command, target], input=given, capture_output=True)
        if process.returncode:
            raise RuntimeError(
                f"{command} ended with {process.returncode}: {process.stderr.decode()}"
            )
        return np.frombuffer(process.stdout, np.float32).reshape(result.shape)

    def call(*operands: jax.Array, **attributes: Any) -> jax.Array:
        types = jax.ShapeDtypeStruct(result.shape, result.dtype)
        return jax.pure_callback(functools.partial(run, attributes), types, *operands)

    return call


def _matmul_input(result: np.ndarray, attributes: dict[str, Any], operands: Sequence[Any]) -> bytes:
    given = iter(operands[3:])
    optional = [
        next(given) if Settings(*attributes["settings"]).given >> i & 1 else np.zeros(0, np.int32)
        for i in range(_OPTIONAL_OPERANDS)
    ]
    floats = [np.ravel(attributes[name]) for name in ("table", "tree", "unit")]
    buffers = [*operands[:3], *optional[:3], *floats, *optional[3:], result]
    return b"".join(map(_buffer, buffers)) + attributes["settings"].tobytes()


def _attention_input(
    result: np.ndarray, attributes: dict[str, Any], operands: Sequence[Any]
) -> bytes:
    buffers = [attributes["settings"], result, *operands]
    return np.int64(len(operands)).tobytes() + b"".join(map(_buffer, buffers))


def _buffer(array: Any) -> bytes:
    array = np.asarray(array)
    header = [_TYPES[array.dtype.name], array.ndim, *array.shape, array.nbytes]
    return np.array(header, np.int64).tobytes() + array.tobytes()
