"""Loads the compiled kernel, if it was built, and registers it with XLA."""

import ctypes
import functools
import importlib.util
import os
from typing import NamedTuple

import jax

BACKEND_VARIABLE = "JAXQUANT_BACKEND"
TARGET = "jaxquant_matmul"
ADAM_TARGET, ROUND_TARGET, SQUARES_TARGET = "jaxquant_adam", "jaxquant_round", "jaxquant_squares"
STOP_TARGET = "jaxquant_stop"
_SYMBOLS = {
    TARGET: "JaxquantMatmul",
    ADAM_TARGET: "JaxquantAdam",
    ROUND_TARGET: "JaxquantRound",
    SQUARES_TARGET: "JaxquantSquares",
    STOP_TARGET: "JaxquantStop",
}
INSTRUCTIONS = (None, "AVX2", "AVX-512", "AVX-512 VNNI", "NEON")  # As in instructions.h.


class Settings(NamedTuple):
    """The static arguments of a product, in the order of `Settings` in call.h."""

    given: int  # A bit for each optional operand that is passed.
    bits: int
    exponent_bits: int
    group: int
    block: int  # Scales in a block.
    scale_bits: int
    run_length: int
    interleaved: int
    instructions: int
    transposed: bool
    int8: bool
    most_swamped: int  # The value of a `SecondByte`.


def load_failure() -> str | None:
    """Loads the library on first use. Returns why it cannot serve, or None if it can."""
    return _load()[1]


def is_turned_off() -> bool:
    return os.environ.get(BACKEND_VARIABLE) == "jnp"


def instructions() -> str | None:
    """The best instruction set that both this CPU and the library have, or None."""
    return _load()[0]


@functools.cache
def _load() -> tuple[str | None, str | None]:
    spec = importlib.util.find_spec("jaxquant.native._kernel")
    if spec is None or spec.origin is None:
        return None, (
            "it was not built, which takes an x86-64 or arm64 machine with a C++ compiler when "
            "jaxquant is installed"
        )
    try:
        library = ctypes.CDLL(spec.origin)
        if not (best := INSTRUCTIONS[library.JaxquantInstructions()]):
            return None, "this CPU lacks AVX2, FMA or F16C, or on Arm the dot-product instructions"
        for target, symbol in _SYMBOLS.items():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, symbol)), "cpu")
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        return None, f"it could not be loaded, so jaxquant needs reinstalling ({error})"
    return best, None
