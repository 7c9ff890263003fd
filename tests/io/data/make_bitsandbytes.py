"""Writes bitsandbytes/ from seeded weights. Needs torch, transformers, accelerate and bitsandbytes.

The committed files came from transformers 5.27.1 and bitsandbytes 0.50.2, on a CPU.
"""

import shutil
import tempfile
from pathlib import Path

import bitsandbytes
import numpy as np
import torch
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

TOKENS = [[3, 1, 4, 1, 5, 9, 2, 6]]


def write(name, kind, width, hidden, *, double=False, dtype=torch.float32, shard="1GB", **options):
    folder = Path(__file__).parent / "bitsandbytes" / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=16,
        initializer_range=0.125,
        tie_word_embeddings=True,
    )
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, **options
    )
    with tempfile.TemporaryDirectory() as floats:
        LlamaForCausalLM(config).save_pretrained(floats)
        model = LlamaForCausalLM.from_pretrained(
            floats, quantization_config=quantization, dtype=dtype, device_map="cpu"
        )
        model.save_pretrained(folder, max_shard_size=shard)
    (folder / "generation_config.json").unlink()

    expected, dequantized = {}, LlamaForCausalLM(config)
    for key, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            # As one row, since the CPU kernel picks wrong scales for some blocks that cross rows.
            shape, state.shape = state.shape, torch.Size((1, state.shape.numel()))
            weight = bitsandbytes.functional.dequantize_4bit(weight.data, state).reshape(shape)
        dequantized.get_parameter(key).data = weight = weight.detach().float()
        # Of a large weight, every seventh row from the last.
        expected[key] = weight.numpy()[:: -7 if weight.numel() > 8192 else 1]
    expected["logits"] = dequantized(torch.tensor(TOKENS)).logits.detach().numpy()
    np.savez_compressed(folder / "expected.npz", **expected)


# Rows of 64 are whole blocks. Other widths make blocks cross rows, and 33 by 35 splits bytes too.
# 64 by 288 has more than 256 blocks, and so a second, short block of scales.
write("nf4", "nf4", 64, 40)
write("nf4_double_sharded", "nf4", 64, 288, double=True, shard="20KB")
write("fp4_odd", "fp4", 33, 35, dtype=torch.float16)
write(
    "fp4_double_bfloat16",
    "fp4",
    32,
    48,
    double=True,
    dtype=torch.bfloat16,
    bnb_4bit_quant_storage="bfloat16",
)
