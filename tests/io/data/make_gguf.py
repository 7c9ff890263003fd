"""Writes mixed.gguf from seeded weights. Needs the gguf package, and llama-quantize on the PATH.

The committed file came from llama.cpp b9222.
"""

import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "q4_k", "q5_k", "q6_k", "q2_k", "q3_k"]
TYPES += ["iq4_xs", "iq3_s"]

with tempfile.TemporaryDirectory() as folder:
    floats = Path(folder, "floats.gguf")
    writer = gguf.GGUFWriter(floats, "llama")
    writer.add_block_count(len(TYPES))
    writer.add_context_length(32)
    writer.add_embedding_length(512)
    writer.add_feed_forward_length(5)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a", "é", "river"])
    writer.add_token_scores([0.0, -1.0, -2.0])
    rng = np.random.RandomState(0)
    writer.add_tensor("output_norm.weight", rng.standard_normal(512).astype(np.float32))
    for i in range(len(TYPES)):
        # The size varies between groups, so that a K-quant's scales use all of their bits.
        weight = rng.standard_normal((5, 32, 16)) * rng.uniform(0.01, 1, (5, 32, 1)) ** 2
        writer.add_tensor(f"blk.{i}.ffn_up.weight", weight.reshape(5, 512).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    choices = [a for i, t in enumerate(TYPES) for a in ("--tensor-type", rf"blk\.{i}\.ffn_up={t}")]
    target = Path(__file__).with_name("mixed.gguf")
    subprocess.run(["llama-quantize", *choices, floats, target, "q8_0"], check=True)
