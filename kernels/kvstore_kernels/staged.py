"""Copies between a GPU's pages and host memory: a kernel packs the pages, and DMA moves them.

Batches take turns on two lanes, so one is packed or unpacked while the other crosses PCIe.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvstore_kernels.codec import Codec
from kvstore_kernels.lanes import MAX_BLOCKS, Lane
from kvstore_kernels.pages import Pages
from kvstore_kernels.streams import CudaStreams
from kvstore_kernels.transfer import Transfer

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

    def __call__(self, transfer: Transfer) -> None:
        # In the arena's order, neighbours merge into one DMA and locked blocks stay together.
        order = np.argsort(transfer.offsets)
        parts = [
            transfer.select(order[start : start + MAX_BLOCKS])._replace(layers=layers)
            for start in range(0, len(order), MAX_BLOCKS)
            for layers in self._split_layers(transfer.layers)
        ]
        for number, part in enumerate(parts):
            if number:  # Each part overwrites the lanes' tables.
                for lane in self._streams.lanes[transfer.to_device]:
                    lane.finish()
            self._queue(part)

    def _split_layers(self, layers: range) -> Iterator[range]:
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

    def _queue(self, transfer: Transfer) -> None:
        """Picks the route with the fewest copies. The offsets must be in ascending order."""
        host, offsets, block_ids, layers, to_device = transfer
        lane, (first, last) = self._streams.lanes[to_device][0], self._pool.extent(layers)
        locked, small = offsets[-1] + last <= host.locked_bytes, last - first < SMALL_BYTES
        if locked and small and to_device and self._streams.gpu.uses_host_addresses:
            with torch.cuda.stream(lane.stream):
                self._gather(host.bytes, *lane.upload(offsets, block_ids), layers, to_device)
        elif locked and not small and self._runs is not None:
            self._dma(lane, transfer, self._runs[0] + block_ids * self._runs[1] + first)
        else:
            self._queue_staged(transfer)

    def _queue_staged(self, transfer: Transfer) -> None:
        layers, to_device = transfer.layers, transfer.to_device
        first, last = self._pool.extent(layers)
        size, count = last - first, len(transfer.offsets)
        step = self._streams.staging_bytes // size
        places = np.arange(count) % step * size
        lanes = self._streams.lanes[to_device][: 1 if count <= step else 2]
        # Only these layers are staged, so a block would start `first` bytes before its place.
        tables = [lane.upload(places - first, transfer.block_ids) for lane in lanes]
        for number, start in enumerate(range(0, count, step)):
            lane, batch = lanes[number % 2], slice(start, start + step)
            starts, ids = (table[batch] for table in tables[number % 2])
            if to_device:
                self._cross_pcie(lane, transfer.select(batch))
            with torch.cuda.stream(lane.stream):
                self._gather(lane.staging, starts, ids, layers, to_device)
            if not to_device:
                self._cross_pcie(lane, transfer.select(batch))

    def _cross_pcie(self, lane: Lane, batch: Transfer) -> None:
        """Copies between host memory and the staging buffer, where the blocks lie end to end."""
        first, last = self._pool.extent(batch.layers)
        size, count = last - first, len(batch.offsets)
        staging, bounce = lane.staging.data_ptr(), lane.bounce.data_ptr()
        if batch.offsets[-1] + last <= batch.host.locked_bytes:
            self._dma(lane, batch, staging + np.arange(count) * size)
            return
        # Given memory that is not locked, CUDA would block this thread and spin.
        lane.finish()
        if batch.to_device:
            self._copy_on_host(lane, batch)
            self._streams.gpu.queue_copy(staging, bounce, count * size, lane.stream)
        else:
            self._streams.gpu.queue_copy(bounce, staging, count * size, lane.stream)
            lane.on_finish = partial(self._copy_on_host, lane, batch)

    def _dma(self, lane: Lane, batch: Transfer, addresses: NDArray[np.int64]) -> None:
        """Copies between page-locked host memory and a device address for each block."""
        first, last = self._pool.extent(batch.layers)
        runs = batch.host.dma_runs(batch.offsets + first, addresses, last - first)
        runs[0] += batch.host.bytes.data_ptr()
        self._streams.gpu.queue_copies(runs[[1, 0, 2]] if batch.to_device else runs, lane.stream)

    def _copy_on_host(self, lane: Lane, batch: Transfer) -> None:
        """numpy copies on this thread alone, where torch would wake a pool of threads that spin."""
        first, last = self._pool.extent(batch.layers)
        arena, bounce = batch.host.bytes.numpy(), lane.bounce.numpy()
        places = np.arange(len(batch.offsets)) * (last - first)
        runs = batch.host.dma_runs(batch.offsets + first, places, last - first)
        for offset, place, length in runs.T.tolist():
            in_arena, in_bounce = arena[offset : offset + length], bounce[place : place + length]
            np.copyto(*((in_bounce, in_arena) if batch.to_device else (in_arena, in_bounce)))
