"""Formats whose scales and offsets are small integers. The reference is float64 NumPy."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs, reference
from harness.reference import BLOCK_FORMATS, assert_close, f64, relative_error
from jaxquant import Format
from jaxquant.formats.format import with_float32_scales
from tests.ops.test_gradients import assert_leaf_gradients

Q4_K = BLOCK_FORMATS[0]
every_format = pytest.mark.parametrize("fmt", BLOCK_FORMATS, ids=str)


@every_format
@pytest.mark.parametrize("shape", [(600, 5), (2, 7, 3), (0, 3), (64, 0)])
@pytest.mark.sweep
def test_any_shape_decodes_as_the_reference_does(fmt, shape, normal):
    q = jq.quantize(normal(*shape), fmt)
    assert_close(jq.dequantize(q), reference.decode(q), 1e-6)


@every_format
@pytest.mark.parametrize("method", ["absmax", "search"])
@pytest.mark.sweep
def test_it_loses_little_more_than_float_scales(fmt, method, normal):
    w = normal(1024, 40) * np.repeat(np.exp(normal(64, 40) / 3), 16, axis=0)
    got, floats = (
        relative_error(reference.decode(jq.quantize(w, own, method=method)), w)
        for own in (fmt, with_float32_scales(fmt))
    )
    assert got < 1.12 * floats


@pytest.mark.parametrize("sign", [1, -1])
def test_weights_of_one_sign_are_not_clipped(sign, normal):
    w = sign * (3 + abs(normal(256, 4)))
    assert abs(reference.decode(jq.quantize(w, Q4_K)) - w).max() < 0.55 * abs(w).max() / 15


@pytest.mark.parametrize("fmt", BLOCK_FORMATS[::3], ids=str)
def test_what_is_not_finite_spoils_its_block_and_zeros_stay_zero(fmt, normal):
    w = normal(512, 3)
    w[300, 0], w[0, 1], w[:, 2] = np.nan, np.inf, 0
    values = f64(jq.dequantize(jq.quantize(w, fmt))).reshape(2, 256, 3)
    np.testing.assert_array_equal(np.isnan(values).mean(1), [[0, 1, 0], [1, 0, 0]])
    assert not values[..., 2].any()


@pytest.mark.parametrize(("size", "problem"), [(1e9, "too large"), (1e-9, "too small")])
def test_what_float16_cannot_scale_is_refused(size, problem, normal):
    with pytest.raises(ValueError, match=problem):
        jq.quantize(normal(256, 4) * np.float32(size), Q4_K)


def test_from_codes_takes_the_integers():
    fmt = Format("int2", group_size=1, offset="float", scale_bits=3, scale_block=8)
    codes, offsets = np.arange(9)[:, None] % 8, np.full((9, 1), 5)
    floats = np.float32([[0.5], [-1], [4], [-2]])
    q = jq.from_codes(np.full((9, 1), 3), codes, fmt, offsets=offsets, block_scales=floats)
    assert jq.dequantize(q)[:, 0].tolist() == [1.5 * i - 5 for i in range(8)] + [-10]
    with pytest.raises(ValueError, match="scales must be from 0 to 7"):
        jq.from_codes(codes % 4, codes + 1, fmt, offsets=offsets, block_scales=floats)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_bits": 1}, "from 2 to 8"),
        ({"scale_bits": True}, "from 2 to 8"),
        ({"scale_block": 8}, "with scale_bits"),
        ({"scale_bits": 6, "scale_block": 12}, "multiple of 8"),
        ({"scale_bits": 6, "double_quant": True}, "no double_quant"),
        ({"scale_bits": 6, "offset": "int"}, "offset=None or 'float'"),
        ({"scale_bits": 6, "group_size": "channel"}, "a number for group_size"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Format("int4", **options)


def test_its_repr_and_its_pickle_give_the_format():
    assert eval(repr(Q4_K)) == pickle.loads(pickle.dumps(Q4_K)) == Q4_K
    assert dataclasses.replace(Q4_K, scale_block=16) != Q4_K


def test_stacks_lookups_and_slices(normal):
    def fn(stack, ids):
        rows = jax.vmap(lambda w: w[ids])(stack)
        return jax.lax.scan(lambda x, w: (x, x @ w[2:7].T), rows[0] + rows[1], stack)[1]

    q, ids = jq.quantize(normal(2, 9, 300), Q4_K, axis=-1), np.array([8, 0, 3])
    w = reference.decode(q)
    assert_close(jax.jit(jq.quantized(fn))(q, ids), w[:, ids].sum(0) @ w[:, 2:7].mT)
    assert_close(jq.dequantize(q.T), w.T)


def test_int8_arrays_can_be_added(normal):
    q = jq.quantize(normal(200, 3), BLOCK_FORMATS[4])
    assert_close(jq.dequantize(jq.add(q, jq.multiply(q, 2.0))), 3 * reference.decode(q), 0.01)


@pytest.mark.parametrize("fmt", BLOCK_FORMATS[3:5], ids=str)
@pytest.mark.sweep
def test_gradients_reach_the_blocks_floats(fmt, normal):
    x, g, q = normal(3, 1100), normal(3, 9), jq.quantize(normal(1100, 9), fmt)
    dq = jax.grad(lambda q: ((x @ q) * g).sum(), allow_int=True)(q)
    assert_leaf_gradients(q, dq, lambda w: ((x @ w) * g).sum())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("depth", [1024, 768])  # Four shards of the second cut its blocks.
@pytest.mark.sweep
def test_on_a_mesh(axis_type, depth, normal):
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)
    w, x = normal(depth, 24), normal(4, depth)
    q = jq.quantize(jax.device_put(w, NamedSharding(mesh, P("model", "data"))), Q4_K)
    assert q.codes.sharding.spec == P("data", "model")
    assert q.block_scales.sharding.spec == P("data", "model" if depth == 1024 else None)
    want = reference.decode(q)
    assert relative_error(want, w) < 0.1
    assert_close(jq.dequantize(q), want)
    if axis_type == AxisType.Auto:
        assert_close(jax.jit(lambda x, q: x @ q)(x, q), x @ want)
        assert "u16" not in programs.moved_dtypes(lambda x, q: x @ q, jnp.asarray(x), q)
