"""The search for a trellis's levels, against a plain one in float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import f64, relative_error
from jaxquant.formats.elements import ELEMENTS
from jaxquant.native import library
from jaxquant.rounding import beam_search, calibrated, gptq
from jaxquant.rounding.beam_search import Runs
from jaxquant.rounding.refit import span_of
from jaxquant.rounding.trellis import expected_squared_errors


def plain_search(aims, scales, feedback, costs, element):
    """Tries every level, and keeps the two of each path that lie around its target."""
    paths, totals, count = np.zeros((1, 0), int), np.zeros(1), 2 ** int(element[-1])
    for i, aim in enumerate(aims):
        longer = np.column_stack([paths.repeat(count, 0), np.tile(range(count), len(paths))])
        rounded = reference.trellis_values(longer, element) * scales[: i + 1]
        misses = (aim - rounded[:, :i] @ feedback[:i, i] - rounded[:, i]).reshape(-1, count)
        lower = count * np.arange(len(paths)) + (misses[:, 1:-1] >= 0).sum(1)
        children = np.concatenate([lower, lower + 1])
        totals = np.tile(totals, 2) + costs[i] * misses.ravel()[children] ** 2
        kept = np.argsort(totals)[: beam_search.PATHS]
        paths, totals = longer[children[kept]], totals[kept]
    return paths[0]


@pytest.mark.parametrize("has_feedback", [False, True])
@pytest.mark.parametrize("element", reference.TRELLISES)
@pytest.mark.sweep
def test_it_finds_what_a_plain_search_does(element, has_feedback, backend, normal, monkeypatch):
    monkeypatch.setenv(library.BACKEND_VARIABLE, backend)
    feedback = np.triu(normal(96, 96), 1) / 20 * has_feedback
    scales = np.exp(normal(3, 3) / 8).repeat(32, 1) / ELEMENTS[element].trellis.deviation
    runs = Runs(normal(3, 96), scales, feedback if has_feedback else None, np.exp(normal(96) / 2))
    levels, values = jax.jit(functools.partial(beam_search.search, element=ELEMENTS[element]))(runs)
    for row, found in enumerate(levels):
        want = plain_search(f64(runs.aims[row]), f64(scales[row]), feedback, runs.costs, element)
        np.testing.assert_array_equal(found, want)
    np.testing.assert_array_equal(values, reference.trellis_values(np.array(levels, int), element))


def test_the_native_search_survives_any_floats(native, normal):
    aims, scales = normal(6, 256), np.full((6, 256), 0.05, np.float32)
    aims[0, 9], aims[1, 9], scales[2, 40:], scales[3], scales[4, :99] = np.nan, np.inf, 0, 0, 1e-44
    runs = Runs(aims, scales, None, np.ones(256, np.float32))
    levels, values = beam_search.search(runs, ELEMENTS["trellis4"])
    assert levels.max() < 16
    assert relative_error(f64(values[5]) * 0.05, aims[5]) < 0.085
    assert relative_error(f64(values[2, :40]) * 0.05, aims[2, :40]) < 0.1


@pytest.mark.parametrize(("shape", "length"), [((2, 40), 40), ((2, 288), 288), ((2, 64), 32)])
def test_the_native_search_refuses_operands_that_do_not_fit(shape, length, native):
    ones = np.ones(shape, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit together"):
        runs = Runs(ones, ones, None, np.ones(length, np.float32))
        jax.block_until_ready(beam_search.search(runs, ELEMENTS["trellis2"]))


@pytest.mark.parametrize("has_outputs", [False, True])
def test_with_feedback_it_keeps_its_lead_over_gptq(has_outputs, normal):
    """Without feedback inside a run, these inputs would lose it."""
    mixing = np.eye(320) + np.kron(np.eye(5), normal(64, 64)) / 6 + normal(320, 320) / 40
    w, x, g = normal(64, 320), normal(2000, 320) @ mixing, normal(500, 64) + normal(500, 1)
    outputs = jax.vmap(gptq.ordered_cholesky)((g.T @ g)[None]) if has_outputs else None

    def error(fmt):
        moments, columns = np.float32(np.cov(x.T)), np.ones(320, np.float32)
        inputs = calibrated.stored_inputs(moments, columns, span_of(fmt, 320))
        q = calibrated.round_matrix(jnp.asarray(w), fmt, inputs, outputs)
        errors = x @ (reference.decode(q) - w).T
        return np.square(errors @ g.T if has_outputs else errors).mean()

    assert error(jq.Format("trellis4")) < 0.7 * error(jq.Format("nf4", rotate=True))


@pytest.mark.parametrize("fmt", reference.TRELLIS_FORMATS, ids=str)
def test_the_expected_error_is_near_the_real_one(fmt, normal, native):
    stored = normal(64, 512) * np.exp(normal(64, 8) / 8).repeat(64, 1)
    signs = reference.input_scales_of(jq.zeros_like(stored, fmt, axis=1), 512)
    w = np.float32(stored @ reference.rotation_of(512) * signs)
    real = np.square(reference.decode(jq.quantize(w, fmt, axis=1)) - w).mean()
    assert real == pytest.approx(f64(expected_squared_errors(stored, fmt)).mean(), rel=0.1)
