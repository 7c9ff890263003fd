"""What every writer needs to replace a file: a place for the draft, and the old permissions."""

import contextlib
import ctypes
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

SCRATCH_PREFIX = ".jaxquant-"

# Unlike Ctrl-C, these end Python without running any `finally`.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# `signal.getsignal` does not see a handler set from C, such as that of JAX's preemption notices.
_handler_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)


@contextlib.contextmanager
def scratch_folder(parent: Path, undo: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """A private, hidden folder. On leaving, or on SIGTERM, `undo` is called and it is removed."""
    scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))

    def remove() -> None:
        undo()
        shutil.rmtree(scratch, ignore_errors=True)

    with _before_stopping(remove):
        try:
            yield scratch
        finally:
            remove()


@contextlib.contextmanager
def _before_stopping(clean_up: Callable[[], None]) -> Iterator[None]:
    """Calls `clean_up` if a signal is about to end the process. A program's own handlers stay."""

    def stop(number: int, _: object) -> None:
        clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # A container's first process outlives that signal.

    can_handle = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _STOP_SIGNALS if can_handle and not _handler_address(number)]
    try:
        for number in unhandled:
            signal.signal(number, stop)
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def copy_permissions(old: Path, new: Path) -> None:
    """Gives `new` the owner, group, mode and access list of `old`, as far as this user may."""
    wanted = old.stat()
    if hasattr(os, "chown"):
        for owner in (-1, wanted.st_uid):  # Only root may give a file away.
            with contextlib.suppress(OSError):
                os.chown(new, owner, wanted.st_gid)
    shutil.copystat(old, new)
    os.utime(new)  # It copied the times too.
    if new.stat().st_gid != wanted.st_gid:
        new.chmod(wanted.st_mode & ~stat.S_IRWXG)  # Those rights were another group's.
