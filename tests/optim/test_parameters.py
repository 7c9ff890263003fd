import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from harness.reference import assert_close, f64
from tests.optim.training import adamw_in_float64, assert_same_bits, run


def test_apply_updates_keeps_dtypes_and_what_has_no_update():
    q = jq.quantize(jnp.ones((64, 2)), "nf4")
    params = {"w": jnp.ones(2, jnp.bfloat16), "f": jnp.tanh, "q": q, "none": None, "p": 0.5}
    got = jq.optim.apply_updates(params, dict.fromkeys(params) | {"w": jnp.full(2, 0.5)})
    assert_same_bits(got.pop("w"), jnp.full(2, 1.5, jnp.bfloat16))
    assert all(leaf is params[name] for name, leaf in got.items())


@pytest.mark.parametrize("offload", [False, True])
def test_master_params_are_those_of_float64_training(offload, normal):
    params = {name: jnp.ones(8, jnp.bfloat16) for name in ("a", "b", "frozen")}
    params |= {"wide": jnp.ones(8)}
    parts = {"a": jq.optim.adamw(1e-4, offload=offload), "b": jq.optim.adamw(1e-4)}
    labels = {"a": "a", "b": "b", "wide": "b", "frozen": "frozen"}
    tx, grads = optax.partition(parts | {"frozen": optax.set_to_zero()}, labels), normal(5, 8)
    params, state = run(tx, params, dict.fromkeys(params, grads))

    others = {"q": jq.quantize(jnp.ones((64, 2), jnp.bfloat16), "nf4"), "count": jnp.int8(3)}
    got = jq.optim.master_params(state, params | others | {"b": params["b"].at[0].set(7)})
    want = adamw_in_float64(np.ones(8), grads, 1e-4)
    assert_close(got["a"], want, 1e-6)
    assert_close(got["wide"], want, 1e-6)
    assert_close(got["b"], np.r_[7, want[1:]], 1e-6)  # A change since the last step is kept.
    assert_same_bits([got[name] for name in ("frozen", *others)], [jnp.ones(8), *others.values()])
    assert (f64(params["a"]) == 1).all()


def test_master_params_without_copies_or_of_another_tree():
    params = {"w": jnp.ones(2, jnp.float16)}
    state = jq.optim.adamw(1e-3, rounding="stochastic").init(params)
    assert_same_bits(jax.jit(jq.optim.master_params)(state, params), {"w": jnp.ones(2)})
    with pytest.raises(ValueError, match="no master copies"):
        jq.optim.master_params(params, state)
    with pytest.raises(ValueError, match="copy of 'w', which params lacks"):
        jq.optim.master_params(jq.optim.adamw(1e-3).init(params), {"params": params})
