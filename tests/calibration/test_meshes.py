"""Calibration on several devices, and in several processes."""

import functools
import json
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import processes, reference
from jaxquant.calibration import sequential, steps
from tests.calibration.test_compress import error_of
from tests.formats.test_sharding import make_mesh
from tests.transform.test_sharded_model import ROWS, SPECS, apply, per_shard

AXIS_TYPES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def draw(normal):
    """Parameters, and inputs that mostly vary together, so that calibration pays."""
    params = {"up": normal(128, 512) / 11, "bias": normal(512), "down": normal(512, 40) / 22}
    return params, normal(1024, 10) @ normal(10, 128) / 3 + normal(1024, 128) / 10


def placed(mesh, tree, specs):
    return jax.device_put(tree, jax.tree.map(functools.partial(NamedSharding, mesh), specs))


def gptq(fn, params, x):
    return jq.quantize_params(fn, params, x, format="int4", method="gptq", calibration=[(x,)])


def assert_calibrated(fn, params, qparams, x):
    plain = jq.quantize_params(fn, params, x, format="int4", method="search", embeddings=True)
    assert error_of(fn, params, jax.device_get(qparams), x) < 0.7 * error_of(fn, params, plain, x)


@AXIS_TYPES
def test_a_sharded_model_is_rounded_as_on_one_device(axis_type, normal, monkeypatch):
    mesh, (params, x) = make_mesh(axis_type), draw(normal)
    want, shapes, multiply = gptq(apply, params, x), [], steps._multiply

    def noting_shards(x, rows, *args, **options):
        shapes.append(rows.addressable_data(0).shape)
        return multiply(x, rows, *args, **options)

    monkeypatch.setattr(steps, "_multiply", noting_shards)
    model = functools.partial(apply, out_sharding=ROWS if mesh.explicit_axes else None)
    with jax.set_mesh(mesh):
        got = gptq(model, *placed(mesh, (params, x), (SPECS, ROWS)))
    assert shapes[:2] == [(128, 128), (40, 128)]
    assert got["up"].codes.sharding == NamedSharding(mesh, P("model", None))
    assert np.mean(reference.levels_of(got["up"]) == reference.levels_of(want["up"])) > 0.95
    assert error_of(apply, params, jax.device_get(got), x) < 1.1 * error_of(apply, params, want, x)


@AXIS_TYPES
@pytest.mark.sweep
def test_compress_takes_a_scanned_model_with_a_table(axis_type, normal, tmp_path):
    def model(params, ids, sharding=None):
        def layer(x, w):
            return x + jnp.tanh(jnp.matmul(x, w, out_sharding=sharding)), None

        x = params["table"].at[ids].get(out_sharding=sharding)
        return jnp.matmul(
            lax.scan(layer, x, params["layers"])[0], params["table"].T, out_sharding=sharding
        )

    mesh, ids = make_mesh(axis_type), np.arange(512) % 256
    params = {"table": jnp.asarray(normal(256, 128)), "layers": normal(2, 128, 128) / 11}
    specs = {"table": P("model", None), "layers": P(None, None, "model")}
    sharded, rows = placed(mesh, (params, ids), (specs, P("data")))
    fn = functools.partial(model, sharding=ROWS if mesh.explicit_axes else None)
    with jax.set_mesh(mesh):
        qparams = jq.compress(fn, sharded, [(rows,)], bits=9, workdir=tmp_path)
        y = jax.jit(jq.quantized(fn))(qparams, rows)
    assert qparams["layers"].codes.sharding == NamedSharding(mesh, P(None, "model", None))
    assert reference.relative_error(y, model(params, ids)) < 0.02


@AXIS_TYPES
@pytest.mark.sweep
def test_under_shard_map_a_cut_depth_is_calibrated_too(axis_type, normal):
    mesh, (params, x) = make_mesh(axis_type), draw(normal)
    with jax.set_mesh(mesh):
        qparams = gptq(per_shard(apply, mesh, SPECS), *placed(mesh, (params, x), (SPECS, ROWS)))
    assert qparams["up"].codes.addressable_shards[0].data.shape[0] == 128
    assert_calibrated(apply, params, qparams, x)


