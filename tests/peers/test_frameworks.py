"""Runs the recipes of docs/frameworks.md, and compares them with the frameworks' own results."""

import jax
import numpy as np
import pytest
import torch

import jaxquant as jq
from harness import programs
from harness.reference import assert_close, decode
from tests.test_docs import NEEDS_PEERS, PAGES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("allow_rank_promotion"),
]
TORCHAX, KERAS = PAGES[NEEDS_PEERS]


def run(recipe):
    assert len(list(filter(None, recipe.splitlines()))) < 10
    exec(recipe, names := {})
    return names


def test_transformers_through_torchax():
    found = run(TORCHAX)
    model, apply, qparams, ids = (found[name] for name in ("model", "apply", "qparams", "ids"))
    quantized = {name: q for name, q in qparams.items() if isinstance(q, jq.QArray)}
    assert programs.count_calls(jq.quantized(apply), qparams, ids)["quantized_product"] == 211
    values = {name: torch.tensor(np.float32(decode(q))) for name, q in quantized.items()}
    with torch.no_grad():
        want = torch.func.functional_call(model, values, torch.tensor(ids)).logits
    assert_close(jax.jit(jq.quantized(apply))(qparams, ids), want.numpy(), 1e-4)
    assert int(found["logits"][0, -1].argmax()) == int(want[0, -1].argmax())


def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    found = run(KERAS)
    model, qparams = found["model"], found["qparams"]
    assert qparams["mlp/head/kernel"].format.element == "int8"
    assert "mlp/up/kernel" in jq.report(found["params"], qparams)
    for variable in model.variables:
        if isinstance(q := qparams[variable.path], jq.QArray):
            variable.assign(decode(q))
    assert_close(found["y"], model(found["x"]))
