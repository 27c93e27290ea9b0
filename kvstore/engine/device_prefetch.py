"""A `Store`'s own prefetch into its pool."""

from functools import partial

from kvstore.core.keys import Span
from kvstore.core.results import PrefetchResult, Reason
from kvstore.engine.core import Core
from kvstore.engine.device_fill import DeviceFill
from kvstore.engine.job import Prefetch
from kvstore.engine.lease import Lease
from kvstore.engine.pool import BlockPool, Kind
from kvstore.engine.pool_cache import PoolPlacement


class DevicePrefetch(Prefetch[Lease]):
    def __init__(self, core: Core, pool: BlockPool, span: Span, priority: int) -> None:
        super().__init__(core, span, priority)
        # A hit that the ranks agree on cannot be taken back on one of them.
        kind = Kind.LEASE if self.together else Kind.PREFETCH
        give_way = partial(self.end, Reason.CAPACITY)
        placement = PoolPlacement(core, pool, span, self.priority, kind, give_way)
        self._pool, self._claim, self._epoch = pool, placement.claim, placement.epoch
        self._fill = DeviceFill(placement, self._on_change)

    def begin(self, timeout: float) -> None:
        link, placement = self.core.attachment.link, self._fill.placement
        # The fetch leaves out what the device has, and the host's policy needs the whole chain.
        is_partial = bool(link and link.takes_arrivals and placement.match())
        self._fill.start(link, timeout, self.priority, hinted=is_partial)
        if link and is_partial:
            link.report_arrival(placement.shards, self.span)
        self.core.counts.update(queried_blocks=len(self.span), hit_blocks=self._fill.first)

    def halt(self) -> int:
        self._fill.end(Reason.CANCELLED)
        return len(self._claim.blocks)

    def keep(self, count: int) -> None:
        self._pool.release(self._claim, keep=count)

    def on_settled(self) -> None:
        if not self.together:
            # A result that nobody is waiting for stands in nobody's way.
            self._pool.convert(self._claim, Kind.LEASE if self.awaited else Kind.UNCLAIMED)

    def hand_over(self) -> Lease:
        self._claim.revoke = None
        self._pool.match(self._claim, self.span.keys[: self.num_blocks])
        if len(self._claim.blocks) < self.num_blocks:
            self.num_blocks, self.reason = len(self._claim.blocks), Reason.CAPACITY
        self._pool.convert(self._claim, Kind.LEASE)
        self.core.streams.follow()
        return Lease(self.core, self._pool, self._claim, self._epoch)

    def state(self) -> PrefetchResult:
        ready = self.num_blocks if self.reason else len(self._claim.blocks)
        return self._fill.state(ready, self.reason)

    def _on_change(self) -> None:
        if self._fill.reason:
            self.end(self._fill.reason)
