"""The optimizer among optax's combinators, against the same chain of optax's own in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import reduce_on_plateau

from harness.reference import f64
from jaxquant import optim
from tests.optim.chains import (
    START,
    STOPPED,
    assert_is_rounded,
    nan_on_step_five,
    scaled_sgd,
    train,
)
from tests.optim.training import assert_same_bits, run, step

ONLY_B = {"a": False, "b": True}
LABELS = {"a": "a", "b": "b"}


def then(*later):
    return lambda adam: optax.chain(adam, *later)


TENTH = optax.scale(0.1)
CHAINS = {
    "schedule": then(optax.scale_by_schedule(optax.warmup_cosine_decay_schedule(0, 1, 20, 150))),
    "plateau": then(reduce_on_plateau(factor=0.5, patience=40)),
    "larger": then(optax.scale(3.0)),
    "decay": then(optax.scale(0.5), optax.add_decayed_weights(-1e-4)),
    "masked": then(optax.masked(TENTH, ONLY_B)),
    "injected": then(optax.inject_hyperparams(optax.scale, hyperparam_dtype="float32")(0.1)),
    "named": lambda adam: optax.named_chain(("adam", adam), ("tenth", TENTH)),
    "nested": lambda adam: optax.chain(optax.chain(adam, optax.scale(0.5)), optax.scale(0.2)),
    "partition": lambda adam: optax.chain(optax.partition({"a": adam, "b": adam}, LABELS), TENTH),
    "accumulated": lambda adam: optax.chain(optax.MultiSteps(adam, 2), TENTH),
    "in a guard": lambda adam: optim.guard(optax.chain(adam, TENTH)),
    "if finite": lambda adam: optax.apply_if_finite(optax.chain(adam, optax.scale(0.25)), 3),
    "accumulated if finite": lambda adam: optax.apply_if_finite(optax.MultiSteps(adam, 2), 3),
    "identity": then(optax.identity(), optax.zero_nans()),
    "frozen": then(optax.freeze(ONLY_B)),
    "idle clipping": then(TENTH, optax.clip_by_global_norm(1.0)),
    "projection": then(optax.masked(optax.keep_params_nonnegative(), ONLY_B)),
}


def test_a_tenth_of_each_step_moves_a_bfloat16_weight():
    tx, weight = optax.chain(optim.adam(1e-3), TENTH), jnp.ones((), jnp.bfloat16)
    assert run(tx, weight, jnp.ones(1000, jnp.bfloat16))[0] == jnp.bfloat16(0.9)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.sweep
def test_later_stages_act_on_the_unrounded_step(name, dtype):
    got, _ = train(CHAINS[name](optim.adam(1e-3)), dtype)
    assert_is_rounded(got, train(CHAINS[name](optax.adam(1e-3)), "float32")[0])


@pytest.mark.slow
def test_a_later_rate_under_stochastic_rounding():
    tx = optax.chain(optim.adam(1e-3, rounding="stochastic"), TENTH)
    got, _ = run(tx, jnp.ones(2000, jnp.bfloat16), jnp.ones((200, 2000), jnp.bfloat16))
    assert f64(got).mean() == pytest.approx(0.98, abs=1e-3)


@pytest.mark.slow
def test_a_later_schedule_outside_jit():
    tx = optax.chain(optim.adam(2**-8), optax.scale_by_schedule(lambda count: count / 4))
    weight = jnp.ones((), jnp.bfloat16)
    state = tx.init(weight)
    for _ in range(4):
        weight, state = step(tx, weight, state, jnp.ones_like(weight))
    assert optim.master_params(state, weight) == pytest.approx(1 - 1.5 * 2**-8)


@pytest.mark.parametrize(
    "later", [optax.ema(0.9), optax.trace(0.9), optax.apply_every(4), optax.clip(1e-4)]
)
@pytest.mark.sweep
def test_a_later_stage_that_rounding_defeats_is_refused_and_the_way_out_works(later):
    chain = optax.chain(optim.adam(1e-3), later)
    with pytest.raises(STOPPED, match=r"rounded away.*keep_precision\(optax.chain"):
        jax.block_until_ready(train(chain, "bfloat16"))
    want, _ = train(optax.chain(optax.adam(1e-3), later), "float32")
    assert_is_rounded(train(optim.guard(optim.keep_precision(chain)), "bfloat16")[0], want)
    np.testing.assert_allclose(train(chain, "float32")[0]["a"], want["a"], atol=1e-5)


@pytest.mark.slow
def test_schedule_free_is_refused_and_the_way_out_works():
    def wrapped(module):
        return optax.contrib.schedule_free(module.adam(1e-3, b1=0.0), 1e-3)

    with pytest.raises(ValueError, match=r"schedule_free.*keep_precision"):
        train(wrapped(optim), "bfloat16")
    got, _ = train(optim.keep_precision(wrapped(optim)), "bfloat16")
    assert_is_rounded(got, train(wrapped(optax), "float32")[0])


@pytest.mark.parametrize(
    "earlier",
    [
        optax.add_decayed_weights(0.5),
        optax.chain(optax.add_decayed_weights(0.5, ONLY_B), optax.scale(0.5)),
        optax.chain(optax.identity(), optax.zero_nans(), optax.freeze(ONLY_B)),
    ],
)
@pytest.mark.parametrize("loss_scale", ["dynamic", 1024])
@pytest.mark.sweep
def test_earlier_stages_that_multiply_and_add_are_allowed_for(earlier, loss_scale):
    got, _ = train(optax.chain(earlier, scaled_sgd(loss_scale)), "float16", is_scaled=True)
    assert_is_rounded(got, train(optax.chain(earlier, optax.sgd(1e-2)), "float32")[0], 2)


def test_clipping_before_a_guard_that_scales_is_refused():
    clip, scaled = optax.clip_by_global_norm(1), optim.adamw(1e-3, loss_scale="dynamic")
    for tx in (
        optax.chain(clip, scaled),
        optax.chain(optax.clip(1), optax.MultiSteps(scaled, 2)),
        optax.named_chain(("clip", optax.adaptive_grad_clip(1)), ("adam", scaled)),
        optax.chain(clip, optax.partition({"a": scaled, "b": optax.set_to_zero()}, LABELS)),
    ):
        with pytest.raises(ValueError, match=r"before the guard.*clip_norm"):
            train(tx, "float16", is_scaled=True)


@pytest.mark.slow
def test_clipping_inside_a_guard_or_before_one_without_a_scale():
    clip = optax.clip_by_global_norm(0.1)
    want, _ = train(optax.chain(clip, optax.sgd(1e-2)), "float32")
    inside = optim.guard(optax.chain(clip, scaled_sgd(None)), loss_scale="dynamic")
    for tx in (inside, optax.chain(clip, scaled_sgd(None))):
        assert_is_rounded(train(tx, "float16", is_scaled=True)[0], want, 1)


def test_an_optimizer_beside_a_guard_that_scales_is_refused():
    scaled, sgd = optim.adam(1e-3, loss_scale="dynamic"), optax.sgd(1e-2)
    others = (sgd, optax.scale(-1e-2), optim.adam(1e-3))
    for tx in (
        *(optax.partition({"a": scaled, "b": other}, LABELS) for other in others),
        optax.partition({"b": sgd, "a": scaled}, LABELS),
        optax.chain(optax.masked(scaled, {"a": True, "b": False}), optax.masked(sgd, ONLY_B)),
    ):
        with pytest.raises(ValueError, match=r"'b' is trained outside.*guard\(optax.partition"):
            train(tx, "float16", is_scaled=True)


def overflow_in_b(grads, i):
    return grads | {"b": jnp.full_like(grads["b"], jnp.inf)}


def freezing_b(adam):
    return optax.partition({"a": adam, "b": optax.set_to_zero()}, LABELS)


FREEZING = {
    "partition": lambda adam, guard: guard(freezing_b(adam)),
    "accumulated": lambda adam, guard: guard(optax.MultiSteps(freezing_b(adam), 2)),
    "before": lambda adam, guard: guard(optax.chain(optax.freeze(ONLY_B), adam)),
    "after": lambda adam, guard: guard(optax.chain(adam, optax.freeze(ONLY_B))),
    "after the guard": lambda adam, guard: optax.chain(guard(adam), optax.freeze(ONLY_B)),
}


@pytest.mark.parametrize("name", FREEZING)
@pytest.mark.sweep
def test_the_overflow_of_a_frozen_leaf_skips_no_step(name):
    tx = FREEZING[name](optim.adam(1e-3), functools.partial(optim.guard, loss_scale="dynamic"))
    got, state = train(tx, "float16", 30, is_scaled=True, spoil=overflow_in_b)
    want, _ = train(FREEZING[name](optax.adam(1e-3), lambda tx: tx), "float32", 30)
    assert_is_rounded(got, want)
    assert (optim.metrics(state)["skipped_steps"], optim.metrics(state)["grad_norm"]) == (0, 0.5)


def test_a_frozen_gradient_that_clipping_reads_still_counts():
    tx = optim.guard(optax.chain(optax.clip_by_global_norm(1), freezing_b(optax.sgd(1))))
    assert_same_bits(train(tx, "float32", 3, spoil=overflow_in_b)[0], START)


def test_a_transformation_that_cannot_be_traced_still_runs_outside_jit():
    halving = optax.stateless(lambda g, _: g / 2 if float(g.sum()) > 0 else g)
    tx, weight = optax.chain(optim.guard(halving), halving), jnp.ones(2)
    np.testing.assert_array_equal(tx.update(weight, tx.init(weight), weight)[0], 0.25)


@pytest.mark.sweep
def test_an_update_with_its_own_jit_keeps_nothing_of_its_caller():
    adam = optim.adam(1e-3)
    tx = optax.MultiSteps(optax.GradientTransformationExtraArgs(adam.init, jax.jit(adam.update)), 2)
    weight = jnp.ones(())
    for steps in (2, 4):
        assert run(tx, weight, jnp.ones(steps))[0] == pytest.approx(1 - steps / 2 * 1e-3)


@pytest.mark.parametrize(
    ("dtype", "ours", "theirs"),
    [
        ("bfloat16", optim.adamw(1e-3), optax.adamw(1e-3)),
        ("float16", optim.adamw(1e-3, loss_scale="dynamic"), optax.adamw(1e-3)),
        ("bfloat16", optim.keep_precision(optax.sgd(1e-3)), optax.sgd(1e-3)),
    ],
)
@pytest.mark.sweep
def test_apply_if_finite_in_16_bits(dtype, ours, theirs):
    ours, theirs = (optax.apply_if_finite(tx, 3) for tx in (ours, theirs))
    got, state = train(ours, dtype, is_scaled=dtype == "float16", spoil=nan_on_step_five)
    assert_is_rounded(got, train(theirs, "float32", spoil=nan_on_step_five)[0])
    assert state.total_notfinite == 1


@pytest.mark.slow
def test_other_conditional_wrappers_in_16_bits():
    def every_other(tx):
        return optax.conditionally_mask(tx, lambda count: count % 2 == 0)

    want, _ = train(every_other(optax.adam(1e-3)), "float32")
    assert_is_rounded(train(every_other(optim.adam(1e-3)), "bfloat16")[0], want)
    tx = optax.conditionally_transform(optim.scale_by_adam(), lambda count: count > 0)
    assert_same_bits(train(tx, "bfloat16", 2)[0]["b"], jnp.bfloat16([2.25, 4.25]))
