"""Loads the compiled kernel, if it was built, and registers it with XLA."""

import ctypes
import functools
import importlib.util

import jax

TARGET = "jaxquant_matmul"


@functools.cache
def load_failure() -> str | None:
    """Loads the library on first use. Returns why it cannot serve, or None if it can."""
    spec = importlib.util.find_spec("jaxquant.kernels.native._kernel")
    if spec is None or spec.origin is None:
        return (
            "it was not built, which takes an x86-64 machine with a C++ compiler when jaxquant is "
            "installed"
        )
    try:
        library = ctypes.CDLL(spec.origin)
        if not library.JaxquantCpuIsSupported():
            return "this CPU lacks AVX2, FMA or F16C"
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.JaxquantMatmul), "cpu")
    except (OSError, jax.errors.JaxRuntimeError) as error:
        return f"it could not be loaded, so jaxquant needs reinstalling ({error})"
    return None
