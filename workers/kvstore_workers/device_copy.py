"""The thread on which an engine copies blocks in one direction."""

import heapq
import itertools
import logging
from typing import Protocol

from kvstore_workers.interrupts import SafeCondition
from kvstore_workers.threads import start_loop

log = logging.getLogger(__name__)


class Copy(Protocol):
    priority: int

    def step(self) -> bool:
        """Move one batch, and say whether there may be more to do right now."""

    def fail(self, error: Exception) -> None:
        """`step` raised."""


class CopyLoop:
    """Steps the most urgent copy, and among equals the oldest, one batch at a time."""

    def __init__(self, name: str) -> None:
        self._changed = SafeCondition()
        self._queue: list[tuple[int, int, Copy]] = []
        self._queued: set[Copy] = set()
        self._arrivals = itertools.count()
        self._closed = False
        self._stepping: Copy | None = None
        self._lost: Exception | None = None
        self._thread = start_loop(name, self._step_next)

    def wake(self, copy: Copy) -> None:
        if self._lost:
            copy.fail(self._lost)
        else:
            self._push(copy, next(self._arrivals))

    def fail_all(self, error: Exception) -> None:
        """For a forked child, which lacks the thread: fail every copy, now and from now on."""
        self._lost = error
        for copy in filter(None, {self._stepping, *self._queued}):
            copy.fail(error)

    def close(self, timeout: float) -> bool:
        """Finish what is queued. False if a copy is still running after `timeout`."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _push(self, copy: Copy, arrival: int) -> None:
        with self._changed:
            if copy not in self._queued:
                self._queued.add(copy)
                heapq.heappush(self._queue, (copy.priority, arrival, copy))
                self._changed.notify()

    def _step_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                return False
            _, arrival, copy = heapq.heappop(self._queue)
            self._stepping = copy
            self._queued.remove(copy)
        try:
            if copy.step():
                self._push(copy, arrival)
        except Exception as error:
            log.exception("a copy between the device and host memory failed")
            copy.fail(error)
        finally:
            self._stepping = None
        return True
