"""A rank's saves by tenant, so that an erasure can stop one tenant's alone."""

from collections import deque
from collections.abc import Callable
from functools import partial

from kvstore.engine.core import Core
from kvstore.engine.erasures import Erased
from kvstore.engine.save import Save
from kvstore_workers.interrupts import uninterrupted

_POLL_SECONDS = 0.005


class RunningSaves:
    """Thread-safe."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._saves: deque[tuple[Save, bytes]] = deque()

    @uninterrupted
    def start(self, save: Save, tenant: bytes) -> None:
        with self._core.lock:
            while self._saves and self._saves[0][0].done():
                self._saves.popleft()
            save.start()
            self._saves.append((save, tenant))

    def stop(self, erased: Erased, then: Callable[[], None] = lambda: None) -> None:
        """It does not wait. `then` is called once those saves have sent their last message."""
        with self._core.lock:
            saves = [save for save, tenant in self._saves if erased.covers(tenant)]
            for save in saves:
                save.stop()
        self._after(saves, then)

    def _after(self, saves: list[Save], then: Callable[[], None]) -> None:
        # A batch that is being copied cannot be cut short.
        if left := [save for save in saves if not save.done()]:
            self._core.timers.after(_POLL_SECONDS, partial(self._after, left, then))
        else:
            then()
