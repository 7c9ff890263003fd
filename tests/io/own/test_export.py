import subprocess
import sys

import jax
import jax.export
import numpy as np
import pytest

import jaxquant as jq
from harness.reference import BLOCK_FORMATS, assert_close, decode
from tests.optim.training import assert_same_bits
from tests.transform.checks import assert_trees_close


@pytest.mark.parametrize(
    "fmt", ["int4", jq.Format(tuple(range(-7, 9)), double_quant=True, rotate=True)], ids=str
)
def test_an_exported_function_takes_and_returns_qarrays(fmt, backend, normal):
    q, x = jq.quantize(normal(4, 16, 8), fmt, axis=(0, 1)), normal(2, 4, 16)
    adapters = jq.lora.init(jax.random.key(0), q)
    adapters = jax.tree.map(lambda a: normal(*a.shape), adapters)

    def apply(w, x):
        return jax.numpy.tensordot(x, w, 2)

    def run(q, adapters, x):
        return jq.quantized(apply, backend=backend)(jq.lora.attach(q, adapters), x), q

    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxquant_matmul")]
    exported = jax.export.export(jax.jit(run), disabled_checks=checks)(q, adapters, x)
    y, returned = jax.export.deserialize(exported.serialize()).call(q, adapters, x)
    assert_trees_close(y, apply(jq.lora.merge(q, adapters), x))
    assert_same_bits(returned, q)


def apply(w, x):
    return jax.numpy.tanh(x @ w)


@pytest.mark.parametrize("compute", [None, "int8"])
def test_it_exports_by_default_and_keeps_the_native_kernel_elsewhere(compute, native, normal):
    q, x = jq.quantize(normal(256, 128) / 16, BLOCK_FORMATS[0]), normal(3, 256)
    run = jax.jit(jq.quantized(apply, compute=compute))
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 256"), x.dtype)
    for rows in (x, any_rows):
        saved = jax.export.export(run, platforms=("cpu", "cuda", "tpu"))(q, rows).serialize(1)
        assert_close(jax.export.deserialize(saved).call(q, x), np.tanh(x @ decode(q)), 0.03)
    assert "jaxquant_matmul" in run.lower(q, x).as_text()


def test_it_exports_from_a_mesh(normal):
    mesh = jax.make_mesh((8,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    w, x = (
        jax.device_put(normal(256, 128) / 16, jax.NamedSharding(mesh, jax.P(None, "model"))),
        normal(3, 256),
    )
    q = jq.quantize(w, "int4")
    saved = jax.export.export(jax.jit(jq.quantized(apply)))(q, x).serialize()
    assert_close(jax.export.deserialize(saved).call(q, x), np.tanh(x @ decode(q)))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "imports"), [("auto", "jax"), ("native", "jax, jaxquant")])
def test_another_process_runs_it(backend, imports, native, normal, tmp_path):
    q, x = jq.quantize(normal(256, 128) / 16, "int4"), np.ones((1, 256), np.float32)
    run = jax.jit(lambda x: jq.quantized(apply, backend=backend)(q, x))
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxquant_matmul")]
    exported = jax.export.export(run, disabled_checks=checks)(x)
    assert ("jaxquant_matmul" in exported.mlir_module()) == (backend == "native")
    (tmp_path / "model").write_bytes(exported.serialize())
    program = (
        f"import sys, {imports}; saved = bytearray(open(sys.argv[1], 'rb').read());"
        "print(*jax.export.deserialize(saved).call(jax.numpy.ones((1, 256)))[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"])
    assert_close(np.float32(printed.split()), np.tanh(x @ decode(q))[0])
