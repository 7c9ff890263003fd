"""Weights that are concatenated or stacked before a product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness import programs
from harness.reference import FORMATS
from tests.transform.checks import assert_runs, quantize_and_check

# The parts are slices of one stack, so that these fit the table of products.
# name: (function, shape of w, shape of x, the axis that must be found, number of products)
W, X = (3, 40, 6), (4, 40)
JOINED = {
    "fused": (lambda w, x: x @ jnp.concatenate(list(w), axis=1), W, X, 1, 3),
    "fused, outputs first": (lambda w, x: x @ jnp.vstack(list(w)).T, (3, 6, 40), X, 2, 3),
    "joined inputs": (lambda w, x: x @ jnp.concatenate(list(w)), W, (4, 120), 1, 3),
    "stacked": (lambda w, x: jnp.einsum("td,edf->etf", x, jnp.stack(list(w))), W, X, 1, 3),
    "stacked as a batch": (lambda w, x: x @ jnp.stack(list(w)), W, (3, 4, 40), 1, 3),
    "split into heads": (
        lambda w, x: jnp.einsum("td,dhk->thk", x, jnp.hstack(list(w)).reshape(40, 9, 2)),
        *(W, X, 1, 3),
    ),
    "blocks": (lambda w, x: x @ jnp.block([[w[0], w[1]], [w[2], w[0]]]), W, (4, 80), 1, 4),
    "with a float part": (lambda w, x: x @ jnp.hstack([w[0], x.T, w[2]]), W, X, 1, 2),
    "joined outside a scan": (
        lambda w, x: lax.map(lambda w: x @ w, jnp.concatenate([w[0], w[1]], axis=-1)),
        *((2, 2, 40, 6), X, 2, 2),
    ),
    "joined experts": (
        lambda w, x: lax.ragged_dot(x, jnp.concatenate(list(w), axis=-1), np.int32([1, 0, 3])),
        *((2, 3, 40, 6), X, 2, 2),
    ),
    "joined and routed": (
        lambda w, x: x[:, None] @ jnp.concatenate(list(w), axis=-1)[x[:, :3].argmax(-1)],
        *((2, 3, 40, 6), X, 2, 2),
    ),
    "joined kernels": (
        lambda w, x: lax.conv(x, jnp.concatenate(list(w)), (1,), "SAME"),
        *((2, 5, 8, 3), (2, 8, 7), (2, 3), 2),
    ),
}


@pytest.mark.parametrize("name", JOINED)
@pytest.mark.sweep
def test_each_part_reaches_the_kernels(name, normal):
    fn, w_shape, x_shape, axis, kernels = JOINED[name]
    w, x = normal(*w_shape) / 6, normal(*x_shape)
    assert quantize_and_check(fn, w, x, format=FORMATS[3], kernels=kernels).axis == axis


def attend(params, x):
    return x @ jnp.concatenate([params[name] for name in "qkv"], axis=1)


def test_parts_may_differ_in_size_and_format(normal):
    params = {"q": normal(40, 12) / 6, "k": normal(40, 3) / 6, "v": normal(40, 3) / 6}
    formats, x = {"q": "nf4", "k": "int8", "v": None}, normal(*X)
    qparams = jq.quantize_params(attend, params, x, format=lambda path, _: formats[path])
    assert_runs(attend, qparams, x, kernels=2)


@pytest.mark.usefixtures("native")
def test_no_part_is_copied():
    w, x = jax.ShapeDtypeStruct((1024, 1024), "f4"), jax.ShapeDtypeStruct((1, 1024), "f4")
    q = jax.eval_shape(lambda w: jq.quantize(w, "int4"), w)
    assert programs.temporary_bytes(jq.quantized(attend), dict.fromkeys("qkv", q), x) < w.size / 16


def test_any_other_use_dequantizes_the_parts(normal):
    q = jq.quantize(normal(*W), "int4")
    assert_runs(
        lambda w, x: x @ jnp.tanh(jnp.hstack(list(w))), q, normal(*X), kernels=0, dequantizes=3
    )
