"""Gathers or scatters all layers of a batch in one launch."""

import torch
import triton
import triton.language as tl

from kvstore_kernels.pages import WORD_DTYPES, Pages

CHUNK_WORDS = 2048
# Within the device, a wide launch is over in microseconds. Across PCIe, a few programs keep
# enough reads in flight, and more would only take cores from the model for as long.
_PROGRAMS_ON_DEVICE = 1024
_PROGRAMS_ACROSS_PCIE = 16


def _copy_pages(
    memory: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    block_ids: tl.tensor,
    num_rows: tl.tensor,
    num_pages: tl.tensor,
    word: tl.constexpr,
    chunk: tl.constexpr,
    to_device: tl.constexpr,
) -> None:
    """`memory` points to words. The three tables are int64, as is every address made of them."""
    lanes = tl.arange(0, chunk)
    page = tl.program_id(0)
    while page < num_pages:
        block = page // num_rows
        row = table + 4 * (page % num_rows)
        address = tl.load(row) + tl.load(block_ids + block) * tl.load(row + 1)
        paged = address.to(tl.pointer_type(memory.dtype.element_ty))
        stored = memory + (tl.load(offsets + block) + tl.load(row + 3)) // word
        length = tl.load(row + 2) // word
        start = length * 0
        while start < length:
            at = start + lanes
            inside = at < length
            if to_device:
                tl.store(paged + at, tl.load(stored + at, mask=inside), mask=inside)
            else:
                tl.store(stored + at, tl.load(paged + at, mask=inside), mask=inside)
            start += chunk
        page += tl.num_programs(0)


# Unspecialized, so that no batch size sets off a compilation in the middle of serving.
copy_pages = triton.jit(
    _copy_pages, do_not_specialize=["offsets", "block_ids", "num_rows", "num_pages"]
)


def grid(num_pages: int, memory: torch.Tensor) -> tuple[int]:
    return (min(num_pages, _PROGRAMS_ON_DEVICE if memory.is_cuda else _PROGRAMS_ACROSS_PCIE),)


class TritonGather:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._table = torch.from_numpy(pages.table).to(pages.device)

    def __call__(
        self,
        memory: torch.Tensor,
        offsets: torch.Tensor,
        block_ids: torch.Tensor,
        layers: range,
        to_device: bool,
    ) -> None:
        pages, word = self._pages, self._pages.word
        table = self._table[pages.rows(layers)]
        num_pages = len(table) * len(block_ids)
        copy_pages[grid(num_pages, memory)](
            memory[: len(memory) // word * word].view(WORD_DTYPES[word]),
            table,
            offsets,
            block_ids,
            len(table),
            num_pages,
            word=word,
            chunk=CHUNK_WORDS,
            to_device=to_device,
            num_warps=8,
        )
