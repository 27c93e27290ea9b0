"""A stand-in for a GPU, whose streams run nothing until somebody waits for them.

A missing wait, or a buffer that is reused too early, therefore gives wrong bytes. Its memory is
the CPU's, and everything above CUDA's runtime and torch's streams is the real code.
"""

import ctypes
import threading
from collections import Counter, deque
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from kvstore_kernels import choice, host_buffer, streams
from kvstore_kernels.cpu import CpuKernel
from kvstore_kernels.cpu_codec import CpuCodecKernel
from kvstore_kernels.gpu import Gpu
from kvstore_kernels.pages import Pages
from kvstore_kernels.transfer import Transfer

RELAXED, OUT_OF_MEMORY, INVALID_VALUE, NOT_SUPPORTED = 2, 2, 1, 801


class Stream:
    def __init__(self):
        self.cuda_stream = id(self)
        self.queued, self.finished = deque(), 0
        self._running = threading.RLock()

    @property
    def position(self):
        with self._running:
            return self.finished + len(self.queued)

    def run_until(self, position):
        with self._running:
            while self.finished < position:
                self.finished += 1
                self.queued.popleft()()

    def wait_event(self, event):
        self.queued.append(event.run)

    def synchronize(self):
        self.run_until(self.position)


class Event:
    def __init__(self, runtime, blocking=False):
        self._runtime, self._blocking = runtime, blocking

    def record(self, stream):
        self._place = stream, stream.position

    def run(self):
        stream, position = self._place
        stream.run_until(position)

    def synchronize(self):
        self._runtime.require(self._blocking, "a thread spun on an event")
        self._runtime.require_relaxed()
        self.run()


class Thread(threading.local):
    capture_mode, stream = 0, None


class Runtime:
    """CUDA's runtime as ctypes sees it. `faults` lists what a real one would have punished."""

    def __init__(self):
        self.compute, self.streams, self.thread = Stream(), {}, Thread()
        self.faults, self.calls = [], Counter()
        # Both by address: the sizes of page-locked ranges, and the tensors that were made so.
        self.locked, self.pinned = {}, {}
        # Tests change these.
        self.before_lock = self.before_unlock = lambda: None
        self.lockable_bytes, self.address_shift, self.batch_error = 1 << 62, 0, 0

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)
        return condition

    def require_relaxed(self):
        self.require(self.thread.capture_mode == RELAXED, "a call could have broken a capture")

    def current_stream(self, _device=None):
        return self.thread.stream or self.compute

    @contextmanager
    def on_stream(self, stream):
        before, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = before

    def pinned_bytes(self, size):
        tensor = torch.empty(size, dtype=torch.uint8)
        self.pinned[tensor.data_ptr()] = tensor
        return tensor

    def in_one_locked_range(self, address, size):
        ranges = self.locked | {start: len(each) for start, each in self.pinned.copy().items()}
        return any(0 <= address - start <= length - size for start, length in ranges.items())

    def cudaSetDevice(self, _index):
        return 0

    def cudaGetLastError(self):
        return 0

    def cudaThreadExchangeStreamCaptureMode(self, mode):
        self.thread.capture_mode, mode._obj.value = mode._obj.value, self.thread.capture_mode
        return 0

    def cudaStreamCreateWithPriority(self, handle, flags, _priority):
        self.require(flags.value == 1, "a stream would wait for the default stream")
        stream = Stream()
        handle._obj.value = stream.cuda_stream
        self.streams[stream.cuda_stream] = stream
        return 0

    def cudaHostRegister(self, address, size, _flags):
        self.require_relaxed()
        self.before_lock()
        if size.value > self.lockable_bytes:
            return OUT_OF_MEMORY
        self.lockable_bytes -= size.value
        self.locked[address.value] = size.value
        return 0

    def cudaHostGetDevicePointer(self, mapped, address, _flags):
        mapped._obj.value = address.value + self.address_shift
        return 0

    def cudaHostUnregister(self, address):
        self.require_relaxed()
        self.before_unlock()
        return 0 if self.locked.pop(address.value, 0) else INVALID_VALUE

    def cudaMemcpyAsync(self, target, source, size, _kind, stream):
        self.calls["copy"] += 1
        return self._queue_copy(target.value, source.value, size.value, stream)

    def cudaMemcpyBatchAsync(self, targets, sources, sizes, count, _attributes, _at, _one, stream):
        self.calls["batch"] += 1
        self.require(not self.address_shift, "a batch was given addresses that the device lacks")
        array = ctypes.c_uint64 * count.value
        columns = [array.from_address(each.value) for each in (targets, sources, sizes)]
        return self.batch_error or max(
            self._queue_copy(*copy, stream) for copy in zip(*columns, strict=True)
        )

    def _queue_copy(self, target, source, size, stream):
        locked = any(self.in_one_locked_range(each, size) for each in (target, source))
        if not self.require(locked, "a copy did not lie within one page-locked range"):
            return INVALID_VALUE
        self.streams[stream.value].queued.append(lambda: ctypes.memmove(target, source, size))
        return 0

    def late(self, gather):
        def launch(memory, offsets, *others):
            on_host = memory.data_ptr() in self.locked
            self.calls["kernel on host memory" if on_host else "kernel"] += 1

            def run():
                if on_host:
                    last = memory.data_ptr() + int(offsets.max())
                    reached = self.in_one_locked_range(last, 1) and not self.address_shift
                    self.require(reached, "a kernel was given memory that it cannot reach")
                gather(memory, offsets, *others)

            self.current_stream().queued.append(run)

        return launch


def _cpu_gather(pool):
    kernel = CpuKernel(pool) if isinstance(pool, Pages) else CpuCodecKernel(pool)
    return lambda memory, offsets, block_ids, *others: kernel(
        Transfer(SimpleNamespace(bytes=memory), offsets.numpy(), block_ids.numpy(), *others)
    )


def install(monkeypatch, real_kernels=False):
    """From here on, CPU tensors are copied as a GPU's are. Real kernels need TRITON_INTERPRET."""
    runtime, triton_gather = Runtime(), choice._triton_gather
    for name, stand_in in {
        "device": nullcontext,
        "stream": runtime.on_stream,
        "current_stream": runtime.current_stream,
        "Event": lambda **options: Event(runtime, **options),
        "ExternalStream": lambda handle, _device: runtime.streams[handle],
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    gpu = Gpu(torch.device("cpu"), runtime)
    gpu.pinned_bytes = runtime.pinned_bytes
    for module in (streams, host_buffer):
        monkeypatch.setattr(module, "gpu_of", lambda _: gpu)

    def late_gather(like):
        kind = triton_gather(like) if real_kernels else _cpu_gather
        return lambda pool: runtime.late(kind(pool))

    monkeypatch.setattr(choice, "_triton_gather", late_gather)
    return runtime
