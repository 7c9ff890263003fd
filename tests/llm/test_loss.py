"""The loss in blocks, against the plain logits, which test_decoder.py holds to transformers'."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from harness import programs
from jaxquant.llm import blockwise_attention, loss
from tests.llm import architectures, tiny_model
from tests.peers.samples import SAMPLES
from tests.transform.checks import assert_trees_close

# No other test has this shape, so none shares a trace that was made with other blocks.
TOKENS = np.random.RandomState(0).randint(32, size=(2, 22))


@pytest.fixture
def tiny_blocks(monkeypatch):
    """None of these divides its axis."""
    monkeypatch.setattr(loss, "_MOST_LOGITS", 1)
    monkeypatch.setattr(loss, "_LEAST_COLUMNS", 11)
    monkeypatch.setattr(loss, "_MOST_FEED_FORWARD_INPUTS", 2000)
    monkeypatch.setattr(blockwise_attention, "_BLOCK", 4)


@pytest.fixture
def model(tmp_path):
    return jq.llm.load(tiny_model.write(tmp_path))


def plain_losses(model, params, tokens):
    logits = model.logits(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*architectures.CASES, "qwen3_moe"])
def test_its_value_and_gradients(name, tmp_path, tiny_blocks):
    is_sample = name not in architectures.CASES
    model = jq.llm.load(SAMPLES / name if is_sample else architectures.write(name, tmp_path))
    params = {name: np.float32(w) for name, w in model.params.items()}
    got = jax.jit(jax.value_and_grad(model.loss))(params, TOKENS)
    want = jax.jit(jax.value_and_grad(lambda p: plain_losses(model, p, TOKENS).mean()))(params)
    assert_trees_close(got, want, 1e-4)


def test_texts_in_one_row_do_not_see_each_other(model, tiny_blocks):
    windowed = dataclasses.replace(model.architecture.layers[0], window=5)
    layers = (windowed, model.architecture.layers[1])
    architecture = dataclasses.replace(model.architecture, layers=layers)
    model, texts = dataclasses.replace(model, architecture=architecture), np.arange(22) // 13
    texts = np.stack([texts, 0 * texts])

    def packed(params):
        losses = loss.of_each_token(architecture, params, TOKENS, texts)
        return losses[0, 13:].sum() + losses[1].sum()

    def alone(params):
        return sum(plain_losses(model, params, own).sum() for own in (TOKENS[:1, 13:], TOKENS[1:]))

    assert_trees_close(
        *(jax.jit(jax.value_and_grad(fn))(model.params) for fn in (packed, alone)), 1e-4
    )


def test_a_quantized_tied_head_stays_packed(model, tiny_blocks):
    fmt = jq.Format("nf4", double_quant=True, rotate=True)
    q = jq.quantize_params(model.loss, model.params, TOKENS, format=fmt)
    assert isinstance(q["model.embed_tokens.weight"], jq.QArray)
    assert "dequantized" not in jq.explain(model.loss, q, TOKENS)
    adapters = jax.tree.map(lambda a: a + 0.01, jq.lora.init(jax.random.key(0), q, rank=2))
    got = jax.jit(jax.grad(lambda a: model.loss(jq.lora.attach(q, a), TOKENS)))(adapters)
    want = jax.jit(jax.grad(lambda a: plain_losses(model, jq.lora.merge(q, a), TOKENS).mean()))
    assert_trees_close(got, want(adapters), 1e-4)


def test_an_unknown_last_token_shows_under_jit(model):
    assert np.isnan(jax.jit(model.loss)(model.params, np.array([[1, 2, 32]])))


def test_a_long_text_never_has_all_its_logits_or_scores(model):
    length, vocabulary = 8192, 32768
    params = jax.eval_shape(lambda: model.params)
    params["model.embed_tokens.weight"] = jax.ShapeDtypeStruct((vocabulary, 64), jnp.float32)
    tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
    logits = scores = 4 * length * vocabulary
    assert scores == 4 * length**2 * tiny_model.SETTINGS["num_attention_heads"]
    assert programs.temporary_bytes(jax.grad(model.loss), params, tokens) < logits / 3
