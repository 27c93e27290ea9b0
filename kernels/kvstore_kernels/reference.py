"""Plain torch: what the other kernels are tested against, and the fallback on any device."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from kvstore_kernels.codec import Codec
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.pages import WORD_DTYPES, Pages
from kvstore_kernels.quantize import dequantize, quantize, row_scales

# Engines leave little device memory free.
_STAGING_BYTES = 16 << 20


class ReferenceKernel:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages

    @torch.inference_mode()
    def __call__(
        self,
        host: HostBuffer,
        offsets: NDArray[np.int64],
        block_ids: NDArray[np.int64],
        layers: range,
        to_device: bool,
    ) -> None:
        pages, word = self._pages, WORD_DTYPES[self._pages.word]
        regions = [region for region in pages.regions if region.layer in layers]
        first, last = pages.extent(layers)
        for ids, staging in _staged(host, offsets, block_ids, first, last, pages.device, to_device):
            for region in regions:
                paged = region.view.view(word)
                staged = staging[:, region.start - first : region.end - first].view(word)
                staged = staged.unflatten(1, paged.shape[1:])
                if to_device:
                    paged.index_copy_(0, ids, staged)
                else:
                    staged.copy_(paged.index_select(0, ids))


class ReferenceCodecKernel:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    @torch.inference_mode()
    def __call__(
        self,
        host: HostBuffer,
        offsets: NDArray[np.int64],
        block_ids: NDArray[np.int64],
        layers: range,
        to_device: bool,
    ) -> None:
        codec, pages = self._codec, self._codec.pages(layers)
        first, last = codec.extent(layers)
        for ids, staging in _staged(host, offsets, block_ids, first, last, codec.device, to_device):
            for page, staged in zip(pages, staging.split(codec.page_bytes, 1), strict=True):
                half, scales = codec.halves[page], codec.scales[page, :, None]
                codes = staged[:, : codec.code_bytes].view(codec.dtype).unflatten(1, half.shape[1:])
                if codec.computed:
                    scales = staged[:, codec.code_bytes :].view(torch.float32)
                    scales = scales.unflatten(1, (codec.tokens, codec.heads, 1))
                if to_device:
                    half.index_copy_(0, ids, dequantize(codes, scales, half.dtype))
                    continue
                values = half.index_select(0, ids)
                if codec.computed:
                    scales.copy_(row_scales(values, codec.dtype))
                codes.copy_(quantize(values, scales, codec.dtype))


def _staged(
    host: HostBuffer,
    offsets: NDArray[np.int64],
    block_ids: NDArray[np.int64],
    first: int,
    last: int,
    device: torch.device,
    to_device: bool,
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Some block ids at a time, and bytes `first` to `last` of each on the device.

    Those come from the host before they are yielded, or go to it afterwards.
    """
    step = max(_STAGING_BYTES // (last - first), 1)
    for start in range(0, len(block_ids), step):
        ids = torch.from_numpy(block_ids[start : start + step]).to(device)
        staging = torch.empty(len(ids), last - first, dtype=torch.uint8, device=device)
        rows = np.arange(len(ids)) * (last - first)
        runs = host.dma_runs(offsets[start : start + step] + first, rows, last - first)
        transfers = [
            (staging.view(-1)[place : place + size], host.bytes[offset : offset + size])
            for offset, place, size in runs.T.tolist()
        ]
        if to_device:
            for on_device, in_host in transfers:
                on_device.copy_(in_host, non_blocking=True)
        yield ids, staging
        if not to_device:
            for on_device, in_host in transfers:
                in_host.copy_(on_device, non_blocking=True)
