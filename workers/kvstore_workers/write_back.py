"""Writes host blocks through to Redis in the background, behind a byte cap."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from kvstore_workers.tasks import Tasks

if TYPE_CHECKING:
    from kvstore.index import Block
    from kvstore.namespace import Namespace
    from kvstore.node.host import HostTier
    from kvstore.node.remote import RemoteTier
    from kvstore.node.stats import Stats

BATCH_BYTES = 16 << 20
_MAX_UNCHECKED_KEYS = 1 << 20
# A prefix that keeps hitting in host memory is renewed in Redis this often.
_RENEW_SECONDS = 1.0


class WriteBack:
    def __init__(self, host: HostTier, remote: RemoteTier, stats: Stats, cap: int) -> None:
        self._host = host
        self._remote = remote
        self._stats = stats
        self.cap = cap
        self.queued_bytes = 0
        self.tasks = Tasks()
        self._shrunk = asyncio.Event()
        # Set once a wait for room has failed, so that a slow link holds up no more saves.
        self._congested = False
        self._unchecked_keys = 0
        self._used: dict[Namespace, dict[bytes, None]] = {}
        self._renewer: asyncio.Task[None] | None = None

    async def wait_for_room(self, nbytes: int, timeout: float) -> None:
        """A burst of saves is slowed to Redis's pace, as long as Redis keeps up at all."""
        deadline = time.monotonic() + timeout
        while not self.fits(nbytes) and not self._congested and self._remote.usable:
            self._shrunk.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._shrunk.wait()
            self._congested = time.monotonic() >= deadline and not self.fits(nbytes)

    def fits(self, nbytes: int) -> bool:
        return self.queued_bytes + nbytes <= self.cap or not self.queued_bytes

    def admit(self, nbytes: int) -> bool:
        """Take room in the queue, which `write` or `withdraw` gives back."""
        if not self.fits(nbytes):
            return False
        self.queued_bytes += nbytes
        return True

    def withdraw(self, nbytes: int) -> None:
        self.queued_bytes -= nbytes
        self._congested &= self.queued_bytes > 0
        self._shrunk.set()

    def write(self, namespace: Namespace, blocks: Sequence[Block]) -> list[asyncio.Task[int]]:
        """Queue admitted blocks. Each task gives the number of blocks that it dropped."""
        self._host.index.pin(blocks)
        step = max(BATCH_BYTES // namespace.block_bytes, 1)
        batches = [blocks[start : start + step] for start in range(0, len(blocks), step)]
        return [self.tasks.start(self._write(namespace, batch)) for batch in batches]

    def refill(self, namespace: Namespace, keys: Sequence[bytes]) -> list[asyncio.Task[int]]:
        """Write again those of these host blocks that Redis has lost."""
        if not keys or self._unchecked_keys + len(keys) > _MAX_UNCHECKED_KEYS:
            return []
        self._unchecked_keys += len(keys)
        return [self.tasks.start(self._refill(namespace, keys))]

    def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> None:
        """Tell Redis, a little later, that these blocks were used."""
        if not keys or sum(map(len, self._used.values())) > _MAX_UNCHECKED_KEYS:
            return
        if self._renewer is None or self._renewer.done():
            self._renewer = self.tasks.start(self._renew())
        self._used.setdefault(namespace, {}).update(dict.fromkeys(keys))

    async def drain(self, timeout: float) -> bool:
        """Wait for the writes that are queued now, and say whether they ended in time."""
        tasks = self.tasks.running - {self._renewer}
        return not tasks or not (await asyncio.wait(tasks, timeout=timeout))[1]

    async def _write(self, namespace: Namespace, blocks: Sequence[Block]) -> int:
        sources = [self._host.view(block, namespace) for block in blocks]
        dropped = await self._remote.write(namespace, [block.key for block in blocks], sources)
        self.withdraw(len(blocks) * namespace.block_bytes)
        self._host.release(blocks)
        self._stats.dropped["redis_error"] += dropped
        return dropped

    async def _refill(self, namespace: Namespace, keys: Sequence[bytes]) -> int:
        try:
            held = await self._remote.renew(namespace, keys)
            dropped = held.count(None)
            self._stats.dropped["redis_error"] += dropped
            lost = [key for key, is_held in zip(keys, held, strict=True) if is_held is False]
            step = max(min(BATCH_BYTES, self.cap) // namespace.block_bytes, 1)
            for start in range(0, len(lost), step):
                dropped += await self._write_again(namespace, lost[start : start + step])
            return dropped
        finally:
            self._unchecked_keys -= len(keys)

    async def _write_again(self, namespace: Namespace, keys: Sequence[bytes]) -> int:
        await self.wait_for_room(len(keys) * namespace.block_bytes, timeout=1)
        held = self._host.table(namespace).blocks
        blocks = [held[key] for key in keys if key in held]
        if not (blocks and self.admit(len(blocks) * namespace.block_bytes)):
            blocks = []
        self._stats.dropped["queue_full"] += len(keys) - len(blocks)
        return len(keys) - len(blocks) + sum(await asyncio.gather(*self.write(namespace, blocks)))

    async def _renew(self) -> None:
        while self._used:
            await asyncio.sleep(_RENEW_SECONDS)
            used, self._used = self._used, {}
            for namespace, keys in used.items():
                await self._remote.renew(namespace, list(keys))
