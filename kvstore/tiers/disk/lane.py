"""Threads for one kind of call to one drive. Such a call cannot be cut short, and may hang."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvstore_workers.threads import started_pool

T = TypeVar("T")

_POLL_SECONDS = 0.05


class Lane:
    def __init__(self, name: str, threads: int, timeout: float) -> None:
        self._pool, self._timeout = started_pool(name, threads), timeout
        # When each busy thread last made progress.
        self._running: dict[int, float] = {}
        # Those that have not ended. Never cancel one: it must end only when its thread is done.
        self.jobs: dict[asyncio.Future[Any], Future[Any]] = {}

    @property
    def stalled(self) -> bool:
        now = time.monotonic()
        return now - min(self._running.copy().values(), default=now) > self._timeout

    def note_progress(self) -> None:
        self._running[threading.get_ident()] = time.monotonic()

    def start(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        def run() -> T:
            self.note_progress()
            try:
                return work(*arguments)
            finally:
                del self._running[threading.get_ident()]

        submitted = self._pool.submit(run)
        self.jobs[job := asyncio.wrap_future(submitted)] = submitted
        job.add_done_callback(self.jobs.pop)
        return job

    async def finish(self, jobs: Iterable["asyncio.Future[Any]"]) -> None:
        """Wait for them, or for a stall. Those that have not started by then never will."""
        pending = set(jobs)
        while pending:
            await asyncio.wait(pending, timeout=_POLL_SECONDS)
            # A job that is done may not have run its callbacks yet. The first of them unlists it.
            pending.intersection_update(self.jobs)
            if self.stalled:
                called_off = [job for job in pending if self.jobs[job].cancel()]
                if called_off:
                    await asyncio.wait(called_off)
                return

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
