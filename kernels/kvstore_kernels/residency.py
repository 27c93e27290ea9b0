"""Maps in and page-locks a large buffer, and later undoes both, without stalling the engine."""

import atexit
import ctypes
import logging
import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy as np

from kvstore_kernels.gpu import Gpu

log = logging.getLogger(__name__)

# Other threads' CUDA calls wait while a piece is locked, which takes about 3 ms at this size.
PIECE_BYTES = 32 << 20
# After each piece, the driver is left alone for this many times as long as the piece took.
_REST_FACTOR = 2.0

_libc = ctypes.CDLL(None)
# After a restart, the old and the new arena take turns, so the driver still gets its rests.
_driver_turn = threading.Lock()
# No thread may be inside CUDA while the exiting process unloads it.
atexit.register(_driver_turn.acquire, timeout=2)


class Residency:
    """Its thread holds `memory` until the end, so that it is also the one to unmap it."""

    def __init__(self, memory: Any, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self.piece_bytes, self.locked_bytes = PIECE_BYTES, 0
        self._prepared = threading.Event()
        # True to prepare and False to release. Unlike a lock, this is safe to use in a finalizer.
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._released = False
        threading.Thread(target=self._run, args=[memory], name="kvstore-arena", daemon=True).start()

    def prepare(self) -> threading.Event:
        self._requests.put(True)
        return self._prepared

    def release(self) -> None:
        """Returns at once. The caller must have no copy running."""
        self._released = True
        self._requests.put(False)

    def _run(self, memory: Any) -> None:
        if not self._requests.get():
            return
        data = np.frombuffer(memory, dtype=np.uint8)
        pieces = np.split(data, range(self.piece_bytes, len(data), self.piece_bytes))
        locked = 0
        for number, piece in enumerate(pieces):
            if self._released:
                break
            # Reading maps the pages, without the GIL and before the driver's lock is taken.
            piece[:: mmap.PAGESIZE].max()
            if locked == number and self._lock(piece.ctypes.data, len(piece)):
                locked += 1
        self._prepared.set()
        while self._requests.get():
            pass
        for number, piece in enumerate(pieces):
            if number < locked:
                self._unlock(piece.ctypes.data)
            if isinstance(memory, mmap.mmap):
                _drop_page_tables(piece.ctypes.data, len(piece))

    def _lock(self, address: int, size: int) -> bool:
        if not self._gpu:
            return False
        try:
            with _paced(), self._gpu.current():
                self._gpu.page_lock(address, size)
        except Exception as error:
            log.warning(
                "copies will be slow beyond the arena's first %d MiB, since %s",
                self.locked_bytes >> 20,
                error,
            )
            return False
        self.locked_bytes += size
        return True

    def _unlock(self, address: int) -> None:
        assert self._gpu
        try:
            with _paced(), self._gpu.current():
                self._gpu.unlock(address)
        except Exception as error:
            log.debug("a piece of an old arena stays page-locked, since %s", error)


@contextmanager
def _paced() -> Iterator[None]:
    with _driver_turn:
        started = time.monotonic()
        yield
        time.sleep(_REST_FACTOR * (time.monotonic() - started))


def _drop_page_tables(address: int, size: int) -> None:
    """Shared memory keeps its contents.

    Unmapping a large arena in one call would block the process's own `mmap` calls for seconds.
    `mmap.madvise` would hold the GIL.
    """
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
