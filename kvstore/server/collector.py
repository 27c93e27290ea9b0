"""Keeps Python's garbage collector from walking the whole index, which takes 0.2 s a million.

Collections run often, so that each has little to look at. If one is slow all the same, its
survivors are frozen, and later ones skip them. Reference counts still free a frozen object,
unless it ends in a cycle. So if memory grows and the index does not explain it, everything is
thawed and collected once.
"""

import asyncio
import ctypes
import gc
import mmap
import os
import time
from collections.abc import Callable
from functools import cache

_SECONDS_BETWEEN = 0.02
_SLOW_SECONDS = 0.0005
# Python's own schedule is left for a burst between two of our collections.
_BURST_OBJECTS = 20_000
# At the most: with quotas, KV events, and a backlog for each lower tier.
_BYTES_A_BLOCK = 1024
# Memory may grow by the larger of these before a thaw. A policy's history fits in the first.
_SLACK_BYTES, _SLACK_SHARE = 128 << 20, 1 / 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def _statm() -> int:
    """Kept open, since a flood of connections may leave no descriptor to spare."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def own_memory() -> int:
    """Resident bytes, without the arena and other shared pages."""
    _, resident, shared, *_ = map(int, os.pread(_statm(), 256, 0).split())
    return (resident - shared) * mmap.PAGESIZE


def keep_freed_memory() -> None:
    """Or glibc hands each long prompt's buffers back, and the next one faults them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


class Collector:
    """It changes the whole process's collector, so only the service may have one."""

    def __init__(self, count_blocks: Callable[[], int]) -> None:
        self._count_blocks, self._most_blocks = count_blocks, 0
        self._memory = self._explained = own_memory()
        gc.set_threshold(_BURST_OBJECTS)
        gc.freeze()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN)
            self.collect()

    def collect(self) -> None:
        if is_thawing := self._has_grown():
            gc.unfreeze()
        started = time.thread_time()
        gc.collect()
        if time.thread_time() - started > _SLOW_SECONDS:
            gc.freeze()
        if is_thawing:
            self._memory = self._explained = own_memory()

    def _has_grown(self) -> bool:
        before, self._memory = self._memory, own_memory()
        if (added := self._count_blocks() - self._most_blocks) > 0:
            self._most_blocks += added
            self._explained += min(max(self._memory - before, 0), added * _BYTES_A_BLOCK)
        return self._memory > self._explained + max(_SLACK_BYTES, _SLACK_SHARE * self._explained)
