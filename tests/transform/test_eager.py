"""`quantized` outside `jit`."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxquant as jq
from harness.reference import FORMATS
from tests.transform.checks import as_floats, assert_trees_close


def scanned(w, x, gain):
    return lax.scan(lambda x, w: (jax.nn.relu(x @ w) * gain, None), x, w)[0]


def branched(w, x, gain):
    return lax.cond(x.sum() > 0, lambda: x @ w[0] * gain, lambda: x @ w[1] * gain)


def looped(w, x, gain):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w[0] * gain), (0, x))[1]


def jitted(w, x, gain):
    return jax.jit(lambda w: x @ w[0] * gain)(w)


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("fn", [scanned, branched, looped, jitted])
def test_a_second_call_compiles_nothing(fn, normal, compilations):
    q, x = jq.quantize(normal(2, 64, 64) / 8, "int4", axis=1), jnp.asarray(normal(3, 64))
    run = jq.quantized(fn)
    run(q, x, 2.0)
    assert compilations
    other_q, other_x = jq.quantize(normal(2, 64, 64) / 8, "int4", axis=1), -x
    compilations.clear()
    got = run(other_q, other_x, 2.0)
    assert not compilations
    assert_trees_close(got, fn(as_floats(other_q), other_x, 2.0))
    # Another constant in the body makes another program.
    assert_trees_close(run(q, x, 3.0), fn(as_floats(q), x, 3.0))


@pytest.mark.sweep
@pytest.mark.parametrize("fmt", [FORMATS[3], *FORMATS, "mxfp4", "nvfp4"], ids=str)
def test_clean_input_makes_no_nan_op_by_op(fmt, normal):
    w, x = normal(64, 4), normal(2, 64)
    w[:, 0] = x[0] = 0
    params = {"w": w, "zeros": 0 * w}
    with jax.debug_nans(True), jax.disable_jit():
        qparams = jax.tree.map(functools.partial(jq.quantize, format=fmt), params)
        y = jq.quantized(jnp.dot, backend="jnp")(x, qparams["w"])
        assert "0.00%" in jq.report(params, qparams)
    assert_trees_close(y, x @ as_floats(qparams["w"]))


def test_int8_arithmetic_makes_no_nan_op_by_op(normal):
    q, x = jq.quantize(normal(64, 4), "int8"), normal(2, 64)
    with jax.debug_nans(True), jax.disable_jit():
        y = jq.matmul(x, q, compute="int8", backend="jnp")
        doubles = jq.add(q, q), jq.add(q, q, scale=0.06)
    assert_trees_close(y, x @ as_floats(q), 0.02)
    assert_trees_close(as_floats(doubles), (2 * as_floats(q),) * 2, 0.02)
