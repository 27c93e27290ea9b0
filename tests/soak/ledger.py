"""What a worker process tells the run: its counts, its slow calls and what went wrong."""

import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

from soak.content import wrong_blocks
from soak.plan import HANG_SECONDS

_WORTH_TELLING = 0.002


class Ledger:
    def __init__(self, pipe):
        self._pipe, self._lock = pipe, threading.RLock()
        self._counts = Counter()
        self._calls, self._hung = {}, set()

    def send(self, kind, *body):
        with self._lock:
            self._pipe.send((kind, *body))

    def count(self, **counts):
        with self._lock:
            self._counts.update(counts)

    def flush(self):
        """Calls that still run are told of too, or a kill could hide one that hangs."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
            self.send("counts", counts)
            for call in self._calls.values():
                self._tell_if_over(*call)
                self._tell_if_hung(*call)

    def keep_flushing(self):
        while True:
            time.sleep(0.1)
            self.flush()

    @contextmanager
    def timed(self, name, timeout, service=None):
        """`service` is the one that a router waits for, with some grace if that is paused."""
        call, thread = (name, time.monotonic(), timeout, service), threading.get_ident()
        with self._lock:
            self._calls[thread] = call
        try:
            yield
        finally:
            with self._lock:
                del self._calls[thread]
                self._tell_if_over(*call)
                self._counts["calls"] += 1

    def check(self, model, keys, blocks):
        if wrong := wrong_blocks(model, keys, blocks):
            self.send("wrong", [keys[position].hex() for position in wrong])

    def _tell_if_over(self, name, started, timeout, service):
        ended = time.monotonic()
        if ended - started - timeout > _WORTH_TELLING:
            self.send("overrun", name, started, started + timeout, ended, service)

    def _tell_if_hung(self, name, started, timeout, _):
        if time.monotonic() > started + timeout + HANG_SECONDS and started not in self._hung:
            self._hung.add(started)
            self.send("hang", name)


class Load:
    """Threads that each repeat a request, and can be told to rest."""

    def __init__(self, ledger, requests, pause):
        self._ledger, self._pause = ledger, pause
        self._go = threading.Event()
        self._busy = [threading.Lock() for _ in requests]
        for arguments in zip(requests, self._busy, strict=True):
            threading.Thread(target=self._repeat, args=arguments, daemon=True).start()

    def run(self):
        self._go.set()

    def rest(self):
        """Returns once no request is under way."""
        self._go.clear()
        for busy in self._busy:
            with busy:
                self._ledger.flush()

    def _repeat(self, request, busy):
        while self._go.wait():
            started = time.monotonic()
            with busy:
                try:
                    if self._go.is_set():
                        request()
                except Exception:
                    self._ledger.send("error", traceback.format_exc())
            time.sleep(self._pause(time.monotonic() - started))
