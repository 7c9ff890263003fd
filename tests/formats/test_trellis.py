"""The trellis elements as ordinary formats. test_products.py has their kernels."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open

import jaxquant as jq
from harness import programs, reference
from harness.reference import TRELLIS_FORMATS, assert_close, f64, relative_error
from jaxquant.llm.generation import cache_formats
from tests import test_lora
from tests.formats.test_rotation import USES, with_uneven_inputs
from tests.io.trees import DATA
from tests.ops.test_sharding import make_mesh
from tests.transform.checks import as_floats, assert_runs, assert_scale_gradients
from tests.transform.test_products import LOOKUPS

BY_CHANNEL = jq.Format("trellis4", group_size="channel", scale_dtype="float32")


@pytest.mark.parametrize(("bits", "most"), [(2, 0.076), (3, 0.0205), (4, 0.0056), (5, 0.0015)])
def test_the_error_on_normal_values(bits, most, normal, native):
    w = normal(1024, 256)
    q = jq.quantize(w, f"trellis{bits}")
    assert q.bits_per_weight <= bits + 0.1
    assert 4**-bits < relative_error(reference.decode(q), w) ** 2 < most


@pytest.mark.parametrize("fmt", TRELLIS_FORMATS, ids=str)
def test_any_codes_decode_as_documented(fmt):
    q = jq.quantize(np.ones((600, 5), np.float32), fmt)
    q = dataclasses.replace(
        q, codes=np.random.default_rng(0).integers(0, 2**32, q.codes.shape, "u4")
    )
    assert_close(jq.dequantize(q), reference.decode(q))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((), None), ((1,), 0), ((33, 1), 0), ((2, 3, 257), 2), ((2, 70, 3), 1), ((9, 2, 31), (2, 0))],
)
@pytest.mark.parametrize("group", [256, 48, "tensor"])
@pytest.mark.sweep
def test_any_shape(shape, axis, group, normal):
    w = normal(*shape)
    q = jq.quantize(w, jq.Format("trellis5", group_size=group), axis=axis)
    assert_close(jq.dequantize(q), reference.decode(q))
    assert relative_error(reference.decode(q), w) < 0.08


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 40, 3)])
def test_empty_weights(shape, normal):
    assert jq.dequantize(jq.quantize(normal(*shape), "trellis3")).shape == shape


@pytest.mark.parametrize("fmt", [TRELLIS_FORMATS[2], "trellis4"], ids=str)
def test_zeros_stay_zeros(fmt, normal):
    w = normal(512, 4)
    w[:256, 1] = w[:, 2] = 0
    assert not reference.decode(jq.quantize(w, fmt))[w == 0].any()


def test_a_weight_that_is_not_finite_spoils_only_its_group(normal):
    w = normal(600, 4) * np.float32([1, 1, 1e-30, 1e30])
    w[300, 0], w[599, 1] = np.nan, np.inf
    values = f64(jq.dequantize(jq.quantize(w, "trellis4")))
    assert np.isnan(values).sum(0).tolist() == [256, 88, 0, 0]
    for got, want in zip(values.T, w.T, strict=True):
        assert relative_error(got[np.isfinite(got)], want[np.isfinite(got)]) < 0.085


@pytest.mark.parametrize("fmt", [BY_CHANNEL, "trellis4"], ids=str)
def test_outliers_are_not_clipped(fmt, normal):
    """They are one weight, one block, and a pattern that the rotation gathers into one value."""
    w = normal(4096, 3)
    signs = reference.input_scales_of(jq.zeros_like(w, fmt), 64)
    w[5, 0], w[64:128, 1] = 300, 30 * w[64:128, 1]
    w[:64, 2] += 20 * signs * reference.rotation_of(64)[40]
    values = reference.decode(jq.quantize(w, fmt))
    assert values[5, 0] == pytest.approx(300, rel=0.05)
    assert relative_error(values[64:128, 1], w[64:128, 1]) < 0.2
    assert relative_error(values[:, 2], w[:, 2]) < 0.25


@pytest.mark.parametrize("name", USES)
@pytest.mark.sweep
def test_every_use_reaches_the_kernels(name, backend, normal):
    fn, w_shape, x_shape, _, kernels = USES[name]
    w, x = normal(*w_shape) / 7, normal(*x_shape)
    q = with_uneven_inputs(jq.quantize_params(fn, w, x, format="trellis3"))
    assert_runs(fn, q, x, kernels=kernels, backend=backend, tolerance=5e-5)


@pytest.mark.parametrize("name", ["plain", "routed", "ragged", "strided", "inner gradient"])
@pytest.mark.sweep
def test_gradients_to_scales_and_adapters(name, normal):
    fn, w_shape, x_shape, _, kernels = USES[name]
    w, x = normal(*w_shape) / 7, normal(*x_shape)
    q = jq.quantize_params(fn, w, x, format=BY_CHANNEL)
    assert_scale_gradients(fn, q, x)
    test_lora.check(fn, q, x, normal, kernels)


def test_a_lookup_decodes_only_its_rows(normal):
    q = jq.quantize(normal(2000, 300), "trellis2", axis=1)
    run, ids = jq.quantized(LOOKUPS["fill"]), jnp.array([[0, 1999, 2000]])
    assert_close(jax.jit(run)(q, ids), LOOKUPS["fill"](as_floats(q), ids))
    assert programs.temporary_bytes(run, q, ids) < q.nbytes / 2


def test_vmap_quantizes_and_multiplies_a_stack(normal):
    x, w = normal(3, 2, 70), normal(3, 70, 8)
    q = jax.vmap(functools.partial(jq.quantize, format="trellis4"))(w)
    assert relative_error(reference.decode(q), w) < 0.08
    assert_close(jax.vmap(jq.matmul)(x, q), x @ reference.decode(q))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("fmt", TRELLIS_FORMATS, ids=str)
@pytest.mark.sweep
def test_it_is_quantized_and_multiplied_shard_by_shard(fmt, axis_type, normal):
    x, w = normal(4, 1024), normal(1024, 6)
    q = jq.quantize(jax.device_put(w, NamedSharding(make_mesh(axis_type), P("model", "data"))), fmt)
    assert q.codes.sharding.spec == P("data", "model")
    assert relative_error(reference.decode(q), w) < 1.25 * 2.0 ** -reference.bits_of(fmt)
    options = {"out_sharding": NamedSharding(q.codes.sharding.mesh, P())}
    fn = functools.partial(jq.matmul, **(options if axis_type == AxisType.Explicit else {}))
    assert_close(jax.jit(fn)(x, q), x @ reference.decode(q))
    assert "u32" not in programs.moved_dtypes(fn, x, q)


def test_activations_may_be_sharded_where_the_codes_cannot_be(normal):
    x, q = normal(2, 1536), jq.quantize(normal(1536, 8), "trellis4")
    sharded = jax.device_put(x, NamedSharding(make_mesh(), P(None, "model")))
    assert_close(jax.jit(jq.matmul)(sharded, q), x @ reference.decode(q))


def test_no_shard_cuts_a_run(normal):
    mesh, x = make_mesh(), normal(2, 512)
    q = with_uneven_inputs(jq.quantize(normal(512, 8), BY_CHANNEL))
    with pytest.warns(UserWarning, match="a multiple of 256 weights"):
        jq.shardings(q, NamedSharding(mesh, P("model")))
    cut = dataclasses.replace(q, codes=P(None, "model"), scales=P(), input_scales=P(None, "model"))
    placed = jax.device_put(q, jax.tree.map(functools.partial(NamedSharding, mesh), cut))
    assert_close(jax.jit(jq.matmul)(x, placed), x @ reference.decode(q))
    specs = P(None, "model"), cut
    with pytest.raises(ValueError, match="cuts a run of the trellis"):
        jax.shard_map(jq.matmul, mesh=mesh, in_specs=specs, out_specs=specs[0])(x, placed)


def test_files_and_orbax_keep_it(tmp_path, normal):
    plain = jq.quantize(normal(300, 8), "trellis3")
    path, tree = tmp_path / "model.safetensors", {"a": plain, "b": with_uneven_inputs(plain)}
    jq.save(path, tree)
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["jaxquant"])["version"] == 5
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, tree))
    for found in (jq.load(path), restored):
        jax.tree.map(np.testing.assert_array_equal, found, tree)


def test_a_file_of_version_5_keeps_its_values():
    """If this fails, change the code: users have such files."""
    saved = jq.load(DATA / "version5" / "trellises.safetensors")
    assert list(saved) == list(reference.TRELLISES)
    for case in saved.values():
        assert_close(jq.dequantize(case["weight"]), case["expected"])


def test_uses_that_cannot_work_are_named(normal):
    w = normal(4, 64)
    with pytest.raises(ValueError, match="a trellis is always rotated"):
        jq.quantize(w, jq.Format("trellis4", rotate=False))
    with pytest.raises(ValueError, match="needs an integer element"):
        jq.Format("trellis4", offset="int")
    with pytest.raises(ValueError, match="scale_bits does not go with a trellis"):
        jq.Format("trellis4", scale_bits=6)
    with pytest.raises(ValueError, match="cannot be in trellis4: a trellis needs a search"):
        cache_formats("trellis4")
    write = jq.quantized(lambda cache, row: cache.at[0].set(row), state_argnums=0)
    with pytest.raises(ValueError, match="a trellis needs a search"):
        write(jq.zeros_like(w, "trellis4", axis=1), w[0])
