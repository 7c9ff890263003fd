"""`jaxquant tune`: times a model's products, stores the winners, and prints a table."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import Format, element_of
from jaxquant.io import names
from jaxquant.kernels import tuning, winners
from jaxquant.kernels.device import current_device
from jaxquant.kernels.interface import Product
from jaxquant.kernels.routing import dtype_in_stored_basis
from jaxquant.kernels.winners import Winner

Layer = tuple[Format, int, int]  # Its format, depth and channels.

USUAL_SHAPES = ((2048, 2048), (4096, 4096), (4096, 14336))
_COLUMNS = ("Weight", "Rows", "Compute", "Floats", "jnp", "Kernel", "Winner")


def layers_of(weights: dict[str, Any], fmt: Format) -> list[Layer]:
    """Each kind of matrix once. A float one is taken to be in `fmt`."""
    found = []
    for name, w in weights.items():
        shape, own = np.shape(w), getattr(w, "format", None)
        if len(shape) == 2 and (own or not names.is_embedding(name.removesuffix(".weight"))):
            found.append((own or fmt, shape[1], shape[0]))
    if not found:
        raise ValueError("The model has no matrix to tune for.")
    return list(dict.fromkeys(found))


def run(layers: Iterable[Layer], rows: Sequence[int], dtype: str | None, compute: str) -> bool:
    """Returns whether every kernel was right."""
    device = current_device()
    activations = jnp.dtype(dtype or ("float32" if device.platform == "cpu" else "bfloat16"))
    print(f"{winners.setting_of(device)}. Activations are {activations}.")
    print("Floats is the time of XLA's float product, and the others are speeds over that.\n")
    print(_line(_COLUMNS), _line(["---"] * len(_COLUMNS)), sep="\n", flush=True)
    failures = []
    for (fmt, depth, channels), count in itertools.product(layers, rows):
        is_int8 = compute == "int8" and element_of(fmt).float8 is None
        product = Product(compute="int8" if is_int8 else None)
        # A kernel gets the stored values of a rotated weight, and activations that may be wider.
        stored = dataclasses.replace(fmt, rotate=False)
        taken = dtype_in_stored_basis(activations, product, device) if fmt.rotate else activations
        case = tuning.Case(stored, depth, channels, count, taken, product.compute)
        result = tuning.measure(case, device)
        winners.record(device, {result.name: result.winner})  # So that an interruption keeps it.
        print(_line(_cells(case, result)), flush=True)
        failures += [f"{_shown(way)}, {result.name}: {why}" for way, why in result.failures.items()]
    print(*(f"\nFAILED: {failure}" for failure in failures), sep="")
    print(f"`auto` now follows these. To undo that, delete {winners.path()}.")
    return not failures


def _cells(case: tuning.Case, result: tuning.Result) -> list[str]:
    speeds = {way: result.float_seconds / seconds for way, seconds in result.seconds.items()}
    kernels = [speed for way, speed in speeds.items() if way.backend != "jnp"]
    element = case.format.element if isinstance(case.format.element, str) else "table"
    return [
        f"{element}/{case.format.group_size}, {case.depth} x {case.channels}",
        str(case.rows),
        case.compute or "float",
        f"{result.float_seconds * 1e6:.0f} us",
        f"{speeds[Winner('jnp')]:.2f}x",
        f"{max(kernels):.2f}x" if kernels else "FAILED" if result.failures else "none",
        _shown(result.winner),
    ]


def _shown(way: Winner) -> str:
    return f"{way.backend} ({way.tile})" if way.tile else way.backend


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
