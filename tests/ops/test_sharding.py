import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close
from jaxquant.formats.sharding import leaf_specs

SPECS = [P(None, "model"), P("model", None), P("data", "model")]


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)


def shard(q, mesh, spec):
    specs = leaf_specs(q, spec, mesh.shape)
    return jax.device_put(q, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("fmt", [FORMATS[0], FORMATS[3], FORMATS[8], FORMATS[11]], ids=str)
@pytest.mark.sweep
def test_a_sharded_weight_is_never_gathered(fmt, spec, backend, normal):
    x, g, q = normal(4, 768), normal(4, 96), jq.quantize(normal(768, 96), fmt)
    w, sharded = reference.decode(q), shard(q, make_mesh(), spec)

    def both_ways(x, q):
        y, pull_back = jax.vjp(lambda x: jq.matmul(x, q, backend=backend), x)
        return y, *pull_back(g)

    y, dx = jax.jit(both_ways)(x, sharded)
    assert_close(y, x @ w)
    assert_close(dx, g @ w.T)
    assert not programs.moved_dtypes(both_ways, x, sharded) & {"u16", "s8", "s32"}


@pytest.mark.parametrize("fmt", [FORMATS[1], FORMATS[3], FORMATS[10]], ids=str)
def test_shards_that_cut_a_group(fmt, normal):
    x, g, q = normal(4, 640), normal(4, 24), jq.quantize(normal(640, 24), fmt)
    placement = jq.shardings(q, NamedSharding(make_mesh(), P("model", "data")))
    w, sharded = reference.decode(q), jax.device_put(q, placement)
    assert sharded.codes.sharding.spec == P("data", "model")

    def both_ways(x, g, q):
        return x @ q, g @ q.T

    y, dx = jax.jit(both_ways)(x, g, sharded)
    assert_close(y, x @ w)
    assert_close(dx, g @ w.T)
    assert not programs.moved_dtypes(both_ways, x, g, sharded) & {"u16", "s8", "s32"}


@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.sweep
def test_a_sharded_layer_applies_its_epilogue_once(quantized, axis_type, spec, normal):
    mesh = make_mesh(axis_type)
    x, w, bias = normal(4, 256), normal(256, 32).astype(np.float16) / 16, normal(32)
    w = jq.quantize(w, "int4") if quantized else w
    sums = x @ (reference.decode if quantized else reference.f64)(w) + bias
    w = jax.device_put(w, jq.shardings(w, NamedSharding(mesh, spec)))

    def layer(x, w, bias):
        return jq.dense(x, w, bias, activation=jnp.tanh, out_sharding=NamedSharding(mesh, P()))

    with jax.set_mesh(mesh):
        y, pull_back = jax.vjp(lambda x, bias: layer(x, w, bias), jnp.asarray(x), jnp.asarray(bias))
        assert_close(y, np.tanh(sums))
        assert_close(pull_back(jnp.ones_like(y))[1], (1 - np.tanh(sums) ** 2).sum(0))
        assert not programs.moved_dtypes(layer, x, w, bias) & {"u16", "f16"}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_brgemm(axis_type, normal):
    mesh, a, b = make_mesh(axis_type), normal(4, 6, 8), normal(4, 8, 12)
    placed = (
        jax.device_put(operand, NamedSharding(mesh, spec))
        for operand, spec in ((a, P("data")), (b, P("data", None, "model")))
    )
    assert_close(jq.brgemm(*placed, 1), 1 + (reference.f64(a) @ b).sum(0))


def test_the_check_sees_a_gathered_weight(normal):
    mesh = make_mesh()
    q = shard(jq.quantize(normal(256, 8), "int4"), mesh, SPECS[0])
    gather = functools.partial(jax.lax.with_sharding_constraint, shardings=NamedSharding(mesh, P()))
    assert "u16" in programs.moved_dtypes(gather, q)


def test_sharded_rows_and_stacks(backend, normal):
    mesh = make_mesh()
    x, q = normal(4, 6, 100), jq.quantize(normal(4, 100, 9), FORMATS[3])
    rows = jax.device_put(x, NamedSharding(mesh, P("model", "data")))
    y = jq.matmul(rows, shard(q, mesh, P("model", None, None)), backend=backend)
    assert_close(y, x @ reference.decode(q))
    assert y.sharding.is_equivalent_to(rows.sharding, 3)


@pytest.mark.parametrize("spec", SPECS[:2], ids=str)
@pytest.mark.sweep
def test_gradients_under_shard_map_with_a_replicated_x(spec, backend, normal):
    mesh = make_mesh()
    x, g, q = normal(3, 512), normal(3, 320), jq.quantize(normal(512, 320), "int4")

    @jax.shard_map(
        mesh=mesh,
        in_specs=(P(None, spec[0]), leaf_specs(q, spec, mesh.shape)),
        out_specs=P(None, spec[1]),
    )
    def product(x, q):
        y = jq.matmul(x, q, backend=backend)
        return jax.lax.psum(y, "model") if spec[0] else y

    loss = jax.grad(lambda x, q: (product(x, q) * g).sum(), (0, 1), allow_int=True)
    dx, dq = jax.jit(loss)(x, q)
    w = reference.decode(q)
    assert_close(dx, g @ w.T)
    per_weight = (x.T @ g) * w / reference.scale_per_weight(q)
    assert_close(dq.scales, per_weight.reshape(8, 64, 320).sum(1).T)


def test_explicit_axes_and_out_sharding(backend, normal):
    mesh = make_mesh(AxisType.Explicit)
    x, q = normal(4, 256), jq.quantize(normal(256, 16), "int4")
    w, matmul = reference.decode(q), functools.partial(jq.matmul, backend=backend)
    with jax.set_mesh(mesh):
        by_channel = shard(q, mesh, SPECS[0])
        y = matmul(jax.device_put(x, P("data")), by_channel)
        assert jax.typeof(y).sharding.spec == P("data", "model")
        assert_close(y, x @ w)
        dx = jax.jit(jax.grad(lambda x, q: matmul(x, q).sum()))(jnp.asarray(x), by_channel)
        assert_close(dx, reference.f64(x * 0) + w.sum(1))
        y = matmul(
            jax.device_put(x, P(None, "model")), shard(q, mesh, SPECS[1]), out_sharding=P("data")
        )
        assert jax.typeof(y).sharding.spec == P("data", None)
        assert_close(y, x @ w)


def test_out_sharding_on_automatic_axes(normal):
    wanted = NamedSharding(make_mesh(), P("data", "model"))
    y = jq.matmul(normal(4, 64), jq.quantize(normal(64, 16), "int4"), out_sharding=wanted)
    assert y.sharding.is_equivalent_to(wanted, 2)
