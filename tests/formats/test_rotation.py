"""`Format(rotate=True)`, from the stored values to whole models."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close, f64, relative_error
from jaxquant.formats.rotation import with_input_scales
from tests import test_lora
from tests.io.trees import DATA
from tests.transform import test_sharded_model as sharded
from tests.transform.checks import as_floats, assert_runs, assert_scale_gradients
from tests.transform.test_convolutions import CONVOLUTIONS
from tests.transform.test_experts import EXPERTS
from tests.transform.test_joined import JOINED
from tests.transform.test_products import LOOKUPS, PRODUCTS

INT4, INT8 = jq.Format("int4", rotate=True), jq.Format("int8", rotate=True)
USES = PRODUCTS | EXPERTS | CONVOLUTIONS | JOINED


def rotated(fmt):
    return dataclasses.replace(fmt, rotate=True)


def with_uneven_inputs(q):
    """As after calibration, each input of each matrix has a scale of its own."""
    q = with_input_scales(q)
    factors = np.exp(np.random.default_rng(0).standard_normal(q.input_scales.shape) / 2)
    return dataclasses.replace(q, input_scales=q.input_scales * factors.astype(jnp.bfloat16))


@pytest.mark.parametrize("depth", [1, 3, 64, 127, 200])
@pytest.mark.parametrize("method", ["absmax", "search"])
@pytest.mark.sweep
def test_dequantize_returns_the_weights_own_coordinates(depth, method, normal):
    w = normal(2, depth, 5)
    q = jq.quantize(w, INT8, method=method)
    assert relative_error(reference.decode(q), w) < 0.01
    assert_close(jq.dequantize(q), reference.decode(q))
    assert_close(jq.dequantize(q.T), reference.decode(q).T)


def test_it_spreads_outliers_and_does_not_gather_a_mean(normal):
    def error(w, fmt):
        return relative_error(jq.fake_quantize(w, fmt), w)

    spiky = normal(256, 64) * np.where(np.arange(256) % 64 == 7, 10, 1)[:, None].astype("f4")
    assert error(spiky, INT4) < 0.7 * error(spiky, "int4")
    assert error(1 + normal(256, 64) / 10, INT4) < 0.12


def test_extreme_and_empty_weights(normal):
    w = np.full((64, 2), 65504, np.float16)
    assert_close(jq.dequantize(jq.quantize(w, INT8)), w, 0.02)
    assert jq.dequantize(jq.quantize(normal(0, 3), INT4)).shape == (0, 3)
    w = normal(128, 2)
    w[70, 1] = np.inf
    assert np.isnan(jq.dequantize(jq.quantize(w, INT4))).sum(0).tolist() == [0, 64]


@pytest.mark.parametrize("fmt", [FORMATS[0], FORMATS[7], FORMATS[10]], ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(1, 255), (7, 192)])
@pytest.mark.sweep
def test_products(rows, depth, fmt, kernel, normal):
    q = with_uneven_inputs(jq.quantize(normal(depth, 75), rotated(fmt)))
    x, g, w = normal(rows, depth), normal(rows, 75), reference.decode(q)
    matmul = functools.partial(jq.matmul, backend=kernel)
    tolerance = reference.tolerance(kernel, x.dtype)
    assert_close(matmul(x, q), x @ w, tolerance)
    assert_close(matmul(g, q.T), g @ w.T, tolerance)
    # The rotation is rounded otherwise than the reference's, which can move a code by one.
    assert_close(matmul(x, q, compute="int8"), reference.int8_product(x, q, kernel), 2e-3)


def test_bfloat16_activations_keep_their_range(kernel, normal):
    q, x = jq.quantize(normal(192, 75), INT4), (1e30 * normal(2, 192)).astype(jnp.bfloat16)
    y = jq.matmul(x, q, backend=kernel)
    assert y.dtype == jnp.bfloat16
    assert_close(y, f64(x) @ reference.decode(q), 1e-2)


def test_a_layer_in_float16_may_pass_its_range_when_rotated(backend, normal):
    q, bias = jq.quantize(normal(64, 8) / 1e5, INT8), normal(8)
    x = (6e4 * reference.input_scales_of(q, 64)[None]).astype(np.float16)
    y = jq.dense(x, q, bias, activation=jnp.tanh, backend=backend)
    assert y.dtype == jnp.float16
    assert_close(y, np.tanh(f64(x) @ reference.decode(q) + bias), 2e-3)


@pytest.mark.usefixtures("native")
def test_the_native_kernel_rotates_the_activations_itself(normal):
    x, q = normal(1, 256), jq.quantize(normal(256, 128), INT4)
    assert "rotated" in jq.explain(x, q)
    assert "dot_general" not in jax.jit(jq.matmul).lower(x, q).as_text()


@pytest.mark.parametrize("name", USES)
@pytest.mark.sweep
def test_every_use_reaches_the_kernels(name, backend, normal):
    fn, w_shape, x_shape, _, kernels = USES[name]
    w, x = normal(*w_shape) / 7, normal(*x_shape)
    q = with_uneven_inputs(jq.quantize_params(fn, w, x, format=rotated(FORMATS[3])))
    assert_runs(fn, q, x, kernels=kernels, backend=backend, tolerance=5e-5)


def test_groups_that_overlap(backend, normal):
    x, q = normal(9, 70), with_uneven_inputs(jq.quantize(normal(3, 70, 8), INT4))
    sizes = np.int32([6, -4, 5])
    y = jq.quantized(lax.ragged_dot, backend=backend)(x, q, sizes)
    assert_close(y, lax.ragged_dot(x, as_floats(q), sizes))


def test_matrices_of_a_stack_that_become_channels_are_dequantized(normal):
    q = with_uneven_inputs(jq.quantize(normal(3, 40, 6) / 6, INT4))
    fn = functools.partial(jnp.einsum, "ekn,rk->ren")
    assert_runs(fn, q, normal(2, 40), kernels=0, dequantizes=1)


def test_a_lookup_decodes_only_its_rows(normal):
    q = with_uneven_inputs(jq.quantize(normal(4000, 128), rotated(FORMATS[7]), axis=1))
    run, ids = jq.quantized(LOOKUPS["fill"]), jnp.array([[0, 3999, 4000]])
    assert_close(jax.jit(run)(q, ids), LOOKUPS["fill"](as_floats(q), ids))
    assert programs.temporary_bytes(run, q, ids) < 4 * 4000 * 2


@pytest.mark.parametrize("name", ["plain", "routed", "ragged", "strided", "inner gradient"])
@pytest.mark.sweep
def test_gradients_to_scales_and_adapters(name, normal):
    fn, w_shape, x_shape, _, kernels = USES[name]
    w, x = normal(*w_shape) / 7, normal(*x_shape)
    q = with_uneven_inputs(jq.quantize_params(fn, w, x, format=INT4))
    assert_scale_gradients(fn, q, x)
    test_lora.check(fn, q, x, normal, kernels)


def test_vmap_over_a_stack(backend, normal):
    x, q = normal(3, 2, 70), with_uneven_inputs(jq.quantize(normal(3, 70, 8), INT4))
    assert_close(jax.vmap(functools.partial(jq.matmul, backend=backend))(x, q), x @ as_floats(q))


@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.sweep
def test_a_tensor_parallel_model(axis_type, manual, normal):
    mesh = sharded.make_mesh(axis_type)
    params, x = sharded.place(mesh, normal)
    rows = sharded.ROWS if mesh.explicit_axes else None
    model = functools.partial(sharded.apply, out_sharding=rows)
    model = sharded.per_shard(sharded.apply, mesh, sharded.SPECS) if manual else model
    with jax.set_mesh(mesh):
        sharded.check(jq.quantized(model), jq.quantize_params(model, params, x, format=INT4), x)


def test_shards_that_cut_a_block(normal):
    mesh, x = sharded.make_mesh(), normal(2, 384)
    q = jq.quantize(normal(384, 8), jq.Format("int4", group_size=32, rotate=True))
    placed = jax.device_put(q, jq.shardings(q, NamedSharding(mesh, P("model"))))
    assert_close(jax.jit(jq.matmul)(x, placed), x @ reference.decode(q))
    specs = P(None, "model"), jq.shardings(placed, P("model"))
    with pytest.raises(ValueError, match="64 if they are rotated"):
        jax.shard_map(jq.matmul, mesh=mesh, in_specs=specs, out_specs=specs[0])(x, placed)


@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.sweep
def test_with_calibration_strong_inputs_get_finer_steps(method, normal):
    sizes = np.exp(1.5 * normal(1, 128))
    w, data, x = normal(128, 24), normal(1000, 128) * sizes, normal(1000, 128) * sizes

    def error(fmt):
        q = jq.quantize_params(
            lambda w, x: x @ w, w, x, format=fmt, method=method, calibration=[(data,)]
        )
        return relative_error(x @ reference.decode(q), f64(x) @ w)

    assert error(INT4) < 0.8 * error("int4")


def test_only_a_file_with_a_rotated_weight_is_version_2(tmp_path, normal):
    path, w = tmp_path / "model.safetensors", normal(2, 70, 8)
    for version, q in enumerate((jq.quantize(w, "int4"), jq.quantize(w, INT4)), 1):
        jq.save(path, {"layers": [q]})
        with safe_open(path, "numpy") as file:
            assert json.loads(file.metadata()["jaxquant"])["version"] == version
        (loaded,) = jq.load(path, like={"layers": [q]})["layers"]
        jax.tree.map(np.testing.assert_array_equal, loaded, q)


def test_a_file_of_version_2_keeps_its_values():
    """If this fails, change the code: users have such files."""
    saved = jq.load(DATA / "version2" / "rotated.safetensors")
    assert_close(jq.dequantize(saved["w"]), saved["expected"])


def test_orbax_keeps_the_rotation(tmp_path, normal):
    tree = {"w": with_uneven_inputs(jq.quantize(normal(70, 8), INT4))}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, tree))
    jax.tree.map(np.testing.assert_array_equal, restored, tree)


def test_bad_uses_are_named(normal):
    with pytest.raises(TypeError, match="rotate='yes'"):
        jq.Format("int4", rotate="yes")
    q = jq.quantize(normal(64, 2), INT8)
    with pytest.raises(TypeError, match="not rotated or permuted, but qa is"):
        jq.add(q, q)


def test_without_calibration_the_signs_are_not_stored_yet_a_cut_block_shows(normal):
    q = jq.quantize(normal(128, 4), jq.Format("int8", group_size=32, rotate=True))
    assert q.bits_per_weight == 9
    quarter = jax.tree.map(lambda leaf: leaf[:, : leaf.shape[1] // 4], q)
    with pytest.raises(ValueError, match="cuts a block of the rotation"):
        jq.dequantize(quarter)
