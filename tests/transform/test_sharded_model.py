"""A tensor-parallel model: `up` is sharded along its outputs, and `down` along its inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs, reference
from harness.reference import assert_close
from tests.formats.test_sharding import assert_placed, assert_same_leaves, make_mesh, slow
from tests.transform.checks import as_floats, assert_trees_close

SPECS = {"up": P(None, "model"), "bias": P("model"), "down": P("model", None)}
ROWS = P("data", None)
NESTED = jq.Format("nf4", double_quant=24)  # Each shard of either weight cuts a block.


def apply(params, x, out_sharding=None):
    hidden = jax.nn.relu(x @ params["up"] + params["bias"][None])
    return jnp.matmul(hidden, params["down"], out_sharding=out_sharding)


def per_shard(fn, mesh, specs):
    def summed(params, x):
        return jax.lax.psum(fn(params, x), "model")

    return jax.shard_map(summed, mesh=mesh, in_specs=(specs, ROWS), out_specs=ROWS)


def expected(qparams, x):
    up, down = reference.decode(qparams["up"]), reference.decode(qparams["down"])
    return np.maximum(reference.f64(x) @ up + reference.f64(qparams["bias"]), 0) @ down


def place(mesh, normal):
    params = {"up": normal(128, 512), "bias": normal(512), "down": normal(512, 40)}
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), (SPECS, ROWS))
    return jax.device_put((params, normal(4, 128)), shardings)


def check(model, qparams, x):
    assert qparams["up"].codes.addressable_shards[0].data.shape[0] == 128
    assert qparams["down"].scales.addressable_shards[0].data.shape == (40, 2)
    assert_close(jax.jit(model)(qparams, x), expected(qparams, x))
    assert not programs.moved_dtypes(model, qparams, x)


@pytest.mark.parametrize("fmt", [slow(jq.Format("int8", group_size=64)), NESTED], ids=str)
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.sweep
def test_a_tensor_parallel_model(axis_type, manual, fmt, backend, normal):
    mesh = make_mesh(axis_type)
    params, x = place(mesh, normal)
    if manual:
        model = per_shard(apply, mesh, SPECS)
    else:
        model = functools.partial(apply, out_sharding=ROWS if mesh.explicit_axes else None)
    with jax.set_mesh(mesh):
        qparams = jq.quantize_params(model, params, x, format=fmt)
        check(jq.quantized(model, backend=backend), qparams, x)


def test_shard_map_around_the_quantized_model(backend, normal):
    mesh = make_mesh()
    params, x = place(mesh, normal)
    qparams = jq.quantize_params(apply, params, x, format="int4")
    model = per_shard(jq.quantized(apply, backend=backend), mesh, jq.shardings(qparams, SPECS))
    check(model, qparams, x)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, slow(AxisType.Explicit)], ids=str)
def test_quantize_params_keeps_each_sharding(axis_type, normal):
    mesh = make_mesh(axis_type)
    params, x = place(mesh, normal)
    want = jq.quantize_params(apply, *jax.device_get((params, x)), format="int4")
    shardings = jq.shardings(want, jax.tree.map(lambda a: a.sharding, params))
    model = functools.partial(apply, out_sharding=ROWS if mesh.explicit_axes else None)
    quantize = functools.partial(jq.quantize_params, model, format="int4")
    with jax.set_mesh(mesh):
        for qparams in quantize(params, x), jax.jit(quantize)(params, x):
            assert_same_leaves(qparams, want)
            assert_placed(qparams, shardings)


def test_quantize_params_names_the_leaf_that_it_replicates(normal):
    params = {"w": jax.device_put(normal(576, 8), NamedSharding(make_mesh(), P("model")))}
    with pytest.warns(UserWarning, match="codes of 'w' are replicated") as caught:
        jq.quantize_params(lambda params, x: x @ params["w"], params, normal(576), format="int4")
    assert [warning.filename for warning in caught] == [__file__]


def fsdp_step(rows, fmt, normal):
    """The gradients of LoRA factors, when one axis shards both the weights and the batch."""

    def apply(params, x):
        for up, down in params:
            x += jnp.tanh(x @ up) @ down
        return x

    def gradient(adapters, params, x):
        model = jq.quantized(apply)
        return jax.grad(lambda a: jnp.square(model(jq.lora.attach(params, a), x)).mean())(adapters)

    params = [(normal(256, 512) / 16, normal(512, 256) / 23) for _ in range(2)]
    x, by_rows = normal(rows, 256), NamedSharding(make_mesh(), P("model"))
    qparams = jq.quantize_params(apply, params, x, format=fmt)
    adapters = jq.lora.init(jax.random.key(0), qparams, rank=1)
    want = jax.jit(gradient)(adapters, as_floats(qparams), x)
    placed = jax.device_put((qparams, x), (jq.shardings(qparams, by_rows), by_rows))
    assert_trees_close(jax.jit(gradient)(adapters, *placed), want, 1e-4)
    return programs.moved_bytes(gradient, adapters, *placed), qparams


@pytest.mark.parametrize("fmt", ["nf4", jq.Format("int3", group_size=8)])  # Only jnp takes that.
def test_fsdp_gathers_the_packed_weights_for_a_large_batch(fmt, normal):
    moved, qparams = fsdp_step(4096, fmt, normal)
    assert moved < 2.1 * sum(leaf.nbytes for leaf in jax.tree.leaves(qparams))


def test_fsdp_moves_the_activations_of_a_small_batch(normal):
    moved, qparams = fsdp_step(4, "nf4", normal)
    assert moved < 0.5 * sum(leaf.nbytes for leaf in jax.tree.leaves(qparams))
