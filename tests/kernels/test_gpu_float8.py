"""FP8 codes for NaN and infinity, which a loaded checkpoint may hold, stay so in the GPU kernel."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import compat

if not compat.HAS_MOSAIC:
    pytest.skip("this JAX is too old for Mosaic GPU", allow_module_level=True)

import jaxquant as jq
from harness.reference import FLOAT8, f64
from jaxquant.kernels.pallas_gpu import stand_ins, unpack


@pytest.mark.parametrize("float8", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_unpacking_every_pair_of_codes(float8, dtype):
    codes = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(256, -1)
    fn = functools.partial(unpack.float8_as_floats, float8=float8, dtype=dtype)
    values = f64(stand_ins.map_words(fn, jnp.asarray(codes), np.dtype(dtype), 1))
    np.testing.assert_array_equal(
        values * unpack.float8_unit(float8, dtype), f64(codes.view(float8))
    )


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("element", "bad", "dtype", "transposed"),
    [
        ("fp8_e4m3", np.nan, jnp.bfloat16, False),
        ("fp8_e4m3", np.nan, jnp.float32, True),
        ("fp8_e5m2", -np.inf, jnp.bfloat16, False),
    ],
)
def test_such_a_code_reaches_just_its_output(element, bad, dtype, transposed, interpret, normal):
    w = normal(70, 70).astype(FLOAT8[element])
    w[69, 3] = bad
    q = jq.from_codes(w, np.ones((1, 70), np.float32), element)
    x, want = np.ones((1, 70), dtype), f64(w).sum(int(transposed))
    y = jq.dense(x, q, transpose_w=transposed, backend=interpret("sm_90"))
    np.testing.assert_allclose(f64(y[0]), want, atol=0.2)
