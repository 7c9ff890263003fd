"""`from_codes`, and the permuted weights that its `groups` make."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import reference
from harness.reference import assert_close
from jaxquant.formats.qarray import PermutedQArray, depth_of, stack_ndim
from tests import test_lora
from tests.formats.test_rotation import USES
from tests.io.trees import assert_identical
from tests.transform import test_sharded_model as sharded
from tests.transform.checks import as_floats, assert_runs, assert_scale_gradients
from tests.transform.test_products import LOOKUPS

INT4 = jq.Format("int4", group_size=32, offset="int")


def act_order(depth, channels):
    """A `[depth, channels]` weight whose groups are scattered, and its values."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(depth) // 32
    codes = rng.integers(0, 16, (depth, channels))
    zeros = rng.integers(0, 16, (math.ceil(depth / 32), channels))
    scales = rng.uniform(0.01, 0.1, zeros.shape).astype(np.float32)
    q = jq.from_codes(codes, scales, INT4, offsets=zeros, groups=groups)
    return q, (codes - zeros[groups]) * scales[groups]


def permuted(q):
    """Gives each matrix an order of its own."""
    if not isinstance(q, jq.QArray):
        return q
    shape = (*q.codes.shape[: stack_ndim(q)], *[1] * q.layout.channel_ndim, depth_of(q))
    order = np.random.default_rng(0).random(shape).argsort().astype(np.int32)
    fields = {field.name: getattr(q, field.name) for field in dataclasses.fields(q)}
    return PermutedQArray(**fields, order=jnp.asarray(order))


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("offset", [None, "int", "float"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.sweep
def test_integer_levels(bits, offset, axis, normal):
    rng, groups = np.random.default_rng(0), [20, 7, 45]
    codes, group_of = rng.integers(0, 2**bits, groups), np.arange(groups[axis]) // 16
    groups[axis] = group_of[-1] + 1
    scales = normal(*groups)
    offsets = {None: None, "int": rng.integers(0, 2**bits, groups), "float": normal(*groups)}[
        offset
    ]
    fmt = jq.Format(f"int{bits}", group_size=16, offset=offset)
    q = jq.from_codes(codes, scales, fmt, axis=axis, offsets=offsets)
    spread = functools.partial(np.take, indices=group_of, axis=axis)
    zero = {None: 2 ** (bits - 1), "float": 0}[offset] if offset != "int" else spread(offsets)
    want = (codes - zero) * spread(scales) + (spread(offsets) if offset == "float" else 0)
    assert_close(jq.dequantize(q), want)


def test_tables_floats_and_shared_scales(normal):
    q = jq.from_codes([[0, 7, 15]], 2.0, jq.Format("nf4", group_size="tensor"), dtype="bfloat16")
    assert (jq.dequantize(q).tolist(), q.dtype) == ([[-2, 0, 2]], jnp.bfloat16)
    values = normal(2, 32).astype(jnp.float8_e4m3fn)
    q = jq.from_codes(values, np.uint8([[128], [126]]), "mxfp8", axis=1)
    np.testing.assert_array_equal(jq.dequantize(q), np.float32(values) * [[2], [0.5]])


def test_the_arguments_may_be_changed_afterwards():
    codes, scales = np.full((64, 64), 9, np.uint8), np.ones((64, 1), np.float32)
    q = jq.from_codes(codes, scales, "int4", axis=1)
    codes[:], scales[:] = 0, 0
    assert (jq.dequantize(q) == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"codes": np.full((64, 2), -8)},
            "from 0 to 15, but run from -8 to -8. To signed ones, add 8",
        ),
        ({"codes": np.full((64, 2), 16)}, "codes must be from 0 to 15"),
        ({"codes": np.ones((64, 2))}, "must be integers, not float64"),
        ({"scales": np.ones((3, 2))}, r"scales has shape \(3, 2\).*need \(2, 2\)"),
        ({"scales": np.ones(2)}, r"scales has shape \(2,\)"),
        ({"offsets": None}, "needs offsets="),
        ({"offsets": 16}, "offsets must be from 0 to 15"),
        ({"centre": [0.0]}, "has no centre"),
        ({"groups": np.zeros(64, int)}, "32 positions in each group"),
        ({"axis": (0, 1)}, "must be one axis"),
        ({"format": jq.Format("int4", rotate=True)}, "rotated codes"),
        (
            {"format": dataclasses.replace(INT4, scale_dtype="float16"), "scales": 1e6},
            "do not fit in float16",
        ),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = {"codes": np.zeros((64, 2), int), "scales": 1.0, "format": INT4, "offsets": 3}
    with pytest.raises((TypeError, ValueError), match=message):
        jq.from_codes(**given | changes)


@pytest.mark.parametrize(("rows", "depth"), [(1, 256), (5, 70)])
def test_scattered_groups_run_on_the_kernels(rows, depth, kernel, normal):
    (q, want), x = act_order(depth, 128), normal(rows, depth)
    assert_close(jq.dequantize(q), want)
    assert_close(jq.matmul(x, q, backend=kernel), x @ want, reference.tolerance(kernel, x.dtype))
    assert "permuted" in jq.explain(x, q, backend=kernel)


def test_groups_that_are_runs_need_no_order():
    q = jq.from_codes(np.zeros((64, 2), int), 1.0, INT4, offsets=0, groups=np.arange(64) // 32)
    assert type(q) is jq.QArray


@pytest.mark.parametrize("name", USES)
@pytest.mark.sweep
def test_every_use_of_a_permuted_weight(name, backend, normal):
    fn, w_shape, x_shape, _, kernels = USES[name]
    w, x = normal(*w_shape) / 7, normal(*x_shape)
    q = permuted(jq.quantize_params(fn, w, x, format=INT4))
    assert_runs(fn, q, x, kernels=kernels, backend=backend, tolerance=5e-5)


def test_lookups_gradients_and_adapters(normal):
    q, ids = permuted(jq.quantize(normal(40, 70), "int4", axis=1)), jnp.array([[0, 39, 40]])
    assert_close(jq.quantized(LOOKUPS["fill"])(q, ids), LOOKUPS["fill"](as_floats(q), ids))
    assert_scale_gradients(lambda w, x: x @ w.T, q, normal(3, 70) / 8)
    test_lora.check(lambda w, x: x @ w.T, q, normal(3, 70) / 8, normal, 1)


@pytest.mark.parametrize("spec", [P("model"), P(None, "model")], ids=str)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_permuted_weight_may_be_sharded(spec, axis_type, normal):
    mesh, (q, want), x = sharded.make_mesh(axis_type), act_order(256, 8), normal(2, 256)
    with jax.set_mesh(mesh):
        placed = jax.device_put(q, jq.shardings(q, NamedSharding(mesh, spec)))
        assert_close(jq.dequantize(placed), want)
        sharding = P() if mesh.explicit_axes else None
        run = jq.quantized(lambda w, x: jnp.matmul(x, w, out_sharding=sharding))
        assert_close(jax.jit(run)(placed, x), x @ want)


def test_shard_map_cannot_cut_the_order(normal):
    mesh, (q, want), x = sharded.make_mesh(), act_order(256, 8), normal(2, 256)

    def per_shard(w_specs):
        specs = {"in_specs": (P(None, "model"), w_specs), "out_specs": P()}
        return jax.shard_map(lambda x, w: jax.lax.psum(x @ w, "model"), mesh=mesh, **specs)

    assert_close(jax.jit(jq.quantized(per_shard(P("model"))))(x, q), x @ want)
    with pytest.raises(ValueError, match="depth of a permuted weight"):
        per_shard(jq.shardings(q, P("model")))(x, q)


def test_a_permuted_weight_is_saved_in_version_2(tmp_path):
    q, _ = act_order(70, 8)
    jq.save(path := tmp_path / "q.safetensors", q)
    assert_identical(jq.load(path), q)
    assert b'\\"version\\":2' in path.read_bytes()


def test_elementwise_operations_refuse_it(normal):
    q = permuted(jq.quantize(normal(64, 2), "int8"))
    with pytest.raises(TypeError, match="not rotated or permuted"):
        jq.add(q, q)
