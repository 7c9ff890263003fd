import functools
import gc
import os
import shlex

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from harness import emulation
from jaxquant import compat
from jaxquant.native import library

pytest_plugins = ["pytester", "tests.sampling"]

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Source lines in a program serve only profilers, and are slow to write.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many objects that last, which the collector would look through again and again.
gc.set_threshold(50_000, 20, 20)

INTERPRETED = {"sm_90": "pallas_gpu", "sm_80": "pallas_gpu", "v5e": "pallas_tpu"}


def pytest_addoption(parser):
    parser.addoption(
        "--require-native", action="store_true", help="fail, not skip, without the native kernel"
    )
    parser.addoption(
        "--require-llama-cpp", action="store_true", help="fail, not skip, without its programs"
    )
    parser.addoption(
        "--gpu", action="store_true", help="run on the default device, as `make gpu-check` does"
    )
    parser.addoption(
        "--emulate", metavar="COMMAND", help="runs the native kernel's calls, as in `make test-arm`"
    )
    parser.addoption(
        "--compilation-cache", metavar="FOLDER", help="keep compiled programs there, and reuse them"
    )


def pytest_configure(config):
    if not config.getoption("--gpu"):
        jax.config.update("jax_platforms", "cpu")
    if command := config.getoption("--emulate"):
        jax.ffi.ffi_call = functools.partial(emulation.ffi_call, shlex.split(command))
    if folder := config.getoption("--compilation-cache"):
        keep_compiled_programs(config, folder)


def keep_compiled_programs(config, folder):
    """Shares programs between test files, workers and runs.

    A program only names the native kernel and its callbacks, which are looked up when it is loaded,
    so a change to either is tested at once.
    """
    # It must be absolute, since tests change the working directory.
    jax.config.update("jax_compilation_cache_dir", os.path.abspath(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    # A worker may find an entry that another is still writing. It then compiles the program itself.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


def pytest_generate_tests(metafunc):
    """`kernel` is each back end in turn, and `float_kernel` each that takes float weights."""
    for name, on_cpu, interpreted in (
        ("kernel", ["jnp", "native"], INTERPRETED),
        ("float_kernel", ["jnp"], ["sm_90", "sm_80"]),
    ):
        if name in metafunc.fixturenames:
            marked = [pytest.param(device, marks=pytest.mark.interpreted) for device in interpreted]
            choices = ["pallas_gpu"] if metafunc.config.getoption("--gpu") else on_cpu + marked
            metafunc.parametrize(name, choices, indirect=True)


@pytest.fixture(autouse=True)
def default_backend(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("JAXQUANT_TUNING", str(tmp_path_factory.getbasetemp() / "untuned.json"))
    monkeypatch.delenv("JAXQUANT_BACKEND", raising=False)
    monkeypatch.delenv("JAXQUANT_INTERPRET", raising=False)
    # Results are then the same on every CPU. Tests of the others ask for the `unit` fixture.
    monkeypatch.setenv(library.UNIT_VARIABLE, "none")


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    # Each holds memory mappings, of which a process may have only so many.
    yield
    jax.clear_caches()


@pytest.fixture
def no_compilation_cache():
    """For tests that serialize an executable, which loses its code if it came from the cache."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    reset_cache()


@pytest.fixture
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):  # Flax and Equinox rely on it.
        yield


@pytest.fixture
def native(request):
    if failure := library.load_failure():
        stop = pytest.fail if request.config.getoption("--require-native") else pytest.skip
        stop(f"no native kernel: {failure}")


@pytest.fixture(params=["dots", "amx", "stand_in"])
def unit(request, native, monkeypatch):
    """Each way of multiplying bfloat16 values that this CPU has."""
    monkeypatch.setenv(library.UNIT_VARIABLE, request.param)
    if library.bfloat16_unit().name != request.param.upper() or request.config.getoption(
        "--emulate"
    ):
        pytest.skip("this CPU lacks it")
    jax.clear_caches()  # A program keeps the unit that it was lowered with.
    yield library.bfloat16_unit()
    jax.clear_caches()


@pytest.fixture(params=["jnp", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def interpret(monkeypatch):
    """Runs a device's kernels in the interpreter from now on, and returns their back end's name."""

    def start(device):
        if not (compat.HAS_MOSAIC if device == "v5e" else compat.INTERPRETS_GPU_KERNELS):
            pytest.skip("this JAX is too old for the interpreter")
        monkeypatch.setenv("JAXQUANT_INTERPRET", device)
        return INTERPRETED[device]

    return start


def select_kernel(request, interpret):
    if request.param == "native":
        request.getfixturevalue("native")
    if request.param == "pallas_gpu" and jax.default_backend() == "cpu":  # A rehearsal.
        return interpret("sm_90")
    return interpret(request.param) if request.param in INTERPRETED else request.param


kernel = pytest.fixture(select_kernel, name="kernel")
float_kernel = pytest.fixture(select_kernel, name="float_kernel")


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
