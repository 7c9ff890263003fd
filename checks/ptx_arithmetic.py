"""The PTX instructions that compute, on the 32 lanes of a warp, after NVIDIA's PTX ISA manual.

A register is a uint64 for each lane, whatever type an instruction reads it as.
"""

import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np

LANES = np.arange(32)

TYPES: dict[str, np.dtype] = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "f16x2"), np.dtype(np.float16)),
    **dict.fromkeys(("bf16", "bf16x2"), np.dtype(ml_dtypes.bfloat16)),
    "f32": np.dtype(np.float32),
    "pred": np.dtype(bool),
}


def read(register: np.ndarray, kind: str) -> np.ndarray:
    """`[32]` values, or `[32, 2]` for a packed pair."""
    parts = register.view(TYPES[kind]).reshape(32, -1)
    return parts[:, :2] if kind.endswith("x2") else parts[:, 0]


def write(values: np.ndarray, kind: str) -> np.ndarray:
    values = np.asarray(values).astype(TYPES[kind])
    if kind.startswith("s"):  # A wider register is filled with the sign.
        return values.astype(np.int64).view(np.uint64)
    values = np.ascontiguousarray(values).reshape(32, -1)
    return values.view(f"u{values[0].nbytes}")[:, 0].astype(np.uint64)


def _lop3(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return np.bitwise_or.reduce([term * (table >> i & 1) for i, term in enumerate(terms)])


def _prmt(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
    picks = selector[:, None] >> np.arange(0, 16, 4, np.uint32) & 15
    picked = np.take_along_axis(np.stack([a, b], 1).view(np.uint8), picks & 7, 1)
    return np.where(picks & 8, (picked >> 7) * np.uint8(255), picked).view(np.uint32)[:, 0]


def _bfe(a: np.ndarray, start: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """The right shift fills with the field's top bit if the type is signed."""
    width = 8 * a.dtype.itemsize
    return a << width - start - bits >> width - bits


_PLAIN: dict[str, Callable[..., np.ndarray]] = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "div": lambda a, b: a / b if a.dtype == np.float64 else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": _bfe,
    "lop3": _lop3,
    "prmt": _prmt,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "copysign": lambda a, b: np.copysign(b, a),
}


def compute(name: str, modifiers: list[str], sources: list[np.ndarray]) -> np.ndarray:
    """The result of one instruction, such as `mul` with `["wide", "s32"]`."""
    kinds = [m for m in modifiers if m in TYPES]
    kind = kinds[-1]
    is_float = "f" in kind
    values = [read(source, kind) for source in sources]
    values = [v.astype(np.float64) for v in values] if is_float and name != "mov" else values
    if name == "selp":
        return np.where(read(sources[2], "pred"), *sources[:2])
    if name == "setp":
        result = getattr(operator, modifiers[0][:2])(*values[:2])
        if len(sources) == 3:
            result = _PLAIN[modifiers[1]](result, read(sources[2], "pred"))
        return write(result, "pred")
    if name == "cvt":
        value = np.stack(values[::-1], 1) if len(values) == 2 else values[0]
        return write(np.clip(value, 0, 1) if "sat" in modifiers else value, kinds[0])
    if "wide" in modifiers or "hi" in modifiers:
        bits = 8 * TYPES[kind].itemsize
        product = values[0].astype(object) * values[1].astype(object)
        product = product >> bits if "hi" in modifiers else product
        kind = kind if "hi" in modifiers else f"{kind[0]}{2 * bits}"
        return write(product + (read(sources[2], kind) if name == "mad" else 0), kind)
    result = _PLAIN[name](*values)
    if "rm" in modifiers:
        nearest = result.astype(np.float32)
        result = np.where(nearest > result, np.nextafter(nearest, -np.inf), nearest)
    return write(result, kind)


def mma(kind: str, a: list[np.ndarray], b: list[np.ndarray], c: list[np.ndarray]) -> list:
    """m16n8k16 on 16-bit floats, or m16n8k32 on bytes."""
    sum_kind = "s32" if kind == "s8" else "f32"

    def tile(register: np.ndarray) -> np.ndarray:
        """Eight rows, each from four neighbouring lanes."""
        return read(register, "b32").copy().view(TYPES[kind]).reshape(8, -1).astype(np.float64)

    left = np.block([[tile(a[0]), tile(a[2])], [tile(a[1]), tile(a[3])]])
    product = left @ np.hstack([tile(b[0]), tile(b[1])]).T
    parts = [product[LANES // 4 + 8 * (i // 2), 2 * (LANES % 4) + i % 2] for i in range(4)]
    return [write(part + read(old, sum_kind), sum_kind) for part, old in zip(parts, c, strict=True)]
