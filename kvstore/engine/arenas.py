"""The arenas that a rank has mapped. One whose service is gone may still hold promised hits."""

import time

from kvstore.engine.core import Core
from kvstore_kernels.host_buffer import HostBuffer

# The scheduler promises nothing from a service that is gone. These cover its noticing that, and
# a step's way from it to us.
_NOTICE_SECONDS = 1.0
_IDLE_SECONDS = 5.0


class Arenas:
    """Make it before the core attaches."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # By the service's boot id: the arena, and when it was last known to be the current one.
        self._arenas: dict[str, tuple[HostBuffer, float]] = {}
        self._last_planned_at = 0.0
        self._idle_since: float | None = 0.0
        core.on_arena = self._keep
        self._drop_old()

    def get(self, boot_id: str) -> HostBuffer | None:
        self._keep_current()
        return self._arenas.get(boot_id, (None,))[0]

    def step_began(self) -> None:
        self._idle_since = None

    def step_ended(self, planned_at: float) -> None:
        self._last_planned_at, self._idle_since = planned_at, time.monotonic()

    def clear(self) -> None:
        self._arenas.clear()

    def _keep(self, boot_id: str, memory: HostBuffer) -> None:
        self._arenas[boot_id] = memory, time.monotonic()

    def _keep_current(self) -> None:
        """Until a slow service has answered, its arena looks like an old one and may be dropped."""
        link = self._core.attachment.last_link
        if link and (memory := link.arena):
            self._keep(link.boot_id, memory)

    def _drop_old(self) -> None:
        now, idle_since = time.monotonic(), self._idle_since
        self._keep_current()
        for boot_id, (_, seen_at) in list(self._arenas.items()):
            idle = idle_since is not None and now - max(idle_since, seen_at) > _IDLE_SECONDS
            if idle or self._last_planned_at > seen_at + _NOTICE_SECONDS:
                self._arenas.pop(boot_id, None)
        self._core.timers.after(0.25, self._drop_old)
