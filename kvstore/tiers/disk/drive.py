"""One folder of the disk tier as the event loop sees it: its threads, its health and its files."""

import asyncio
import concurrent.futures
import errno
import logging
import mmap
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvstore.config import CacheConfig
from kvstore.core.errors import ConfigError, UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.text import format_size, printable
from kvstore.tiers.disk import format
from kvstore.tiers.disk.budget import Budget
from kvstore.tiers.disk.folder import (
    LOCK_PATIENCE,
    Folder,
    Refusal,
    mount_point,
    rewrite,
    write_all,
)
from kvstore.tiers.disk.format import PAGE, Layout
from kvstore.tiers.disk.lane import Lane
from kvstore.tiers.disk.recovery import Recovered, recover
from kvstore.tiers.disk.space import Space

log = logging.getLogger(__name__)

# A power cut loses what was written in about this time.
_SYNC_SECONDS = 5.0
# An erasure waits this many times `disk_timeout` for its sync.
_SYNC_PATIENCE = 15
# A folder that has gone gets this long to come back, before a new one is made.
_RECREATE_SECONDS = 10.0
_RETRY_SECONDS = 0.5
_GROWTH_PAGES = (256 << 20) // PAGE
_RUNS_A_WIPE = 512


class Drive:
    """Its files stay open, and its `space` stays the same, for as long as any job runs."""

    def __init__(
        self, path: Path, layout: Layout, budget: Budget, config: CacheConfig, stats: Stats
    ) -> None:
        self.path, self.budget, self._stats = path, budget, stats
        self.shown = printable(str(path))
        self.timeout = timeout = config.disk_timeout
        self.space = Space(layout)
        self.readers = Lane("disk-read", config.disk_threads, timeout)
        self.writers = Lane("disk-write", config.disk_threads, timeout)
        # One thread, so that the index file hears of changes in their order.
        self._indexer = Lane("disk-index", 1, timeout)
        self._prober = Lane("disk-probe", 1, timeout + LOCK_PATIENCE)
        # A sync can be slow on a sound drive, so it has its own thread and is never a stall.
        self._syncer = Lane("disk-sync", 1, float("inf"))
        self._wiper = Lane("disk-wipe", 1, float("inf"))
        upkeep = self._indexer, self._prober, self._syncer, self._wiper
        self._lanes = (self.readers, self.writers, *upkeep)
        self._folder: Folder | None = None
        self._mount: Path | None = None
        self.is_open = False
        self._down_since: float | None = None
        self._outage = self._growth_error = self._logged = ""
        # For each lane whose last job failed to write.
        self._write_errors: dict[Lane, str] = {}
        self._write_failed_at = self._growth_failed_at = self._synced_at = 0.0
        self._is_synced, self._wipe_failed = True, False
        # The one job that may change the blocks file's length.
        self._resizing: asyncio.Future[Any] | None = None
        self.times_opened = 0
        self.new_descriptions: Iterable[Namespace] | None = None
        self._descriptions = b""
        # The host tier's, as they were found and as they are to be written.
        self.found_lessons = b""
        self.new_lessons: bytes | None = None
        # Only the indexer's thread touches these, so that it can make up for a failed write.
        self._unsaved: dict[int, bytes] = {}
        self._saved_descriptions: bytes | None = None

    @property
    def folder(self) -> Folder:
        assert self._folder
        return self._folder

    @property
    def is_loading(self) -> bool:
        return not (self.is_open or self._outage or self._prober.stalled)

    @property
    def readable(self) -> bool:
        return self.is_open and not (self.readers.stalled or self._prober.stalled)

    @property
    def writable(self) -> bool:
        pausing = self._write_error and time.monotonic() - self._write_failed_at < _RETRY_SECONDS
        return self.readable and not (pausing or self._writes_hang)

    @property
    def problem(self) -> str:
        stalled = any(lane.stalled for lane in self._lanes)
        stall = f"it has not answered for {self.timeout:g} s" if stalled else ""
        return self._outage or stall or self._write_error or self._growth_error

    def status(self) -> dict[str, Any]:
        state = "read-only" if self._write_error or self._writes_hang else "up"
        return {
            "path": str(self.path),
            "state": "loading" if self.is_loading else state if self.readable else "down",
            "problem": self.problem,
            "capacity_bytes": self.space.layout.pages * PAGE,
            "used_bytes": self.space.used_pages * PAGE,
            "direct_io": bool(self._folder and self._folder.is_direct),
        }

    def claim(self) -> None:
        """At the start. It blocks, and raises ConfigError. A faulty drive is left for later."""
        job = self._prober.start(self._claim, True)
        job.add_done_callback(lambda _: job.cancelled() or job.exception())
        try:
            self._prober.jobs[job].result(self.timeout + LOCK_PATIENCE)
        except ConfigError:
            job.cancel()  # The event loop is about to end, and would report it again.
            raise
        except OSError:
            pass

    async def load(self) -> Recovered:
        """Raises OSError or ConfigError. The caller lists the blocks and then calls `open`."""
        missing_for = time.monotonic() - (self._down_since or 0)
        await self._prober.start(self._claim, missing_for > _RECREATE_SECONDS)
        await self._prober.start(self._probe)
        self.space = Space(self.space.layout)  # The old one's memory goes first.
        found = await self._prober.start(
            recover, self.folder, self.space.layout, self._prober.note_progress
        )
        self.space, self._unsaved, self._saved_descriptions = found.space, {}, None
        self.found_lessons = found.lessons
        self.budget.recall(found.written_by_hour)
        return found

    def open(self) -> None:
        self.is_open, self._down_since = True, None
        self.times_opened += 1
        self._outage, self._growth_error, self._write_errors = "", "", {}

    async def look_after(self) -> None:
        """Call it often. It raises OSError if the drive has failed or the files have gone."""
        probe = self._prober.start(self._probe)
        while not (await asyncio.wait([probe], timeout=_RETRY_SECONDS))[0]:
            self._log_changes()
        probe.result()
        await self.save_index()
        self._start_wiping()
        if self._growth_error:
            await self.grow(self.space.holes.free + 1)
        pause = _RETRY_SECONDS if self._syncer in self._write_errors else _SYNC_SECONDS
        is_due = time.monotonic() - self._synced_at > pause
        if is_due and not (self._is_synced or self._syncer.jobs):
            self._start_sync()
        self._log_changes()

    async def shut(self, error: OSError | ConfigError) -> None:
        """Let go of the files once no job uses them, so that the drive can be unmounted."""
        if self._down_since is None:
            self._stats.disk["errors"] += 1
            self._down_since = time.monotonic()
        self.is_open, self._outage = False, _describe(error)
        self._log_changes()
        while jobs := [job for lane in self._lanes for job in lane.jobs]:
            await asyncio.wait(jobs)
        if folder := self._folder:
            self._folder = None
            with suppress(OSError):
                await self._prober.start(folder.close)

    async def grow(self, pages: int) -> None:
        """Lengthen the blocks file if it may, and has fewer pages free than these."""
        space, now = self.space, time.monotonic()
        more = min(max(pages, _GROWTH_PAGES), space.layout.pages - space.pages)
        if space.holes.free >= pages or not (more and self.writable):
            return
        if self._resizing:
            await asyncio.wait([self._resizing], timeout=self.timeout)
            return
        if now - self._growth_failed_at < _RETRY_SECONDS:
            return

        def on_done(job: "asyncio.Future[int]") -> None:
            self._resizing = None
            if job.cancelled():
                return
            if error := job.exception():
                self._stats.disk["errors"] += not self._growth_error
                size = format_size(space.pages * PAGE)
                self._growth_error = f"it cannot grow past {size}: {_describe(error)}"
                self._growth_failed_at = time.monotonic()
            else:
                self._growth_error = ""
                space.add_pages(job.result())

        job = self._resizing = self.writers.start(self.folder.grow, space.pages, more)
        job.add_done_callback(on_done)
        await self.writers.finish([job])

    def note_write(self, job: "asyncio.Future[Any]") -> bool:
        """Whether a job that wrote blocks has succeeded."""
        return self._note(self.writers, job)

    async def save_index(self) -> bool:
        """Whether the index file now has every change, at least in the page cache."""
        if not self.is_open or self._indexer.stalled:
            return False
        if self._has_index_changes:
            self._start_saving().add_done_callback(partial(self._note, self._indexer))
        jobs = list(self._indexer.jobs)
        while jobs and not jobs[-1].done() and not self._indexer.stalled:
            await asyncio.wait(jobs[-1:], timeout=_RETRY_SECONDS)
        return not jobs or (jobs[-1].done() and not jobs[-1].exception())

    async def make_durable(self) -> bool:
        """Whether every change would now outlast a power cut."""
        if not (await self.save_index() and self.is_open):
            return False
        job = self._start_sync()
        await asyncio.wait([job], timeout=_SYNC_PATIENCE * self.timeout)
        return job.done() and not job.exception()

    async def wipe(self) -> None:
        """Erased blocks' pages. What takes longer than `disk_timeout` goes on in the background."""
        self._start_wiping()
        deadline = time.monotonic() + self.timeout
        while self._wiper.jobs and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._wiper.jobs, timeout=left)

    async def shrink(self) -> None:
        """If it holds nothing, give the file system its space back, and with it the old bytes."""
        # Cutting the file does for the pages that wait to be wiped, which could take minutes.
        unwiped = self.space.unwiped
        waiting = unwiped[:]
        del unwiped[:]
        await self.wipe()
        unwiped += waiting
        is_empty = self.space.used_pages == sum(self.space.unwiped[1::2])
        if self.is_open and is_empty and not self._resizing:
            self.space = Space(self.space.layout)
            self._growth_error = ""
            job = self._resizing = self._syncer.start(self.folder.cut_to, 0, 0, 0)
            job.add_done_callback(self._end_shrinking)
            await asyncio.wait([job], timeout=_SYNC_PATIENCE * self.timeout)

    def unavailable(self) -> UnavailableError:
        cause = self.problem or "it was slow or away for a moment, so try again"
        return UnavailableError(f"the disk at {self.shown} cannot be used: {cause}")

    def close(self) -> None:
        if self.is_open and not self._indexer.stalled:
            with suppress(OSError):
                self._indexer.jobs[self._start_saving()].result(self.timeout)
        self.is_open = False
        busy = [each for lane in self._lanes for each in lane.jobs.values()]
        for lane in self._lanes:
            lane.close()
        # A descriptor that a thread still uses could come to mean another file.
        if (
            not concurrent.futures.wait(
                [each for each in busy if not each.cancelled()], self.timeout
            ).not_done
            and self._folder
        ):
            self._folder.close()

    @property
    def _write_error(self) -> str:
        return next(
            iter(self._write_errors.values()), "" if self.space.pages else self._growth_error
        )

    @property
    def _writes_hang(self) -> bool:
        return self.writers.stalled or self._indexer.stalled

    @property
    def _has_index_changes(self) -> bool:
        space, described = self.space, self.new_descriptions is not None or self.new_lessons
        return bool(
            space.new_entries or space.new_times or described or self._indexer in self._write_errors
        )

    def _end_shrinking(self, job: "asyncio.Future[None]") -> None:
        self._resizing = None
        self._note(self._syncer, job)

    def _claim(self, create: bool) -> None:
        if self._folder:
            return
        # An empty mount point belongs to another drive, which we must not fill.
        if self._mount and not os.path.ismount(self._mount):
            raise OSError(errno.ENODEV, f"{printable(str(self._mount))} is no longer mounted")
        self._folder = Folder(self.path, create)
        self._mount = mount_point(self.path)

    def _probe(self) -> None:
        self.folder.check_in_place()
        with mmap.mmap(-1, PAGE) as page:
            os.preadv(self.folder.blocks, [page], self.folder.some_offset())

    def _start_saving(self) -> "asyncio.Future[None]":
        space, folder = self.space, self.folder
        entries, times, space.new_entries, space.new_times = (
            space.new_entries,
            space.new_times,
            {},
            {},
        )
        described, self.new_descriptions = self.new_descriptions, None
        if described is not None:
            self._descriptions = format.pack_descriptions(described)
        descriptions = self._descriptions
        lessons, self.new_lessons = self.new_lessons, None
        # They get what the descriptions leave of their room.
        if lessons and len(lessons) + len(descriptions) + PAGE > space.layout.description_bytes:
            lessons = b""
        header = format.pack_header(self.budget.by_hour)

        def save() -> None:
            self._unsaved.update(entries)
            write_all(folder.index, header, 0)
            folder.write_entries(self._unsaved, self._indexer.note_progress)
            self._unsaved.clear()
            for number, used_at in times.items():
                write_all(folder.index, format.USED_AT.pack(used_at), format.entry_offset(number))
                self._indexer.note_progress()
            if descriptions is not self._saved_descriptions:
                rewrite(folder.descriptions, descriptions)
                self._saved_descriptions = descriptions
            if lessons is not None:
                rewrite(folder.lessons, lessons)

        return self._indexer.start(save)

    def _start_wiping(self) -> None:
        space = self.space
        if self._wiper.jobs or not (self.is_open and space.unwiped):
            return
        numbers = space.unwiped[-2 * _RUNS_A_WIPE :]
        del space.unwiped[-2 * _RUNS_A_WIPE :]
        runs = list(zip(numbers[::2], numbers[1::2], strict=True))

        def on_done(job: "asyncio.Future[None]") -> None:
            if job.cancelled():
                return
            error = job.exception()
            if error and not self._wipe_failed:
                text = "the disk at %s keeps erased blocks' bytes until they are overwritten: %s"
                log.warning(text, self.shown, _describe(error))
            self._wipe_failed = bool(error)
            for page, pages in runs:
                space.holes.give(page, pages)
            self._start_wiping()

        self._wiper.start(self.folder.wipe, runs).add_done_callback(on_done)

    def _start_sync(self) -> "asyncio.Future[None]":
        self._is_synced, self._synced_at = True, time.monotonic()
        job = self._syncer.start(self.folder.sync)
        job.add_done_callback(partial(self._note, self._syncer))
        return job

    def _note(self, lane: Lane, job: "asyncio.Future[Any]") -> bool:
        if job.cancelled():
            return False
        if error := job.exception():
            self._stats.disk["errors"] += 1
            self._write_errors[lane] = f"it cannot be written: {_describe(error)}"
            self._write_failed_at, self._is_synced = time.monotonic(), False
        else:
            self._write_errors.pop(lane, None)
            self._is_synced &= lane is self._syncer
        return not error

    def _log_changes(self) -> None:
        if (problem := self.problem) != self._logged:
            self._logged = problem
            log.warning("the disk at %s: %s", self.shown, problem or "it works again")


def _describe(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "the folder or its files have gone"
    if isinstance(error, Refusal):
        return f"the folder {error.cause}"
    return getattr(error, "strerror", None) or str(error)
