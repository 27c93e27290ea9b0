"""A write to the host tier: reserve, fill, commit."""

import asyncio
from typing import TypeVar

from kvstore.index import Block
from kvstore.keys import Span
from kvstore.namespace import Namespace
from kvstore.node.host import HostTier
from kvstore.node.stats import Stats
from kvstore_workers.write_back import WriteBack

T = TypeVar("T")

# Each batch costs a round trip, which the engine overlaps with the copy of the batch before.
_BATCH_BYTES = 128 << 20
MAX_KEYS = 4096


def batch_blocks(namespace: Namespace, writer: WriteBack | None) -> int:
    """Half the write queue at most, so that one batch can fill while another drains."""
    return max(
        min(_BATCH_BYTES, writer.cap // 2 if writer else _BATCH_BYTES) // namespace.block_bytes, 1
    )


class Reservation:
    """Room for one batch of the blocks that the host lacks. Nobody sees them before `commit`."""

    def __init__(
        self,
        host: HostTier,
        writer: WriteBack | None,
        stats: Stats,
        namespace: Namespace,
        span: Span,
        ahead: bool = False,
    ) -> None:
        """With `ahead`, the span's parent is in an earlier reservation that is not committed."""
        self._host, self._writer, self._stats = host, writer, stats
        self.namespace, self._span = namespace, span
        # Set when the cache was cleared meanwhile: the blocks may be what the operator feared.
        self.stale = False
        self.successor: Reservation | None = None
        self._open = True
        held = host.table(namespace).blocks
        # With these pinned, making room for a chain's tail cannot evict its head.
        self._anchors = [held[key] for key in (span.parent, *span.keys[:MAX_KEYS]) if key in held]
        host.index.pin(self._anchors)
        self.slots: dict[int, Block] = {}
        self.num_keys = 0
        most = batch_blocks(namespace, writer)
        # With Redis below, a chain longer than the arena passes through it.
        spare_ancestors = ahead or (bool(self._anchors) and not writer)
        for key in span.keys[:MAX_KEYS]:
            if key not in held:
                if len(self.slots) == most:
                    break
                slot = host.reserve(namespace, spare_ancestors)
                if slot is None:
                    break
                self.slots[self.num_keys] = slot
            self.num_keys += 1
        if not self.num_keys:
            self.abort()
        self._queue_bytes = len(self.slots) * namespace.block_bytes
        if not (writer and writer.admit(self._queue_bytes)):
            self._queue_bytes = 0

    def commit(self) -> "asyncio.Future[list[int]]":
        """Publish. The future's numbers add up to the blocks that did not reach Redis."""
        if self.stale:
            self.abort()
            return settled([len(self.slots)])
        self._open = False
        host, writer, namespace, span = self._host, self._writer, self.namespace, self._span
        filled = [
            host.publish(slot, namespace, span.keys[position], span.parent_of(position))
            for position, slot in self.slots.items()
        ]
        keys, held = span.keys[: self.num_keys], host.table(namespace).blocks
        chain = [held[key] for key in keys if key in held]
        # A chain's head is worth the most, but behind a window it is worth the least.
        host.index.touch(chain[::-1] if namespace.reach.window else chain)
        if self.successor and self.successor._open:
            host.index.pin(chain[-1:])
            self.successor._anchors += chain[-1:]
        outcomes: list[asyncio.Future[int]] = []
        if writer:
            old = [key for position, key in enumerate(keys) if position not in self.slots]
            outcomes += writer.refill(namespace, old)
            if self._queue_bytes:
                outcomes += writer.write(namespace, filled)
            elif filled:
                self._stats.dropped["queue_full"] += len(filled)
                outcomes.append(settled(len(filled)))
        host.release(filled + self._anchors)
        # Shielded, since a write that is cancelled would keep its pins.
        return asyncio.shield(asyncio.gather(*outcomes)) if outcomes else settled([0])

    def abort(self) -> None:
        self._open = False
        self._host.release([*self.slots.values(), *self._anchors])
        self._anchors = []
        if self._writer and self.slots:
            self._writer.withdraw(self._queue_bytes)


def settled(result: T) -> asyncio.Future[T]:
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return future
