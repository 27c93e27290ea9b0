"""The drives as one `LowerTier`."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from kvstore.config import CacheConfig
from kvstore.config.tiers import default_write_budget, quotas_of
from kvstore.core.errors import ConfigError
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tiers import Interrupt, Judge, Outgoing, Straggler, serve_all
from kvstore.core.turns import Place
from kvstore.tiers.disk import format, limits
from kvstore.tiers.disk.budget import Budget
from kvstore.tiers.disk.contents import Contents
from kvstore.tiers.disk.drive import Drive
from kvstore.tiers.disk.erasing import Eraser
from kvstore.tiers.disk.index import Ref
from kvstore.tiers.disk.reading import Rejects, Stored, in_jobs, start_read, verify_block
from kvstore.tiers.disk.writing import Writer
from kvstore_workers.tasks import Tasks

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
# Just after a start, questions wait this long for the index. Then they miss until it is loaded.
_START_SECONDS = 0.25
_KEYS_A_TURN = 1024


class DiskTier:
    """Making it claims the folders, or raises ConfigError. Their indexes load in the background."""

    name, level, width = "the disk", "disk", 3

    def __init__(self, config: CacheConfig, stats: Stats) -> None:
        self._stats = stats
        layout = limits.layout_of(config)
        budget = config.disk_write_budget or default_write_budget(config.disk_size or 0)
        self._drives = [
            Drive(path, layout, Budget(budget // len(config.disk_path)), config, stats)
            for path in config.disk_path
        ]
        self._tasks = Tasks()
        try:
            for drive in self._drives:
                drive.claim()
        except ConfigError:
            self.close()
            raise
        self._contents = Contents(self._drives, stats, quotas_of(config))
        self._writer = Writer(self._contents, stats)
        self._eraser = Eraser(self._contents, self._wait_for_indexes)
        self.watchers = self._contents.watchers
        for drive in self._drives:
            self._tasks.start(self._keep(drive))
        self._starting = self._tasks.start(self._wait_for_indexes(_START_SECONDS))

    @property
    def usable(self) -> bool:
        return not self._starting.done() or any(each.readable for each in self._drives)

    @property
    def stuck(self) -> bool:
        """A restart would not mend a drive that hangs."""
        return self._tasks.crashed

    def status(self) -> dict[str, Any]:
        drives = [each.status() for each in self._drives]
        problems = (f"{each.shown}: {each.problem}" for each in self._drives if each.problem)
        return {
            "drives": drives,
            "healthy": all(each["state"] in ("up", "loading") for each in drives),
            "problem": next(problems, ""),
            "write_budget_bytes": sum(each.budget.limit for each in self._drives),
            "write_budget_left_bytes": sum(each.budget.left for each in self._drives),
            "write_budget_is_tight": any(each.budget.is_tight for each in self._drives),
        }

    def count_blocks(self) -> int:
        return self._contents.blocks.total()

    def blocks_by_namespace(self) -> dict[str, int]:
        return {f"{number:016x}": count for number, count in self._contents.blocks.items()}

    def bytes_by_tenant(self) -> Mapping[bytes, int]:
        """Not a copy: it changes whenever the event loop has a turn."""
        return self._contents.bytes_by_tenant

    async def stored_lessons(self) -> list[bytes]:
        await self._wait_for_indexes()
        return [each.found_lessons for each in self._drives if each.found_lessons]

    def store_lessons(self, packed: bytes) -> None:
        for drive in self._drives:
            drive.new_lessons = packed

    def holds(self, namespace: Namespace, keys: Sequence[bytes]) -> list[bool]:
        return list(map(bool, self._find(namespace, keys)))

    async def count_leading(self, namespace: Namespace, keys: Sequence[bytes], place: Place) -> int:
        # Most misses are at the first block.
        if not (await self.has(namespace, keys[:1], place) or [False])[0]:
            return 0
        count = 0
        async for refs in self._find_in_turns(namespace, keys):
            if 0 in refs:
                return count + refs.index(0)
            count += len(refs)
        return count

    async def has(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place
    ) -> list[bool | None]:
        return self._answers(
            [each async for refs in self._find_in_turns(namespace, keys) for each in refs]
        )

    async def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> list[bool | None]:
        found = []
        async for refs in self._find_in_turns(namespace, keys):
            self._contents.touch(refs)
            found += refs
        self._contents.describe(namespace)
        return self._answers(found)

    async def read(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        into: Sequence[memoryview],
        report: Callable[[int, bool], None],
        interrupt: Interrupt,
        judge: Judge = serve_all,
    ) -> list[Straggler]:
        await self._started()
        started, refs = time.monotonic(), self._find(namespace, keys)
        self._contents.touch(refs)
        by_drive: dict[Drive, list[tuple[int, Stored, bytes, memoryview]]] = {}
        for at, ref in enumerate(refs):
            if ref:
                stored = Stored.at(self._contents, ref)
                by_drive.setdefault(stored.drive, []).append((at, stored, keys[at], into[at]))
        number = format.namespace_number(namespace.id)
        jobs: dict[Drive, dict[asyncio.Future[Rejects], list[int]]] = {}
        for drive, wanted in by_drive.items():
            for share in in_jobs(wanted, namespace.block_bytes):
                job = start_read(drive, number, share, report, judge, lambda: not interrupt.fired)
                job.add_done_callback(partial(self._drop_bad, [each[1] for each in share]))
                jobs.setdefault(drive, {})[job] = [each[0] for each in share]
        for drive, its_jobs in jobs.items():
            await drive.readers.finish(its_jobs)
        if jobs:
            self._stats.observe("read", "disk", time.monotonic() - started)
        every_job = (pair for its_jobs in jobs.values() for pair in its_jobs.items())
        return [Straggler(positions, job) for job, positions in every_job if not job.done()]

    async def write(self, namespace: Namespace, blocks: Outgoing) -> dict[int, str]:
        is_erased = self._eraser.watch()
        # A drive that is loading may have these blocks already.
        await self._wait_for_indexes()
        return await self._writer.write(namespace, blocks, is_erased)

    async def namespaces(self) -> list[Namespace]:
        await self._started()
        return list(self._contents.described.values())

    async def has_blocks_of(self, namespace_id: str) -> bool:
        # A drive that is down, or that has not heard of an erasure, may yet bring some back.
        await self._require_every_drive()
        for drive in self._drives:
            if not await drive.save_index():
                raise drive.unavailable()
        return namespace_id in self.blocks_by_namespace()

    async def erase(self, namespace_id: str | None) -> int:
        """A drive that fails does not keep the others from being erased."""
        await self._wait_for_indexes()
        number = format.namespace_number(namespace_id) if namespace_id else None
        openings = {drive: drive.times_opened for drive in self._drives}
        # Any other drive has had its blocks forgotten, or is having them listed.
        in_use = [each for each in self._drives if each.is_open]
        erased = sum([await self._contents.remove_from(each, number) for each in in_use])
        failures = []
        for drive, times_opened in openings.items():
            # One that has been opened again has loaded its blocks again.
            if not await drive.make_durable() or drive.times_opened != times_opened:
                failures.append(drive.unavailable())
            elif namespace_id is None:
                await drive.shrink()
        if failures:
            raise failures[0]
        return erased

    async def erase_tenants(self, tenants: Collection[bytes]) -> int:
        """It goes on if the caller gives up, since half an erasure would leave blocks in use."""
        if not (numbers := set(filter(None, map(format.tenant_number, tenants)))):
            return 0
        erasure = self._eraser.begin(numbers | {format.UNKNOWN})
        await asyncio.shield(self._tasks.start(self._eraser.finish(erasure)))
        if erasure.failures:
            raise erasure.failures[0]
        return erasure.removed

    async def verify(self, namespace_id: str | None, drop: bool) -> AsyncIterator[dict[str, Any]]:
        await self._require_every_drive()
        number = format.namespace_number(namespace_id) if namespace_id else None
        for drive in self._drives:
            async for refs in self._contents.refs_of(drive, number):
                blocks = [Stored.at(self._contents, ref) for ref in refs]
                for share in in_jobs(blocks, max((each.size for each in blocks), default=1)):
                    yield await self._verify(drive, share, drop)

    def close(self) -> None:
        for task in self._tasks.running:
            task.cancel()
        for drive in self._drives:
            drive.close()

    async def _keep(self, drive: Drive) -> None:
        """Load the drive, and after a fault forget its blocks and load what it then has."""
        while True:
            try:
                await self._contents.adopt(drive, await drive.load())
                await self._eraser.catch_up(drive)
                drive.open()
                while True:
                    await drive.look_after()
                    await self._eraser.settle(drive)
                    await asyncio.sleep(_LOOK_SECONDS)
            except (OSError, ConfigError) as error:
                await drive.shut(error)
            await self._contents.remove_from(drive, None)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _wait_for_indexes(self, seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while any(each.is_loading for each in self._drives) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _started(self) -> None:
        if not self._starting.done():
            await asyncio.wait([self._starting])

    async def _require_every_drive(self) -> None:
        await self._wait_for_indexes()
        for drive in self._drives:
            if not drive.readable:
                raise drive.unavailable()

    def _find(self, namespace: Namespace, keys: Sequence[bytes]) -> list[Ref]:
        return self._contents.find(format.tags_of(format.namespace_number(namespace.id), keys))

    async def _find_in_turns(
        self, namespace: Namespace, keys: Sequence[bytes]
    ) -> AsyncIterator[list[Ref]]:
        await self._started()
        for start in range(0, len(keys), _KEYS_A_TURN):
            if start:
                await asyncio.sleep(0)
            yield self._find(namespace, keys[start : start + _KEYS_A_TURN])

    def _answers(self, refs: Sequence[Ref]) -> list[bool | None]:
        """While some drive works, a block on another is lost, so that it is written again."""
        lacking = False if self.usable else None
        return [bool(ref) or lacking for ref in refs]

    def _drop_bad(self, blocks: Sequence[Stored], job: "asyncio.Future[Rejects]") -> None:
        """So that they can be stored again. A bad sector must not fail every read of its chain."""
        if job.cancelled():
            return
        failed = job.exception()
        damaged, ruled_out = (blocks, []) if failed else job.result()
        bad = [each for each in damaged if each.is_unchanged(self._contents)]
        for stored in bad:
            self._contents.remove(stored.ref)
        for stored in ruled_out:
            if stored.is_unchanged(self._contents):
                self._contents.remove(stored.ref, evicted_at=0, wipe=True)
        if failed:
            self._stats.disk["errors"] += 1
            log.warning("the disk at %s failed a read: %s", blocks[0].drive.shown, failed)
        elif bad:
            self._stats.disk["checksum_failures"] += len(bad)
            log.warning("%d corrupt blocks on the disk at %s", len(bad), bad[0].drive.shown)

    async def _verify(self, drive: Drive, blocks: Sequence[Stored], drop: bool) -> dict[str, Any]:
        """One job at a time, so that prefetches keep the other threads."""
        await drive.save_index()
        if not drive.readable:
            raise drive.unavailable()
        check = partial(verify_block, drive.folder, note_progress=drive.readers.note_progress)
        job = drive.readers.start(lambda: list(map(check, blocks)))
        await drive.readers.finish([job])
        if job.cancelled() or not job.done():
            raise drive.unavailable()
        names = zip(blocks, job.result(), strict=True)
        bad = [(each, name) for each, name in names if name and each.is_unchanged(self._contents)]
        self._stats.disk["checksum_failures"] += len(bad)
        for stored, _ in bad if drop else ():
            self._contents.remove(stored.ref)
        return {
            "checked_values": len(blocks),
            "checked_bytes": sum(each.size for each in blocks),
            "bad_values": len(bad),
            "dropped_values": len(bad) * drop,
            "bad_keys": [f"{drive.path} {name}" for _, name in bad],
        }
