"""Runs the benchmarks, and prints their tables as docs/benchmarks.md has them."""

import argparse
import importlib
import os
import pathlib
import platform

import jax

PARTS = ("matmul", "model", "optimizer", "training")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", choices=PARTS, help="run just this part")
parser.add_argument("--text", type=pathlib.Path, help="a megabyte of text or more, for training")
parser.add_argument("--plot", type=pathlib.Path, default="build/training.png", help="its curves")
options = parser.parse_args()
if options.text and not options.text.is_file():
    parser.error(f"--text {options.text} is not a file")
if options.only == "training" and not options.text:
    parser.error("training needs --text")

jax.config.update("jax_platforms", "cpu")
print(f"JAX {jax.__version__} on {os.cpu_count()} {platform.machine()} cores")
for part in [options.only] if options.only else PARTS:
    print()
    if part == "training" and not options.text:
        print("Training is left out, since it needs --text.")
    else:
        arguments = (options.text, options.plot) if part == "training" else ()
        importlib.import_module(f"benchmarks.{part}").main(*arguments)
