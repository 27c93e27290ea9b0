"""Threads for one kind of call to one Redis server."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvstore.core.turns import Place, Turns
from kvstore_workers.threads import started_pool

T = TypeVar("T")


class Lane:
    """A thread pool whose calls start in the order of their places, and not of their arrival."""

    def __init__(self, name: str, threads: int) -> None:
        self._waiting = Turns[tuple[Future[Any], Callable[[], Any]]](
            lambda call: not call[0].cancelled()
        )
        self._lock = threading.Lock()
        self._pool = started_pool(name, threads)

    def submit(self, place: Place, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.push(place, (future, function))
        self._pool.submit(self._run_next)
        return future

    def close(self, run_queued: bool) -> None:
        self._pool.shutdown(wait=False, cancel_futures=not run_queued)
        with self._lock:
            while not run_queued and (call := self._waiting.pop()):
                call[0].cancel()

    def _run_next(self) -> None:
        with self._lock:
            call = self._waiting.pop()
        if call and call[0].set_running_or_notify_cancel():
            future, function = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
