"""Runs a test's function, or the command, in new processes on this machine."""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax


def run_two(fn: Callable[..., None], *args: str) -> list[Any]:
    """Each calls `fn(index, address, *args)`. Returns the JSON that each printed last."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    calls = (f"{fn.__name__}{(index, address, *args)!r}" for index in (0, 1))
    scripts = (f"from {fn.__module__} import {fn.__name__}; {call}" for call in calls)
    processes = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment)
        for script in scripts
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def join(index: int, address: str) -> None:
    """`fn` starts with this."""
    jax.config.update("jax_platforms", "cpu")
    options: Any = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, index, initialization_timeout=100, **options)


def peak_bytes(*arguments: object) -> int:
    """The most that a new process which runs the command holds, with the pages of mapped files."""
    program = "from jaxquant.cli import main; main(); print(open('/proc/self/status').read())"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, *map(str, arguments)], text=True
    )
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", printed)[0])
