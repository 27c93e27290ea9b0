"""A save: device blocks on their way to the host tier, one batch at a time."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from kvstore.client.link import Link, Room, RoomRequest
from kvstore.core.errors import KVStoreError
from kvstore.core.keys import Span
from kvstore.engine.core import Core
from kvstore_workers.interrupts import uninterrupted

log = logging.getLogger(__name__)

_MAX_RUNNING = 8192
_KEYS_A_REQUEST = 4096
# How long an engine that needs its blocks waits for saves, and then for a copy that has begun.
PATIENCE = 0.1
COPY_SECONDS = 60.0


class Save:
    """Reads the blocks until `done()`. Writing to Redis goes on after that."""

    def __init__(
        self,
        core: Core,
        span: Span,
        block_ids: Sequence[int],
        shards: Sequence[int],
        on_done: Callable[[int], None] = lambda _: None,
    ) -> None:
        """The `shards` share their block ids, and `span` has a key for each of those blocks.

        `on_done` is told how many leading blocks reached the host, with the lock held.
        """
        self._core, self.started = core, False
        self._saved: list[int] = []
        # The parts refer to this and not to us, so a finished save needs no garbage collection.
        hear = partial(_hear, self._saved, len(shards), on_done)
        self._parts = [_ShardSave(core, span, block_ids, shard, hear) for shard in shards]

    @uninterrupted
    def start(self) -> None:
        with self._core.lock:
            self._core.require_open()
            self.started = True
            for part in self._parts:
                part.start()

    def done(self) -> bool:
        return len(self._saved) == len(self._parts)

    def wait(self, timeout: float) -> bool:
        with self._core.lock:
            return self._core.lock.wait_for(self.done, timeout)

    @uninterrupted
    def stop(self) -> None:
        """Drop what has not been copied. It is done at once, or when the running batch is."""
        for part in self._parts:
            part.stop()


def finish_saves(saves: Iterable[Save]) -> None:
    """Returns once none reads the device's blocks. Those that are slow are dropped."""
    deadline = time.monotonic() + PATIENCE
    late = [save for save in saves if not save.wait(max(deadline - time.monotonic(), 0))]
    for save in late:
        save.stop()
    if not all(save.wait(COPY_SECONDS) for save in late):
        raise RuntimeError("a copy from the device hangs, so its blocks cannot go")


def _hear(saved: list[int], shards: int, on_done: Callable[[int], None], count: int) -> None:
    saved.append(count)
    if len(saved) == shards:
        on_done(min(saved))


class _ShardSave:
    priority = 0

    def __init__(
        self,
        core: Core,
        span: Span,
        block_ids: Sequence[int],
        shard: int,
        on_done: Callable[[int], None],
    ) -> None:
        self._core, self._span, self._block_ids, self._on_done = core, span, block_ids, on_done
        self._shard, self._mover = core.shards[shard], core.groups[shard].mover
        # The kernels that write the blocks may only be queued yet.
        self._written = core.streams.mark()
        self._position = 0
        # The next batch's room is asked for before this batch's copy, to hide the round trip.
        self._next_room: RoomRequest | None = None
        self._stopped = self._copying = self._done = False

    def start(self) -> None:
        core = self._core
        core.pending_blocks += len(self._span)
        core.running[self] = self.stop
        if self._span.keys and core.attachment.link and len(core.running) <= _MAX_RUNNING:
            core.saver.wake(self)
        else:
            self._finish()

    @uninterrupted
    def stop(self) -> None:
        with self._core.lock:
            self._stopped = True
            if not self._copying:
                self._finish()

    def step(self) -> bool:
        core, start = self._core, self._position
        link = core.attachment.link
        arena = link and link.arena
        if self._stopped or not (link and arena):
            self.stop()
            return False
        try:
            room = self._take_room(link)
        except KVStoreError as error:
            log.debug("a save was dropped: %s", error)
            self.stop()
            return False
        with core.lock:
            if self._stopped or not room.num_keys:
                link.abort(room)
                self.stop()
                return False
            self._copying = True
            if (end := start + room.num_keys) < len(self._span):
                self._next_room = link.ask_for_room(self._shard, self._keys_from(end), room)
        try:
            block_ids = [self._block_ids[start + position] for position in room.positions]
            self._mover.copy(arena, room.offsets, block_ids, to_device=False, after=[self._written])
        except BaseException:
            link.abort(room)
            raise
        link.commit(room, partial(_settle, core, room.num_keys))
        with core.lock:
            self._copying = False
            self._position += room.num_keys
            core.counts["read_bytes"] += len(block_ids) * self._mover.pages.block_bytes
            if self._stopped or self._position == len(self._span):
                self._finish()
        return not self._done

    def fail(self, error: Exception) -> None:
        self._copying = False
        self.stop()

    def _take_room(self, link: Link) -> Room:
        with self._core.lock:
            asked, self._next_room = self._next_room, None
        if asked and asked.link is link and (room := asked.wait()).num_keys:
            return room
        return link.ask_for_room(self._shard, self._keys_from(self._position)).wait()

    def _keys_from(self, start: int) -> Span:
        return self._span.cut(start, start + _KEYS_A_REQUEST)

    def _finish(self) -> None:
        if not self._done:
            self._done = True
            if self._next_room:
                self._next_room.cancel()
            del self._core.running[self]
            left = len(self._span) - self._position
            self._core.counts["dropped_blocks"] += left
            self._on_done(self._position)
            _settle(self._core, left, left)


def _settle(core: Core, blocks: int, dropped: int) -> None:
    with core.lock:
        core.pending_blocks -= blocks
        core.dropped_blocks += dropped
        core.lock.notify_all()
