"""Reads chains of blocks from the lower tiers into host memory, in batches, by priority."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.results import Reason
from kvstore.core.stats import Stats
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, Ruling
from kvstore.core.tiers import Erasures, HostMemory, Interrupt
from kvstore.core.turns import Place, Turns
from kvstore_workers.stack import Stack
from kvstore_workers.tasks import Tasks

# An urgent chain waits for one batch. Smaller ones spend more on switching threads than reading.
BATCH_BYTES = 32 << 20
BATCH_BLOCKS = 1024
# On a slow link, blocks are handed on this often without waiting for the rest of their batch.
_REPORT_SECONDS = 0.03
# A batch that nobody wants may still run this long, since ending it costs its connection.
_GRACE_SECONDS = 0.05


@dataclass(eq=False)
class Chain:
    """One namespace's blocks of a fetch. `blocks` grows from the head, and is pinned.

    `on_change` is called when it has grown, or with the reason why `limit` has dropped.
    """

    namespace: Namespace
    span: Span
    place: Place
    on_change: Callable[[Reason | None], None]
    blocks: list[Block] = field(default_factory=list)
    # How many of them each tier supplied.
    sources: Counter[str] = field(default_factory=Counter)
    released: int = 0
    # Positions before `cursor` have been asked for. None from `limit` on is wanted.
    cursor: int = 0
    limit: int = 0
    # Pinned blocks that wait for earlier ones, and the tier that each came from.
    ahead: dict[int, tuple[Block, str]] = field(default_factory=dict)


@dataclass(eq=False)
class _Read:
    """One block on its way up, for every chain that wants it."""

    key: bytes
    parent: bytes | None
    slot: Block
    wanted_by: list[tuple[Chain, int]]
    # Whom its reader took it for, until the tier has told.
    tenant: bytes


@dataclass(eq=False)
class _Batch:
    namespace: Namespace
    reads: list[_Read]
    interrupt: Interrupt = field(default_factory=Interrupt)
    started: float = field(default_factory=time.monotonic)
    # Appended to by the reading threads: a read's position, and the tier that had it, or "".
    outcomes: list[tuple[int, str]] = field(default_factory=list)
    handled: int = 0
    stale: bool = False
    # When its read began, as erasures count time.
    moment: int = 0


class Prefetcher:
    """A chain is opened, read, stopped and released. None of those calls its `on_change`."""

    def __init__(
        self,
        host: HostMemory,
        lower: Stack,
        stats: Stats,
        room_is_coming: Callable[[], bool],
        erased: Erasures,
    ) -> None:
        self._host, self._lower, self._stats = host, lower, stats
        self._room_is_coming, self._erased = room_is_coming, erased
        self._loop = asyncio.get_running_loop()
        self._streaming: set[Chain] = set()
        self.tasks = Tasks()
        self._queue = Turns[Chain](lambda chain: chain.cursor < chain.limit)
        self._batches: set[_Batch] = set()
        self._reads: dict[tuple[str, bytes], _Read] = {}
        self._pump_is_due = False
        self._grace_timer: asyncio.TimerHandle | None = None

    def open(self, chain: Chain, streaming: bool) -> None:
        """Pin what host memory has.

        A `streaming` holder releases blocks as it goes, so a full arena is worth waiting on.
        """
        chain.blocks = self._host.table(chain.namespace).match(chain.span.keys)
        self._host.index.pin(chain.blocks)
        chain.sources["host"] = len(chain.blocks)
        chain.cursor, chain.limit = len(chain.blocks), len(chain.span)
        if streaming:
            self._streaming.add(chain)

    def read(self, chain: Chain) -> None:
        """Queue its next batch. It takes a new turn each time, so an engine's ranks alternate."""
        if chain.cursor < chain.limit:
            self._queue.push(chain.place, chain)

    def stop(self, chain: Chain) -> None:
        chain.limit = 0
        self._host.release([chain.ahead.pop(at)[0] for at in sorted(chain.ahead)], used=True)

    def release(self, chain: Chain, before: int | None = None) -> None:
        """Unpin the blocks before a position, or all those of a stopped chain."""
        if before is None:
            self._streaming.discard(chain)
        blocks = chain.blocks[chain.released : before]
        chain.released += len(blocks)
        self._host.release(blocks, used=True)

    def discard_reads(self, concerns: Callable[[Namespace], bool]) -> None:
        for batch in self._batches:
            if concerns(batch.namespace):
                batch.stale = True
                for read in batch.reads:
                    self._close(batch, read)

    def land_arrivals(self) -> None:
        for batch in list(self._batches):
            self._land(batch)

    def wake(self) -> None:
        """Look for work soon: a chain has been queued, or may have been waiting for room."""
        if not self._pump_is_due and self._queue.peek():
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_is_due = False
        waiting_for_room = []
        # Looking for room can be slow, so a size that has found none is not tried again.
        no_room_for: set[tuple[int, bytes]] = set()
        while len(self._batches) < self._lower.width and (chain := self._queue.pop()):
            cursor = chain.cursor
            reads, shortfall = self._plan(chain, no_room_for)
            if reads:
                self._batches.add(batch := _Batch(chain.namespace, reads))
                self.tasks.start(self._read(batch))
            self._advance(chain, shortfall)
            if chain.cursor == cursor:
                waiting_for_room.append(chain)
            else:
                self.read(chain)
        if (chain := self._queue.peek()) and not self._is_being_read(chain):
            self._interrupt_unwanted()
        for chain in waiting_for_room:
            self.read(chain)

    def _is_being_read(self, chain: Chain) -> bool:
        """Whether the chain will take up a batch that another has begun."""
        return (chain.namespace.id, chain.span.keys[chain.cursor]) in self._reads

    def _interrupt_unwanted(self) -> None:
        """Free the connections of batches that nobody wants any more, since a chain waits."""
        for batch in self._batches:
            unread = (read for read in reversed(batch.reads) if self._is_open(batch, read))
            wanted_by = (each for read in unread for each in read.wanted_by)
            if batch.interrupt.fired or any(at < chain.limit for chain, at in wanted_by):
                continue
            if time.monotonic() - batch.started >= _GRACE_SECONDS:
                batch.interrupt.fire()
                for read in batch.reads:
                    self._close(batch, read)
            elif not self._grace_timer:
                self._grace_timer = self._loop.call_later(_GRACE_SECONDS, self._end_grace)

    def _end_grace(self) -> None:
        self._grace_timer = None
        self.wake()

    def _is_open(self, batch: _Batch, read: _Read) -> bool:
        return self._reads.get((batch.namespace.id, read.key)) is read

    def _close(self, batch: _Batch, read: _Read) -> None:
        """No further chain may count on this read."""
        if self._is_open(batch, read):
            del self._reads[batch.namespace.id, read.key]

    def _plan(
        self, chain: Chain, no_room_for: set[tuple[int, bytes]]
    ) -> tuple[list[_Read], Reason | None]:
        """Move the cursor on by one batch, sharing the reads that others have begun."""
        namespace, held = chain.namespace, self._host.table(chain.namespace).blocks
        # Batches shrink towards the end, since nothing overlaps the last one's copy to the device.
        left = (chain.limit - chain.cursor) * namespace.block_bytes
        size = min(max(left // 3, BATCH_BYTES // 8), BATCH_BYTES)
        most = min(max(size // namespace.block_bytes, 1), BATCH_BLOCKS)
        reads: list[_Read] = []
        # A quota may leave no room for one tenant alone.
        kind = namespace.slot_bytes, chain.span.tenant
        may_fit = kind not in no_room_for
        while chain.cursor < chain.limit and len(reads) < most:
            position, key = chain.cursor, chain.span.keys[chain.cursor]
            if block := held.get(key):
                self._host.index.pin([block])
                chain.ahead[position] = block, "host"
            elif read := self._reads.get((namespace.id, key)):
                read.wanted_by.append((chain, position))
            elif may_fit and (slot := self._host.reserve(namespace, False, chain.span.tenant)):
                read = _Read(
                    key,
                    chain.span.parent_of(position),
                    slot,
                    [(chain, position)],
                    chain.span.tenant,
                )
                self._reads[namespace.id, key] = read
                reads.append(read)
            else:
                no_room_for.add(kind)
                pins_will_go = any(other.released < other.cursor for other in self._streaming)
                if pins_will_go or self._room_is_coming():
                    break
                chain.limit = position
                return reads, Reason.CAPACITY
            chain.cursor += 1
        return reads, None

    async def _read(self, batch: _Batch) -> None:
        reported, outcomes = time.monotonic(), batch.outcomes

        def report(position: int, source: str) -> None:
            nonlocal reported
            outcomes.append((position, source))
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                self._loop.call_soon_threadsafe(self._land, batch)

        def judge(level: str, position: int, stored: bytes) -> Ruling:
            read = batch.reads[position]
            ruling = self._erased.judge(level, read.tenant, stored)
            # A router that sends bare keys does not say whose they are.
            if ruling is Ruling.SERVE and stored not in (NO_TENANT, UNKNOWN_TENANT):
                read.tenant = stored
            elif ruling is Ruling.SERVE:
                read.tenant = read.tenant or stored
            return ruling

        batch.moment = self._erased.moment
        keys = [read.key for read in batch.reads]
        into = self._host.views([read.slot for read in batch.reads], batch.namespace)
        stragglers = await self._lower.read(
            batch.namespace, keys, into, report, batch.interrupt, judge
        )
        batch.outcomes = outcomes[:]  # What a straggler reports from now on comes too late.
        unread = set(range(len(keys))).difference(position for position, _ in batch.outcomes)
        for positions, done in stragglers:
            # A block that was reported is written to no more, and its slot may be another's now.
            self._keep_slots([batch.reads[at].slot for at in unread.intersection(positions)], done)
        batch.outcomes += [(position, "") for position in unread]
        self._batches.remove(batch)
        self._land(batch)
        self._pump()

    def _keep_slots(self, slots: list[Block], done: "asyncio.Future[Any]") -> None:
        """No other block may have them while a thread can still write there."""
        self._host.index.pin(slots)
        done.add_done_callback(lambda _: self._host.release(slots))

    def _land(self, batch: _Batch) -> None:
        """Publish the blocks that have arrived, and hand them to those who want them."""
        namespace = batch.namespace
        outcomes = sorted(batch.outcomes[batch.handled :])
        batch.handled += len(outcomes)
        landed, failed = [], []
        shortfalls: dict[Chain, Reason | None] = {}
        sources: Counter[str] = Counter()
        for number, source in outcomes:
            read = batch.reads[number]
            self._close(batch, read)
            block = None
            is_void = read.tenant and self._erased.is_void(read.tenant, batch.moment)
            if source and not (batch.stale or is_void):
                block = self._host.publish(read.slot, namespace, read.key, read.parent, read.tenant)
                landed.append(block)
                sources[source] += 1
            else:
                failed.append(read.slot)
            for chain, position in read.wanted_by:
                if position < chain.limit and block:
                    self._host.index.pin([block])
                    chain.ahead[position] = block, source
                    shortfalls.setdefault(chain)
                elif position < chain.limit:
                    chain.limit, shortfalls[chain] = position, Reason.MISS
        self._stats.disk["read_bytes"] += sources["disk"] * namespace.block_bytes
        self._stats.remote["read_bytes"] += sources["remote"] * namespace.block_bytes
        self._host.release(landed, used=True)
        self._host.release(failed)
        for chain, shortfall in shortfalls.items():
            self._advance(chain, shortfall)

    def _advance(self, chain: Chain, shortfall: Reason | None) -> None:
        while arrival := chain.ahead.pop(len(chain.blocks), None):
            chain.blocks.append(arrival[0])
            chain.sources[arrival[1]] += 1
        chain.on_change(shortfall)
