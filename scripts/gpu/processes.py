"""Runs a command until a deadline, and leaves none of its processes behind."""

import ctypes
import resource
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

_PR_SET_CHILD_SUBREAPER = 36


def run(
    command: Sequence[str | Path], deadline: float, log: IO[str], stdout: IO[str] | None = None
) -> int | None:
    """The exit status, or None if it was stopped at the deadline, a `time.monotonic()` value."""
    # A private service has its own session, so a signal to the process group would miss it.
    # As a subreaper we become the parent of every orphan, and can find it among our children.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # A core dump would hold the whole arena.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout or log, stderr=log)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # Python's faulthandler logs where each thread is.
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        return None
    finally:
        _kill_descendants()


def _kill_descendants() -> None:
    import psutil  # It may come from the kit, which is unpacked after this module is imported.

    # A process that is stuck in the GPU's driver may never die, so the wait is bounded.
    deadline = time.monotonic() + 5
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=1)
