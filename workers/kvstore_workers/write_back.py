"""Writes host blocks to one lower tier in the background, for as long as host memory has them."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.stats import DISK_FAILED, REDIS_FAILED, REFUSALS
from kvstore.core.tiers import HostMemory, LowerTier, Outgoing
from kvstore_workers.backlog import Backlog, Delay, Receipt
from kvstore_workers.renewals import Renewals
from kvstore_workers.tasks import Tasks

BATCH_BYTES = 16 << 20
_BATCH_BLOCKS = 2048
_MAX_UNCHECKED_KEYS = 1 << 20
# A prefix that keeps hitting in host memory is renewed in the tier this often.
_RENEW_SECONDS = 1.0
# More keys than this are renewed at a steady pace, which leaves us and the tier time to serve.
_RENEWED_AT_ONCE, _RENEWED_A_SECOND = 4096, 1 << 16
# The pause after a failed write. It doubles while the tier is up and yet takes nothing.
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 4.0


class WriteBack:
    """Only the queue, at most `cap` bytes, is pinned. Other blocks wait in one of two backlogs.

    `is_paused` says whether a namespace is being cleared from the tier. `dropped` counts the
    blocks that are given up, by cause. `may_write_tenants` is awaited before a salted block is
    sent. It may erase that block meanwhile.
    """

    def __init__(
        self,
        host: HostMemory,
        lower: LowerTier,
        dropped: Counter[str],
        cap: int,
        is_paused: Callable[[Namespace], bool],
        may_write_tenants: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        self._host, self._lower, self._dropped, self._is_paused = host, lower, dropped, is_paused
        self._failure = DISK_FAILED if lower.level == "disk" else REDIS_FAILED
        self._loop = asyncio.get_running_loop()
        self.cap, self._may_write_tenants = cap, may_write_tenants
        self.queued_bytes = 0
        self.tasks = Tasks()
        self._queued: set[Block] = set()
        self._shrunk = asyncio.Event()
        # Set once a wait for room has failed, so that a slow link holds up no more saves.
        self._congested = False
        self._enabled = True
        # How many clears are giving up blocks of the backlogs, from which none is sent meanwhile.
        self._clears = 0
        self._next_pump: asyncio.Handle | None = None
        # Blocks that found the queue full. Their commits wait for them.
        self._overflow = Backlog(host, self._count_lost)
        # Blocks that the tier failed to take, or has lost. One batch at a time goes.
        self._retries = Backlog(host, self._count_lost)
        self._retrying = False
        self._retry_timer: asyncio.TimerHandle | None = None
        self._retry_pause = _RETRY_SECONDS
        # Namespaces whose last write failed. They are tried with a single block.
        self._failing: set[Namespace] = set()
        # The keys that the tier is still to be asked about: those of commits, and of hits.
        self._unchecked_keys = self._unrenewed_keys = 0
        self._used: dict[Namespace, Renewals] = {}
        self._renew_timer: asyncio.TimerHandle | None = None

    @property
    def unwritten_blocks(self) -> int:
        return len(self._queued) + len(self._overflow) + len(self._retries)

    def is_delayed(self, block: Block) -> bool:
        return block in self._overflow or block in self._retries

    def delays_any(self, blocks: Sequence[Block]) -> bool:
        return bool(self._overflow or self._retries) and any(map(self.is_delayed, blocks))

    def is_pending(self, namespace: Namespace, key: bytes) -> bool:
        """Whether the block may yet be written without anyone asking again."""
        block = self._host.table(namespace).blocks.get(key)
        waits = block and (block in self._queued or self.is_delayed(block))
        return bool(waits or (namespace in self._used and key in self._used[namespace].keys))

    async def wait_for_room(self, nbytes: int, timeout: float) -> None:
        """A burst of saves is slowed to the tier's pace, as long as the tier keeps up at all."""
        deadline = time.monotonic() + timeout
        while not self.has_room(nbytes) and not self._congested and self._lower.usable:
            self._shrunk.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._shrunk.wait()
            self._congested = time.monotonic() >= deadline and not self.has_room(nbytes)

    def has_room(self, nbytes: int) -> bool:
        return not nbytes or (self._fits(nbytes) and not self._overflow)

    def write(
        self, namespace: Namespace, span: Span, filled: Sequence[Block], old: Sequence[bytes]
    ) -> Receipt:
        """Write a commit's new blocks, and those of its `old` keys that the tier has lost."""
        if self._unchecked_keys + len(old) > _MAX_UNCHECKED_KEYS:
            old = []
        receipt = Receipt(len(filled) + len(old))
        if old:
            self._unchecked_keys += len(old)
            self.tasks.start(self._refill(namespace, old, receipt))
        self._submit(namespace, filled, receipt)
        # The engine may keep hitting the chain's head on its device, where we do not see it.
        if span.parent and self._host.table(namespace).blocks.get(span.parent) not in self._queued:
            self.renew(namespace, [span.parent])
        return receipt

    def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> None:
        """Soon, tell the tier that these blocks were used, and write those that it has lost."""
        if not keys or self._unrenewed_keys > _MAX_UNCHECKED_KEYS or not self._may_write(namespace):
            return
        if (used := self._used.get(namespace)) is None:
            used = self._used[namespace] = Renewals()
        self._unrenewed_keys -= len(used)
        used.add(keys)
        self._unrenewed_keys += len(used)
        if not self._renew_timer:
            self._renew_timer = self._loop.call_later(_RENEW_SECONDS, self._renew_used)

    def enable(self, enabled: bool) -> None:
        """While disabled, the queue drains and every other block stays in host memory."""
        self._enabled = enabled
        while self._overflow and not enabled:
            namespace = self._overflow.next_namespace
            self._retry_later(self._overflow.take(namespace, len(self._overflow)), "queue_full")
        self._pump()

    async def drain(self, timeout: float) -> bool:
        """Before a clear: give up what paused namespaces have not sent, and wait for the rest."""
        for namespace in list(filter(self._is_paused, self._used)):
            self._unrenewed_keys -= len(self._used.pop(namespace))
        self._clears += 1
        try:
            for backlog in (self._overflow, self._retries):
                while backlog.discard_some(self._is_paused, _BATCH_BLOCKS):
                    await asyncio.sleep(0)
        finally:
            self._clears -= 1
            self._pump_soon()
        tasks = set(self.tasks.running)
        return not tasks or not (await asyncio.wait(tasks, timeout=timeout))[1]

    async def finish(self, timeout: float) -> None:
        """Before we exit: write the backlogs too, for as long as the tier takes them."""
        self._end_retry_pause()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.tasks.running:
                    await asyncio.wait(self.tasks.running)

    def _fits(self, nbytes: int) -> bool:
        return self.queued_bytes + nbytes <= self.cap or not self.queued_bytes

    def _may_write(self, namespace: Namespace) -> bool:
        return self._enabled and not self._is_paused(namespace)

    def _batch_blocks(self, namespace: Namespace) -> int:
        blocks = min(BATCH_BYTES, self.cap // 2) // namespace.block_bytes
        return min(max(blocks, 1), _BATCH_BLOCKS)

    def _submit(self, namespace: Namespace, blocks: Sequence[Block], receipt: Receipt) -> None:
        """Into the queue while it has room, and the rest into the overflow."""
        delay, step = Delay(namespace, "queue_full", (receipt,)), self._batch_blocks(namespace)
        if not self._may_write(namespace):
            self._retry_later(dict.fromkeys(blocks, delay), "queue_full")
            return
        if self._retries:
            self._retries.remove(blocks)
        for start in range(0, len(blocks), step):
            batch = blocks[start : start + step]
            if self.has_room(len(batch) * namespace.block_bytes):
                self._start(namespace, dict.fromkeys(batch, delay))
            else:
                self._delay(self._overflow, batch, delay)

    def _pump_soon(self) -> None:
        if self._next_pump:
            self._next_pump.cancel()
        self._next_pump = self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Move blocks from the backlogs to the queue, while it has room for a whole batch."""
        while self._enabled and not self._clears:
            retry_is_due = bool(self._retries) and not (self._retrying or self._retry_timer)
            backlog = self._retries if retry_is_due else self._overflow
            if not backlog:
                break
            namespace = backlog.next_namespace
            probing = retry_is_due and namespace in self._failing
            most = 1 if probing else self._batch_blocks(namespace)
            if not self._fits(most * namespace.block_bytes):
                break
            # A head that keeps failing must not be the only block that is ever tried.
            heads_first = not (probing and self._lower.usable)
            if not (batch := backlog.take(namespace, most, heads_first)):
                self._pump_soon()  # It met only cleared blocks, and there may be a million more.
                break
            self._retrying |= retry_is_due
            self._start(namespace, batch, is_retry=retry_is_due)
        if not (self._overflow or self._retries):
            self._host.watchers.discard(self._on_free)
            self._failing.clear()

    def _start(
        self, namespace: Namespace, batch: Mapping[Block, Delay], is_retry: bool = False
    ) -> None:
        self._host.index.pin(batch)
        self._queued.update(batch)
        self.queued_bytes += len(batch) * namespace.block_bytes
        self.tasks.start(self._write(namespace, batch, is_retry))

    async def _write(
        self, namespace: Namespace, batch: Mapping[Block, Delay], is_retry: bool
    ) -> None:
        blocks = list(batch)
        failed = self._settle(batch, await self._send(namespace, blocks))
        self._retrying &= not is_retry
        if not failed:
            self._failing.discard(namespace)
            self._retry_pause = _RETRY_SECONDS
        else:
            self._failing.add(namespace)
            if not self._retry_timer and self._failing.issuperset(self._retries.queues):
                pause = self._retry_pause if self._lower.usable else _RETRY_SECONDS
                self._retry_timer = self._loop.call_later(pause, self._end_retry_pause)
                self._retry_pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        self._queued.difference_update(blocks)
        self.queued_bytes -= len(blocks) * namespace.block_bytes
        self._host.release(blocks)
        self._pump()
        self._congested &= self.queued_bytes > 0
        self._shrunk.set()

    async def _send(self, namespace: Namespace, blocks: Sequence[Block]) -> dict[int, str]:
        """As the tier's `write`."""
        causes: dict[int, str] = {}
        if any(block.tenant for block in blocks):
            may_write = not self._may_write_tenants or await self._may_write_tenants()
            held_back = [x.tenant and not (may_write and x.is_visible) for x in blocks]
            causes = {at: self._failure for at, is_held in enumerate(held_back) if is_held}
        positions = [at for at in range(len(blocks)) if at not in causes]
        if sent := [blocks[at] for at in positions] if causes else blocks:
            outgoing = Outgoing(
                [block.key for block in sent],
                self._host.views(sent, namespace),
                [block.parent for block in sent],
                lambda position: self._host.is_promising(sent[position]),
                [block.tenant for block in sent],
            )
            failures = await self._lower.write(namespace, outgoing)
            causes |= {positions[at]: cause for at, cause in failures.items()}
        return causes

    def _settle(self, batch: Mapping[Block, Delay], causes: Mapping[int, str]) -> bool:
        """Tell the commits what became of their blocks. Says whether any will be tried again."""
        by_cause: dict[str, dict[Block, Delay]] = {}
        blocks, written = list(batch), Counter(batch.values())
        for cause, positions in groupby(sorted(causes), causes.__getitem__):
            unwritten = {blocks[at]: batch[blocks[at]] for at in positions}
            by_cause.setdefault(cause, {}).update(unwritten)
            written.subtract(Counter(unwritten.values()))
        for delay, count in written.items():
            for receipt in delay.receipts:
                receipt.settle(count)
        for cause, unwritten in by_cause.items():
            if cause not in REFUSALS:
                self._retry_later(unwritten, cause)
                continue
            for delay, count in Counter(unwritten.values()).items():
                self._count_lost(replace(delay, cause=delay.cause and cause), count)
        return any(cause not in REFUSALS for cause in by_cause)

    def _retry_later(self, blocks: Mapping[Block, Delay], cause: str) -> None:
        """Their commits hear now that they are not in the tier, since an outage may last."""
        for delay, group in groupby(blocks, blocks.__getitem__):
            alike, later = list(group), Delay(delay.namespace, cause)
            for receipt in delay.receipts:
                receipt.settle(len(alike), dropped=len(alike))
            is_paused = self._is_paused(delay.namespace)
            kept = [] if is_paused else [block for block in alike if block.table is not None]
            if lost := len(alike) - len(kept):
                self._count_lost(later, lost)
            self._delay(self._retries, kept, later if delay.cause else delay)

    def _delay(self, backlog: Backlog, blocks: Sequence[Block], delay: Delay) -> None:
        backlog.add(blocks, delay)
        self._host.watchers.add(self._on_free)

    def _end_retry_pause(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        self._retry_timer = None
        self._pump()

    def _on_free(self, blocks: list[Block]) -> None:
        for backlog in filter(None, (self._overflow, self._retries)):
            backlog.forget(blocks)

    def _count_lost(self, delay: Delay, count: int) -> None:
        if delay.cause:
            self._dropped[delay.cause] += count
        for receipt in delay.receipts:
            receipt.settle(count, dropped=count)

    async def _refill(self, namespace: Namespace, keys: Sequence[bytes], receipt: Receipt) -> None:
        is_below = await self._lower.renew(namespace, keys)
        self._unchecked_keys -= len(keys)
        held = self._host.table(namespace).blocks
        lacking = [key for key, is_there in zip(keys, is_below, strict=True) if not is_there]
        blocks = list(dict.fromkeys(held[key] for key in lacking if key in held))
        evicted = sum(key not in held for key in lacking)
        self._dropped["queue_full"] += evicted
        receipt.settle(len(keys) - len(blocks), dropped=evicted)
        self._submit(namespace, blocks, receipt)

    def _renew_used(self) -> None:
        used, room, self._renew_timer = {}, _RENEWED_AT_ONCE, None
        while self._used and room:
            # Namespaces take turns.
            waiting = self._used.pop(namespace := next(iter(self._used)))
            used[namespace] = dict.fromkeys(waiting.take(room))
            room -= len(used[namespace])
            if waiting:
                self._used[namespace] = waiting
        if self._used:
            pause = _RENEWED_AT_ONCE / _RENEWED_A_SECOND
            self._renew_timer = self._loop.call_later(pause, self._renew_used)
        self.tasks.start(self._renew(used))

    async def _renew(self, used: Mapping[Namespace, dict[bytes, None]]) -> None:
        for namespace, keys in used.items():
            # Where a block is lost its ancestors may be too, and it is of no use without them.
            lost = await self._find_lost(namespace, list(keys))
            await self._find_lost(namespace, _ancestors(lost, keys))
            self._unrenewed_keys -= len(keys)
            self._pump()

    async def _find_lost(self, namespace: Namespace, keys: Sequence[bytes]) -> list[Block]:
        """Renew these keys, and add the host blocks that the tier lacks to the retries."""
        is_below = await self._lower.renew(namespace, keys)
        if False not in is_below or self._is_paused(namespace):
            return []
        held = self._host.table(namespace).blocks
        lost = [
            block
            for key, is_there in zip(keys, is_below, strict=True)
            if is_there is False and (block := held.get(key))
            if block not in self._queued and not self.is_delayed(block)
        ]
        self._delay(self._retries, lost, Delay(namespace, None))
        return lost


def _ancestors(blocks: Sequence[Block], known: Mapping[bytes, None]) -> list[bytes]:
    """The keys of these blocks' ancestors in host memory, but for those that are known."""
    found: dict[bytes, None] = {}
    for block in blocks:
        key = block.parent
        while key and key not in known and key not in found and block.table:
            if not (parent := block.table.blocks.get(key)):
                break
            found[key], key = None, parent.parent
    return list(found)
