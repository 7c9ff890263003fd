"""One tile of the GPU kernel, beside the one in `plan.TILES`. `make gpu-check` runs them all."""

import argparse
import functools
from typing import Any

import jax

from benchmarks import gpu
from benchmarks.device_time import Rotated, interleaved, sole_use_of_gpu
from harness.variants import Variant
from jaxquant.formats.rearrange import as_matrices
from jaxquant.kernels import pallas_gpu
from jaxquant.kernels.device import current_device
from jaxquant.kernels.interface import Epilogue, Operands, Product
from jaxquant.kernels.pallas_gpu.plan import Tile


def _few(rows: int) -> list[Tile]:
    by_splits = [Tile(rows, 2, 1, 256, 3, splits) for splits in (2, 4, 8)]
    narrow = [Tile(rows, 1, 1, 256, stages, splits) for stages, splits in ((12, 1), (6, 2), (3, 4))]
    return [*by_splits, *narrow, Tile(rows, 2, 2, 256, 5), Tile(rows, 1, 4, 256, 5)]


_MIDDLE = [
    Tile(64, 1, 2, 128, 8, splits=2),
    Tile(64, 1, 2, 128, 4, splits=4),
    Tile(64, 2, 1, 128, 4),
    Tile(64, 1, 4, 128, 6),
    Tile(64, 2, 2, 256, 3),
]
_MANY = [
    Tile(256, 1, 2, 128, 3),
    Tile(256, 1, 2, 64, 5),
    Tile(128, 1, 3, 128, 4),
    Tile(128, 2, 2, 64, 8),
    Tile(128, 2, 1, 64, 4),
]

# In order of importance, since the sweep stops when its time is up.
_ROWS = {"int4": gpu.ROWS, "nf4": (16, 2048), "int8": (16, 64, 2048), "float16": (1, 2048)}
TRIALS = [
    (layer, rows, tile)
    for layer, all_rows in _ROWS.items()
    for rows in all_rows
    for tile in (_few(max(rows, 8)) if rows <= 16 else _MIDDLE if rows <= 64 else _MANY)
]


def with_tile(variant: Variant, tile: Tile | None, x: Any, w: Any, bias: Any = None) -> jax.Array:
    epilogue = Epilogue(x.dtype, variant.activation if variant.op == "dense" else None)
    product = Product(not variant.format, variant.compute, epilogue=epilogue)
    w = as_matrices(w, ()) if variant.format else w
    return pallas_gpu.run(Operands(x, w, bias), product, current_device(), tile)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_tiles", description=__doc__)
    parser.add_argument("trial", type=int, choices=range(len(TRIALS)), metavar="trial")
    parser.add_argument("--small", action="store_true", help="shrink it, for the interpreter")
    options = parser.parse_args()
    layer, rows, tile = TRIALS[options.trial]
    variant = gpu.sized(layer, next(iter(gpu.SHAPES)), rows, options.small)
    operands = gpu.host_operands(variant)
    contenders = {
        name: Rotated(functools.partial(with_tile, variant, choice), *operands)
        for name, choice in (("table", None), ("trial", tile))
    }
    with sole_use_of_gpu():
        gpu.check_agreement(contenders, tolerance=0.01)
        seconds = interleaved(contenders)
    ratio = seconds["table"] / seconds["trial"]
    print(f"{ratio:.2f}x the table's speed, {seconds['trial'] * 1e6:.1f} us")


if __name__ == "__main__":
    main()
