"""PEFT opens what `jaxquant finetune` writes, with the base that it names."""

import json

import numpy as np
import peft
import pytest
import torch

import jaxquant as jq
from jaxquant import cli
from tests.llm import real_shapes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", ["llama 3", "qwen3", "gemma3", "phi3"])
def test_the_loss_is_the_same(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    floats = real_shapes.write(name, tmp_path / "floats", intermediate_size=128)
    words, data, tuned = "the river runs", tmp_path / "data.jsonl", tmp_path / "tuned"
    data.write_text(json.dumps({"text": words}))
    cli.main(["finetune", *map(str, (floats, data, tuned, "--steps", 5, "--learning-rate", 2e-3))])

    model, base = jq.llm.load(tuned), jq.llm.load(tuned / "base")
    tokens = np.array([model.tokenizer.encode(words).ids])
    ours, untrained = (float(own.loss(own.params, tokens)) for own in (model, base))
    assert ours < 0.8 * untrained
    ids = torch.tensor(tokens)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tuned)(ids, labels=ids).loss
    assert theirs.item() == pytest.approx(ours, 1e-3)
