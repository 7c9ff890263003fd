"""Runs one variant of the GPU kernel on the default device, against float64 NumPy."""

import argparse
import sys

import jax
import numpy as np

from harness.variants import VARIANTS
from jaxquant.kernels.device import current_device

_REPEATS = 50  # A race shows as a result that changes from run to run.


def name_device() -> str:
    device = current_device()
    if device.platform != "cuda":
        sys.exit(f"JAX's default device is {jax.devices()[0]}.")
    card = "the interpreter" if device.interpreted else jax.devices()[0].device_kind
    return f"{card} (sm_{device.generation}), JAX {jax.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.one_variant", description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("name", nargs="?", choices=VARIANTS)
    what.add_argument("--device", action="store_true", help="only name the device")
    parser.add_argument("--small", action="store_true", help="shrink it, for the interpreter")
    options = parser.parse_args()
    if options.device:
        return print(name_device())

    variant = VARIANTS[options.name].shrunk() if options.small else VARIANTS[options.name]
    operands, product = variant.random_operands(), jax.jit(variant)
    result = np.asarray(product(*operands))
    error = variant.error(result, *operands)
    repeats = 1 if options.small else _REPEATS
    changed = sum(
        np.asarray(product(*operands)).tobytes() != result.tobytes() for _ in range(repeats)
    )
    print(f"errs by {error:.2f} of the tolerance; {changed} of {repeats} repeats differ")
    sys.exit(not error <= 1 or changed > 0)


if __name__ == "__main__":
    main()
