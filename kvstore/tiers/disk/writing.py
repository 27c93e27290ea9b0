"""Gives blocks their pages in their order of arrival, and writes them on the drives' threads."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kvstore.core.namespace import Namespace
from kvstore.core.stats import DISK_FAILED, NO_ROOM, Stats
from kvstore.core.tenants import NO_TENANT
from kvstore.core.tiers import Outgoing
from kvstore.tiers.disk import format
from kvstore.tiers.disk.contents import Contents, Placed
from kvstore.tiers.disk.drive import Drive
from kvstore.tiers.disk.reading import JOB_BLOCKS, in_jobs
from kvstore.tiers.disk.transfer import write_blocks

# Blocks that are being written cannot be evicted, so they may take only this share of the disk.
_SHARE_IN_FLIGHT = 0.5
# More than a read's, since nobody waits for a write's first block.
_JOB_BYTES = 8 << 20


@dataclass
class _Progress:
    # Each block stays here, with its cause, until a drive has it.
    unwritten: dict[int, str]
    # Whether a tenant has been erased since the write began. Its blocks then count as written.
    is_erased: Callable[[int], bool]
    # The caller then reuses the blocks' memory, so a job that ends later may have written others.
    has_ended: bool = False


class Writer:
    def __init__(self, contents: Contents, stats: Stats) -> None:
        self._contents, self._drives, self._stats = contents, contents.drives, stats
        # A chain's head must be placed before its tail, which would otherwise take its room.
        self._placing = asyncio.Lock()
        self._pages_in_flight = 0

    async def write(
        self, namespace: Namespace, blocks: Outgoing, is_erased: Callable[[int], bool]
    ) -> dict[int, str]:
        unwritten = dict.fromkeys(range(len(blocks.keys)), DISK_FAILED)
        progress = _Progress(unwritten, is_erased)
        jobs: dict[Drive, list[asyncio.Future[list[bytes]]]] = {each: [] for each in self._drives}
        started, pages = time.monotonic(), format.pages_of(namespace.block_bytes)
        async with self._placing:
            for start in range(0, len(blocks.keys), JOB_BLOCKS):
                positions = range(start, min(start + JOB_BLOCKS, len(blocks.keys)))
                await self._prepare(len(positions) * pages, self._least_share(blocks, positions))
                for drive, placed in self._place(namespace, blocks, positions, progress).items():
                    for share in in_jobs(placed, namespace.block_bytes, _JOB_BYTES):
                        jobs[drive].append(self._start(drive, namespace, blocks, share, progress))
        for drive, its_jobs in jobs.items():
            await drive.writers.finish(its_jobs)
        progress.has_ended = True
        self._contents.describe(namespace)
        # A block counts as written once a restart would find it.
        failing = [each for each in self._drives if not await each.save_index()]
        if failing:
            number = format.namespace_number(namespace.id)
            for position, ref in enumerate(
                map(self._contents.index.find, format.tags_of(number, blocks.keys))
            ):
                if ref and self._contents.locate(ref)[0] in failing:
                    unwritten[position] = DISK_FAILED
        if any(jobs.values()):
            self._stats.observe("write", "disk", time.monotonic() - started)
        return unwritten

    def _least_share(self, blocks: Outgoing, positions: range) -> float:
        if not (quotas := self._contents.quotas):
            return 1.0
        tenants = set(blocks.tenants[positions.start : positions.stop] or [NO_TENANT])
        return min(map(quotas.share_of, tenants))

    async def _prepare(self, pages: int, share: float) -> None:
        """It always gives the event loop a turn."""
        await asyncio.sleep(0)
        for drive in self._drives:
            await drive.grow(pages)
        room = _SHARE_IN_FLIGHT * sum(each.space.pages for each in self._drives if each.writable)
        # On a full disk, a tenant may have only its own share to evict from.
        if share < 1 and sum(each.space.holes.free for each in self._drives) < pages:
            room *= share
        if self._pages_in_flight + pages > room:
            for drive in self._drives:
                await drive.writers.finish(drive.writers.jobs)

    def _place(
        self, namespace: Namespace, blocks: Outgoing, positions: range, progress: _Progress
    ) -> dict[Drive, list[tuple[int, Placed]]]:
        contents, number = self._contents, format.namespace_number(namespace.id)
        tags = format.tags_of(number, (blocks.keys[at] for at in positions))
        parents = format.tags_of(number, (blocks.parents[at] or b"" for at in positions))
        # A drive that has never had room is full, which may pass.
        drives = [each for each in self._drives if each.writable and each.space.pages]
        by_drive: dict[Drive, list[tuple[int, Placed]]] = {}
        unwritten = progress.unwritten
        for at, tag, parent in zip(positions, tags, parents, strict=True):
            tenant = format.tenant_number(blocks.tenants[at]) if blocks.tenants else 0
            if progress.is_erased(tenant):
                del unwritten[at]
            elif (ref := contents.index.find(tag)) and contents.locate(ref)[0].readable:
                contents.learn_tenant(ref, blocks.keys[at], tenant)
                del unwritten[at]
            elif len(blocks.keys[at]) > format.MAX_KEY_BYTES or not blocks.keys[at]:
                unwritten[at] = NO_ROOM
            elif drives:
                parent = parent if blocks.parents[at] and parent != tag else 0
                is_promising = partial(blocks.is_promising, at)
                placed = contents.place(
                    drives, number, tenant, namespace.block_bytes, tag, parent, is_promising
                )
                if isinstance(placed, str):
                    unwritten[at] = placed
                else:
                    by_drive.setdefault(placed.drive, []).append((at, placed))
        return by_drive

    def _start(
        self,
        drive: Drive,
        namespace: Namespace,
        blocks: Outgoing,
        share: Sequence[tuple[int, Placed]],
        progress: _Progress,
    ) -> "asyncio.Future[list[bytes]]":
        descriptor, number = drive.folder.blocks, format.namespace_number(namespace.id)
        sources = [(drive.space.runs(placed.entry), blocks.data[at]) for at, placed in share]
        pages = len(share) * format.pages_of(namespace.block_bytes)

        def write() -> list[bytes]:
            checksums = [
                format.checksum_of(number, blocks.keys[at], blocks.data[at]) for at, _ in share
            ]
            write_blocks(descriptor, sources, drive.writers.note_progress)
            return checksums

        def is_erased(placed: Placed) -> bool:
            return progress.is_erased(drive.space.tenant[placed.entry])

        def on_done(job: "asyncio.Future[list[bytes]]") -> None:
            self._pages_in_flight -= pages
            was_written = drive.note_write(job)
            if not was_written or progress.has_ended:
                for _, placed in share:
                    self._contents.cancel(placed, was_written, wipe=is_erased(placed))
                return
            for (at, placed), checksum in zip(share, job.result(), strict=True):
                if is_erased(placed):
                    self._contents.cancel(placed, was_written, wipe=True)
                else:
                    self._contents.enter(placed, blocks.keys[at], checksum)
                del progress.unwritten[at]
            self._stats.disk["written_bytes"] += len(share) * namespace.block_bytes

        self._pages_in_flight += pages
        job = drive.writers.start(write)
        job.add_done_callback(on_done)
        return job
