"""Picks the fastest kernel that is at hand and works."""

import logging
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kvstore_kernels.codec import Codec
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.pages import Pages
from kvstore_kernels.reference import ReferenceKernel
from kvstore_kernels.staged import Gather, StagedKernel
from kvstore_kernels.streams import CudaStreams, Streams
from kvstore_kernels.transfer import Transfer

log = logging.getLogger(__name__)

Kernel = Callable[[Transfer], None]


def best_kernel(pool: Pages | Codec, streams: Streams) -> Kernel:
    try:
        if isinstance(streams, CudaStreams):
            gather = _triton_gather(pool)
            return checked(lambda each: StagedKernel(each, gather(each), streams), pool, streams)
        if isinstance(pool, Codec):
            from kvstore_kernels.cpu_codec import CpuCodecKernel

            return checked(CpuCodecKernel, pool, streams)
        from kvstore_kernels.cpu import CpuKernel

        return CpuKernel(pool)
    except ImportError as error:
        log.warning("copies fall back to plain torch, which is slower: %s", error)
        return ReferenceKernel(pool)


def _triton_gather(pool: Pages | Codec) -> Callable[[Any], Gather]:
    from kvstore_kernels.triton_codec import TritonCodecGather
    from kvstore_kernels.triton_kernel import TritonGather

    return TritonGather if isinstance(pool, Pages) else TritonCodecGather


def checked(kind: Callable[[Any], Kernel], pool: Pages | Codec, streams: Streams) -> Kernel:
    """Returns `kind(pool)`, or the reference kernel if the two disagree on scratch memory."""
    try:
        ours, expected = (_round_trip(each, pool, streams) for each in (kind, ReferenceKernel))
        if all(map(torch.equal, ours, expected)):
            return kind(pool)
        problem = "its bytes differ from the reference's"
    except Exception as error:
        problem = repr(error)
    log.warning("copies fall back to plain torch, since the kernel failed its check: %s", problem)
    return ReferenceKernel(pool)


def _round_trip(
    kind: Callable[[Any], Kernel], like: Pages | Codec, streams: Streams
) -> list[torch.Tensor]:
    pool, memory = _scratch_pages(like) if isinstance(like, Pages) else _scratch_codec(like)
    kernel, slot = kind(pool), math.ceil(pool.block_bytes / 64) * 64
    host, offsets = HostBuffer(mmap.mmap(-1, 4 * slot), like.device), np.array([3, 0, 1]) * slot
    for to_device, block_ids in ((False, [4, 0, 2]), (True, [1, 5, 3])):
        with streams.side(to_device, [streams.mark()]):
            kernel(Transfer(host, offsets, np.array(block_ids), range(2), to_device))
    return [host.bytes.clone(), memory.cpu()]


def _scratch_pages(like: Pages) -> tuple[Pages, torch.Tensor]:
    # An odd number of words, so that this compiles for the same word as the real pages.
    shape = torch.Size((2, 6, 4099 * like.word))
    memory = (torch.arange(shape.numel(), device=like.device) % 251).to(torch.uint8).view(shape)
    return Pages(list(memory)), memory


def _scratch_codec(like: Codec) -> tuple[Codec, torch.Tensor]:
    # These bits cover both signs and every exponent, with NaNs among them.
    shape = torch.Size((4, 6, 4, 3, like.head_dim))
    memory = (torch.arange(shape.numel(), device=like.device) * 251).to(torch.int16).view(shape)
    scales = None if like.computed else torch.arange(1, 13).view(4, 3) / 7
    return Codec(list(memory.view(like.pool_dtype)), like.dtype, scales), memory