@pytest.mark.parametrize("method", ["absmax", "search"])
def test_a_warning_of_replicated_codes_points_to_the_users_call(method, normal):
    w, x = placed(make_mesh(), normal(40, 8), P("model", None)), normal(16, 40)
    batches = [(x,)] if method == "search" else None
    with pytest.warns(UserWarning, match="replicated") as caught:
        jq.quantize_params(
            lambda w, x: x @ w, w, x, format="int8", method=method, calibration=batches
        )
    assert [warning.filename for warning in caught] == [__file__]


def gathered(w, x):
    def layer(x, own):
        return jnp.tanh(x @ lax.all_gather(own, "model", axis=0, tiled=True)), None

    return lax.scan(layer, x, w)[0]


def each_its_own(w, x):
    return x @ w[0]


def in_turn(w, x):
    return lax.switch(lax.axis_index("model") % 2, [lambda: x @ w[0], lambda: 2 * x @ w[1]])


def nested(w, x):
    inner = jax.shard_map(
        jnp.matmul,
        in_specs=(P(), P(None, "model")),
        out_specs=P(None, "model"),
        axis_names={"model"},
    )
    return inner(x, w[0]) + inner(x, w[1])


EVERY_DEVICE = P(("data", "model"))
BODIES = {
    "FSDP": (gathered, (P(None, "model"), EVERY_DEVICE), {}),
    "unchecked": (gathered, (P(None, "model"), EVERY_DEVICE), {"check_vma": False}),
    "experts": (each_its_own, (P("data"), EVERY_DEVICE), {}),
    "a branch for each shard": (in_turn, (P(), EVERY_DEVICE), {}),
    "nested": (nested, (P(), P("data")), {"axis_names": {"data"}}),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sweep
def test_other_uses_under_shard_map(name, normal):
    (body, specs, options), mesh = BODIES[name], make_mesh()
    fn = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=specs[1], **options))
    w, x = normal(2, 128, 128) / 11, draw(normal)[1]
    assert_calibrated(fn, w, gptq(fn, w, x), x)


def test_weights_on_another_device_are_brought_to_the_default_one(normal, monkeypatch):
    (params, x), (default, other), seen = draw(normal), jax.devices()[1:3], set()
    multiply = steps._multiply
    monkeypatch.setattr(
        steps, "_multiply", lambda *a, **k: seen.update(a[1].devices()) or multiply(*a, **k)
    )
    with jax.default_device(default):
        qparams = gptq(apply, params | {"up": jax.device_put(params["up"], other)}, x)
    assert seen == {default}
    assert (qparams["up"].codes.devices(), qparams["down"].codes.devices()) == ({other}, {default})


def one_process(index, address, folder):
    """Process 1 then loses its last checkpoint, as if it had been killed a moment earlier."""
    processes.join(index, address)
    mesh = jax.make_mesh((1, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    rng = np.random.default_rng(0)
    params, x = draw(lambda *shape: rng.standard_normal(shape, np.float32))
    sharded, rows = placed(mesh, (params, x), (SPECS, ROWS))

    def run():
        with jax.set_mesh(mesh):
            fn = functools.partial(apply, out_sharding=ROWS)
            return jq.compress(fn, sharded, [(rows,)], formats=["int4"], workdir=folder)

    def checksums(qparams):
        return [zlib.crc32(np.asarray(a.addressable_data(0))) for a in jax.tree.leaves(qparams)]

    first, rounded, round_matrix = run(), [], sequential.round_matrix
    sequential.round_matrix = lambda *args: rounded.append(1) or round_matrix(*args)
    reused = checksums(run()), len(rounded)
    if index:
        (checkpoint,) = Path(folder).glob("*-1/rounded-*/checkpoint-*")
        checkpoint.unlink()
    again = checksums(run()), len(rounded)
    assert (reused, again) == ((checksums(first), 0), (checksums(first), 2))
    assert first["up"].codes.addressable_data(0).shape[0] == 256
    whole = jax.tree.map(lambda a: np.asarray(jax.device_put(a, NamedSharding(mesh, P()))), first)
    assert_calibrated(apply, params, whole, x)
    print(json.dumps(zlib.crc32(whole["down"].codes)))


def test_two_processes_agree_and_resume_together(tmp_path):
    first, second = processes.run_two(one_process, str(tmp_path))
    assert first == second
