"""A chain's way from the service into device blocks, whoever owns those."""

from collections.abc import Callable, Sequence
from typing import Protocol

from kvstore.core.keys import Span
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import Shard
from kvstore.engine.joint_lease import AnyLease
from kvstore.engine.joint_link import AnyLink


class Placement(Protocol):
    """One chain's blocks in a device cache. Positions count keys from the chain's start."""

    span: Span
    shards: Sequence[Shard]
    key_size: int
    # Whether the host's blocks may go as they are copied, so that a chain can outgrow the arena.
    streams: bool

    def match(self) -> int:
        """How many leading keys the cache can serve now."""

    def borrow(self, start: int, stop: int) -> int | None:
        """Take blocks for as many of these keys as fit, and say how many. It never waits.

        None means that there will be room soon, and that the cache will then wake the fill.
        """

    def publish(self) -> None:
        """Make the borrowed blocks hittable."""

    def give_back(self) -> None:
        """Free the borrowed blocks, whose bytes cannot be trusted."""

    def wake(self, fill: "DeviceFill") -> None:
        """Soon, call `fill.next_copy`, make that copy, and call `fill.copied`. Thread-safe."""

    def release(self) -> None:
        """Drop any pins. The blocks stay hittable until they are reused."""


class DeviceFill:
    """Copies each batch up while the next comes from below. All calls need the engine's lock.

    `on_change` is called when `num_blocks` has grown, and when the fill has ended.
    """

    def __init__(self, placement: Placement, on_change: Callable[[], None]) -> None:
        self.placement, self._on_change = placement, on_change
        self.num_blocks = 0
        self.reason: Reason | None = None
        # The lease begins at the key `first`, since the device had those before it.
        self.lease: AnyLease | None = None
        self.first = 0
        self.copying: range | None = None
        self.copied_to = 0

    @property
    def in_host(self) -> int:
        """The position up to which blocks are ready to be copied."""
        return self.first + (self.lease.num_blocks if self.lease else 0)

    def start(self, link: AnyLink | None, timeout: float, priority: int, hinted: bool) -> None:
        """With `hinted`, the service does not take the fetch for a request."""
        placement = self.placement
        self.first = self.copied_to = self.num_blocks = placement.match()
        if self.first == len(placement.span) or not link:
            self.end(Reason.MISS)
            return
        self.lease = link.new_lease(lambda: placement.wake(self))
        rest = placement.span.cut(self.first)
        link.fetch(
            self.lease, placement.shards, rest, timeout, priority, placement.streams, hinted=hinted
        )

    def next_copy(self) -> range | None:
        """The keys that blocks have now been borrowed for, if there is anything to copy."""
        if self.reason or self.copying or not (lease := self.lease):
            return None
        # Read first: the link's thread sets it last, so no block can arrive after it.
        host_reason, stop = lease.reason, self.in_host
        # Somebody else may have brought the next blocks meanwhile, or evicted the first ones.
        start = self.placement.match()
        evicted, self.num_blocks = start < self.num_blocks, start
        if evicted:
            self.end(Reason.CAPACITY)
        elif max(start, self.copied_to) < stop:
            if count := self.placement.borrow(start, stop):
                self.copying = range(start, start + count)
            elif count == 0:
                self.end(Reason.CAPACITY)
        elif host_reason or start == len(self.placement.span):
            self.end(host_reason or Reason.COMPLETE)
        elif self.placement.streams:
            lease.release_before(min(start, stop) - self.first)
        return self.copying

    def copied(self, succeeded: bool) -> None:
        assert self.copying and self.lease
        copy, self.copying = self.copying, None
        if succeeded:
            self.placement.publish()
        else:
            self.placement.give_back()
        if self.reason:
            self.lease.release()
        elif not succeeded:
            self.end(Reason.MISS)
        else:
            # A cache that does not serve a chain's last block would have it copied for ever.
            stuck = copy.stop <= self.copied_to
            self.copied_to, self.num_blocks = copy.stop, self.placement.match()
            if stuck:
                self.end(Reason.CAPACITY)
            elif (host_reason := self.lease.reason) and self.copied_to == self.in_host:
                self.end(host_reason)
            else:
                self._on_change()

    def end(self, reason: Reason) -> None:
        """Stop with the blocks that are on the device. A running copy still lands."""
        if self.reason:
            return
        self.reason = Reason.COMPLETE if self.num_blocks == len(self.placement.span) else reason
        if self.lease and self.copying:
            self.lease.stop()
        elif self.lease:
            self.lease.release()
        self._on_change()

    def state(self, ready: int, reason: Reason | None) -> PrefetchResult:
        """Where the first `ready` blocks came from."""
        lease, below = self.lease, max(ready - self.first, 0)
        from_host = min(lease.num_blocks - lease.from_remote if lease else 0, below)
        from_remote = min(lease.from_remote if lease else 0, below - from_host)
        return PrefetchResult(
            num_blocks=ready,
            total_blocks=len(self.placement.span),
            block_size=self.placement.key_size,
            tier="device",
            reason=reason,
            from_device=ready - from_host - from_remote,
            from_host=from_host,
            from_remote=from_remote,
            from_disk=min(lease.from_disk if lease else 0, from_remote),
        )
