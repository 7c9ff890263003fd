"""The optimizers on several devices, and in several processes."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import processes, programs
from harness.reference import f64
from jaxquant.optim import adamw, metrics
from tests.optim.training import adamw_in_float64, assert_same_bits, step

LEAN = {"rounding": "stochastic", "moments": "int8"}


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


@pytest.mark.parametrize("options", [{"accumulate_steps": 2}, {"offload": True}, LEAN], ids=str)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sweep
def test_state_takes_the_sharding_of_its_parameter(axis_type, options, normal):
    mesh, tx = make_mesh(axis_type), adamw(0.1, clip_norm=1e3, **options)
    sharding = NamedSharding(mesh, P("data", "model"))
    start, g = normal(16, 512).astype(jnp.bfloat16), normal(16, 512)
    bad = np.where(np.arange(512) == 500, np.inf, g).astype("f4")  # In one device's shard.
    train = jax.jit(functools.partial(step, tx))
    with jax.set_mesh(mesh):
        params, g, bad = jax.device_put((start, g, bad), sharding)
        state = tx.init(params)
        assert not programs.moved_dtypes(train, params, state, g)
        states = [state]
        for grads in [bad] + [g] * options.get("accumulate_steps", 1):
            params, state = train(params, state, grads)
            states.append(state)
        assert metrics(state)["skipped_steps"] == 1
    for leaf in (leaf for leaf in jax.tree.leaves((params, states)) if leaf.ndim):
        assert leaf.sharding.spec == sharding.spec
    np.testing.assert_allclose(f64(params), adamw_in_float64(start, [g], 0.1), 2**-7, 1e-6)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("options", [{"accumulate_steps": 2}, LEAN], ids=str)
@pytest.mark.sweep
def test_shard_map_shares_the_decision_and_the_rounding(options, check_vma, normal):
    tx = adamw(0.1, axis_name=("data", "model"), loss_scale="dynamic", **options)
    params = [normal(128, 128).astype(jnp.bfloat16) for _ in range(2)]
    specs = [P("model"), P()]

    @jax.jit
    @jax.shard_map(
        mesh=make_mesh(),
        in_specs=(specs, specs),
        out_specs=P(("data", "model")),
        check_vma=check_vma,
    )
    def two_steps(params, grads):
        params, state = step(tx, *step(tx, params, tx.init(params), grads), grads)
        return jax.tree.map(lambda a: a[None], (params[1], metrics(state)))

    grads = [normal(128, 128), normal(128, 128)]
    replicas, seen = two_steps(params, grads)
    assert (replicas == replicas[:1]).all() and (replicas[0] != params[1]).any()
    np.testing.assert_allclose(seen["grad_norm"], np.linalg.norm(grads) / 2**15, rtol=1e-5)
    grads[0][127, 0] = np.nan
    replicas, seen = two_steps(params, grads)
    assert_same_bits(replicas, np.stack([params[1]] * 8))
    np.testing.assert_array_equal(seen["loss_scale"], 2**13)


@pytest.mark.parametrize("check_vma", [True, False])
def test_clipping_under_shard_map_uses_the_whole_norm(check_vma, normal):
    tx, params, g = adamw(0.1, eps=1, clip_norm=1, axis_name="model"), normal(16), normal(16)

    @jax.shard_map(mesh=make_mesh(), in_specs=P("model"), out_specs=P("model"), check_vma=check_vma)
    def one_step(params, g):
        return step(tx, params, tx.init(params), g)[0]

    want = adamw_in_float64(params, [g / np.linalg.norm(g)], 0.1, eps=1)
    np.testing.assert_allclose(jax.jit(one_step)(params, g), want, atol=1e-6)


def one_process(index, address):
    """Takes a step on which only process 1 overflows, and then a good one."""
    processes.join(index, address)
    sharding = NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))

    def local(value):
        return jax.make_array_from_process_local_data(sharding, np.float16([value]))

    tx, params, seen = jq.optim.adam(0.25, loss_scale="dynamic"), local(1), []
    state, train = jax.jit(tx.init)(params), jax.jit(functools.partial(step, tx))
    for gradient in (np.inf if index == 1 else 1000, 1000):
        params, state = train(params, state, local(gradient))
        own = params, jax.jit(metrics)(state)["loss_scale"]
        seen.append([np.asarray(a.addressable_data(0)).item() for a in own])
    print(json.dumps(seen))


def test_two_processes_both_skip_when_one_overflows():
    assert processes.run_two(one_process) == [[[1, 2**14], [0.75, 2**14]]] * 2
