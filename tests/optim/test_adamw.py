import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from harness.reference import f64
from jaxquant import optim
from jaxquant.optim import DynamicScale, adam, adamw, metrics
from tests.optim.training import adamw_in_float64, assert_same_bits, run, step

LEAN = {"rounding": "stochastic", "moments": "int8"}


@pytest.mark.parametrize("name", ["adam", "adamw", "scale_by_adam"])
def test_the_arguments_begin_with_optaxs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (optim, optax))
    described = [[(p.name, p.default, p.kind) for p in side] for side in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


def test_bfloat16_at_one_moves():
    params, grads = jnp.ones((), jnp.bfloat16), jnp.ones(1000, jnp.bfloat16)
    assert run(adam(1e-4), params, grads)[0] == jnp.bfloat16(0.9)
    assert run(optax.adam(1e-4), params, grads)[0] == 1


def test_1000_steps_stay_within_one_bfloat16_step(normal):
    params, grads = (
        normal(2000).astype(jnp.bfloat16),
        (normal(1000, 2000) + 0.1).astype(jnp.bfloat16),
    )
    got = f64(run(adamw(1e-3, weight_decay=0.1), params, grads)[0])
    want = f64(
        run(optax.adamw(1e-3, weight_decay=0.1), *(a.astype("f4") for a in (params, grads)))[0]
    )
    assert (abs(got - want) <= 2 ** (np.floor(np.log2(abs(want))) - 7)).all()
    exact = adamw_in_float64(params, grads, 1e-3, decay=0.1)
    np.testing.assert_allclose(got, exact, rtol=2**-8, atol=2e-5)


def test_schedules_mask_and_nesterov_are_optaxs(normal):
    params, grads = {"w": normal(5), "b": normal(5)}, {"w": normal(30, 5), "b": normal(30, 5)}
    options = {"weight_decay": lambda t: 0.1 * t, "mask": {"w": True, "b": False}, "nesterov": True}
    ours, theirs = (
        run(
            make(optax.linear_schedule(0.01, 0, 30), mu_dtype=jnp.bfloat16, **options),
            params,
            grads,
        )[0]
        for make in (adamw, optax.adamw)
    )
    np.testing.assert_allclose([*ours.values()], [*theirs.values()], atol=1e-5)


def test_clipping_sees_the_unscaled_mean_of_the_micro_steps(normal):
    params, grads = normal(6), normal(12, 6) * np.float32([[0.1], [3], [1], [0.1]]).repeat(3, 0)
    tx = adamw(0.1, eps=1, loss_scale=1024, clip_norm=0.5, accumulate_steps=3)
    means = f64(grads).reshape(4, 3, 6).mean(1)
    clipped = means * np.minimum(1, 0.5 / np.linalg.norm(means, axis=1, keepdims=True))
    want = adamw_in_float64(params, clipped, 0.1, eps=1)
    np.testing.assert_allclose(run(tx, params, 1024 * grads)[0], want, atol=1e-6)


def test_an_infinite_micro_step_is_left_out(normal):
    tx = adamw(0.1, accumulate_steps=4, loss_scale=DynamicScale(initial=1, minimum=1, maximum=1))
    params, grads = normal(6), normal(9, 6)
    grads[1, 2] = np.inf
    means = np.delete(grads, 1, axis=0).reshape(2, 4, 6).mean(1)
    np.testing.assert_allclose(
        run(tx, params, grads)[0], adamw_in_float64(params, means, 0.1), atol=1e-5
    )


def test_micro_steps_count_toward_growth():
    tx = adamw(0.1, accumulate_steps=4, loss_scale=DynamicScale(initial=1, growth_interval=2))
    assert metrics(run(tx, jnp.ones(1), jnp.ones((6, 1)))[1])["loss_scale"] == 8


@pytest.mark.parametrize("options", [{}, LEAN, {"accumulate_steps": 3, "clip_norm": 1.0}], ids=str)
def test_a_run_with_bad_steps_is_the_run_without_them(options, normal):
    tx = adamw(optax.cosine_decay_schedule(1e-2, 200), loss_scale=256, **options)
    params, grads = normal(4096).astype(jnp.bfloat16), normal(200, 4096).astype(np.float16)
    bad = np.random.default_rng(0).choice(200, 10, replace=False)
    grads[bad, bad] = np.inf
    (got, state), (want, clean) = run(tx, params, grads), run(tx, params, np.delete(grads, bad, 0))
    assert_same_bits((got, state.inner_state), (want, clean.inner_state))
    assert metrics(state)["skipped_steps"] == 10


@pytest.mark.parametrize("options", [{}, LEAN], ids=str)
def test_float16_with_zero_gradients(options, normal):
    params = normal(4096).astype(np.float16)
    got, state = run(adam(1e-3, **options), params, jnp.zeros((5, 4096), jnp.float16))
    assert_same_bits(got, params)
    assert optim.all_finite(state)


@pytest.mark.parametrize(("options", "most"), [({}, 12), (LEAN, 2.1)])
def test_bytes_of_state(options, most):
    shapes = [(576, 1536), (1536, 576), (49152, 64), (768, 100), (576,), (576,)]
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    state = jax.tree.leaves(jax.eval_shape(adamw(1e-3, **options).init, params))
    assert sum(a.size * a.dtype.itemsize for a in state if a.ndim) <= most * sum(
        p.size for p in params
    )


def test_offloaded_state_lies_in_host_memory(normal):
    params, grads = jnp.asarray(normal(64), jnp.bfloat16), normal(64)
    tx = adamw(0.1, offload=True, loss_scale=2)
    state = tx.init(params)
    stepped = [
        fn(params, state, 2 * grads)
        for fn in (functools.partial(step, tx), jax.jit(functools.partial(step, tx)))
    ]
    for moved, after in [(None, state), *stepped]:
        kinds = [leaf.sharding.memory_kind for leaf in jax.tree.leaves(after) if leaf.ndim]
        assert kinds == ["pinned_host"] * 3
        assert optim.scale_loss(1, after) == 2
        if moved is not None:
            np.testing.assert_allclose(
                f64(moved), adamw_in_float64(params, [grads], 0.1), rtol=2**-8
            )


@pytest.mark.parametrize("loss_scale", [None, "dynamic"])
def test_the_accelerator_branch_is_the_same_step(loss_scale, normal, monkeypatch):
    tx, params, grads = adamw(0.1, loss_scale=loss_scale), normal(8), normal(4, 8)
    grads[1, 1] = np.nan
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    good = np.delete(grads, 1, 0) / (np.float32([[2**15], [2**14], [2**14]]) if loss_scale else 1)
    np.testing.assert_allclose(
        run(tx, params, grads)[0], adamw_in_float64(params, good, 0.1), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", -1e-3),
        ("learning_rate", np.nan),
        ("learning_rate", "1e-3"),
        ("learning_rate", jnp.bfloat16(1e-3)),
        ("weight_decay", -1),
        ("b1", 1),
        ("b2", -0.1),
        ("eps", -1e-8),
        ("eps_root", jnp.float32(-1)),
        ("loss_scale", 0),
        ("loss_scale", np.inf),
        ("loss_scale", "auto"),
        ("loss_scale", True),
        ("clip_norm", 0),
        ("accumulate_steps", 0),
        ("accumulate_steps", 2.5),
        ("rounding", "nearest"),
        ("moments", "int4"),
        ("mu_dtype", jnp.int8),
        ("key", 0),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}[= ]"):
        adamw(**{"learning_rate": 1e-3, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial", 0),
        ("initial", 0.5),
        ("growth_interval", 0),
        ("growth_factor", 0.5),
        ("backoff_factor", 2),
        ("minimum", -1),
        ("maximum", np.inf),
    ],
)
def test_a_bad_dynamic_scale_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}="):
        DynamicScale(**{name: value})


def test_other_errors():
    tx, params = adam(1e-3), jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="params is missing"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        optim.guard(optax.adam)
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(adamw)(1e-3).init(params)
    with pytest.raises(ValueError, match="contradicts moments='int8'"):
        adam(1e-3, mu_dtype=jnp.bfloat16, moments="int8")


def test_a_traced_rate_is_taken_on_trust_and_differentiated():
    def moved(rate):
        return step(adam(rate), jnp.ones(()), adam(1.0).init(jnp.ones(())), jnp.ones(()))[0]

    assert jax.jit(jax.grad(moved))(-0.5) == pytest.approx(-1, rel=1e-4)
