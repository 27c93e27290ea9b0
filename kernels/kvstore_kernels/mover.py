"""Copies batches of blocks between pages and host memory, with the best kernel at hand."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kvstore_kernels.choice import best_kernel
from kvstore_kernels.codec import ALIGNMENT, Codec
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.pages import Pages
from kvstore_kernels.streams import Streams, streams_for
from kvstore_kernels.transfer import Transfer


class Mover:
    """With a `codec` over the same tensors, the host holds 8-bit codes.

    Movers that are given the same `streams` share their staging buffers.
    """

    def __init__(
        self, pages: Pages, codec: Codec | None = None, streams: Streams | None = None
    ) -> None:
        self.pages = pages
        self.stored_bytes = (codec or pages).block_bytes
        self.streams = streams or streams_for([pages])
        self._kernel = best_kernel(codec or pages, self.streams)
        self._alignment = ALIGNMENT if codec else pages.word

    def copy(
        self,
        host: HostBuffer,
        offsets: Sequence[int],
        block_ids: Sequence[int],
        *,
        to_device: bool,
        after: Iterable[Any],
        layers: range | None = None,
    ) -> None:
        """Starts once the events in `after` have passed, and returns when the bytes are there."""
        pages = self.pages
        if not block_ids:
            return
        # The kernels take raw addresses, so this check is all that protects other memory.
        if not (
            len(offsets) == len(block_ids)
            and 0 <= min(block_ids) <= max(block_ids) < pages.num_blocks
            and 0 <= min(offsets) <= max(offsets) <= len(host.bytes) - self.stored_bytes
        ):
            raise ValueError("a block id or an arena offset is out of range")
        places, ids = np.array(offsets, dtype=np.int64), np.array(block_ids, dtype=np.int64)
        assert not (places % self._alignment).any(), "slots start on cache lines"
        with self.streams.side(to_device, after):
            self._kernel(Transfer(host, places, ids, layers or range(pages.num_layers), to_device))
