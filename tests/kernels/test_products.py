"""One suite that every back end must pass, against float64 NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close, f64
from jaxquant import Format
from jaxquant.formats.basis import stored_values

every_format = pytest.mark.parametrize("fmt", FORMATS, ids=str)
both_computes = pytest.mark.parametrize("compute", [None, "int8"])


def assert_all_products(x, g, q, kernel):
    w = reference.decode(q)
    matmul = functools.partial(jq.matmul, backend=kernel, preferred_element_type=jnp.float32)
    tolerance = reference.tolerance(kernel, x.dtype)
    assert_close(matmul(x, q), f64(x) @ w, tolerance)
    if q.format.element not in reference.FLOAT8:
        rounding = reference.tolerance(kernel, x.dtype, "int8")
        assert_close(matmul(x, q, compute="int8"), reference.int8_product(x, q, kernel), rounding)
    assert_close(matmul(g, q.T), f64(g) @ w.T, tolerance)


@pytest.mark.parametrize("fmt", FORMATS + reference.TABLE_FORMATS, ids=str)
@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.sweep
def test_every_format(fmt, rows, kernel, normal):
    # The depth passes a block of every kernel, and nothing divides anything.
    q = jq.quantize(normal(1100, 75), fmt)
    assert_all_products(normal(rows, 1100), normal(rows, 75), q, kernel)


ELEMENTS = [f"int{bits}" for bits in range(2, 9)]
ELEMENTS += ["nf4", "fp4_e2m1", tuple(range(-63, 64, 8)), "fp8_e4m3", "fp8_e5m2"]
every_element = pytest.mark.parametrize("element", ELEMENTS, ids=str)


@every_element
@pytest.mark.parametrize("group", [16, 64, "channel"])
@pytest.mark.sweep
def test_every_element_on_a_cpu(element, group, backend, normal):
    # The last chunk has one group of 16, or two. The last panel is whole, or is not.
    for rows, depth, channels in [(1, 1100, 24), (2, 57, 7), (7, 1100, 27)]:
        q = jq.quantize(normal(depth, channels), Format(element, group_size=group))
        assert_all_products(normal(rows, depth), normal(rows, channels), q, backend)


@pytest.mark.parametrize("fmt", [f for f in reference.OTHER_FORMATS if f.group_size != 48], ids=str)
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.sweep
def test_every_way_to_store_scales_on_a_cpu(fmt, rows, backend, normal):
    q = jq.quantize(normal(600, 43), fmt)
    assert_all_products(normal(rows, 600), normal(rows, 43), q, backend)


@pytest.mark.parametrize("fmt", reference.BLOCK_FORMATS, ids=str)
@pytest.mark.sweep
def test_integer_scales(fmt, kernel, normal):
    if kernel == "pallas_tpu" and reference.bits_of(fmt) not in (4, 8):
        pytest.skip("the TPU kernels take no such width")
    if kernel.startswith("pallas") and fmt.group_size == 16:
        pytest.skip("the Pallas kernels take no groups of 16")
    # The last block is whole, or has only a few groups.
    for rows, depth, channels in [(1, 1024, 24), (5, 1100, 27)]:
        w = normal(depth, channels) * np.exp(normal(depth // 4, channels)).repeat(4, axis=0)
        q = jq.quantize(w, fmt)
        assert_all_products(normal(rows, depth), normal(rows, channels), q, kernel)


@pytest.mark.parametrize("fmt", reference.TRELLIS_FORMATS, ids=str)
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.sweep
def test_trellises(fmt, rows, kernel, normal):
    if kernel == "pallas_tpu":
        pytest.skip("the TPU kernels take no trellis")
    # The last run is short, and a vector of chunks spans two channels, or does not fill one.
    for depth, channels in [(1100, 27), (300, 16)]:
        # Without its rotation, whose rounding could move an activation's code by one.
        x, q = normal(rows, depth), stored_values(jq.quantize(normal(depth, channels), fmt))
        x[:, 170] = 500  # Its span takes a second byte.
        assert_all_products(x, normal(rows, channels), q, kernel)


@pytest.mark.parametrize("element", ["fp8_e4m3", "fp8_e5m2"])
def test_every_8_bit_float_keeps_its_value(element, backend):
    values = np.arange(256, dtype=np.uint8).view(reference.FLOAT8[element]).astype(np.float32)
    q = jq.quantize(np.ones((1, 256), np.float32), element)
    codes = q.codes.at[:, 0].set(np.arange(256, dtype=np.uint8))
    q = dataclasses.replace(q, codes=codes, scales=jnp.ones_like(q.scales))
    for rows in (1, 4):
        y = jq.matmul(np.ones((rows, 1), np.float32), q, backend=backend)
        np.testing.assert_array_equal(y[-1], values)


@pytest.mark.parametrize("element", ELEMENTS[:-2], ids=str)
@pytest.mark.parametrize("group", [16, 256])
@pytest.mark.sweep
def test_16_bit_sums_do_not_overflow(element, group, backend):
    offset = (
        "int" if str(element).startswith("int") else None
    )  # So that every level is the top one.
    q = jq.quantize(np.ones((256, 2), np.float32), Format(element, group_size=group, offset=offset))
    for x in (np.ones((1, 256), np.float32), -np.ones((4, 256), np.float32)):
        assert_close(jq.matmul(x, q, compute="int8", backend=backend), reference.int8_product(x, q))


@pytest.mark.parametrize("element", ["int3", "int6", "nvfp4", "fp8_e4m3"])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.sweep
def test_a_short_last_group_does_not_take_its_neighbours_nan(element, rows, backend, normal):
    x, w = normal(rows, 40), normal(40, 16)
    x[1:2, 39], w[0, 3] = np.inf, np.nan
    q = jq.quantize(w, Format(element, group_size=16, scale_dtype="float32"))
    spoiled = (np.arange(rows) == 1)[:, None] | (np.arange(16) == 3)
    for compute in [None] if element in reference.FLOAT8 else [None, "int8"]:
        y = jq.matmul(x, q, compute=compute, backend=backend)
        np.testing.assert_array_equal(~np.isfinite(y), spoiled)


@pytest.mark.parametrize("depth", [512, 544, 576, 1536, 2090])
@pytest.mark.parametrize(
    "fmt",
    [
        *FORMATS[1:4],
        Format("nf4", double_quant=True),
        Format("int6", group_size=16),
        Format("int8", group_size="channel"),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_one_row_where_a_vector_spans_two_channels(fmt, depth, backend, normal):
    x, w = normal(1, depth), normal(depth, 37) * np.geomspace(0.1, 10, 37, dtype=np.float32)
    w[-1, 4] = w[0, 21] = 1 if fmt.double_quant else np.nan  # A block would share a NaN.
    q = jq.quantize(w, fmt)
    y, sound = jq.matmul(x, q, compute="int8", backend=backend), np.isfinite(w).all(0)
    np.testing.assert_array_equal(np.isfinite(y[0]), sound)
    assert_close(y[:, sound], reference.int8_product(x, q)[:, sound])


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sweep
def test_ragged_shapes(seed, kernel, normal):
    rng = np.random.default_rng(seed)
    rows = [1, 2, 3, 4, 5, 6, 17, 200][seed % 8]
    depth, channels = (
        rng.choice([1, 31, 32, 67, 384, 576, 2081]),
        rng.choice([1, 7, 8, 17, 264, 531]),
    )
    q = jq.quantize(normal(depth, channels), FORMATS[seed % len(FORMATS)])
    assert_all_products(normal(rows, depth), normal(rows, channels), q, kernel)


@pytest.mark.parametrize("fmt", [FORMATS[1], FORMATS[7], FORMATS[9], FORMATS[10]], ids=str)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.sweep
def test_many_rows_of_16_bits(fmt, dtype, kernel, normal):
    q = jq.quantize(normal(600, 300), fmt)
    x, g = normal(150, 600).astype(dtype), normal(150, 300).astype(dtype)
    assert_all_products(x, g, q, kernel)


@pytest.mark.parametrize("fmt", [FORMATS[3], FORMATS[11]], ids=str)
def test_a_stack_of_weights(fmt, kernel, normal):
    q = jq.quantize(normal(3, 200, 70) * np.float32([1, 10, 100])[:, None, None], fmt)
    x, g, w = normal(3, 5, 200), normal(3, 5, 70), reference.decode(q)
    y, pull_back = jax.vjp(lambda x: jq.matmul(x, q, backend=kernel), x)
    tolerance = reference.tolerance(kernel, x.dtype)
    for got, want in zip([*y, *pull_back(g)[0]], [*(x @ w), *(g @ w.mT)], strict=True):
        assert_close(got, want, tolerance)


@pytest.mark.parametrize("fmt", [*FORMATS[1:5], Format("int3", group_size=16), "fp8_e4m3"], ids=str)
@pytest.mark.parametrize(("rows", "channels", "depth"), [(1, 32, 600), (3, 2100, 64), (9, 17, 40)])
@pytest.mark.sweep
def test_matrices_that_take_turns_channel_by_channel(rows, channels, depth, fmt, backend, normal):
    q = jq.quantize(normal(2, channels, 3, depth), fmt, axis=-1, batch_dims=1)
    for spec, inner in (("bhrd,bchd->bhrc", depth), ("bhrc,bchd->bhrd", channels)):
        x = normal(2, 3, rows, inner)
        y = jq.quantized(functools.partial(jnp.einsum, spec), backend=backend)(x, q)
        assert_close(y, np.einsum(spec, f64(x), reference.decode(q)))


@pytest.mark.parametrize("rows", [1, 2])
def test_a_weight_used_both_ways(rows, kernel, normal):
    q = jq.quantize(normal(128, 256), "int4")
    assert_all_products(normal(rows, 128), normal(rows, 256), q, kernel)


@pytest.mark.parametrize("group", [128, 256, 1536])
@pytest.mark.sweep
def test_groups_that_end_between_tiles(group, kernel, normal):
    depth = 384 if group < 1000 else 3200
    q = jq.quantize(normal(depth, 24), Format("int4", group_size=group))
    assert_all_products(normal(5, depth), normal(5, 24), q, kernel)


@pytest.mark.parametrize("group", [1, 7, 16, 48, 100, 112, 1000])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("choice", ["auto", "jnp"])
@pytest.mark.sweep
def test_any_group_size(group, rows, choice, normal):
    q = jq.quantize(normal(100, 24), Format("int4", group_size=group, offset="int"))
    assert_all_products(normal(rows, 100), normal(rows, 24), q, choice)


@both_computes
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.sweep
def test_16_bit_activations_are_summed_wide(dtype, compute, kernel, normal):
    x, q = normal(5, 700).astype(dtype), jq.quantize(normal(700, 20), "nf4")
    want = reference.int8_product(x, q, kernel) if compute else f64(x) @ reference.decode(q)
    matmul = functools.partial(jq.matmul, x, q, compute=compute, backend=kernel)
    assert matmul().dtype == dtype
    assert_close(matmul(), want, float(jnp.finfo(dtype).eps))
    tolerance = reference.tolerance(kernel, dtype, compute)
    assert_close(matmul(preferred_element_type=jnp.float32), want, tolerance)


def test_int8_compute_rounds_ties_away_from_zero(backend):
    largest = np.arange(128, 256, dtype=np.float32)[:, None]
    x = (largest * np.float32([[1, 0.5, -0.5]])).astype(jnp.bfloat16)
    q = jq.quantize(np.eye(3, dtype=np.float32), "int8")
    y = jq.matmul(x, q, compute="int8", backend=backend, preferred_element_type=jnp.float32)
    assert_close(y, largest * np.array([[127, 64, -64]]) / 127)


def test_float16_partial_sums_may_pass_its_range(kernel):
    x = np.repeat(np.float16([[60000, -60000, 1]]), 64, axis=1)
    q = jq.quantize(np.ones((192, 8), np.float32), "int4")
    np.testing.assert_allclose(jq.matmul(x, q, backend=kernel), 64)


@pytest.mark.parametrize("element", ["int4", "int8", "nf4"])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.sweep
def test_integer_sums_do_not_overflow(element, rows, kernel):
    # Every code is at its extreme, over a depth whose sum would pass 2**31.
    depth = 140_000
    fmt = Format(element, group_size="channel", offset=None if element == "nf4" else "int")
    q = jq.quantize(np.ones((depth, 2), np.float32), fmt)
    y = jq.matmul(-np.ones((rows, depth), np.float32), q, compute="int8", backend=kernel)
    np.testing.assert_allclose(y, -depth, rtol=1e-3)


@pytest.mark.parametrize("largest", [63, 64, 65])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.sweep
def test_tables_at_the_edge_of_seven_bits_do_not_saturate(largest, rows, kernel):
    w = np.float32([[largest, -largest, 1]] * 64)
    w[0] = largest  # So that each channel has the same scale.
    q = jq.quantize(w, Format((-largest, *range(-7, 7), largest)))
    y = jq.matmul(np.ones((rows, 64), np.float32), q, compute="int8", backend=kernel)
    np.testing.assert_allclose(y, np.tile(w.sum(0), (rows, 1)), rtol=1e-5)


@both_computes
@pytest.mark.parametrize("fmt", [FORMATS[1], FORMATS[6], FORMATS[9]], ids=str)
@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.sweep
def test_non_finite_values_reach_just_their_outputs(fmt, rows, compute, kernel, normal):
    matmul = functools.partial(jq.matmul, compute=compute, backend=kernel)
    for bad in (np.nan, np.inf, -np.inf):
        x, w = normal(rows, 200), normal(200, 20)
        x[1, 199], w[5, 3], w[:, 7] = bad, bad, 0
        spoiled = (np.arange(rows) == 1)[:, None] | (np.arange(20) == 3)
        np.testing.assert_array_equal(~np.isfinite(matmul(x, jq.quantize(w, fmt))), spoiled)


def test_non_finite_gradients_stay_visible(kernel, normal):
    g = normal(3, 20)
    g[1, 4] = np.inf
    dx = jq.matmul(g, jq.quantize(normal(200, 20), "int4").T, backend=kernel)
    assert np.isfinite(dx).sum(1).tolist() == [200, 0, 200]


@both_computes
@pytest.mark.parametrize(("magnitude", "rows"), [(1e-30, 2), (1e30, 2), (1e-30, 40), (1e30, 40)])
def test_extreme_weights(magnitude, rows, compute, kernel, normal):
    x, q = normal(rows, 200), jq.quantize(normal(200, 20) * np.float32(magnitude), FORMATS[7])
    want = reference.int8_product(x, q, kernel) if compute else f64(x) @ reference.decode(q)
    y = jq.matmul(x, q, compute=compute, backend=kernel)
    assert_close(y, want, reference.tolerance(kernel, x.dtype, compute))


@pytest.mark.parametrize("rows", [4, 40])
def test_small_rows_and_channels_beside_huge_ones(rows, kernel, normal):
    by_row, by_channel = np.resize([1e-12, 1e12], (rows, 1)), np.resize([1e12, 1, 1e-12], 21)
    x, q = np.float32(normal(rows, 200) * by_row), np.float32(normal(200, 21) * by_channel)
    q, unit = jq.quantize(q, "int4"), by_row * by_channel
    y = jq.matmul(x, q, backend=kernel)
    assert_close(
        f64(y) / unit, x @ reference.decode(q) / unit, reference.tolerance(kernel, x.dtype)
    )


@pytest.mark.parametrize("fmt", [FORMATS[0], FORMATS[7], FORMATS[9]], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 16])
@pytest.mark.parametrize("size", [1024, 4096])
@pytest.mark.sweep
def test_temporaries_are_under_a_quarter_of_the_float_weight(fmt, rows, size, backend):
    x, w = (jax.ShapeDtypeStruct((n, size), jnp.float32) for n in (rows, size))
    q = jax.eval_shape(lambda w: jq.quantize(w, fmt), w)
    forward = functools.partial(jq.matmul, backend=backend)
    programs_to_check = [forward, jax.grad(lambda x, q: jnp.sin(forward(x, q)).sum())]
    if rows == 16:
        programs_to_check.append(jax.grad(lambda x, q: forward(x, q).sum(), 1, allow_int=True))
    for fn in programs_to_check:
        assert programs.temporary_bytes(fn, x, q) < size * size


@pytest.mark.slow
@pytest.mark.parametrize("element", ["int4", "int8"])
def test_more_than_2_to_the_31_weights(element, backend, normal):
    depth, period, repeats = 4096, 1024, 520
    small = jq.quantize(normal(depth, period), element)
    q = jax.tree.map(lambda leaf: jnp.tile(leaf, (repeats, 1)), small)
    # Scaling the last copy shows an offset that wraps around to an earlier one.
    q = jax.tree.map(lambda a: a.at[-period:].multiply(2) if a.dtype == jnp.float32 else a, q)
    assert q.size > 2**31
    w = reference.decode(small)
    for rows in (1, 4):
        x = normal(rows, depth)
        y = jq.matmul(x, q, backend=backend)
        assert_close(y[:, -2 * period :], np.hstack([x @ w, 2 * x @ w]))
    g = np.zeros((1, q.shape[1]), np.float32)
    g[:, -period:] = normal(period)
    assert_close(jq.matmul(g, q.T, backend=backend), 2 * g[:, -period:] @ w.T)
