"""The memory of `jaxquant finetune` at 2048 tokens: a real run, and XLA's analysis of another."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks.language import LARGE_MODEL
from harness.processes import peak_bytes
from jaxquant.io.huggingface import bitsandbytes_writer
from jaxquant.llm import text
from jaxquant.llm.finetuning.batches import Batch
from jaxquant.llm.finetuning.trainer import Trainer, fastest_safe_dtype
from jaxquant.llm.settings import architecture_of, text_settings

LENGTH, RANK = 2048, 16
LAYERS, WIDTH, HIDDEN, KEYS, VOCABULARY = 32, 4096, 14336, 1024, 128256  # Llama-3-8B's.
_SHAPES = {
    **{f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")},
    **{f"self_attn.{name}_proj": (WIDTH if name in "qo" else KEYS, WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def analysis(quantizes_tables: bool, dtype: str, layers: int = LAYERS) -> Any:
    def weight(shape: tuple[int, ...], is_quantized: bool) -> Any:
        w = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        if not is_quantized:
            return w
        return jax.eval_shape(lambda: jq.zeros_like(w, bitsandbytes_writer.FORMAT, axis=1))

    layer = {name: weight(shape, len(shape) == 2) for name, shape in _SHAPES.items()}
    params = {f"model.layers.{i}.{n}.weight": w for i in range(layers) for n, w in layer.items()}
    params["model.norm.weight"] = weight((WIDTH,), False)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        params[name] = weight((VOCABULARY, WIDTH), quantizes_tables)
    settings = {"num_hidden_layers": layers, "hidden_size": WIDTH, "num_attention_heads": 32}
    architecture = architecture_of(text_settings(settings | {"num_key_value_heads": 8}))
    trainer = Trainer(architecture, rank=RANK, learning_rate=1e-4, steps=100, dtype=dtype)
    batch = Batch(*(jax.ShapeDtypeStruct((1, LENGTH), kind) for kind in ("int32", bool, "int32")))
    step = trainer.step.lower(jax.eval_shape(trainer.start, params), params, batch)
    return step.compile().memory_analysis()


def real_peak(prose: Path) -> int:
    """From the float model's name to the adapters, with held-out checks and a checkpoint."""
    whole = text.read(prose)
    texts = [whole[start : start + 6 * LENGTH] for start in range(0, 60 * LENGTH, 6 * LENGTH)]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data.jsonl")
        data.write_text("\n".join(json.dumps({"text": own}) for own in texts))
        return peak_bytes("finetune", LARGE_MODEL, data, Path(scratch, "tuned"), "--steps", 2)


def main(prose: Path) -> None:
    print("| Llama-3-8B's shapes | Weights and optimizer | Temporaries | Total |")
    print("| --- " * 4 + "|")
    for name, quantizes_tables in {"All in NF4": True, "Float embedding and head": False}.items():
        found = analysis(quantizes_tables, fastest_safe_dtype())
        held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
        sizes = held, found.temp_size_in_bytes, held + found.temp_size_in_bytes
        print(f"| {name} |", *(f"{n / 1e9:.2f} GB |" for n in sizes), flush=True)
    print(f"\nThe process that fine-tunes {LARGE_MODEL} peaks at {real_peak(prose) / 1e9:.2f} GB.")
