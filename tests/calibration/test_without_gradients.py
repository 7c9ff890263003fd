"""Weights whose effect a gradient does not show, and code that has no gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.calibration.test_compress import error_of, width


def through_argmax(params, x):
    chosen = jax.nn.one_hot((x @ params["hidden"]).argmax(-1), 8)
    return jnp.repeat(chosen, 16, axis=1) * (x @ params["seen"])


def through_top_k(params, x):
    shares, chosen = lax.top_k(jax.nn.softmax(x @ params["hidden"] / 100), 2)
    gates = (jax.nn.one_hot(chosen, 8) * shares[..., None]).sum(1)
    return jnp.repeat(gates, 16, axis=1) * (x @ params["seen"])


def through_stop_gradient(params, x):
    return x @ params["seen"] + jnp.tile(lax.stop_gradient(x @ params["hidden"]), 16)


def through_an_integer_output(params, x):
    return x @ params["seen"] / 100, (x @ params["hidden"]).argmax(-1)


def through_a_callback(params, x):
    y = x @ params["hidden"]
    same = jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(y.shape, y.dtype), y)
    return x @ params["seen"] + jnp.tile(same, 16)


def through_a_rare_branch(params, x):
    rare, usual = lambda: jnp.tile(x @ params["hidden"], 16), lambda: x @ params["seen"]
    return lax.cond(x[0, 0] == 99, rare, usual)


def through_a_rare_select(params, x):
    return jnp.where(x[0, 0] == 99, jnp.tile(x @ params["hidden"], 16), x @ params["seen"])


HIDING = [
    *(through_argmax, through_top_k, through_stop_gradient, through_an_integer_output),
    *(through_a_callback, through_a_rare_branch, through_a_rare_select),
]


@pytest.fixture
def params(normal):
    return {"hidden": normal(128, 8) / 11, "seen": normal(128, 128) / 11}


@pytest.mark.parametrize("fn", HIDING)
def test_no_gradient_does_not_mean_no_effect(fn, params, normal):
    batches, x = [(normal(512, 128),)], normal(50_000, 128)
    x[0, 0] = 99
    plain = jq.quantize_params(fn, params, x, format="int8")
    generous = jq.compress(fn, params, batches, bits=8.5)
    assert min(map(bits_of, generous.values())) >= 8
    assert error_of(fn, params, generous, x) <= error_of(fn, params, plain, x)
    assert (
        width(
            jq.compress(fn, params, batches, bits=4.5, formats=["int3", "int4", "int8"])["hidden"]
        )
        == 8
    )


def bits_of(w):
    return 8 * w.nbytes / w.size


def newton_root(a):
    """Each row takes its own number of steps."""
    return lax.while_loop(lambda r: (abs(r * r - a) > 1e-4 * a).any(), lambda r: (r + a / r) / 2, a)


@pytest.mark.parametrize("root", [newton_root, jax.vmap(newton_root)], ids=["plain", "vmapped"])
def test_a_loop_that_holds_no_weight_passes_the_gradient_on(root, normal):
    def fn(params, x):
        return root(1 + jnp.square(x @ params[0])) / 100 + root(1 + jnp.square(x @ params[1]))

    params, x = [normal(128, 128) / 11 for _ in range(2)], normal(512, 128)
    qparams = jq.compress(fn, params, [(normal(512, 128),)], bits=6.5, formats=["int4", "int8"])
    assert list(map(width, qparams)) == [4, 8]
    assert error_of(fn, params, qparams, x) < 0.01


def test_mutable_arrays_and_random_keys(params, normal):
    def fn(params, x, key):
        total = jax.new_ref(x @ params["seen"])
        first, second = jax.random.split(key)
        total[:, :8] += jax.random.bernoulli(first, 0.5, (len(x), 8)) * (
            total[...] @ params["hidden"]
        )
        return total[...] * jax.random.bernoulli(second, 0.5, x.shape)

    x, key = normal(512, 128), jax.random.key(0)
    qparams = jq.compress(fn, params, iter([(x, key)]), bits=8.5)
    assert error_of(lambda p, x: fn(p, x, key), params, qparams, x) < 0.01
