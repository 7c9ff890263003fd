"""Loads the compiled kernel, if it was built, and registers it with XLA."""

import ctypes
import enum
import functools
import importlib.util
import os
from typing import NamedTuple

import jax

BACKEND_VARIABLE = "JAXQUANT_BACKEND"
UNIT_VARIABLE = "JAXQUANT_BFLOAT16"
TARGET, ATTENTION_TARGET = "jaxquant_matmul", "jaxquant_attention"
ADAM_TARGET, ROUND_TARGET, SQUARES_TARGET = "jaxquant_adam", "jaxquant_round", "jaxquant_squares"
SEARCH_TARGET, STOP_TARGET = "jaxquant_search", "jaxquant_stop"
ATTENTION_GRADIENT_TARGET = "jaxquant_attention_gradient"
_SYMBOLS = {
    TARGET: "JaxquantMatmul",
    ATTENTION_TARGET: "JaxquantAttention",
    ATTENTION_GRADIENT_TARGET: "JaxquantAttentionGradient",
    ADAM_TARGET: "JaxquantAdam",
    ROUND_TARGET: "JaxquantRound",
    SQUARES_TARGET: "JaxquantSquares",
    SEARCH_TARGET: "JaxquantSearch",
    STOP_TARGET: "JaxquantStop",
}
INSTRUCTIONS = (None, "AVX2", "AVX-512", "AVX-512 VNNI", "NEON")  # As in instructions.h.


class Unit(enum.IntEnum):
    """What multiplies bfloat16 values, as `Bfloat16Unit` in problem.h."""

    NONE, DOTS, AMX, STAND_IN = range(4)

    def __str__(self) -> str:
        return ("floats", "AVX-512 bfloat16", "AMX", "AMX's stand-in")[self]


class Settings(NamedTuple):
    """The static arguments of a product, in the order of `Settings` in call.h."""

    given: int = 0  # A bit for each optional operand that is passed.
    bits: int = 0
    exponent_bits: int = 0
    trellis: bool = False
    group: int = 0
    block: int = 0  # Scales in a block.
    scale_bits: int = 0
    run_length: int = 0
    interleaved: int = 1
    instructions: int = 0
    bfloat16_unit: Unit = Unit.NONE
    transposed: bool = False
    int8: bool = False
    most_swamped: int = 0  # The value of a `SecondByte`.


class _Loaded(NamedTuple):
    library: ctypes.CDLL | None
    instructions: str | None = None
    failure: str | None = None


def load_failure() -> str | None:
    """Loads the library on first use. Returns why it cannot serve, or None if it can."""
    return _load().failure


def is_turned_off() -> bool:
    return os.environ.get(BACKEND_VARIABLE) == "jnp"


def instructions() -> str | None:
    """The best instruction set that both this CPU and the library have, or None."""
    return _load().instructions


def bfloat16_unit() -> Unit:
    """The best that this CPU has, which has passed a trial, unless the environment names less."""
    name, library = os.environ.get(UNIT_VARIABLE) or "amx", _load().library
    if name not in (allowed := [unit.name.lower() for unit in Unit]):
        raise ValueError(f"{UNIT_VARIABLE}={name!r} is not allowed; use one of {allowed}.")
    wanted = Unit[name.upper()]
    if library is None or instructions() == "NEON" or wanted is Unit.NONE:
        return Unit.NONE
    return wanted if wanted is Unit.STAND_IN else min(wanted, Unit(library.JaxquantBfloat16Unit()))


@functools.cache
def _load() -> _Loaded:
    spec = importlib.util.find_spec("jaxquant.native._kernel")
    if spec is None or spec.origin is None:
        needs = "an x86-64 or arm64 machine with a C++ compiler when jaxquant is installed"
        return _Loaded(None, failure=f"it was not built, which takes {needs}")
    try:
        library = ctypes.CDLL(spec.origin)
        if not (best := INSTRUCTIONS[library.JaxquantInstructions()]):
            lacked = "AVX2, FMA or F16C, or on Arm the dot-product instructions"
            return _Loaded(None, failure=f"this CPU lacks {lacked}")
        for target, symbol in _SYMBOLS.items():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, symbol)), "cpu")
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        advice = "it could not be loaded, so jaxquant needs reinstalling"
        return _Loaded(None, failure=f"{advice} ({error})")
    return _Loaded(library, best)
