import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from jaxquant import Format
from jaxquant.kernels.native import library
from tests import reference
from tests.reference import assert_close


@pytest.fixture
def operands(normal):
    return normal(2, 96), jq.quantize(normal(96, 8), Format("nf4", double_quant=True))


def lowered(x, q, platform="cpu", **options):
    traced = jax.jit(lambda x, q: jq.matmul(x, q, **options)).trace(x, q)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.usefixtures("native")
def test_auto_takes_the_native_kernel_on_a_cpu(operands):
    x, q = operands
    assert library.TARGET in lowered(x, q)
    assert jq.explain(x, q).startswith("native (AVX2 GEMV, float compute), because")
    many = jax.ShapeDtypeStruct((3, 5, 96), jnp.float32)
    assert "GEMM, int8 compute" in jq.explain(many, q, compute="int8")
    assert "transposed" in jq.explain(q, jnp.ones(8))


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_the_platform_is_chosen_at_lowering(platform, operands):
    text = lowered(*operands, platform)
    assert "dot_general" in text
    assert library.TARGET not in text


@pytest.mark.usefixtures("native")
def test_native_by_name_raises_for_another_platform(operands):
    with pytest.raises(NotImplementedError, match="tpu"):
        lowered(*operands, "tpu", backend="native")


def test_the_environment_replaces_auto(operands, monkeypatch):
    monkeypatch.setenv("JAXQUANT_BACKEND", "jnp")
    assert library.TARGET not in lowered(*operands)
    assert jq.explain(*operands).startswith("jnp")
    monkeypatch.setenv("JAXQUANT_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"JAXQUANT_BACKEND='fastest'.*'native'"):
        jq.matmul(*operands)
    assert jq.matmul(*operands, backend="jnp").shape == (2, 8)


def test_a_group_that_native_cannot_take(normal):
    x, q = normal(2, 96), jq.quantize(normal(96, 8), Format("int4", group_size=48))
    assert jq.explain(x, q).startswith("jnp")
    assert "group_size=48 is not a multiple of 32" in jq.explain(x, q)
    with pytest.raises(ValueError, match=r"backend='native' cannot run.*group_size=48"):
        jq.matmul(x, q, backend="native")


def test_jnp_serves_when_native_cannot_load(normal, monkeypatch):
    monkeypatch.setattr(library, "load_failure", lambda: "this CPU lacks AVX2")
    x, q = normal(2, 41), jq.quantize(normal(41, 13), "int4")  # Shapes that nothing has cached.
    assert library.TARGET not in lowered(x, q)
    assert_close(x @ q, x @ reference.decode(q))
    assert "lacks AVX2" in jq.explain(x, q)
    with pytest.raises(ValueError, match="lacks AVX2"):
        jq.matmul(x, q, backend="native")


def test_the_jnp_back_end_exports(operands):
    x, q = operands
    product = jax.jit(lambda x: jq.matmul(x, q, backend="jnp"))
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 96"), x.dtype)
    exported = jax.export.export(product, platforms=("cpu", "cuda", "tpu"))(any_rows)
    assert_close(exported.call(x), x @ reference.decode(q))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_accelerator_branch_of_jnp(dtype, transposed, normal, monkeypatch):
    def take_default(*args, default, **platforms):
        return default(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", take_default)
    q = jq.quantize(normal(43, 43) * 1e-7, "nf4")  # Below float16's range, and not cached.
    x, q = normal(2, 43).astype(dtype), q.T if transposed else q
    matmul = functools.partial(jq.matmul, backend="jnp", preferred_element_type=jnp.float32)
    want = reference.f64(x) @ reference.decode(q)
    assert_close(matmul(x, q), want, 1e-2 if dtype == jnp.bfloat16 else 1e-5)


def test_importing_initialises_no_back_end():
    # Setting the device count fails once a back end exists.
    script = (
        "import jaxquant, jax; jax.config.update('jax_num_cpu_devices', 3);"
        "print(jax.device_count('cpu'))"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout == "3\n"
