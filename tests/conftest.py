import jax
import numpy as np
import pytest

from jaxquant.kernels.native.library import load_failure

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption(
        "--require-native", action="store_true", help="fail, not skip, without the native kernel"
    )


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("JAXQUANT_BACKEND", raising=False)
    monkeypatch.delenv("JAXQUANT_INTERPRET", raising=False)


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    # Each holds memory mappings, of which a process may have only so many.
    yield
    jax.clear_caches()


@pytest.fixture
def native(request):
    if failure := load_failure():
        stop = pytest.fail if request.config.getoption("--require-native") else pytest.skip
        stop(f"no native kernel: {failure}")


@pytest.fixture(params=["jnp", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
