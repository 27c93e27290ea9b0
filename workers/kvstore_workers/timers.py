"""Deadlines for code that has no event loop."""

import heapq
import itertools
import math
import time
from collections.abc import Callable

from kvstore_workers.interrupts import SafeCondition
from kvstore_workers.threads import start_loop

# A lock refuses to wait for centuries.
_LONGEST_WAIT_SECONDS = 86400.0


class Timer:
    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        """It may still fire if it is due already."""
        self.action = None


class Timers:
    """Runs short actions on one thread."""

    def __init__(self, name: str) -> None:
        self._changed = SafeCondition()
        self._queue: list[tuple[float, int, Timer]] = []
        self._ties = itertools.count()
        self._sweep_at = 1024
        self._closed = False
        self._thread = start_loop(name, self._run_next)

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        if math.isnan(seconds):  # It would break the queue's order.
            raise ValueError("a timer needs a number of seconds, not nan")
        timer, due = Timer(action), time.monotonic() + float(seconds)
        with self._changed:
            if len(self._queue) > self._sweep_at:
                self._queue = sorted(entry for entry in self._queue if entry[2].action)
                self._sweep_at = 1024 + 2 * len(self._queue)
            heapq.heappush(self._queue, (due, next(self._ties), timer))
            if self._queue[0][2] is timer:
                self._changed.notify()
        return timer

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify()
        self._thread.join()

    def _run_next(self) -> bool:
        if not (timer := self._next_due()):
            return False
        action, timer.action = timer.action, None
        if action:
            action()
        return True

    def _next_due(self) -> Timer | None:
        with self._changed:
            while not self._closed:
                wait = self._queue[0][0] - time.monotonic() if self._queue else math.inf
                if wait <= 0:
                    return heapq.heappop(self._queue)[2]
                self._changed.wait(min(wait, _LONGEST_WAIT_SECONDS))
        return None
