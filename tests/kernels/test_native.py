"""What is particular to the C++ kernel. Its results are tested in test_products.py."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.kernels.native import library
from tests import reference
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("native")

ABSENT = np.zeros(0, np.float32)
DOUBLE_QUANTIZED = {
    "scales": np.zeros((1, 8, 2), np.uint8),
    "block_scales": np.ones((1, 4), np.float32),
    "centre": np.ones((1, 1), np.float32),
    "block": np.int64(4),
    "tree": np.zeros(256, np.float32),
}


def call_handler(**changes):
    """A valid call, in which every weight is 1, with some of its parts replaced."""
    parts = {
        "x": np.ones((1, 2, 64), np.float32),
        "codes": np.full((1, 8, 16), 0x9999, np.uint16),
        "scales": np.ones((1, 8, 2), np.float32),
        "offsets": ABSENT,
        "block_scales": ABSENT,
        "centre": ABSENT,
        "result": (1, 2, 8),
        "transposed": False,
        "int8": False,
        "group": np.int64(32),
        "block": np.int64(0),
        "table": ABSENT,
        "unit": np.float32(1),
        "tree": ABSENT,
    } | changes
    operands = [parts.pop(name) for name in list(parts)[:6]]
    result = jax.ShapeDtypeStruct(parts.pop("result"), jnp.float32)
    return np.asarray(jax.ffi.ffi_call(library.TARGET, result)(*operands, **parts))


@pytest.mark.parametrize("changes", [{}, DOUBLE_QUANTIZED, DOUBLE_QUANTIZED | {"int8": True}])
def test_a_valid_call_runs(changes):
    np.testing.assert_allclose(call_handler(**changes), 64, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((1, 2, 96), np.float32)}, "shape of the codes"),
        ({"x": np.ones((2, 64), np.float32)}, "rank"),
        ({"x": np.ones((1, 2, 64), np.float16)}, "dtype"),
        ({"x": np.ones((1, 2, 0), np.float32)}, "empty"),
        ({"result": (1, 3, 8)}, "leading axes"),
        ({"result": (1, 2, 9)}, "shape of the codes"),
        ({"transposed": True}, "shape of the codes"),
        ({"transposed": True, "int8": True}, "int8 compute"),
        ({"codes": np.zeros((1, 8, 16), np.int8)}, "shape of the codes"),
        ({"codes": np.zeros((1, 8, 16), np.float32)}, "uint16 or int8"),
        ({"scales": np.ones((1, 8, 1), np.float32)}, "shape of the scales"),
        ({"scales": ABSENT}, "shape of the scales"),
        ({"scales": np.ones((1, 8, 2), np.int32)}, "scales and offsets must be"),
        ({"offsets": np.ones((1, 7, 2), np.uint8)}, "offsets must have"),
        ({"table": np.ones(15, np.float32)}, "16 values"),
        *[({"group": np.int64(group)}, "the group") for group in (0, -32, 48, 2**62)],
        (DOUBLE_QUANTIZED | {"block": np.int64(-1)}, "block size"),
        (DOUBLE_QUANTIZED | {"block": np.int64(0)}, "block scales"),
        (DOUBLE_QUANTIZED | {"block": np.int64(2)}, "block scales"),
        (DOUBLE_QUANTIZED | {"block": np.int64(2**63 - 1)}, "block scales"),
        (DOUBLE_QUANTIZED | {"tree": np.zeros(255, np.float32)}, "256 tree"),
        (DOUBLE_QUANTIZED | {"centre": ABSENT}, "centre"),
    ],
)
def test_the_handler_checks_its_buffers(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_handler(**changes)


def test_threads_calling_at_once_get_the_same_result(normal):
    x, q = normal(9, 1024), jq.quantize(normal(1024, 512), "int4")

    def product(_):
        return np.asarray(jq.matmul(x, q, backend="native"))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(product, range(64))
    assert_close(first, x @ reference.decode(q))
    assert all(np.array_equal(first, other) for other in others)
