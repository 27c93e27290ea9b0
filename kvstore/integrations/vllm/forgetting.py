"""Erasures and clears, as vLLM's scheduler carries them out.

The engine may be in a long step, paused or impossible to wake. So the service has its answer at
once, unless the workers have been told to save that tenant's blocks. That is safe: the blocks go
before the next request is let in, and requests that are in already leave nothing behind.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kvstore.core.session import Forget, Forgotten
from kvstore.engine.erasures import Erased, Erasures
from kvstore.engine.save_fence import Forgetting
from kvstore.integrations.vllm.block_tenants import BlockTenants
from kvstore.integrations.vllm.engine_loop import EngineLoop
from kvstore.integrations.vllm.pins import Pins
from kvstore.integrations.vllm.saves import Saves


class Forgetter:
    """`forget` and `is_due` are for any thread, and the rest for the scheduler's.

    `on_erased` is given the blocks that have left vLLM's cache, and ends hints.
    """

    def __init__(
        self,
        pool: Any,
        pins: Pins,
        saves: Saves,
        loop: EngineLoop,
        on_erased: Callable[[Erased, list[Any]], None],
    ) -> None:
        self._pool, self._saves, self._loop, self._on_erased = pool, saves, loop, on_erased
        self._erasures, self._lock = Erasures(), threading.Lock()
        self.tenants = BlockTenants(pool, pins, self._erasures)
        self._due: deque[tuple[Forget, Erased]] = deque()
        self._unanswered: deque[Callable[[], None]] = deque()
        self._is_planning = False
        # What the next step confirms to the workers.
        self._done: dict[str, bytes] = {}
        self._steps = self._cleared_after = 0
        # Routers hear of removed blocks only with a step.
        self.has_events = False

    @property
    def is_due(self) -> bool:
        """Whether vLLM's tables may still list blocks that it will not serve."""
        return any(erased for _, erased in self._due.copy())

    def forget(self, what: Forget, tell: Callable[[Forgotten], None]) -> None:
        erased = self._erasures.unseen(what)
        count = len(self.tenants.cached(erased)) if erased else 0
        self._queue(what)
        # In this order: a step that is planned from now on carries the erasure out first.
        named = Erased(what.everything, frozenset(what.erasures.values()))
        if self._is_planning or self._saves.any_for(named):
            self._unanswered.append(partial(tell, Forgotten(count)))
        else:
            tell(Forgotten(count))
        self._loop.wake(even_at_rest=True)

    def hear(self, awaited: Iterable[Forgetting]) -> None:
        """From workers, which a service asks while it has no session with us."""
        for each in awaited:
            self._queue(Forget(each.cleared_after > self._cleared_after, each.erasures))
            self.carry_out()
        self.carry_out()

    def carry_out(self) -> None:
        """Not between vLLM's lookup for a request and its allocation."""
        answers = len(self._unanswered)  # Any that come later may not be in `_due` yet.
        while self._due:
            what, erased = self._due[0]
            if erased:
                self._erasures.begin_epoch(erased)
                self._saves.drop_requests(self.tenants.is_erased)
                self._on_erased(erased, self.tenants.evict(erased))
                self.has_events = bool(self._pool.kv_event_queue)
            if erased.everything:
                self._cleared_after = self._steps
            self._done |= what.erasures
            self._due.popleft()
        if answers and not self._saves.has_erased:
            for _ in range(answers):
                self._unanswered.popleft()()

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Around the making of a step, which may order saves."""
        self._is_planning = True
        try:
            self.carry_out()
            yield
        finally:
            self._is_planning = False

    def confirm(self, brings_kv: bool) -> tuple[int, Forgetting]:
        """For each worker's `SaveFence.begin_step`."""
        done, self._done, self.has_events = self._done, {}, False
        self._steps += brings_kv
        return self._steps, Forgetting(done, self._cleared_after)

    def _queue(self, what: Forget) -> None:
        with self._lock:  # Another machine's service may repeat it, and be answered at once.
            self._due.append((what, self._erasures.see(what)))
