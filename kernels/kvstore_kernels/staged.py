"""Copies between a GPU's pages and host memory: a kernel packs the pages, and DMA moves them.

Batches take turns on two lanes, so one is packed or unpacked while the other crosses PCIe.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvstore_kernels.codec import Codec
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.lanes import MAX_BLOCKS, Lane
from kvstore_kernels.pages import Pages
from kvstore_kernels.streams import CudaStreams

# Queues a kernel on the current stream. It takes some memory, the offsets at which stored blocks
# start in it, their block ids, the layers to copy, and whether to copy them into the pages.
Gather = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, range, bool], None]

# With fewer bytes than this from each block, a kernel reads host memory faster than DMA does.
# It is where vLLM found the two to cross on an H100.
SMALL_BYTES = 28 << 10


class StagedKernel:
    """Call it inside `streams.side`, which waits for what it leaves queued."""

    def __init__(self, pool: Pages | Codec, gather: Gather, streams: CudaStreams) -> None:
        self._pool, self._gather, self._streams = pool, gather, streams
        # The first block's address and the distance to the next, if blocks need no packing.
        self._runs = pool.table[0, :2] if isinstance(pool, Pages) and pool.blocks_are_runs else None

    def __call__(
        self,
        host: HostBuffer,
        offsets: NDArray[np.int64],
        block_ids: NDArray[np.int64],
        layers: range,
        to_device: bool,
    ) -> None:
        lanes = self._streams.lanes[to_device]
        # In the arena's order, neighbours merge into one DMA and locked blocks stay together.
        order = np.argsort(offsets)
        parts = [
            (order[start : start + MAX_BLOCKS], some_layers)
            for start in range(0, len(order), MAX_BLOCKS)
            for some_layers in self._that_fit(layers)
        ]
        for number, (blocks, some_layers) in enumerate(parts):
            if number:  # Each part overwrites the lanes' tables.
                for lane in lanes:
                    lane.finish()
            self._queue(host, offsets[blocks], block_ids[blocks], some_layers, to_device)

    def _that_fit(self, layers: range) -> Iterator[range]:
        """`layers`, in ranges so short that the staging buffer holds a block of each."""
        start = layers.start
        while start < layers.stop:
            stop = layers.stop
            while self._size(range(start, stop)) > self._streams.staging_bytes:
                stop -= 1
            yield range(start, stop)
            start = stop

    def _size(self, layers: range) -> int:
        first, last = self._pool.extent(layers)
        return last - first

    def _queue(
        self,
        host: HostBuffer,
        offsets: NDArray[np.int64],
        block_ids: NDArray[np.int64],
        layers: range,
        to_device: bool,
    ) -> None:
        """Picks the shortest way. `offsets` are in ascending order."""
        lane, (first, last) = self._streams.lanes[to_device][0], self._pool.extent(layers)
        locked, small = offsets[-1] + last <= host.locked_bytes, last - first < SMALL_BYTES
        if locked and small and to_device and self._streams.gpu.uses_host_addresses:
            with torch.cuda.stream(lane.stream):
                self._gather(host.bytes, *lane.upload(offsets, block_ids), layers, to_device)
        elif locked and not small and self._runs is not None:
            addresses = self._runs[0] + block_ids * self._runs[1] + first
            self._dma(lane, host, offsets + first, addresses, last - first, to_device)
        else:
            self._queue_staged(host, offsets, block_ids, layers, to_device)

    def _queue_staged(
        self,
        host: HostBuffer,
        offsets: NDArray[np.int64],
        block_ids: NDArray[np.int64],
        layers: range,
        to_device: bool,
    ) -> None:
        first, last = self._pool.extent(layers)
        size, count = last - first, len(offsets)
        step = self._streams.staging_bytes // size
        places = np.arange(count) % step * size
        lanes = self._streams.lanes[to_device][: 1 if count <= step else 2]
        # Only these layers are staged, so a block would start `first` bytes before its place.
        tables = [lane.upload(places - first, block_ids) for lane in lanes]
        for number, start in enumerate(range(0, count, step)):
            lane, batch = lanes[number % 2], slice(start, start + step)
            starts, ids = (table[batch] for table in tables[number % 2])
            if to_device:
                self._transfer(lane, host, offsets[batch] + first, size, to_device)
            with torch.cuda.stream(lane.stream):
                self._gather(lane.staging, starts, ids, layers, to_device)
            if not to_device:
                self._transfer(lane, host, offsets[batch] + first, size, to_device)

    def _transfer(
        self, lane: Lane, host: HostBuffer, offsets: NDArray[np.int64], size: int, to_device: bool
    ) -> None:
        """Between `size` bytes at each offset, and the same end to end in the staging buffer."""
        staging, bounce = lane.staging.data_ptr(), lane.bounce.data_ptr()
        if offsets[-1] + size <= host.locked_bytes:
            self._dma(
                lane, host, offsets, staging + np.arange(len(offsets)) * size, size, to_device
            )
            return
        # Given memory that is not locked, CUDA would block this thread and spin.
        lane.finish()
        copy_on_host = partial(_copy_on_host, lane.bounce, host, offsets, size, to_device)
        if to_device:
            copy_on_host()
            self._streams.gpu.queue_copy(staging, bounce, len(offsets) * size, lane.stream)
        else:
            self._streams.gpu.queue_copy(bounce, staging, len(offsets) * size, lane.stream)
            lane.on_finish = copy_on_host

    def _dma(
        self,
        lane: Lane,
        host: HostBuffer,
        offsets: NDArray[np.int64],
        addresses: NDArray[np.int64],
        size: int,
        to_device: bool,
    ) -> None:
        runs = host.dma_runs(offsets, addresses, size)
        runs[0] += host.bytes.data_ptr()
        self._streams.gpu.queue_copies(runs[[1, 0, 2]] if to_device else runs, lane.stream)


def _copy_on_host(
    bounce: torch.Tensor, host: HostBuffer, offsets: NDArray[np.int64], size: int, to_device: bool
) -> None:
    """numpy copies on this thread alone, where torch would wake a pool of threads that spin."""
    arena, staged = host.bytes.numpy(), bounce.numpy()
    runs = host.dma_runs(offsets, np.arange(len(offsets)) * size, size)
    for offset, place, length in runs.T.tolist():
        in_arena, in_bounce = arena[offset : offset + length], staged[place : place + length]
        np.copyto(*((in_bounce, in_arena) if to_device else (in_arena, in_bounce)))
