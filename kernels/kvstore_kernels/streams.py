"""Orders copies, which run on side streams, after the engine's own work."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from kvstore_kernels.gpu import Gpu, gpu_of
from kvstore_kernels.lanes import Lane
from kvstore_kernels.pages import Pages

# A DMA of this size takes 0.3 ms on PCIe 5, which is time enough to queue the next.
STAGING_BYTES = 16 << 20


class Streams:
    """On a CPU, work is done when its call returns, so there is nothing to order."""

    def __init__(self) -> None:
        # The last mark made on each compute stream.
        self.latest: dict[object, Any] = {}

    def mark(self) -> Any:
        """An event that follows all that the caller's stream has been given so far."""
        return None

    def follow(self) -> None:
        """Make the caller's stream wait for the marks of other compute streams."""

    @contextmanager
    def side(self, to_device: bool, after: Iterable[Any]) -> Iterator[None]:
        """What is queued inside runs after these events, and has finished on leaving."""
        yield


class CudaStreams(Streams):
    """`lanes` has two for each direction, by `to_device`. Use them only inside `side`."""

    def __init__(self, gpu: Gpu, staging_bytes: int) -> None:
        super().__init__()
        self.gpu, self.staging_bytes = gpu, staging_bytes
        with gpu.current():
            self.lanes = {
                to_device: [Lane(gpu, stream, staging_bytes) for stream in streams]
                for to_device, streams in gpu.streams.items()
            }
            # torch may have handed out memory that the caller's stream is still working on.
            torch.cuda.current_stream(gpu.device).synchronize()
        self._in_use = {to_device: threading.Lock() for to_device in self.lanes}

    def mark(self) -> Any:
        with self.gpu.current():  # Our own threads also mark, for leases that were abandoned.
            stream = torch.cuda.current_stream(self.gpu.device)
            event = torch.cuda.Event(blocking=True)  # A thread that waits for it sleeps.
            event.record(stream)
        self.latest[stream.cuda_stream] = event
        return event

    def follow(self) -> None:
        stream = torch.cuda.current_stream(self.gpu.device)
        for other, event in list(self.latest.items()):
            if other != stream.cuda_stream:
                stream.wait_event(event)

    @contextmanager
    def side(self, to_device: bool, after: Iterable[Any]) -> Iterator[None]:
        with self.gpu.current(), ExitStack() as stack:
            # The thread waits, and not the stream. Streams share hardware queues, so work that
            # is parked behind a forward pass could hold up other streams' copies.
            for event in after:
                event.synchronize()
            stack.enter_context(self._in_use[to_device])
            stack.enter_context(torch.cuda.stream(self.lanes[to_device][0].stream))
            # Also after an error, since the caller will then free the blocks and the slots.
            for lane in self.lanes[to_device]:
                stack.callback(lane.finish)
            yield


def streams_for(groups: Sequence[Pages]) -> Streams:
    """For all of an engine's layer groups. Under CUDA, this allocates the staging buffers."""
    if len(devices := {str(pages.device) for pages in groups}) > 1:
        raise ValueError(f"the layer groups are on different devices: {sorted(devices)}")
    if not (gpu := gpu_of(groups[0].device)):
        return Streams()
    # A block can be staged some layers at a time, but a layer must fit whole.
    return CudaStreams(gpu, max(STAGING_BYTES, *(pages.largest_layer_bytes for pages in groups)))
