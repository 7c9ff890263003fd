"""Builds the optional native CPU kernel. Everything else is in pyproject.toml."""

import importlib.util
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("jaxquant/native")
IS_SUPPORTED = platform.machine() in ("x86_64", "aarch64", "arm64")


def native_kernel() -> Extension:
    jaxlib = importlib.util.find_spec("jaxlib").submodule_search_locations[0]
    return Extension(
        "jaxquant.native._kernel",
        sources=sorted(map(str, NATIVE.glob("*.cc"))),
        depends=sorted(map(str, NATIVE.glob("*.h"))),
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing"),
            *("-fno-math-errno", "-fno-trapping-math"),  # For the loops of plain_loops.h.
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

    def build_extension(self, extension: Extension) -> None:
        """Compiles a file on each core. Those of the products take longest, so they go first."""
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            sources = sorted(
                sources, key=lambda name: not Path(name).stem.startswith(("avx", "neon"))
            )
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda name: compile_files([name], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildOnce},
    ext_modules=[native_kernel()] if IS_SUPPORTED else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
