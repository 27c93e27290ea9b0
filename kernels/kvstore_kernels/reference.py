"""Plain torch: what the other kernels are tested against, and the fallback on any device."""

import numpy as np
import torch

from kvstore_kernels.codec import Codec
from kvstore_kernels.pages import WORD_DTYPES, Pages
from kvstore_kernels.quantize import dequantize, quantize, row_scales
from kvstore_kernels.transfer import Transfer

# Engines leave little device memory free.
_STAGING_BYTES = 16 << 20


class ReferenceKernel:
    """Copies in batches, through a device buffer that has a row for each block."""

    def __init__(self, pool: Pages | Codec) -> None:
        self._pool = pool

    @torch.inference_mode()
    def __call__(self, transfer: Transfer) -> None:
        pool, (host, offsets, block_ids, layers, to_device) = self._pool, transfer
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
            if isinstance(pool, Pages):
                _copy_pages(pool, ids, staging, transfer)
            else:
                _convert_pages(pool, ids, staging, transfer)
            if not to_device:
                for on_device, in_host in copies:
                    in_host.copy_(on_device, non_blocking=True)


def _copy_pages(pages: Pages, ids: torch.Tensor, staging: torch.Tensor, transfer: Transfer) -> None:
    word, (first, _) = WORD_DTYPES[pages.word], pages.extent(transfer.layers)
    for region in (each for each in pages.regions if each.layer in transfer.layers):
        paged = region.view.view(word)
        staged = staging[:, region.start - first : region.end - first].view(word)
        staged = staged.unflatten(1, paged.shape[1:])
        if transfer.to_device:
            paged.index_copy_(0, ids, staged)
        else:
            staged.copy_(paged.index_select(0, ids))


def _convert_pages(
    codec: Codec, ids: torch.Tensor, staging: torch.Tensor, transfer: Transfer
) -> None:
    pages = codec.pages(transfer.layers)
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
