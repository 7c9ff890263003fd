"""Runs the benchmarks, and prints their tables as docs/benchmarks.md has them."""

import argparse
import importlib
import os
import platform

import jax

PARTS = ("matmul", "model")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", choices=PARTS, help="run just this part")
only = parser.parse_args().only

jax.config.update("jax_platforms", "cpu")
print(f"JAX {jax.__version__} on {os.cpu_count()} {platform.machine()} cores")
for part in [only] if only else PARTS:
    print()
    importlib.import_module(f"benchmarks.{part}").main()
