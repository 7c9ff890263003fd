"""The folders in which the commands keep things between runs."""

import os
from pathlib import Path

from jaxquant.calibration import workdir

_KEPT_CALIBRATIONS = 3


def private_folder(name: str) -> Path | None:
    """None unless it is the user's alone, since whoever can write there decides what is run."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = home / "jaxquant" / name
    if not folder.is_absolute():
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return None if is_shared else folder


def calibration_folder() -> Path:
    """Calibrations take gigabytes, so all but the latest few are deleted."""
    if (folder := private_folder("calibration")) is None:
        raise OSError(
            "Calibration needs a folder of your own, and ~/.cache/jaxquant is none. Point "
            "XDG_CACHE_HOME to one."
        )
    workdir.remove_oldest(folder, _KEPT_CALIBRATIONS)
    return folder
