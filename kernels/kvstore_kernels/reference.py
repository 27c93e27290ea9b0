"""Plain torch: what the other kernels are tested against, and the fallback on any device."""

from collections.abc import Iterator

import numpy as np
import torch

from kvstore_kernels.codec import Codec
from kvstore_kernels.pages import WORD_DTYPES, Pages
from kvstore_kernels.quantize import dequantize, quantize, row_scales
from kvstore_kernels.transfer import Transfer

# Engines leave little device memory free.
_STAGING_BYTES = 16 << 20


class ReferenceKernel:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages

    @torch.inference_mode()
    def __call__(self, transfer: Transfer) -> None:
        pages, word = self._pages, WORD_DTYPES[self._pages.word]
        regions = [region for region in pages.regions if region.layer in transfer.layers]
        first, _ = pages.extent(transfer.layers)
        for ids, staging in _staged(pages, transfer):
            for region in regions:
                paged = region.view.view(word)
                staged = staging[:, region.start - first : region.end - first].view(word)
                staged = staged.unflatten(1, paged.shape[1:])
                if transfer.to_device:
                    paged.index_copy_(0, ids, staged)
                else:
                    staged.copy_(paged.index_select(0, ids))


class ReferenceCodecKernel:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    @torch.inference_mode()
    def __call__(self, transfer: Transfer) -> None:
        codec, pages = self._codec, self._codec.pages(transfer.layers)
        for ids, staging in _staged(codec, transfer):
            for page, staged in zip(pages, staging.split(codec.page_bytes, 1), strict=True):
                half, scales = codec.halves[page], codec.scales[page, :, None]
                codes = staged[:, : codec.code_bytes].view(codec.dtype).unflatten(1, half.shape[1:])
                if codec.computed:
                    scales = staged[:, codec.code_bytes :].view(torch.float32)
                    scales = scales.unflatten(1, (codec.tokens, codec.heads, 1))
                if transfer.to_device:
                    half.index_copy_(0, ids, dequantize(codes, scales, half.dtype))
                    continue
                values = half.index_select(0, ids)
                if codec.computed:
                    scales.copy_(row_scales(values, codec.dtype))
                codes.copy_(quantize(values, scales, codec.dtype))


def _staged(pool: Pages | Codec, transfer: Transfer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields batches of block ids, each with a device buffer that has a row for each block.

    A load fills the buffer from the host first. A save copies it to the host afterwards.
    """
    host, offsets, block_ids, layers, to_device = transfer
    first, last = pool.extent(layers)
    step = max(_STAGING_BYTES // (last - first), 1)
    for start in range(0, len(block_ids), step):
        ids = torch.from_numpy(block_ids[start : start + step]).to(pool.device)
        staging = torch.empty(len(ids), last - first, dtype=torch.uint8, device=pool.device)
        rows = np.arange(len(ids)) * (last - first)
        runs = host.dma_runs(offsets[start : start + step] + first, rows, last - first)
        copies = [
            (staging.view(-1)[place : place + size], host.bytes[offset : offset + size])
            for offset, place, size in runs.T.tolist()
        ]
        if to_device:
            for on_device, in_host in copies:
                on_device.copy_(in_host, non_blocking=True)
        yield ids, staging
        if not to_device:
            for on_device, in_host in copies:
                in_host.copy_(on_device, non_blocking=True)
