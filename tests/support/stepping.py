"""Holding the command still at a chosen point of its work, however fast or busy the machine is."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support.command import tool

Run = subprocess.Popen[bytes]


def _stops(run: Run) -> bool:
    """Waits until the run has stopped after a write, or has ended."""
    status = os.waitpid(run.pid, os.WUNTRACED)[1]
    if not os.WIFSTOPPED(status):
        run.returncode = os.waitstatus_to_exitcode(status)
    return run.returncode is None


@contextmanager
def held_when(reached: Callable[[], bool], *arguments: object, **options: Any) -> Iterator[Run]:
    """Stops the command at the first write after which `reached` holds. Unless it is let finish, it is killed there."""
    with subprocess.Popen([tool("stepping_tool"), *map(str, arguments)], stdin=subprocess.DEVNULL, **options) as run:
        try:
            while _stops(run) and not reached():
                os.kill(run.pid, signal.SIGCONT)
            assert run.returncode is None, f"it exited with {run.returncode} before it got there"
            yield run
        finally:
            run.kill()


def finish(run: Run) -> int:
    """Lets a held run go on to its end, and gives its exit status."""
    while True:
        os.kill(run.pid, signal.SIGCONT)
        if not _stops(run):
            return run.returncode


def has_weights(output: Path) -> bool:
    """Whether an unfinished folder has more than headers."""
    return any(path.read_bytes()[65536:].strip(b"\0") for path in output.glob("*.safetensors.partial"))
