"""The calls of CUDA's runtime that torch lacks, or makes with the GIL held.

They go through ctypes, which releases the GIL, to the same library that torch has loaded.
"""

import ctypes
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

log = logging.getLogger(__name__)

# From CUDA's driver_types.h.
_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_REGISTER_PORTABLE_AND_MAPPED = 3
_MEMCPY_DEFAULT = 4
_ACCESS_IN_STREAM_ORDER = 1
_PREFER_OVERLAP_WITH_COMPUTE = 1


class CudaError(RuntimeError):
    pass


class _MemcpyAttributes(ctypes.Structure):
    _fields_ = (("source_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


class Gpu:
    """One device. Call its methods inside `current()`."""

    def __init__(self, device: torch.device, runtime: Any) -> None:
        self.device, self._runtime = device, runtime
        self._prefix = "hip" if torch.version.hip else "cuda"
        # False once the device is seen to map page-locked memory at addresses of its own.
        self.uses_host_addresses = True
        # CUDA 12's call for a batch of copies takes other arguments, if it has one.
        self._has_batch_call = int((torch.version.cuda or "0").partition(".")[0]) >= 13
        with self.current():
            # By `to_device`. A request waits for a load, so its kernels go before the model's.
            self.streams = {
                to_device: [self._new_stream(-1 if to_device else 0) for _ in range(2)]
                for to_device in (False, True)
            }

    @contextmanager
    def current(self) -> Iterator[None]:
        """Puts this thread on the device, in CUDA's relaxed capture mode.

        In the default mode, a wait or a page-lock breaks a graph capture on any other thread.
        """
        with torch.cuda.device(self.device):
            # First, or a new thread's next call could create a context on GPU 0.
            self._call("SetDevice", c_int(self.device.index or 0))
            mode = c_int(_CAPTURE_MODE_RELAXED)
            self._call("ThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self._call("ThreadExchangeStreamCaptureMode", byref(mode))

    def pinned_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def page_lock(self, address: int, size: int) -> None:
        flags, mapped = c_uint(_REGISTER_PORTABLE_AND_MAPPED), c_void_p()
        self._call("HostRegister", c_void_p(address), c_size_t(size), flags)
        try:
            self._call("HostGetDevicePointer", byref(mapped), c_void_p(address), c_uint(0))
        except CudaError as error:
            log.debug("kernels cannot reach page-locked memory: %s", error)
        if mapped.value != address:
            self.uses_host_addresses = False

    def unlock(self, address: int) -> None:
        self._call("HostUnregister", c_void_p(address))

    def queue_copy(self, target: int, source: int, size: int, stream: torch.cuda.Stream) -> None:
        places = c_void_p(target), c_void_p(source), c_size_t(size)
        self._call("MemcpyAsync", *places, c_int(_MEMCPY_DEFAULT), c_void_p(stream.cuda_stream))

    def queue_copies(self, copies: NDArray[np.int64], stream: torch.cuda.Stream) -> None:
        """`copies` has three rows: targets, sources and sizes. They run in any order."""
        # The batch call is known to fault where the device maps host memory elsewhere.
        if copies.shape[1] > 1 and self._has_batch_call and self.uses_host_addresses:
            try:
                self._queue_batch(np.ascontiguousarray(copies), stream)
                return
            except CudaError as error:
                self._has_batch_call = False
                log.warning("scattered blocks will be copied one by one, since %s", error)
        for target, source, size in copies.T.tolist():
            self.queue_copy(target, source, size, stream)

    def _queue_batch(self, copies: NDArray[np.int64], stream: torch.cuda.Stream) -> None:
        attributes = _MemcpyAttributes(_ACCESS_IN_STREAM_ORDER, flags=_PREFER_OVERLAP_WITH_COMPUTE)
        self._call(
            "MemcpyBatchAsync",
            *(c_void_p(row.ctypes.data) for row in copies),
            c_size_t(copies.shape[1]),
            byref(attributes),
            byref(c_size_t(0)),  # The attributes apply from the first copy on,
            c_size_t(1),  # and there are no others.
            c_void_p(stream.cuda_stream),
        )

    def _new_stream(self, priority: int) -> torch.cuda.Stream:
        """torch's own streams come from a small pool, so one of them may be the engine's too."""
        handle, flags = c_void_p(), c_uint(_STREAM_NON_BLOCKING)
        self._call("StreamCreateWithPriority", byref(handle), flags, c_int(priority))
        return torch.cuda.ExternalStream(handle.value, self.device)

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._runtime, self._prefix + name)(*arguments):
            # Otherwise torch would raise it at this thread's next kernel launch.
            getattr(self._runtime, self._prefix + "GetLastError")()
            raise CudaError(f"{self._prefix}{name} failed with error {error}")


def gpu_of(device: torch.device) -> Gpu | None:
    """None for a CPU. A process has one for each device, so its streams need no clean-up."""
    if device.type != "cuda":
        return None
    return _open(torch.cuda.current_device() if device.index is None else device.index)


def pci_addresses(indices: Iterable[int]) -> list[str]:
    """Linux's names for these GPUs. Empty with an older torch, which does not tell."""
    gpus: list[Any] = [torch.cuda.get_device_properties(index) for index in indices]
    return [
        f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        for gpu in gpus
        if hasattr(gpu, "pci_bus_id")
    ]


@cache
def _open(index: int) -> Gpu:
    # A library's handle also finds the symbols of the libraries that it depends on.
    return Gpu(torch.device("cuda", index), ctypes.CDLL(torch._C.__file__))
