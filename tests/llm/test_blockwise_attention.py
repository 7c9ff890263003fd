"""Attention for training, against its formulas in float64."""

import jax
import numpy as np
import pytest

from harness.reference import assert_close, f64
from jaxquant.kernels import attention_gradient
from jaxquant.llm.blockwise_attention import Settings, attend
from jaxquant.native import library

HEADS, GROUP, LENGTH, DEPTH, SCALE = 3, 2, 601, 40, 0.2
TEXTS = np.int32([[0] * LENGTH, np.arange(LENGTH) // 170, np.arange(LENGTH) % 2])


def in_float64(queries, keys, values, g, window):
    queries, g = (f64(a).reshape(HEADS, GROUP, LENGTH, DEPTH) for a in (queries, g))
    keys, values = f64(keys)[:, None], f64(values)[:, None]
    behind = np.subtract.outer(*[np.arange(LENGTH)] * 2)
    is_seen = (behind >= 0) & (behind < (window or LENGTH)) & (TEXTS[:, :, None] == TEXTS[:, None])
    weights = np.exp(queries @ keys.mT * SCALE) * is_seen[:, None]
    weights /= weights.sum(-1, keepdims=True)
    of_weights = g @ values.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) * SCALE
    by_query = (a.reshape(HEADS, -1, DEPTH) for a in (weights @ values, of_scores @ keys))
    return *by_query, (of_scores.mT @ queries).sum(1), (weights.mT @ g).sum(1)


def check(normal, settings, tolerance, is_native=True):
    @jax.jit
    def run(queries, keys, values, g):
        mixed, pull_back = jax.vjp(lambda *a: attend(settings, *a, TEXTS), queries, keys, values)
        return mixed, *pull_back(g)

    args = [normal(HEADS, rows * LENGTH, DEPTH) for rows in (GROUP, 1, 1, GROUP)]
    run = run.lower(*args).compile()
    assert (library.ATTENTION_GRADIENT_TARGET in run.as_text()) == is_native
    for got, want in zip(run(*args), in_float64(*args, settings.window), strict=True):
        assert_close(got, want, tolerance)


@pytest.mark.parametrize("window", [None, 200])
def test_in_jnp(window, normal, monkeypatch):
    monkeypatch.setenv(library.BACKEND_VARIABLE, "jnp")
    check(normal, Settings(SCALE, window), 1e-5, is_native=False)


@pytest.mark.parametrize(("window", "instructions"), [(None, None), (200, None), (200, "AVX2")])
def test_on_the_native_kernel(window, instructions, normal, native, monkeypatch):
    if instructions:
        monkeypatch.setattr(library, "instructions", lambda: instructions)
    check(normal, Settings(SCALE, window), 1e-5)


def test_on_the_native_kernel_in_bfloat16(unit, normal):
    check(normal, Settings(SCALE, None, may_round=True), 1e-2)


def test_the_native_kernel_takes_any_length_and_checks_its_operands(native, normal):
    def of_values(length):
        queries, values, texts = normal(1, 5, 1, 3), normal(1, length, 3), np.zeros((1, 5), "i4")
        operands = (queries, values, values), texts, queries, queries[..., 0]
        found = attention_gradient.gradients(*operands, scale=1, window=1, may_round=False)
        return np.asarray(found[2]), queries[:, :, 0]

    assert_close(*of_values(5))  # Each token sees only itself.
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit together"):
        of_values(4)
