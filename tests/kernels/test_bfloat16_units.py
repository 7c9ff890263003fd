"""Products on AMX, on its stand-in and on AVX-512's bfloat16 instructions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness import reference
from harness.reference import assert_close, f64
from jaxquant.native import library
from jaxquant.native.library import Unit
from tests.kernels.test_native import KERNEL_FORMATS
from tests.transform.checks import as_floats


def rounded(a):
    return f64(np.asarray(a, np.float32).astype(jnp.bfloat16))


def wide_product(x, q, **options):
    return jq.matmul(x, q, preferred_element_type=jnp.float32, backend="native", **options)


@pytest.mark.parametrize("instructions", ["AVX2", None])
@pytest.mark.parametrize("shape", [(32, 64, 16), (75, 1100, 75), (530, 70, 300)], ids=str)
@pytest.mark.parametrize("fmt", [f for f in KERNEL_FORMATS if not f.rotate], ids=str)
@pytest.mark.sweep
def test_the_native_product_is_that_of_the_rounded_operands(
    fmt, shape, instructions, unit, normal, monkeypatch
):
    if instructions:
        if unit is not Unit.STAND_IN:
            pytest.skip("a real unit comes with AVX-512")
        monkeypatch.setattr(library, "instructions", lambda: instructions)
    rows, depth, channels = shape
    q = jq.quantize(normal(depth, channels), fmt)
    x, g = (jnp.asarray(normal(rows, n), jnp.bfloat16) for n in (depth, channels))
    w = rounded(reference.decode(q))
    # A weight that lies midway between two bfloat16 values may go to either.
    assert_close(wide_product(x, q), f64(x) @ w, 1e-3)
    assert_close(wide_product(g, q.T), f64(g) @ w.T, 1e-3)


def test_the_native_product_of_small_integers_is_exact(unit):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-99, 99, (50, 1050)), rng.integers(-7, 8, (1050, 90))
    w[0] = -8  # So each channel's scale is 1.
    q = jq.quantize(w.astype(np.float32), jq.Format("int4", group_size="channel"))
    np.testing.assert_array_equal(wide_product(jnp.asarray(x, jnp.bfloat16), q), x @ w)


def test_native_int8_compute_takes_tiles_and_float32_takes_no_unit(unit, normal):
    x, q = normal(40, 256), jq.quantize(normal(256, 64), jq.Format("nf4", rotate=True))
    want = f64(x) @ reference.decode(q)
    assert (f"{unit} GEMM" in jq.explain(x, q, compute="int8")) == (unit is not Unit.DOTS)
    assert_close(wide_product(x, q, compute="int8"), want, 1e-2)
    assert f"{unit} GEMM" not in jq.explain(x, q) + jq.explain(x[:8], q, compute="int8")
    assert f"{unit} GEMM" in jq.explain(x.astype(jnp.bfloat16), q)
    assert_close(wide_product(x, q), want)


@pytest.mark.parametrize("value", [np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)])
def test_a_value_that_is_not_finite_reaches_just_its_row_natively(value, unit, normal):
    x, q = normal(40, 100), jq.quantize(normal(100, 40), "int8")
    x[33, 70] = value
    for y in (wide_product(x, q, compute="int8"), wide_product(jnp.asarray(x, jnp.bfloat16), q)):
        np.testing.assert_array_equal(np.isfinite(y).sum(1), 40 * (np.arange(40) != 33))


def convolution(w, x):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w.astype(x.dtype), (1, 1), "SAME", dimension_numbers=numbers)


USES = {
    "convolution": (convolution, (3, 3, 20, 40), (2, 9, 9, 20)),
    "a large image": (convolution, (3, 3, 8, 40), (1, 130, 130, 8)),
    "experts": (
        lambda w, x: lax.ragged_dot(x, w.astype(x.dtype), jnp.array([37, 0, 50])),
        (3, 96, 40),
        (100, 96),
    ),
    "gradient": (
        lambda w, x: jax.grad(lambda x: jnp.square(x @ w.astype(x.dtype)).sum())(x),
        (96, 72),
        (40, 96),
    ),
}


@pytest.mark.parametrize("name", USES)
def test_other_native_products_of_bfloat16_activations(name, unit, normal):
    fn, weight, shape = USES[name]
    x = jnp.asarray(normal(*shape), jnp.bfloat16)
    q = jq.quantize_params(fn, normal(*weight), x, format="int8")
    assert f"{unit} GEMM" in jq.explain(fn, q, x)
    assert_close(jax.jit(jq.quantized(fn))(q, x), fn(as_floats(q), x.astype(jnp.float32)), 1e-2)


def test_an_unknown_unit_is_refused(monkeypatch):
    monkeypatch.setenv(library.UNIT_VARIABLE, "tiles")
    with pytest.raises(ValueError, match="JAXQUANT_BFLOAT16='tiles' is not allowed"):
        library.bfloat16_unit()
