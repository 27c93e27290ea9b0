"""The streams and staging buffers that copies to and from a GPU run on."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from kvstore_kernels.gpu import Gpu

# How many blocks a lane's tables have room for.
MAX_BLOCKS = 16384


class Lane:
    """A stream with its buffers. Its work runs in order, so a batch may be queued behind another.

    `staging` is on the device. `bounce` is page-locked, and stands in for host memory that is not.
    """

    def __init__(self, gpu: Gpu, stream: torch.cuda.Stream, size: int) -> None:
        self._gpu, self.stream = gpu, stream
        self.staging = torch.empty(size, dtype=torch.uint8, device=gpu.device)
        self.bounce = gpu.pinned_bytes(size)
        self._tables = torch.empty(2 * MAX_BLOCKS, dtype=torch.int64, device=gpu.device)
        self._host_tables = gpu.pinned_bytes(self._tables.nbytes).numpy().view(np.int64)
        self._finished = torch.cuda.Event(blocking=True)
        # What the host has left to do once the queued work has run.
        self.on_finish: Callable[[], None] | None = None

    def upload(
        self, offsets: NDArray[np.int64], block_ids: NDArray[np.int64]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Both as tensors, for work that is queued next. The last upload must have finished."""
        count, tables = len(offsets), self._host_tables
        tables[:count], tables[count : 2 * count] = offsets, block_ids
        self._gpu.queue_copy(self._tables.data_ptr(), tables.ctypes.data, 16 * count, self.stream)
        return self._tables[:count], self._tables[count : 2 * count]

    def finish(self) -> None:
        """Sleep until the queued work has run. A stream's own wait would spin on a core."""
        on_finish, self.on_finish = self.on_finish, None
        self._finished.record(self.stream)
        self._finished.synchronize()
        if on_finish:
            on_finish()
