"""The time and memory of `jaxquant quantize`, as a model grows. The weights are random."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from benchmarks import command
from benchmarks.language import MODEL
from jaxquant.llm import source

_HEAD = 128


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    kv_heads: int
    vocabulary: int
    is_tied: bool
    tokens: int  # To calibrate on.


LLAMAS = {
    "Width 1024, 2 layers": Llama(2, 1024, 2816, 2, 49152, True, 2048),
    "Width 1024, 20 layers": Llama(20, 1024, 2816, 2, 49152, True, 2048),
    "Llama-3-8B's shapes, 2 layers": Llama(2, 4096, 14336, 8, 128256, False, 4096),
}


def write(folder: Path, llama: Llama) -> None:
    """In bfloat16, with SmolLM2's tokenizer."""
    width, hidden, keys = llama.width, llama.hidden, _HEAD * llama.kv_heads
    layer = {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_proj": (width if name in "qo" else keys, width) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, hidden)}
    shapes = {f"model.layers.{i}.{n}": s for i in range(llama.layers) for n, s in layer.items()}
    shapes |= {"model.embed_tokens": (llama.vocabulary, width), "model.norm": (width,)}
    if not llama.is_tied:
        shapes["lm_head"] = (llama.vocabulary, width)
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        return (rng.standard_normal(shape, np.float32) / 50 + (len(shape) == 1)).astype(
            jnp.bfloat16
        )

    folder.mkdir()
    tensors = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    settings = {
        "model_type": "llama",
        "vocab_size": llama.vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": llama.layers,
        "num_attention_heads": width // _HEAD,
        "num_key_value_heads": llama.kv_heads,
        "tie_word_embeddings": llama.is_tied,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.copy(source.locate(MODEL) / "tokenizer.json", folder)


def main() -> None:
    print("| Model | Tokens | Minutes | GB |\n" + "| --- " * 4 + "|")
    for name, llama in LLAMAS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(floats := Path(scratch, "floats"), llama)
            options = "--bits", 4.25, "--tokens", llama.tokens, "--workdir", Path(scratch, "work")
            usage = command.quantize(floats, Path(scratch, "small"), *options)
        print(
            f"| {name} | {llama.tokens} | {usage.minutes:.1f} | {usage.gigabytes:.1f} |", flush=True
        )
