"""Host memory that a device can copy to and from."""

import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvstore_kernels.gpu import gpu_of
from kvstore_kernels.residency import Residency


class HostBuffer:
    """Copies work from the start, and reach full speed some time after `prepare()`.

    All slow work on the memory, including its release, is left to a thread of its own. Any
    thread may therefore drop the last reference to this.
    """

    def __init__(self, memory: Any, device: torch.device) -> None:
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._residency = Residency(memory, gpu_of(device))
        weakref.finalize(self, self._residency.release).atexit = False

    def prepare(self) -> threading.Event:
        """Map every page, and page-lock it for a GPU, in the background. Safe to repeat.

        The event is set when that has ended, even if not all could be locked.
        """
        return self._residency.prepare()

    @property
    def locked_bytes(self) -> int:
        """This many bytes from the start are page-locked. It never falls."""
        return self._residency.locked_bytes

    def dma_runs(
        self, offsets: NDArray[np.int64], addresses: NDArray[np.int64], size: int
    ) -> NDArray[np.int64]:
        """The fewest DMAs that join `size` bytes at each offset with those at each device address.

        It has three rows: offsets, addresses and sizes. Blocks that follow each other on both
        sides go as one, but CUDA refuses a copy that crosses from one locked piece to the next.
        """
        piece = self._residency.piece_bytes
        follows = (np.diff(offsets) == size) & (np.diff(addresses) == size)
        firsts = np.flatnonzero(np.append(True, ~follows))
        starts, shifts = offsets[firsts], addresses[firsts] - offsets[firsts]
        ends = starts + size * np.diff(firsts, append=len(offsets))
        # Each run is repeated for every piece that it touches, and clipped to that piece.
        counts = (ends - 1) // piece - starts // piece + 1
        run = np.repeat(np.arange(len(starts)), counts)
        nth = np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
        edges = (starts[run] // piece + nth) * piece
        lows, highs = np.maximum(starts[run], edges), np.minimum(ends[run], edges + piece)
        return np.stack([lows, lows + shifts[run], highs - lows])
