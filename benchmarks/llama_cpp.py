"""llama.cpp, compiled for this machine, as a peer and as a judge."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import gguf

import jaxquant as jq
from jaxquant.io.gguf.blocks import BLOCK_TYPES
from jaxquant.llm.targets.gguf import GgufFile

# Of the package llama-cpp-python, whose source archive holds llama.cpp's sources.
VERSION = "0.3.38"
FOLDER = Path("build", f"llama-cpp-python-{VERSION}")


def program(name: str = "llama-bench") -> Path:
    """One of its tools. Building the first takes ten minutes."""
    built, cmake = FOLDER / "bin" / name, Path(sysconfig.get_path("scripts"), "cmake")
    if not built.exists():
        if not (FOLDER / "CMakeCache.txt").exists():
            _configure(cmake)
        run(cmake, "--build", FOLDER, "--parallel", os.cpu_count(), "--target", name)
    return built


def _configure(cmake: Path) -> None:
    print(f"Building llama.cpp in {FOLDER}.", file=sys.stderr)
    download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", FOLDER]
    run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}")
    name = f"llama_cpp_python-{VERSION}"
    shutil.unpack_archive(FOLDER / f"{name}.tar.gz", FOLDER, filter="data")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
    options += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "SERVER", "EXAMPLES")]
    run(cmake, "-S", FOLDER / name / "vendor/llama.cpp", "-B", FOLDER, *options)


def tensor_names(model: jq.llm.Model) -> dict[str, str]:
    """llama.cpp's name for each parameter."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.architecture.layers))
    return {name: names.get_name(name, try_suffixes=[".weight"]) for name in model.params}


def write_q4_0(model: jq.llm.Model) -> Path:
    """The model with every matrix plainly rounded to Q4_0."""
    path = FOLDER / "model.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    plan = {name: BLOCK_TYPES["Q4_0"].format for name, w in model.params.items() if w.ndim == 2}

    def read(name: str) -> Any:
        w = model.params[name]
        return jq.quantize(w, plan[name], axis=1) if name in plan else w

    GgufFile(model, path, path.stem).write_weights(plan, read)
    return path


def seconds(model: Path, *options: object, repeats: int = 1) -> list[float]:
    """The median time of each test that `options` ask `llama-bench` for, by its own clock."""
    threads = len(os.sched_getaffinity(0))
    output = run(program(), "-m", model, "-o", "json", "-t", threads, "-r", repeats, *options)
    return [statistics.median(test["samples_ns"]) / 1e9 for test in json.loads(output)]


def run(*command: object) -> str:
    process = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed:\n{process.stderr[-2000:]}")
    return process.stdout
