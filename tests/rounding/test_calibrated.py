"""A matrix that is rounded in pieces and tiles."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import BLOCK_FORMATS, FORMATS, OTHER_FORMATS, f64, relative_error
from jaxquant.formats.rotation import with_input_scales
from jaxquant.formats.validate import inconsistency
from jaxquant.rounding import calibrated, gptq
from jaxquant.rounding.refit import span_of


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(calibrated, "_WEIGHTS_IN_PIECE", 20_000)
    monkeypatch.setattr(calibrated, "_WEIGHTS_IN_TILE", 3_000)


@pytest.mark.parametrize(
    "fmt", [*FORMATS, *OTHER_FORMATS, *BLOCK_FORMATS, *reference.TRELLIS_FORMATS], ids=str
)
@pytest.mark.sweep
def test_pieces_make_one_array_as_accurate_as_the_search(fmt, normal, small_pieces):
    w = normal(601, 150) * np.exp(normal(601, 1) / 2)
    q = calibrated.round_matrix(jax.numpy.asarray(w), fmt, None)
    whole = with_input_scales(jq.quantize(w, fmt, axis=1, method="search"))
    assert list(map(np.shape, jax.tree.leaves(q))) == list(map(np.shape, jax.tree.leaves(whole)))
    assert relative_error(reference.decode(q), w) < 1.03 * relative_error(
        reference.decode(whole), w
    )


def test_pieces_change_no_level(normal, request):
    def moments(rows):
        return rows.mT @ rows

    w, x = jax.numpy.asarray(normal(600, 100)), normal(300, 100) + normal(300, 1)
    inputs = calibrated.stored_inputs(moments(x), None)
    outputs = jax.vmap(gptq.ordered_cholesky)(moments(normal(10, 200, 64) + normal(10, 200, 1)))
    whole = calibrated.round_matrix(w, jq.Format("int4"), inputs, outputs)
    request.getfixturevalue("small_pieces")
    pieced = calibrated.round_matrix(w, jq.Format("int4"), inputs, outputs)
    assert np.mean(reference.levels_of(pieced) == reference.levels_of(whole)) > 0.99


@pytest.mark.parametrize("rotate", [False, True])
def test_a_pull_moves_the_weights_by_the_least_squares_solution(rotate, normal):
    w, pull, x = normal(8, 100), normal(8, 100) * 300, normal(300, 100) + normal(300, 1)
    inputs = calibrated.stored_inputs(x.T @ x, np.exp(normal(100) / 4) if rotate else None)
    fmt = jq.Format("int8", rotate=rotate)
    q = calibrated.round_matrix(jax.numpy.asarray(w), fmt, inputs, pull=lambda rows: pull)
    assert relative_error(reference.decode(q), w + pull @ np.linalg.inv(f64(x).T @ x)) < 0.015


REFITTED = [
    *BLOCK_FORMATS,
    jq.Format("int4", group_size=32, scale_dtype="float16"),
    jq.Format("int4", offset="int", scale_dtype="bfloat16"),
    jq.Format("int3", group_size=16, offset="float", scale_dtype="float16"),
    jq.Format("nf4", group_size=96),
]


@pytest.mark.parametrize("fmt", REFITTED, ids=str)
@pytest.mark.sweep
def test_scales_that_are_chosen_on_the_way_beat_those_chosen_first(fmt, normal):
    w, x = normal(64, 384), normal(2000, 384) @ (np.eye(384) + normal(384, 384) / 12)
    columns = np.ones(384, np.float32) if fmt.rotate else None

    def error(span):
        inputs = calibrated.stored_inputs(
            np.float32(np.cov(x.T) + 0.3 * np.eye(384)), columns, span
        )
        q = calibrated.round_matrix(jax.numpy.asarray(w), fmt, inputs)
        assert inconsistency(q) is None
        return relative_error(x @ reference.decode(q).T, x @ w.T)

    # Groups of 64 with a zero point gain least.
    assert error(span_of(fmt, 384)) < (0.995 if fmt.offset == "int" else 0.985) * error(1)


def test_a_refitted_scale_beyond_float16_is_not_clipped_in_silence(normal):
    fmt, w = jq.Format("int4", group_size=32, scale_dtype="float16"), normal(8, 64)
    w[0, 40], w[1] = 1e7, 0
    inputs = calibrated.stored_inputs(np.eye(64, dtype=np.float32), None, span_of(fmt, 64))
    values = reference.decode(calibrated.round_matrix(jax.numpy.asarray(w), fmt, inputs))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(values)), np.arange(32, 64))
    assert not values[1].any()
