"""Builds the optional native CPU kernel. Everything else is in pyproject.toml."""

import importlib.util
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("jaxquant/kernels/native")


def native_kernel() -> Extension:
    jaxlib = importlib.util.find_spec("jaxlib").submodule_search_locations[0]
    return Extension(
        "jaxquant.kernels.native._kernel",
        sources=sorted(map(str, NATIVE.glob("*.cc"))),
        depends=sorted(map(str, NATIVE.glob("*.h"))),
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing"),
            *("-Wall", "-Wextra", "-Wshadow", "-isystem", f"{jaxlib}/include"),
        ],
        language="c++",
        optional=True,  # If it cannot be compiled, the jnp back end serves.
        py_limited_api=True,  # It is loaded with ctypes, so one build serves every Python.
    )


class BuildOnce(build_ext):
    """Editable installs share the kernel in the checkout, so only the first need compile it."""

    def run(self) -> None:
        built = [path.stat().st_mtime for path in NATIVE.glob("*.so")]
        sources = [Path(__file__), *NATIVE.glob("*.cc"), *NATIVE.glob("*.h")]
        is_current = built and min(built) > max(path.stat().st_mtime for path in sources)
        if not (self.editable_mode and is_current):
            super().run()


setup(
    cmdclass={"build_ext": BuildOnce},
    ext_modules=[native_kernel()] if platform.machine() == "x86_64" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
