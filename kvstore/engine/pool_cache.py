"""A `Store`'s pool as a device cache, for its own prefetches and for routers' hints."""

from collections.abc import Callable, Sequence
from functools import partial

from kvstore.core.keys import Span
from kvstore.core.results import Reason
from kvstore.core.session import Shard
from kvstore.engine.core import Core
from kvstore.engine.device_fill import DeviceFill
from kvstore.engine.device_hints import DeviceHint
from kvstore.engine.pool import BlockPool, Claim, Kind

# How soon a prefetch looks again at a pool whose blocks are all being saved.
_RETRY_SECONDS = 0.002


class PoolPlacement:
    """`claim` pins the chain's leading blocks. The loader thread makes the copies."""

    streams = True

    def __init__(
        self,
        core: Core,
        pool: BlockPool,
        span: Span,
        priority: int,
        kind: Kind,
        give_way: Callable[[], None],
    ) -> None:
        self._core, self._pool, self.span, self.priority = core, pool, span, priority
        self.shards: Sequence[Shard] = core.shards
        self.key_size = core.config.block_size
        self.claim, self._give_way = Claim(kind, self._revoke), give_way
        self._borrowed, self._position = Claim(Kind.COPY), 0
        self._fill: DeviceFill | None = None
        self.epoch = core.erasures.epoch

    def match(self) -> int:
        self._pool.match(self.claim, self.span.keys)
        return len(self.claim.blocks)

    def borrow(self, start: int, stop: int) -> int | None:
        core, pool = self._core, self._pool
        core.collect_abandoned()
        self._borrowed, self._position = Claim(Kind.COPY), start
        wanted = min(stop - start, max(core.groups[0].batch_blocks // len(core.groups), 1))
        if self.claim.kind is Kind.HINT:
            count = pool.allocate_for_hint(self._borrowed, wanted, self.claim)
        else:
            count = pool.allocate_for_prefetch(self._borrowed, wanted)
        if not count and pool.is_saving and pool.num_pinned == pool.num_blocks:
            core.timers.after(_RETRY_SECONDS, partial(core.loader.wake, self))
            return None
        return count

    def publish(self) -> None:
        borrowed, start = self._borrowed, self._position
        if not self._core.erasures.is_outdated(self.span.tenant, self.epoch):
            count = len(borrowed.blocks)
            self._pool.publish(borrowed.blocks, self.span.cut(start, start + count))
            block_bytes = sum(each.mover.pages.block_bytes for each in self._core.groups)
            self._core.counts["written_bytes"] += count * block_bytes
        self._pool.release(borrowed)
        if self.claim.kind is Kind.HINT:
            self._pool.hinted.renew(self._pool.table.match(self.span.keys))

    def give_back(self) -> None:
        self._pool.release(self._borrowed)

    def wake(self, fill: DeviceFill) -> None:
        self._fill = fill
        self._core.loader.wake(self)

    def release(self) -> None:
        self._pool.release(self.claim)

    def step(self) -> bool:
        core, fill = self._core, self._fill
        with core.lock:
            if not (fill and (keys := fill.next_copy())):
                return False
            assert fill.lease
            arena = fill.lease.arena
            positions = keys.start - fill.first, keys.stop - fill.first
            by_shard = [fill.lease.offsets(shard, *positions) for shard in range(len(core.groups))]
            # The blocks' last holders may still have work queued on them.
            after = list(core.streams.latest.values())
        succeeded = False
        try:
            block_ids = self._borrowed.block_ids
            for group, offsets in zip(core.groups, by_shard, strict=True):
                group.mover.copy(arena, offsets, block_ids, to_device=True, after=after)
            succeeded = True
        finally:
            with core.lock:
                fill.copied(succeeded)
        return True

    def fail(self, error: Exception) -> None:
        with self._core.lock:
            if self._fill:
                self._fill.end(Reason.MISS)

    def _revoke(self) -> None:
        self._give_way()
        self.release()


class PoolCache:
    def __init__(self, core: Core, pool: BlockPool) -> None:
        self._core, self._pool = core, pool

    def accept(self, hint: DeviceHint) -> None:
        core, span = self._core, hint.order.span
        if core.closed or not core.config.enable_prefix_caching:
            hint.end(Reason.MISS)
            return
        give_way = partial(hint.end, Reason.CAPACITY)
        placement = PoolPlacement(core, self._pool, span, hint.order.priority, Kind.HINT, give_way)
        found = placement.match()
        core.counts.update(queried_blocks=len(span), hit_blocks=found)
        self._pool.hinted.renew(placement.claim.blocks)
        hint.start(placement)
