"""Keeps compiled programs on disk, so that a command's second start is quick."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxquant.cli.user_cache import private_folder

_MOST_PROGRAMS = 100  # A model needs a few for each size of its KV cache.


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Uses JAX's persistent cache in the user's cache folder, unless they have set one up."""
    is_configured = jax.config.jax_compilation_cache_dir is not None
    is_wanted = jax.config.jax_enable_compilation_cache and not is_configured
    if not is_wanted or not (folder := private_folder("programs")):
        yield
        return
    _remove_old_programs(folder, kept=_MOST_PROGRAMS)
    show_warning = warnings.showwarning

    def show_or_repair(message: Any, *details: Any, **more: Any) -> None:
        # A full disk or a killed process leaves half a file, which JAX would never write again.
        if "persistent compilation cache entry" in str(message):
            _remove_old_programs(folder, kept=0)
        else:
            show_warning(message, *details, **more)

    least_seconds = jax.config.jax_persistent_cache_min_compile_time_secs
    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*persistent compilation cache entry")
        warnings.showwarning = show_or_repair
        _configure(str(folder), least_seconds=0)
        try:
            yield
        finally:
            _configure(None, least_seconds)


def _configure(folder: str | None, least_seconds: float) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
    reset_cache()


def _remove_old_programs(folder: Path, kept: int) -> None:
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        programs = sorted(folder.glob("*-cache"), key=lambda file: -file.stat().st_atime)
        for file in programs[kept:]:
            file.unlink()
