"""Reads blocks from the drives' threads, and checks each against its checksum."""

import asyncio
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kvstore.core.tenants import Ruling
from kvstore.core.tiers import Judge
from kvstore.tiers.disk import format
from kvstore.tiers.disk.contents import Contents
from kvstore.tiers.disk.drive import Drive
from kvstore.tiers.disk.folder import Folder
from kvstore.tiers.disk.index import Ref
from kvstore.tiers.disk.transfer import Runs, read_blocks

T = TypeVar("T")

# What one thread takes on at a time. Less would spend more on handing over than on the drive,
# and more would keep a slow drive's first blocks waiting for its last.
_JOB_BYTES, JOB_BLOCKS = 4 << 20, 256


@dataclass(slots=True)
class Stored:
    """Where a block was when its read began. Nothing is pinned, so it may be gone by the end."""

    ref: Ref
    drive: Drive
    entry: int
    runs: Runs
    checksum: bytes
    tenant: int

    @classmethod
    def at(cls, contents: Contents, ref: Ref) -> "Stored":
        drive, entry = contents.locate(ref)
        space = drive.space
        return cls(ref, drive, entry, space.runs(entry), space.checksum(entry), space.tenant[entry])

    @property
    def size(self) -> int:
        return sum(length for _, length in self.runs)

    def is_unchanged(self, contents: Contents) -> bool:
        """If not, it was evicted meanwhile, and a failed checksum is no fault."""
        return contents.index.is_listed(self.ref) and self == self.at(contents, self.ref)


class Rejects(NamedTuple):
    """The blocks that a read has found unfit to keep."""

    damaged: list[Stored]
    ruled_out: list[Stored]


def in_jobs(
    items: Sequence[T], block_bytes: int, job_bytes: int = _JOB_BYTES
) -> Iterator[Sequence[T]]:
    step = min(max(job_bytes // block_bytes, 1), JOB_BLOCKS)
    return (items[start : start + step] for start in range(0, len(items), step))


def start_read(
    drive: Drive,
    namespace: int,
    wanted: Sequence[tuple[int, Stored, bytes, memoryview]],
    report: Callable[[int, bool], None],
    judge: Judge,
    is_wanted: Callable[[], bool],
) -> "asyncio.Future[Rejects]":
    """Each has its position, its key and its target."""
    descriptor = drive.folder.blocks

    def read() -> Rejects:
        rejects = Rejects([], [])
        if not is_wanted():
            return rejects
        blocks = ((stored.runs, target) for _, stored, _, target in wanted)
        read_blocks(descriptor, blocks, drive.readers.note_progress)
        for position, stored, key, target in wanted:
            if format.checksum_of(namespace, key, target) != stored.checksum:
                report(position, False)
                rejects.damaged.append(stored)
            elif (ruling := judge(position, format.tenant_from(stored.tenant))) is Ruling.SERVE:
                report(position, True)
            elif ruling is Ruling.DELETE:
                rejects.ruled_out.append(stored)
        return rejects

    return drive.readers.start(read)


def verify_block(folder: Folder, stored: Stored, note_progress: Callable[[], None]) -> str | None:
    """As a restart would find it, entry and all. If it is bad, returns a name for it."""
    try:
        packed = os.pread(folder.index, format.ENTRY_BYTES, format.entry_offset(stored.entry))
        if not (entry := format.Entry.unpack(stored.entry, packed)):
            return f"entry {stored.entry}"
        block = memoryview(mmap.mmap(-1, stored.size))
        read_blocks(folder.blocks, [(stored.runs, block)], note_progress)
    except OSError as error:
        return f"entry {stored.entry} ({error.strerror})"
    is_sound = format.checksum_of(entry.namespace, entry.key, block) == stored.checksum
    return None if is_sound else f"{entry.namespace:016x}:{entry.key.hex()}"
