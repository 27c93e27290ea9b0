"""A prefetch inside an engine: its deadline, its ranks' agreement, and its public handle."""

import asyncio
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.results import PrefetchResult, Reason
from kvstore.engine.core import Core
from kvstore_workers.interrupts import uninterrupted
from kvstore_workers.timers import Timer

L = TypeVar("L")

# How long past its deadline a rank waits to hear what was agreed.
_VERDICT_GRACE = 0.06
_LAST_CALL = 0.02


class Prefetch(ABC, Generic[L]):
    """Runs, ends on this rank, is settled with the other ranks, and is taken or let go.

    All of its state is under the core's lock, which the abstract methods are called with.
    """

    def __init__(self, core: Core, span: Span, priority: int) -> None:
        self.core, self.span, self.priority = core, span, int(priority)
        # Whether other ranks must agree on the hit.
        self.together = core.identity.num_ranks > 1
        self.reason: Reason | None = None
        self.num_blocks = 0
        self.ended = False
        self._waiters: list[Callable[[None], None]] = []
        self._timer: Timer | None = None
        self._taken: L | None = None
        self._unwanted = self._delivered = False
        # Whether a caller is blocked on the result.
        self.awaited = False
        # Whether taking the result counts as a request. One rank speaks for all.
        self.reports_usage = not core.identity.rank

    @abstractmethod
    def begin(self, timeout: float) -> None: ...

    @abstractmethod
    def halt(self) -> int:
        """Stop fetching, and return how many blocks are ready."""

    @abstractmethod
    def keep(self, count: int) -> None:
        """Let go of all but the first `count` ready blocks."""

    @abstractmethod
    def hand_over(self) -> L: ...

    @abstractmethod
    def state(self) -> PrefetchResult: ...

    @uninterrupted
    def start(self, timeout: float) -> None:
        # Each stage ends a little before the next, so that its last word arrives in time.
        margin = min(timeout / 10, 0.1)
        with self.core.lock:
            self.core.require_open()
            self.core.running[self] = self.cancel
            self._give_up = time.monotonic() + timeout + _VERDICT_GRACE
            if self.together:
                self._topic = self.core.topic(self.span)
                self._votes_close = time.time() + timeout - margin
                timeout -= 2 * margin
            if self.core.attachment.mode is Mode.OFF:
                self.end(Reason.MISS)
            else:
                self.begin(timeout - margin)
            if not self.ended:
                self._timer = self.core.timers.after(timeout, lambda: self.end(Reason.TIMEOUT))

    def end(self, reason: Reason) -> None:
        with self.core.lock:
            if self.ended:
                return
            self.ended = True
            self._cancel_timer()
            count, attachment = self.halt(), self.core.attachment
            reason = Reason.COMPLETE if count == len(self.span) else reason
            if self.together:
                if self.core.closed or not attachment.link:
                    count, reason = 0, Reason.MISS
                if link := attachment.last_link:
                    link.vote(self._topic, count, reason, self._votes_close, self._settle)
            if not (self.together and count):  # With 0 blocks, other ranks' votes cannot matter.
                self._settle(count, reason)
            elif not self.reason:
                wait = self._give_up - time.monotonic()
                self._timer = self.core.timers.after(wait, self._last_call)

    @uninterrupted
    def cancel(self) -> None:
        self.end(Reason.CANCELLED)
        if self.core.closed or self.core.forked:  # No agreement of the ranks can reach us.
            self._settle(0, Reason.CANCELLED)

    def take(self) -> L:
        self.awaited = True
        if not self.reason:
            # Not a Future, whose lock an interrupted caller could keep, and so block the timers.
            settled: SimpleQueue[None] = SimpleQueue()
            self.when_settled(settled.put)
            settled.get()
        taken = self._hand_over_once()
        self._delivered = True
        return taken

    def when_settled(self, wake: Callable[[None], None]) -> None:
        with self.core.lock:
            if self.reason:
                wake(None)
            else:
                self._waiters.append(wake)

    def let_go(self) -> None:
        """Nobody will take the result. A fetch under way goes on, and warms the cache."""
        with self.core.lock:
            self._unwanted = True
            if self.reason and not self._delivered:
                self.keep(0)

    @uninterrupted
    def _hand_over_once(self) -> L:
        with self.core.lock:
            if self._taken is None:
                self._taken = self.hand_over()
                if self.reports_usage:
                    tokens = len(self.span) * self.core.config.block_size
                    self.core.attachment.usage.note_hit(self.span.tenant, self.state(), tokens)
            return self._taken

    def _last_call(self, due: float = 0, moment: float = _LAST_CALL / 2) -> None:
        """If this timer fired late, wait again: the ranks' result may be unread.

        Each wait is twice the last, so that timers which are always late cannot put the end off.
        """
        now = time.monotonic()
        with self.core.lock:
            if now - due < moment / 2:
                self._settle(0, Reason.TIMEOUT)
            elif not self.reason:
                again = partial(self._last_call, now + 2 * moment, 2 * moment)
                self._timer = self.core.timers.after(2 * moment, again)

    def _settle(self, count: int, reason: Reason) -> None:
        with self.core.lock:
            if self.reason:
                return
            self._cancel_timer()
            del self.core.running[self]
            self.num_blocks, self.reason = count, reason
            try:
                self.keep(0 if self._unwanted else count)
                self.on_settled()
            finally:
                while self._waiters:
                    self._waiters.pop()(None)

    def on_settled(self) -> None:
        pass

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


class Job(Generic[L]):
    """A prefetch. It ends by its timeout, with the longest ready prefix, and never raises."""

    def __init__(self, prefetch: Prefetch[L]) -> None:
        self._prefetch = prefetch
        weakref.finalize(self, prefetch.core.abandoned.append, prefetch.let_go).atexit = False

    @property
    def reason(self) -> Reason | None:
        """None while it runs."""
        return self._prefetch.reason

    def done(self) -> bool:
        return self.reason is not None

    def state(self) -> PrefetchResult:
        """How far it has got, and where the blocks came from."""
        with self._prefetch.core.lock:
            return self._prefetch.state()

    def cancel(self) -> None:
        """End it now. `result` still gives the prefix that was ready."""
        self._prefetch.cancel()

    def result(self) -> L:
        """Wait for the end, and take the lease. It is the caller's to release."""
        return self._prefetch.take()

    def __await__(self) -> Generator[Any, None, L]:
        settled: Future[None] = Future()
        settled.set_running_or_notify_cancel()
        self._prefetch.when_settled(settled.set_result)
        yield from asyncio.wrap_future(settled).__await__()
        return self.result()
