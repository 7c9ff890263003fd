"""A setting for the whole process, which only a program may make, and not the library."""

import os


def let_idle_threads_sleep() -> None:
    """After each Cholesky factorization, OpenBLAS would spin on the cores that XLA needs next.

    It reads this when JAX first loads it. The number is the binary logarithm of its cycles.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
