"""What a kernel is asked to copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore_kernels.host_buffer import HostBuffer


class Transfer(NamedTuple):
    """Some layers of the pool's block `block_ids[i]`, which is stored at `offsets[i]` in `host`."""

    host: HostBuffer
    offsets: NDArray[np.int64]
    block_ids: NDArray[np.int64]
    layers: range
    to_device: bool

    def select(self, blocks: slice | NDArray[np.intp]) -> "Transfer":
        """The same transfer, for only the blocks at these positions."""
        return self._replace(offsets=self.offsets[blocks], block_ids=self.block_ids[blocks])
