"""The real libraries write what we read, and read what we write."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxquant as jq
from harness.reference import assert_close, decode
from jaxquant import cli
from tests.peers import samples, writers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WRITABLE = [
    *(jq.Format(f"int{bits}", group_size=32) for bits in (2, 3, 4, 6, 8)),
    jq.Format("int4", group_size=128),
    jq.Format("int4", group_size=16, offset="int", scale_dtype="bfloat16"),
    jq.Format("int5", group_size="channel", offset="int"),
    jq.Format("int8", group_size="channel"),
    jq.Format("int8", group_size="tensor", offset="int"),
    *(jq.Format("fp8_e4m3", group_size=size) for size in ("tensor", "channel", 32)),
    *map(jq.Format, ("mxfp4", "mxfp8", "nvfp4")),
]


def open_in_transformers(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values())
    return model


def with_values(model, weights):
    state = {n: decode(w) if isinstance(w, jq.QArray) else w for n, w in weights.items()}
    model.load_state_dict({n: torch.tensor(np.float32(w)) for n, w in state.items()}, strict=False)
    return model


@pytest.mark.parametrize("name", sorted(writers.WRITERS.keys() - {"lora"}))
def test_we_read_the_values_that_the_writer_gives(name, tmp_path):
    samples.check(writers.write(name, tmp_path))


@pytest.mark.parametrize("formats", [[fmt] for fmt in WRITABLE] + [WRITABLE[1:12:2]], ids=str)
def test_transformers_reads_the_values_that_we_write(formats, tmp_path):
    writers.tiny().save_pretrained(tmp_path)
    names = [f"{name}.weight" for name in writers.linears(writers.tiny())]
    format_of = {name: formats[i % len(formats)] for i, name in enumerate(names)}
    weights = jq.io.load_pretrained(tmp_path, format=lambda name, _: format_of.get(name))
    config = json.loads((tmp_path / "config.json").read_text())
    jq.io.save_pretrained(tmp_path / "ours", weights, config=config)
    if formats[0].element == "nvfp4":  # The layers that vLLM joins have been rounded again.
        weights = jq.io.load_pretrained(tmp_path / "ours")
    model = open_in_transformers(tmp_path / "ours")
    # The library decodes these in bfloat16, which the model must then have.
    is_rounded = formats[0].element in ("mxfp4", "mxfp8", "nvfp4")
    got = writers.logits(model.bfloat16() if is_rounded else model)
    if formats[0].scale_dtype == jnp.bfloat16:  # It decodes in the dtype of the scales.
        weights |= {name: decode(weights[name]).astype(jnp.bfloat16) for name in names}
    want = writers.logits(with_values(writers.tiny(), weights))
    assert_close(got, want, 3e-2 if is_rounded else 1e-5)


@pytest.mark.parametrize("name", samples.ARCHITECTURES)
def test_transformers_opens_what_the_command_writes(name, tmp_path):
    source = writers.write(name, tmp_path / "floats")
    cli.main(["quantize", str(source), str(tmp_path / "ours"), "--format", "int8"])
    with np.load(source / "expected.npz") as expected:
        assert_close(
            writers.logits(open_in_transformers(tmp_path / "ours")), expected["logits"], 0.03
        )


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen3_moe"])
def test_transformers_opens_a_model_whose_every_matrix_was_quantized(name, tmp_path):
    source = writers.write(name, tmp_path / "floats")
    config = json.loads((source / "config.json").read_text())
    jq.io.save_pretrained(
        tmp_path / "ours", jq.io.load_pretrained(source, format="int8"), config=config
    )
    with np.load(source / "expected.npz") as expected:
        assert_close(
            writers.logits(open_in_transformers(tmp_path / "ours")), expected["logits"], 0.03
        )


def test_we_read_the_adapters_of_peft(tmp_path):
    samples.check_lora(writers.write("lora", tmp_path / "theirs"))


@pytest.mark.parametrize("kind", ["gpt2", "convolution"])
def test_we_read_adapters_of_other_layers(kind, tmp_path):
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        model, targets = transformers.GPT2LMHeadModel(config), ["c_attn", "c_proj"]
    else:
        model, targets = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 5, (2, 4))}), ["conv"]
    weights = {name: w.numpy().copy() for name, w in model.state_dict().items()}
    config = peft.LoraConfig(target_modules=targets, r=2, lora_alpha=5, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(tmp_path)
    merged = jq.lora.merge(weights, jq.io.load_peft(tmp_path, like=weights))
    for name, want in model.merge_and_unload().state_dict().items():
        np.testing.assert_allclose(merged[name], want, atol=1e-6)


@pytest.mark.parametrize("format", [None, "int8"])
def test_peft_reads_our_adapters(format, tmp_path, normal):
    writers.tiny().save_pretrained(tmp_path)
    weights = jq.io.load_pretrained(tmp_path, format=format)
    adapters = jq.lora.init(jax.random.key(0), weights, rank=4, alpha=2.5)
    other = jq.lora.init(jax.random.key(1), weights, rank=2, alpha=7)
    adapters |= {name: other[name] for name in other if "up_proj" in name}
    adapters = jax.tree.map(lambda a: normal(*a.shape) / 8, adapters)
    jq.io.save_peft(tmp_path / "ours", adapters, config={"task_type": "CAUSAL_LM"})
    model = peft.PeftModel.from_pretrained(with_values(writers.tiny(), weights), tmp_path / "ours")
    want = with_values(writers.tiny(), jq.lora.merge(weights, adapters))
    assert_close(writers.logits(model), writers.logits(want), 2e-5)
