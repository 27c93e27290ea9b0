"""A prefetch that stops in host memory, for an engine that allocates its own blocks."""

from typing import Self

from kvstore.client.link import HostLease
from kvstore.core.results import PrefetchResult, Reason
from kvstore.engine.core import Core
from kvstore.engine.job import Prefetch
from kvstore.engine.load import Load
from kvstore_workers.interrupts import uninterrupted


class Hit:
    """A lease on `num_blocks` leading blocks, verified and pinned in host memory."""

    def __init__(self, core: Core, lease: HostLease | None, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._core, self._lease = core, lease
        self._released = False
        self._loads = 0

    def positions(self, group: int = 0) -> range:
        """Which of a layer group's own blocks the hit has: all, a window's, or the last state."""
        return self._core.reach_of(group).needed(self.num_blocks)

    @uninterrupted
    def release(self) -> None:
        """Safe to repeat, and to call while a load runs: the pins end when the load does."""
        with self._core.lock:
            self._released = True
            if self._lease and not self._loads:
                self._lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @uninterrupted
    def _start_load(self, load: Load) -> None:
        self._loads += 1
        load.started = True
        self._core.loader.wake(load)

    def _end_load(self) -> None:
        self._loads -= 1
        if self._released:
            self.release()


class HostPrefetch(Prefetch[Hit]):
    _lease: HostLease | None = None

    def begin(self, timeout: float) -> None:
        if not (link := self.core.attachment.link):
            self.end(Reason.MISS)
            return
        self._lease = HostLease(link, self._on_progress)
        link.fetch(self._lease, self.core.shards, self.span, timeout, self.priority)

    def halt(self) -> int:
        if not self._lease:
            return 0
        self._lease.stop()
        return self._lease.num_blocks

    def keep(self, count: int) -> None:
        if self._lease and not count:
            self._lease.release()

    def hand_over(self) -> Hit:
        return Hit(self.core, self._lease, self.num_blocks)

    def state(self) -> PrefetchResult:
        lease = self._lease
        ready = self.num_blocks if self.reason or not lease else lease.num_blocks
        from_host = min(lease.num_blocks - lease.from_remote, ready) if lease else 0
        return PrefetchResult(
            num_blocks=ready,
            total_blocks=len(self.span),
            block_size=self.core.config.block_size,
            reason=self.reason,
            from_host=from_host,
            from_remote=ready - from_host,
            from_disk=min(lease.from_disk if lease else 0, ready - from_host),
        )

    def _on_progress(self) -> None:
        if self._lease and self._lease.reason:
            self.end(self._lease.reason)
