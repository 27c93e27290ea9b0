"""Brings chains of blocks from Redis into the host tier, in batches, by priority."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvstore.core.reason import Reason
from kvstore.core.turns import Place, Seats, Turns
from kvstore_workers.tasks import Tasks

if TYPE_CHECKING:
    from kvstore.core.index import Block
    from kvstore.core.keys import Span
    from kvstore.core.namespace import Namespace
    from kvstore.core.stats import Stats
    from kvstore.tiers.host.tier import HostTier
    from kvstore.tiers.redis.resp import Interrupt
    from kvstore.tiers.redis.tier import RemoteTier

# An urgent fetch waits for one batch. Smaller ones cost more in handing over than in reading.
BATCH_BYTES = 32 << 20
BATCH_BLOCKS = 1024
# On a slow link, blocks are handed on this often without waiting for the rest of their batch.
_REPORT_SECONDS = 0.03
# A batch that nobody wants may still run this long, since ending it costs its connection.
_GRACE_SECONDS = 0.05


@dataclass(eq=False)
class Team:
    """Fetches of one span in several namespaces, each of use only as far as all the others get."""

    limit: int
    limit_reason: Reason = Reason.MISS
    running: list[Fetch] = field(default_factory=list)
    reading: bool = False


@dataclass(eq=False)
class Fetch:
    """A lease on a growing prefix. Its blocks stay pinned until `Prefetcher.release`."""

    namespace: Namespace
    span: Span
    place: Place
    on_progress: Callable[[Fetch], None]
    # The holder releases blocks as it goes, so a full arena is worth waiting on.
    streaming: bool = False
    # Further blocks that were wanted, but are known to be of no use. They count as misses.
    forgone: int = 0
    team: Team = field(default_factory=lambda: Team(sys.maxsize))

    blocks: list[Block] = field(default_factory=list)
    from_remote: int = 0
    released: int = 0
    reason: Reason | None = None

    # Positions before `cursor` have been asked for, and `limit` is the first that cannot be had.
    cursor: int = 0
    limit: int = 0
    limit_reason: Reason = Reason.MISS
    # Pinned blocks that wait for earlier ones, and whether each came from Redis.
    ahead: dict[int, tuple[Block, bool]] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    timer: asyncio.TimerHandle | None = None
    probe: asyncio.Task[None] | None = None


@dataclass(eq=False)
class _Read:
    """One block on its way from Redis, for every fetch that wants it."""

    key: bytes
    parent: bytes | None
    slot: Block
    wanted_by: list[tuple[Fetch, int]]


@dataclass(eq=False)
class _Batch:
    namespace: Namespace
    reads: list[_Read]
    interrupt: Interrupt
    started: float = field(default_factory=time.monotonic)
    # Appended to by the reading threads: a read's position, and whether its block is sound.
    outcomes: list[tuple[int, bool]] = field(default_factory=list)
    handled: int = 0
    stale: bool = False


class Prefetcher:
    def __init__(
        self,
        host: HostTier,
        remote: RemoteTier | None,
        stats: Stats,
        room_is_coming: Callable[[], bool],
        max_running: int,
    ) -> None:
        self._host = host
        self._remote = remote
        self._stats = stats
        self._room_is_coming = room_is_coming
        self._loop = asyncio.get_running_loop()
        self._max_running = max_running
        self.running = Seats[Fetch]()
        self._streaming: set[Fetch] = set()
        self.tasks = Tasks()
        self._queue = Turns[Fetch](lambda fetch: not fetch.reason and fetch.cursor < fetch.limit)
        self._batches: set[_Batch] = set()
        self._reads: dict[tuple[str, bytes], _Read] = {}
        self._pump_is_due = False
        self._grace_timer: asyncio.TimerHandle | None = None

    def has_seat_for(self, place: Place) -> bool:
        return len(self.running) < self._max_running or bool(self.running.gives_way_to(place))

    def start(self, fetch: Fetch, timeout: float) -> None:
        """Pins what the host has now. `on_progress` may be called before this returns."""
        fetch.blocks = self._host.table(fetch.namespace).match(fetch.span.keys)
        self._host.index.pin(fetch.blocks)
        fetch.cursor, team = len(fetch.blocks), fetch.team
        fetch.limit, fetch.limit_reason = min(len(fetch.span), team.limit), team.limit_reason
        if fetch.streaming:
            self._streaming.add(fetch)
        if fetch.cursor >= fetch.limit:
            self._advance(fetch)
        elif not (self._remote and self._remote.usable) or fetch.namespace.private:
            self.stop(fetch, Reason.MISS)
        elif timeout <= 0:
            self.stop(fetch, Reason.TIMEOUT)
        elif not self.has_seat_for(fetch.place):
            self.stop(fetch, Reason.CAPACITY)
        else:
            is_full = len(self.running) >= self._max_running
            displaced = self.running.gives_way_to(fetch.place) if is_full else None
            self.running.add(fetch, fetch.place)
            team.running.append(fetch)
            fetch.timer = self._loop.call_later(timeout, self._time_out, fetch)
            fetch.probe = self.tasks.start(self._probe(fetch, self._remote))
            if fetch.blocks:
                fetch.on_progress(fetch)
            if displaced:
                self.stop(displaced, Reason.CAPACITY)

    def stop(self, fetch: Fetch, reason: Reason) -> None:
        """End a fetch with the prefix that it has."""
        if fetch.reason:
            return
        fetch.reason = reason
        self.running.discard(fetch)
        if fetch in fetch.team.running:
            fetch.team.running.remove(fetch)
        for pending in (fetch.timer, fetch.probe):
            if pending:
                pending.cancel()
        self._host.release([fetch.ahead[position][0] for position in sorted(fetch.ahead)], True)
        fetch.ahead.clear()
        self._count(fetch, reason)
        fetch.on_progress(fetch)
        self._shorten(fetch.team, len(fetch.blocks), reason)
        self._advance_team(fetch.team)

    def release(self, fetch: Fetch, before: int | None = None) -> None:
        """Unpin the blocks before a position, or end the fetch and unpin them all."""
        if before is None:
            self.stop(fetch, Reason.CANCELLED)
            self._streaming.discard(fetch)
        blocks = fetch.blocks[fetch.released : before]
        fetch.released += len(blocks)
        self._host.release(blocks, used=True)

    def abandon(self, concerns: Callable[[Namespace], bool]) -> None:
        """End these namespaces' fetches, and throw away what is on its way for them."""
        for fetch in [fetch for fetch in self.running.places if concerns(fetch.namespace)]:
            self.stop(fetch, Reason.CANCELLED)
        for batch in self._batches:
            batch.stale |= concerns(batch.namespace)

    def wake(self) -> None:
        """Look for work soon: a fetch may have been waiting for room."""
        if not self._pump_is_due and self._queue.peek():
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _time_out(self, fetch: Fetch) -> None:
        for batch in list(self._batches):
            self._land(batch)
        self.stop(fetch, Reason.TIMEOUT)

    async def _probe(self, fetch: Fetch, remote: RemoteTier) -> None:
        """Find the chain's end first, so that nothing is evicted for blocks that do not exist."""
        keys, held = fetch.span.keys, self._host.table(fetch.namespace).blocks
        lacking = [at for at in range(fetch.cursor, fetch.limit) if keys[at] not in held]
        found = await remote.count_leading(
            fetch.namespace, [keys[at] for at in lacking], fetch.place
        )
        fetch.probe = None
        if found < len(lacking):
            self._shorten(fetch.team, lacking[found], Reason.MISS)
        self._advance_team(fetch.team)

    def _shorten(self, team: Team, limit: int, reason: Reason) -> None:
        if limit < team.limit:
            team.limit, team.limit_reason = limit, reason
        for fetch in team.running:
            if limit < fetch.limit:
                fetch.limit, fetch.limit_reason = limit, reason

    def _advance_team(self, team: Team) -> None:
        """None of them reads before all know where their chains end."""
        for fetch in list(team.running):
            self._advance(fetch)
        if team.running and not (team.reading or any(fetch.probe for fetch in team.running)):
            team.reading = True
            for fetch in team.running:
                self._enqueue(fetch)
            self.wake()

    def _enqueue(self, fetch: Fetch) -> None:
        if not fetch.reason and fetch.cursor < fetch.limit:
            # A new turn each time, so that equals alternate: an engine's ranks advance together.
            self._queue.push(fetch.place, fetch)

    def _pump(self) -> None:
        assert self._remote
        self._pump_is_due = False
        waiting_for_room = []
        while len(self._batches) < self._remote.width and (fetch := self._queue.pop()):
            cursor = fetch.cursor
            if reads := self._plan(fetch):
                batch = _Batch(fetch.namespace, reads, self._remote.new_interrupt())
                self._batches.add(batch)
                self.tasks.start(self._read(batch, self._remote))
            self._advance_team(fetch.team)
            if fetch.cursor == cursor:
                waiting_for_room.append(fetch)
            else:
                self._enqueue(fetch)
        if (fetch := self._queue.peek()) and not self._is_being_read(fetch):
            self._interrupt_unwanted()
        for fetch in waiting_for_room:
            self._enqueue(fetch)

    def _is_being_read(self, fetch: Fetch) -> bool:
        """Whether the fetch will take up a batch that another has begun."""
        return (fetch.namespace.id, fetch.span.keys[fetch.cursor]) in self._reads

    def _interrupt_unwanted(self) -> None:
        """Free the connections of batches that nobody wants any more, since a fetch waits."""
        for batch in self._batches:
            unread = (read for read in reversed(batch.reads) if self._is_open(batch, read))
            wanted_by = (each for read in unread for each in read.wanted_by)
            if batch.interrupt.fired or any(_wants(*each) for each in wanted_by):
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
        """No further fetch may count on this read."""
        if self._is_open(batch, read):
            del self._reads[batch.namespace.id, read.key]

    def _plan(self, fetch: Fetch) -> list[_Read]:
        """Move the cursor on by one batch, sharing the reads that others have begun."""
        namespace, held = fetch.namespace, self._host.table(fetch.namespace).blocks
        # Batches shrink towards the end, since nothing overlaps the last one's copy to the device.
        left = (fetch.limit - fetch.cursor) * namespace.block_bytes
        size = min(max(left // 3, BATCH_BYTES // 8), BATCH_BYTES)
        most = min(max(size // namespace.block_bytes, 1), BATCH_BLOCKS)
        reads: list[_Read] = []
        while fetch.cursor < fetch.limit and len(reads) < most:
            position, key = fetch.cursor, fetch.span.keys[fetch.cursor]
            if block := held.get(key):
                self._host.index.pin([block])
                fetch.ahead[position] = block, False
            elif read := self._reads.get((namespace.id, key)):
                read.wanted_by.append((fetch, position))
            elif slot := self._host.reserve(namespace):
                read = _Read(key, fetch.span.parent_of(position), slot, [(fetch, position)])
                self._reads[namespace.id, key] = read
                reads.append(read)
            else:
                pins_will_go = any(other.released < other.cursor for other in self._streaming)
                if not (pins_will_go or self._room_is_coming()):
                    self._shorten(fetch.team, position, Reason.CAPACITY)
                break
            fetch.cursor += 1
        return reads

    async def _read(self, batch: _Batch, remote: RemoteTier) -> None:
        reported = time.monotonic()

        def report(position: int, sound: bool) -> None:
            nonlocal reported
            batch.outcomes.append((position, sound))
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                self._loop.call_soon_threadsafe(self._land, batch)

        keys = [read.key for read in batch.reads]
        targets = [self._host.view(read.slot, batch.namespace) for read in batch.reads]
        await remote.read(batch.namespace, keys, targets, report, batch.interrupt)
        unread = set(range(len(keys))).difference(position for position, _ in batch.outcomes)
        batch.outcomes += [(position, False) for position in unread]
        self._batches.remove(batch)
        self._land(batch)
        self._pump()

    def _land(self, batch: _Batch) -> None:
        """Publish the blocks that have arrived, and hand them to those who want them."""
        namespace, first = batch.namespace, batch.handled
        outcomes = sorted(batch.outcomes[first:])
        batch.handled += len(outcomes)
        landed, failed = [], []
        concerned: dict[Team, None] = {}
        for number, sound in outcomes:
            read = batch.reads[number]
            self._close(batch, read)
            block = None
            if sound and not batch.stale:
                block = self._host.publish(read.slot, namespace, read.key, read.parent)
                landed.append(block)
            else:
                failed.append(read.slot)
            for fetch, position in read.wanted_by:
                if not _wants(fetch, position):
                    continue
                concerned[fetch.team] = None
                if block:
                    self._host.index.pin([block])
                    fetch.ahead[position] = block, True
                else:
                    self._shorten(fetch.team, position, Reason.MISS)
        self._stats.remote["read_bytes"] += len(landed) * namespace.block_bytes
        self._host.release(landed, used=True)
        self._host.release(failed)
        for team in concerned:
            self._advance_team(team)

    def _advance(self, fetch: Fetch) -> None:
        if fetch.reason:
            return
        ready = len(fetch.blocks)
        while arrival := fetch.ahead.pop(len(fetch.blocks), None):
            fetch.blocks.append(arrival[0])
            fetch.from_remote += arrival[1]
        if len(fetch.blocks) == len(fetch.span):
            self.stop(fetch, Reason.COMPLETE)
        elif len(fetch.blocks) >= fetch.limit:
            self.stop(fetch, fetch.limit_reason)
        elif len(fetch.blocks) > ready:
            fetch.on_progress(fetch)

    def _count(self, fetch: Fetch, reason: Reason) -> None:
        stats, from_host = self._stats, len(fetch.blocks) - fetch.from_remote
        queried = len(fetch.span) + fetch.forgone
        stats.outcomes[Reason.MISS if fetch.forgone and reason is Reason.COMPLETE else reason] += 1
        stats.host["queried_blocks"] += queried
        stats.host["hit_blocks"] += from_host
        if self._remote:
            stats.remote["queried_blocks"] += queried - from_host
            stats.remote["hit_blocks"] += fetch.from_remote
        tier = "remote" if fetch.timer else "host"
        stats.observe("prefetch", tier, time.monotonic() - fetch.started)


def _wants(fetch: Fetch, position: int) -> bool:
    return not fetch.reason and position < fetch.limit
