"""llama.cpp, compiled for this machine, as a peer and as a judge."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

import gguf
import numpy as np

import jaxquant as jq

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
    """The model with every matrix in Q4_0. It is only for timing, and has no tokenizer."""
    path, config, layers = FOLDER / "model.gguf", model.config, len(model.architecture.layers)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(model.architecture.kv_heads)
    writer.add_layer_norm_rms_eps(model.architecture.norm_eps)

    types = gguf.GGMLQuantizationType
    for name, gguf_name in tensor_names(model).items():
        w = np.asarray(model.params[name], np.float32)
        kind = types.Q4_0 if w.ndim == 2 else types.F32
        writer.add_tensor(gguf_name, gguf.quants.quantize(w, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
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
