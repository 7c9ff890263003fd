"""Runs the benchmarks, and prints their tables as docs/benchmarks.md has them."""

import argparse
import importlib.util
import os
import pathlib
import platform

import jax

# Each part, and the options that its `main` takes.
PARTS = {
    "matmul": (),
    "bfloat16": (),
    "formats": (),
    "trellis": (),
    "bandwidth": (),
    "sweep": (),
    "model": ("gguf",),
    "prompts": (),
    "first_token": (),
    "cache": (),
    "cache_accuracy": ("held_out",),
    "stacks": (),
    "uses": (),
    "fsdp": (),
    "finetuning": ("held_out",),
    "finetuning_memory": ("held_out",),
    "autocast": ("text",),
    "bert": ("held_out",),
    "elementwise": (),
    "optimizer": (),
    "training": ("text", "plot"),
    "low_precision": (),
    "low_precision_training": ("text",),
    "accuracy": ("text", "held_out"),
    "int8_accuracy": ("held_out", "images"),
    "compress": ("held_out", "peers", "plot"),
    "compress_large": ("held_out", "large_peers"),
    "compress_size": (),
    "gguf_files": ("held_out",),
    "gguf_files_large": ("held_out",),
    "vllm_folder": ("held_out",),
    "compress_models": ("text", "held_out", "images", "speech"),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
add = parser.add_argument
add("--only", choices=PARTS, help="run just this part")
add("--text", type=pathlib.Path, help="a megabyte of text or more, to train and calibrate on")
add("--held-out", type=pathlib.Path, help="other text, on which to measure accuracy")
add("--gguf", type=pathlib.Path, help="SmolLM2-135M in Q4_0 for llama.cpp, if not the default")
add("--peers", type=pathlib.Path, help="a folder of SmolLM2-135M as GGUF and bitsandbytes have it")
add("--large-peers", type=pathlib.Path, help="a folder of SmolLM2-1.7B-Instruct as GGUF files")
add("--images", type=pathlib.Path, help="a folder of some thirty photographs")
add("--speech", type=pathlib.Path, help="a folder of WAV files, each with its words in a .txt file")
add("--plot", type=pathlib.Path, help="where the part's plot goes (build/PART.png)")
options = parser.parse_args()
for path in (options.text, options.held_out, options.gguf):
    if path and not path.is_file():
        parser.error(f"{path} is not a file")
for path in (options.peers, options.large_peers, options.images, options.speech):
    if path and not path.is_dir():
        parser.error(f"{path} is not a folder")

jax.config.update("jax_platforms", "cpu")
print(f"JAX {jax.__version__} on {os.cpu_count()} {platform.machine()} cores")
for part in [options.only] if options.only else PARTS:
    values = vars(options) | {"plot": options.plot or pathlib.Path("build", f"{part}.png")}
    missing = [name for name in PARTS[part] if not values[name] and name != "gguf"]
    needs = " and ".join(f"--{name.replace('_', '-')}" for name in missing)
    if part == "vllm_folder" and not importlib.util.find_spec("compressed_tensors"):
        needs = "the extra test-transformers, in an environment of its own"
    if part == "bfloat16" and not all(map(importlib.util.find_spec, ("torch", "openvino"))):
        needs = "torch and openvino"
    if part == "finetuning" and not all(map(importlib.util.find_spec, ("peft", "bitsandbytes"))):
        needs = "peft and bitsandbytes"
    if needs and options.only:
        parser.error(f"{part} needs {needs}")
    print()
    if needs:
        print(f"{part} is left out, since it needs {needs}.")
        continue
    values["plot"].parent.mkdir(parents=True, exist_ok=True)
    importlib.import_module(f"benchmarks.{part}").main(*(values[name] for name in PARTS[part]))
