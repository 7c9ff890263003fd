"""Executes the notebooks: at a small size, or with --refresh at full size, keeping the outputs."""

import argparse
import os
import pathlib
import tempfile
import time

import nbclient
import nbformat

import jaxquant as jq
from jaxquant.llm import companions

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTEBOOKS = sorted((pathlib.Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
# A small run spends its time compiling programs that run once, so optimizing them does not pay.
QUICK_COMPILING = "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=0"


def write_one_layer_copy(name: str, folder: pathlib.Path) -> None:
    """jaxquant takes a folder of that name in place of the hub's model."""
    model = jq.llm.load(name)
    kept = {n: w for n, w in model.params.items() if ".layers." not in n or ".layers.0." in n}
    jq.io.save_pretrained(folder / name, kept, config=model.config | {"num_hidden_layers": 1})
    companions.copy(model.path, folder / name)


def execute(path: pathlib.Path, keep_outputs: bool) -> None:
    notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:  # So that the installed package is the one used.
        if not keep_outputs and CHAT_MODEL in path.read_text("utf-8"):
            write_one_layer_copy(CHAT_MODEL, pathlib.Path(folder))
        resources = {"metadata": {"path": folder}}
        nbclient.NotebookClient(
            notebook, resources=resources, record_timing=False, coalesce_streams=True
        ).execute()
    print(f"{path.name} ran in {time.perf_counter() - start:.0f} s.", flush=True)
    if keep_outputs:
        for cell in notebook.cells:
            if cell.cell_type == "code":  # Progress bars and warnings name this machine's folders.
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m checks.notebooks", description=__doc__)
    parser.add_argument("paths", nargs="*", type=pathlib.Path, default=NOTEBOOKS)
    parser.add_argument("--refresh", action="store_true")
    options = parser.parse_args()
    if not options.refresh:
        os.environ["NOTEBOOK_SMALL"] = "1"
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
    for path in options.paths:
        execute(path, options.refresh)
