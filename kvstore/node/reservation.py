"""A write to the host tier: reserve, fill, commit."""

from kvstore.core.index import Block, Table
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.tiers.host.tier import HostTier
from kvstore_workers.backlog import Receipt
from kvstore_workers.writers import Writers

# Each batch costs a round trip, which the engine overlaps with the copy of the batch before.
_BATCH_BYTES = 128 << 20
MAX_KEYS = 4096
# So that the smallest blocks hold up the event loop for only a few milliseconds.
_BATCH_BLOCKS = 1024


def batch_blocks(namespace: Namespace, host: HostTier, writer: Writers | None) -> int:
    """How many blocks the next reservation may have."""
    # A frozen engine keeps its reservations. So each takes half of what the others have left of
    # half the arena, and once that runs out, only a sliver.
    share = max((host.size // 2 - host.reserved_bytes) // 2, host.size // 64)
    # Half the write queue at most, so that one batch can fill while another drains.
    size = min(_BATCH_BYTES, share, writer.cap // 2 if writer else share)
    return min(max(size // namespace.block_bytes, 1), _BATCH_BLOCKS)


def find_batch(table: Table, span: Span) -> list[Block | None]:
    """The blocks of as many keys as one batch can come to, or None for those that it lacks."""
    keys = span.keys[:MAX_KEYS]
    return table.find(keys[: len(table.match(keys)) + _BATCH_BLOCKS])


class Reservation:
    """Room for one batch of the blocks that the host lacks. Nobody sees them before `commit`."""

    def __init__(
        self,
        host: HostTier,
        writer: Writers | None,
        namespace: Namespace,
        span: Span,
        ahead: bool = False,
        optional: bool = False,
    ) -> None:
        """With `ahead`, the span's parent is in an earlier reservation that is not committed.

        An `optional` save ends where its blocks are worth less than those that they would evict.
        The rest then counts as saved, as if it had been evicted at once.
        """
        self._host, self._writer = host, writer
        self.namespace, self._span, self.tenant = namespace, span, span.tenant
        self.optional = optional
        # Set by a clear, since a write that began before it is discarded.
        self.stale = False
        self.successor: Reservation | None = None
        self._open = True
        table = host.table(namespace)
        found = find_batch(table, span)
        # With these pinned, making room for a chain's tail cannot evict its head.
        self._anchors = list(filter(None, [table.blocks.get(span.parent), *found]))
        host.index.pin(self._anchors)
        # A chain longer than the arena may evict its own head, once that has been written below.
        passes_through = writer and not writer.lowest.delays_any(self._anchors)
        spare_ancestors = ahead or (bool(self._anchors) and not passes_through)
        lacking = [position for position, block in enumerate(found) if block is None]
        most = min(batch_blocks(namespace, host, writer), len(lacking))
        self.slots, is_turned_away = list[Block](), False
        if optional:
            self.slots, is_turned_away = self._take_if_worth([span.keys[x] for x in lacking[:most]])
        if not is_turned_away:
            left = most - len(self.slots)
            self.slots += host.reserve_many(namespace, left, spare_ancestors, span.tenant)
        # Each slot's position in the span.
        self.positions = lacking[: len(self.slots)]
        self.num_keys = lacking[len(self.slots)] if len(self.slots) < len(lacking) else len(found)
        # Of those keys, the ones that host memory will have.
        self._num_kept = self.num_keys
        if self.num_keys:
            host.note_reserved(namespace, span.keys[self.num_keys - 1])
        if is_turned_away:
            self.num_keys = len(span)
            host.note_turned_away(namespace, span.keys[self._num_kept :])
        self.size = len(self.slots) * namespace.block_bytes
        host.reserved_bytes += self.size
        if not self.num_keys:
            self.abort()

    def commit(self) -> Receipt:
        """Publish the blocks, and send them on to the lower tiers."""
        if self.stale:
            self.abort()
            return Receipt(0, dropped=len(self.slots))
        self._close()
        host, writer, namespace, span = self._host, self._writer, self.namespace, self._span
        keys, old = span.keys[: self._num_kept], []
        if keys and len(self.slots) == len(keys):
            parents = [span.parent, *keys[:-1]]
            chain = filled = host.publish_all(self.slots, namespace, keys, parents, span.tenant)
        else:
            new = [keys[at] for at in self.positions]
            parents = list(map(span.parent_of, self.positions))
            filled = host.publish_all(self.slots, namespace, new, parents, span.tenant)
            chain = list(filter(None, host.table(namespace).find(keys)))
            positions = set(self.positions)
            old = [key for position, key in enumerate(keys) if position not in positions]
        # A chain's head is worth the most, but behind a window it is worth the least.
        host.index.touch(chain[::-1] if namespace.reach.window else chain)
        if self.successor and self.successor._open:
            host.index.pin(chain[-1:])
            self.successor._anchors += chain[-1:]
        if writer:
            # A caller's keys may repeat, and then name one block.
            receipt = writer.write(namespace, span, list(dict.fromkeys(filled)), old)
        else:
            receipt = Receipt(0)
        host.release(filled + self._anchors)
        return receipt

    def abort(self) -> None:
        self._close()
        self._host.release(self.slots + self._anchors)
        self._anchors = []

    def _take_if_worth(self, keys: list[bytes]) -> tuple[list[Block], bool]:
        host, namespace, parent = self._host, self.namespace, self._span.parent
        if keys and host.is_dead_end(namespace, parent):
            return [], True
        return host.reserve_if_worth(namespace, keys, self.tenant)

    def _close(self) -> None:
        self._open = False
        self._host.reserved_bytes -= self.size
