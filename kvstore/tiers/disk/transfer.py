"""Moves blocks between memory and a blocks file, in few and large calls. It runs on threads."""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from kvstore.tiers.disk.format import PAGE, pages_of

# Where each run of a block lies in the file: its offset and its length.
Runs = Sequence[tuple[int, int]]
_Segment = tuple[int, memoryview]

_CALL_BYTES = 4 << 20
_CALL_SEGMENTS = 1024
_ZEROS = bytes(PAGE)


class _Staging(threading.local):
    """Direct I/O needs whole, aligned pages. Other memory is copied through here."""

    def __init__(self) -> None:
        self.memory = memoryview(mmap.mmap(-1, _CALL_BYTES))


_staging = _Staging()


def read_blocks(
    descriptor: int, blocks: Iterable[tuple[Runs, memoryview]], note_progress: Callable[[], None]
) -> None:
    """What lies past the file's end is left as it was, for the checksum to refuse."""
    for offset, parts, buffers in _calls(blocks):
        os.preadv(descriptor, buffers, offset)
        for part, buffer in zip(parts, buffers, strict=True):
            if buffer is not part:
                part[:] = buffer[: len(part)]
        note_progress()


def write_blocks(
    descriptor: int, blocks: Iterable[tuple[Runs, memoryview]], note_progress: Callable[[], None]
) -> None:
    for offset, parts, buffers in _calls(blocks):
        for part, buffer in zip(parts, buffers, strict=True):
            if buffer is not part:
                buffer[: len(part)] = part
                buffer[len(part) :] = _ZEROS[: len(buffer) - len(part)]
        if (written := os.pwritev(descriptor, buffers, offset)) < (size := sum(map(len, buffers))):
            raise OSError(0, f"only {written} of {size} bytes were written")
        note_progress()


def _calls(
    blocks: Iterable[tuple[Runs, memoryview]],
) -> Iterator[tuple[int, list[memoryview], list[memoryview]]]:
    """Each call's offset, its parts of blocks, and the buffers that stand for those."""
    start = size = 0
    parts: list[memoryview] = []
    buffers: list[memoryview] = []
    for offset, part in sorted(_segments(blocks), key=lambda segment: segment[0]):
        padded = pages_of(len(part)) * PAGE
        is_full = size + padded > _CALL_BYTES or len(parts) == _CALL_SEGMENTS
        if parts and (offset != start + size or is_full):
            yield start, parts, buffers
            parts, buffers = [], []
        if not parts:
            start, size = offset, 0
        parts.append(part)
        buffers.append(part if _is_aligned(part) else _staging.memory[size : size + padded])
        size += padded
    if parts:
        yield start, parts, buffers


def _segments(blocks: Iterable[tuple[Runs, memoryview]]) -> Iterator[_Segment]:
    for runs, rest in blocks:
        for offset, length in runs:
            run, rest = rest[:length], rest[length:]
            for at in range(0, len(run), _CALL_BYTES):
                yield offset + at, run[at : at + _CALL_BYTES]


def _is_aligned(part: memoryview) -> bool:
    if part.readonly or len(part) % PAGE:
        return False
    return not ctypes.addressof(ctypes.c_char.from_buffer(part)) % PAGE
