"""Background threads that outlive their errors, and pools of threads."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

log = logging.getLogger(__name__)

# So that an error which keeps coming back takes neither a core nor the disk.
_PAUSE_AFTER_ERROR_SECONDS = 0.1


def started_pool(name: str, threads: int) -> ThreadPoolExecutor:
    """Starting a thread blocks the event loop, and a pool starts most just when a tier stalls."""
    pool, started = ThreadPoolExecutor(threads, name), threading.Event()
    try:
        for _ in range(threads):
            pool.submit(started.wait)
    finally:
        started.set()
    return pool


def start_loop(name: str, step: Callable[[], bool]) -> threading.Thread:
    """Call `step` on a new thread until it returns False. An error is logged, and ends nothing."""

    def run() -> None:
        while True:
            try:
                if not step():
                    return
            except BaseException:
                log.exception("the thread %s met an error, and carries on", name)
                time.sleep(_PAUSE_AFTER_ERROR_SECONDS)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
