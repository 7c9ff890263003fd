"""What is particular to the C++ kernel. Its results are tested in test_products.py."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import assert_close
from jaxquant.formats.basis import stored_values
from jaxquant.formats.rearrange import as_matrices
from jaxquant.kernels import native as native_backend
from jaxquant.kernels.device import CPU
from jaxquant.kernels.interface import Operands, Product
from jaxquant.native import library

pytestmark = pytest.mark.usefixtures("native")

KERNEL_FORMATS = [f for f in reference.FORMATS + reference.OTHER_FORMATS if f.group_size != 48]
KERNEL_FORMATS += reference.BLOCK_FORMATS[:5] + reference.TRELLIS_FORMATS
ABSENT = np.zeros(0, np.float32)
INTEGER_SCALES = {
    "scales": np.full((1, 8, 4), 0xAA, np.uint8),  # Each stands for 10 - 8.
    "block_scales": np.full((1, 8, 1), 0.5, np.float32),
    "block": np.int64(8),
    "scale_bits": np.int64(4),
}
DOUBLE_QUANTIZED = {
    "scales": np.zeros((1, 8, 2), np.uint8),
    "block_scales": np.ones((1, 4), np.float32),
    "centre": np.ones((1, 1), np.float32),
    "block": np.int64(4),
    "tree": np.zeros(256, np.float32),
}

FLOAT8 = {
    "codes": np.full((1, 8, 64), 0x38, np.uint8),
    "bits": np.int64(8),
    "exponent_bits": np.int64(4),
}
TRELLIS = {
    "codes": np.full((1, 8, 4), 0xFFFFFFFF, np.uint32),
    "bits": np.int64(2),
    "trellis": True,
    "table": np.float32([1] * 16 + [0] * 16 + [1] * 32),
}


def integers(*values):
    return np.array(values, np.int32)


# Two patches of two runs each, the last of which ends with the image.
PATCHES = {
    "x": np.ones((1, 1, 80), np.float32),
    "positions": integers(0, 8),
    "runs": integers(0, 40),
    "run_length": np.int64(32),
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
        "input_scales": ABSENT,
        **dict.fromkeys(("index", "bounds", "positions", "runs"), integers()),
        "result": (1, 2, 8),
        "given": np.int64(0b11111111),
        "transposed": False,
        "int8": False,
        "most_swamped": np.int64(6),
        "instructions": np.int64(3),
        "bfloat16_unit": np.int64(0),
        "bits": np.int64(4),
        "exponent_bits": np.int64(0),
        "trellis": False,
        "group": np.int64(32),
        "block": np.int64(0),
        "scale_bits": np.int64(0),
        "run_length": np.int64(0),
        "interleaved": np.int64(1),
        "table": ABSENT,
        "unit": np.float32(1),
        "tree": ABSENT,
    } | changes
    operands = [parts.pop(name) for name in list(parts)[:11]]
    parts["settings"] = np.array([parts.pop(name) for name in library.Settings._fields], np.int64)
    result = jax.ShapeDtypeStruct(parts.pop("result"), jnp.float32)
    return np.asarray(jax.ffi.ffi_call(library.TARGET, result)(*operands, **parts))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        FLOAT8,
        TRELLIS,
        PATCHES,
        INTEGER_SCALES,
        DOUBLE_QUANTIZED,
        DOUBLE_QUANTIZED | {"int8": True},
    ],
)
def test_a_valid_call_runs(changes):
    np.testing.assert_allclose(call_handler(**changes), 64, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((1, 2, 96), np.float32)}, "shape of the codes"),
        ({"x": np.ones((2, 64), np.float32)}, "rank"),
        ({"x": np.ones((1, 2, 64), np.float16)}, "dtype"),
        ({"x": np.ones((1, 2, 0), np.float32)}, "empty"),
        ({"codes": np.ones((1, 8, 63), jnp.bfloat16)}, "shape of the weights"),
        ({"codes": np.ones((1, 8, 64), jnp.bfloat16)}, "need a bfloat16 unit"),
        ({"index": np.zeros(1, np.float32)}, "wrong type"),
        ({"input_scales": np.ones((1, 1, 32), jnp.bfloat16)}, "input scales"),
        ({"input_scales": np.ones((1, 1, 64), np.uint8)}, "input scales"),
        ({"result": (1, 3, 8)}, "leading axes"),
        ({"result": (1, 2, 9)}, "shape of the codes"),
        ({"index": integers(0, 0)}, "one index for each part"),
        ({"bounds": integers(0, 2)}, "two bounds for each index"),
        ({"index": integers(0), "bounds": integers(0)}, "two bounds for each index"),
        ({"x": np.ones((2, 2, 64), np.float32), "result": (2, 2, 8)}, "one matrix for each part"),
        (TRELLIS | {"table": np.ones(32, np.float32)}, "three tables"),
        (TRELLIS | {"group": np.int64(16)}, "no groups of 16"),
        (PATCHES | {"positions": integers(0, 9)}, "inside its image"),
        (PATCHES | {"positions": integers(-1, 8)}, "inside its image"),
        (PATCHES | {"runs": integers(0, 2**31 - 1)}, "inside its image"),
        (PATCHES | {"run_length": np.int64(2**63 - 1)}, "inside its image"),
        (PATCHES | {"run_length": np.int64(0)}, "inside its image"),
        (PATCHES | {"runs": integers()}, "both positions and runs"),
        (PATCHES | {"positions": integers(0)}, "leading axes"),
        ({"codes": np.zeros((0, 8, 16), np.uint16)}, "shape of the scales"),
        ({"codes": np.zeros((2, 8, 16), np.uint16)}, "shape of the scales"),
        ({"codes": np.uint16(0)}, "three axes"),
        ({"transposed": True}, "shape of the codes"),
        ({"transposed": True, "int8": True}, "int8 compute"),
        ({"codes": np.zeros((1, 8, 16), np.int8), "bits": np.int64(8)}, "shape of the codes"),
        ({"codes": np.zeros((1, 8, 8), np.uint32), "bits": np.int64(5)}, "shape of the codes"),
        ({"codes": np.zeros((1, 8, 16), np.float32)}, "type of the codes"),
        ({"bits": np.int64(3)}, "type of the codes"),
        *[({"bits": np.int64(bits)}, "2 to 8 bits") for bits in (1, 9, 2**32 + 4)],
        ({"exponent_bits": np.int64(4)}, "8-bit float"),
        (FLOAT8 | {"exponent_bits": np.int64(3)}, "8-bit float"),
        (FLOAT8 | {"int8": True}, "float compute"),
        (FLOAT8 | {"offsets": np.ones((1, 8, 2), np.uint8)}, "integer codes"),
        ({"scales": np.ones((1, 8, 1), np.float32)}, "shape of the scales"),
        ({"scales": ABSENT}, "shape of the scales"),
        ({"scales": np.ones((1, 8, 2), np.int32)}, "scales and offsets must be"),
        ({"offsets": np.ones((1, 7, 2), np.uint8)}, "offsets must have"),
        *[({"interleaved": np.int64(count)}, "divide the stack") for count in (0, -1, 2)],
        ({"table": np.ones(15, np.float32)}, "16 values"),
        *[({"group": np.int64(group)}, "the group") for group in (0, -32, 8, 48, 2**62)],
        *[(INTEGER_SCALES | {"block": np.int64(n)}, "multiple of 8") for n in (0, 12, 2**62)],
        (INTEGER_SCALES | {"scale_bits": np.int64(9)}, "from 2 to 8 bits"),
        (INTEGER_SCALES | {"scale_bits": np.int64(5)}, "shape of the scales"),
        (INTEGER_SCALES | {"scales": np.ones((1, 8, 4), np.float32)}, "packed in uint8"),
        (INTEGER_SCALES | {"offsets": np.ones((1, 8, 4), np.uint8)}, "block scales"),
        (INTEGER_SCALES | {"block_scales": ABSENT}, "block scales"),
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


LEAST, MOST = -(2**31), 2**31 - 1


@pytest.mark.parametrize(
    ("index", "bounds", "matrices_met"),
    [
        *[([index], [], [0, 0]) for index in (LEAST, -1, 1, MOST)],
        ([0], [LEAST, MOST], [1, 1]),
        ([0], [MOST, LEAST], [0, 0]),
        ([0, 1, -1], [1, 2, 0, 2, 0, 2], [0, 1]),
        ([0, 0, 0], [1, 9, -4, 2, 2, 2], [1, 2]),
    ],
)
def test_the_handler_takes_any_index_and_bounds(index, bounds, matrices_met):
    y = call_handler(index=integers(*index), bounds=integers(*bounds))
    np.testing.assert_allclose(y[0], 64 * np.outer(matrices_met, np.ones(8)), rtol=1e-6)


@pytest.mark.parametrize("lesser", ["AVX2", "AVX-512"])
@pytest.mark.parametrize("fmt", KERNEL_FORMATS, ids=str)
@pytest.mark.sweep
def test_the_kernels_for_a_lesser_cpu(fmt, lesser, monkeypatch, normal):
    if library.instructions() in ("AVX2", "NEON", lesser):
        pytest.skip("this CPU has nothing better, so the other tests run these kernels")
    monkeypatch.setattr(library, "instructions", lambda: lesser)
    q = stored_values(jq.quantize(normal(1100, 75), fmt))
    w, matrices = reference.decode(q), as_matrices(q, ())
    for rows in (1, 3, 7):
        x, g = normal(rows, 1100), normal(rows, 75)
        cases = [(x, Product(), x @ w), (g, Product(transposed=True), g @ w.T)]
        if "fp8" not in str(fmt.element):
            cases.append((x, Product(compute="int8"), reference.int8_product(x, q)))
        for operand, product, want in cases:
            assert_close(
                native_backend.run(Operands(jnp.asarray(operand), matrices), product, CPU), want
            )


@pytest.mark.parametrize("lesser", ["AVX2", "AVX-512"])
def test_one_row_of_every_width_on_a_lesser_cpu(lesser, monkeypatch, normal):
    """Each width has a reader of its own, so a sample of the sweep above would miss most."""
    if library.instructions() in ("AVX2", "NEON", lesser):
        pytest.skip("this CPU has nothing better, so the other tests run these kernels")
    monkeypatch.setattr(library, "instructions", lambda: lesser)
    w, x = normal(1100, 20), normal(1, 1100)
    for bits in range(2, 9):
        q = jq.quantize(w, f"int{bits}")
        operands = Operands(jnp.asarray(x), as_matrices(q, ()))
        got = native_backend.run(operands, Product(compute="int8"), CPU)
        assert_close(got, reference.int8_product(x, q))


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(("rows", "inner", "outer"), [(32, 1, 1), (45, 531, 77), (300, 64, 288)])
def test_weights_in_bfloat16(rows, inner, outer, transpose_w, unit, normal):
    x, w = (jnp.asarray(normal(*shape), jnp.bfloat16) for shape in ((rows, inner), (inner, outer)))
    options = {"backend": "native", "preferred_element_type": jnp.float32}
    got = jq.dense(x, w.T if transpose_w else w, transpose_w=transpose_w, **options)
    assert_close(got, reference.f64(x) @ reference.f64(w))


def test_a_cpu_without_the_instructions_is_refused_and_does_not_fault(request):
    if not request.config.getoption("--emulate"):
        pytest.skip("`make test-arm` emulates such a CPU")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="with 1: this CPU lacks"):
        call_handler()


CALLERS = """
import concurrent.futures, os, sys
if sys.argv[1] == "one core":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy as np, jaxquant as jq

q, x = jq.load(sys.argv[2])
def product(i):
    return np.asarray(jq.matmul(x[: (1, 9)[i % 2]], q, compute="int8", backend="native"))[0]
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    np.save(sys.argv[3], list(pool.map(product, range(400))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_eight_threads_on_every_core_or_on_one_get_the_same_results(tmp_path, normal):
    x, q, results = normal(9, 1024), jq.quantize(normal(1024, 512), "int4"), []
    jq.save(inputs := tmp_path / "inputs.safetensors", (q, x))
    for cores in ("every core", "one core"):
        command = [sys.executable, "-c", CALLERS, cores, inputs, tmp_path / "results.npy"]
        subprocess.run(command, check=True, timeout=300, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        results.append(np.load(tmp_path / "results.npy"))
    for kernel in (0, 1):  # The GEMV, and the GEMM.
        (only,) = np.unique(np.concatenate(results)[kernel::2], axis=0)
        assert_close(only, reference.int8_product(x, q)[0])
