"""The sample is PEFT's own. `make test-peers` also has PEFT read what we write."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from harness.reference import assert_close
from jaxquant import io
from tests.io.trees import assert_identical
from tests.peers import samples

FOLDER = samples.SAMPLES / "lora"
V = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture
def weights():
    return io.load_pretrained(FOLDER)


def test_the_logits_are_those_of_peft(tmp_path):
    samples.check_lora(FOLDER, tmp_path)


def test_we_write_the_factors_that_peft_wrote(weights, tmp_path):
    adapters = io.load_peft(FOLDER / "adapters", like=weights)
    io.save_peft(tmp_path, adapters)
    ours, theirs = (
        safetensors.numpy.load_file(folder / "adapter_model.safetensors")
        for folder in (tmp_path, FOLDER / "adapters")
    )
    assert_identical(ours, {name: a for name, a in theirs.items() if "base_layer" not in name})
    assert_identical(io.load_peft(tmp_path, like=weights), adapters)


def test_adapters_attach_to_quantized_weights(normal):
    def apply(weights, ids):
        return weights["model.embed_tokens.weight"][ids] @ weights[V].T

    weights, ids = io.load_pretrained(FOLDER, format="int4"), np.arange(5)
    adapters = io.load_peft(FOLDER / "adapters", like=weights)
    got = jq.quantized(apply)(jq.lora.attach(weights, adapters), ids)
    assert_close(got, apply(jq.lora.merge(weights, adapters), ids))


@pytest.mark.parametrize("config", [{}, {"fan_in_fan_out": True}])
def test_an_adapter_of_a_float_weight_keeps_its_update(config, tmp_path, normal):
    weights = {"up": {"weight": normal(6, 6)}}
    adapters = jax.tree.map(lambda a: normal(*a.shape), jq.lora.init(jax.random.key(0), weights))
    io.save_peft(tmp_path, adapters, config=config)
    got, want = (
        jq.lora.merge(weights, a) for a in (io.load_peft(tmp_path, like=weights), adapters)
    )
    assert_close(got["up"]["weight"], want["up"]["weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_dora": True}, "use_dora is set"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"r": 8}, r"lora_A\.weight is float32\[4, 24\], but the settings need"),
        ({"lora_alpha": "3"}, "lora_alpha='3'"),
        ({"use_rslora": "no"}, "must be true or false"),
        ({"rank_pattern": {"(": 2}}, r"adapter_config\.json: missing \)"),
    ],
)
def test_other_kinds_of_adapter_are_refused(changes, message, weights, tmp_path):
    path = shutil.copytree(FOLDER / "adapters", tmp_path / "a") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        io.load_peft(path.parent, like=weights)


def test_nothing_in_the_file_is_dropped(weights, tmp_path):
    with pytest.raises(ValueError, match=f"`like` has no {V}"):
        io.load_peft(FOLDER / "adapters", like={k: w for k, w in weights.items() if k != V})
    path = shutil.copytree(FOLDER / "adapters", tmp_path / "a") / "adapter_model.safetensors"
    head = {"base_model.model.score.weight": np.ones(2)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | head, path)
    with pytest.raises(ValueError, match=r"holds 'score\.weight', which is no LoRA factor"):
        io.load_peft(path.parent, like=weights)


@pytest.mark.parametrize(
    ("name", "shape", "config", "message"),
    [
        ("kernel", (4, 4), {}, r"ends in '\.weight'"),
        ("a.weight", (2, 4, 4), {}, "a single matrix"),
        ("a.weight", (4, 4), {"lora_alpha": 1}, "cannot set lora_alpha"),
    ],
)
def test_what_peft_cannot_hold_is_refused(name, shape, config, message, tmp_path, normal):
    adapters = jq.lora.init(jax.random.key(0), {name: normal(*shape)})
    with pytest.raises(ValueError, match=message):
        io.save_peft(tmp_path / "a", adapters, config=config)
    assert not list(tmp_path.iterdir())
