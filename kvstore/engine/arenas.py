"""The arenas that a rank has mapped. One whose service is gone may still hold promised hits."""

import time
from collections import deque

from kvstore.engine.core import Core
from kvstore_kernels.host_buffer import HostBuffer

# The scheduler promises nothing from a service that is gone. These cover its noticing that, and
# a step's way from it to us.
_NOTICE_SECONDS = 1.0
_IDLE_SECONDS = 5.0


class Arenas:
    """Make it before the core attaches. It reads no clock but this machine's."""

    def __init__(self, core: Core, steps_in_flight: int) -> None:
        self._core = core
        # A step is planned only once the one so many before it has ended.
        self._step_starts = deque([0.0], maxlen=steps_in_flight + 1)
        # A scheduler on another machine may notice only by its heartbeat.
        is_alone = len(core.identity.local_ranks) == core.identity.num_ranks
        self._notice = _NOTICE_SECONDS + (0 if is_alone else core.config.service_timeout)
        # By the service's boot id: the arena, and when it was last known to be the current one.
        self._arenas: dict[str, tuple[HostBuffer, float]] = {}
        self._planned_after = 0.0
        self._idle_since: float | None = 0.0
        core.on_arena = self._keep
        self._drop_old()

    def get(self, boot_id: str) -> HostBuffer | None:
        self._keep_current()
        return self._arenas.get(boot_id, (None,))[0]

    def step_began(self) -> None:
        self._idle_since = None
        self._step_starts.append(time.monotonic())

    def step_ended(self) -> None:
        self._planned_after, self._idle_since = self._step_starts[0], time.monotonic()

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
            if idle or self._planned_after > seen_at + self._notice:
                self._arenas.pop(boot_id, None)
        self._core.timers.after(0.25, self._drop_old)
