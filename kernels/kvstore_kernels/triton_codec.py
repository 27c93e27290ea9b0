"""Quantizes while it gathers, and the reverse, in one launch. Only codes cross PCIe."""

from typing import Any

import torch
import triton
import triton.language as tl

from kvstore_kernels.codec import ALIGNMENT, FORMATS, Codec
from kvstore_kernels.quantize import LEAST_SCALE
from kvstore_kernels.triton_kernel import grid

_TILE_VALUES = 8192
# A fused multiply and add would round differently from the reference.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_ALIGNMENT, _LEAST_SCALE = tl.constexpr(ALIGNMENT), tl.constexpr(LEAST_SCALE)


def _decode_size(size: tl.tensor, exponent: tl.constexpr, mantissa: tl.constexpr) -> tl.tensor:
    """A magnitude's bits, in int32, as float32."""
    value = size.to(tl.float32)
    if exponent > 0:
        bias: tl.constexpr = 2 ** (exponent - 1) - 1
        normal = ((size << (23 - mantissa)) + (127 - bias) * 2**23).to(tl.float32, bitcast=True)
        if exponent < 8:
            normal = tl.where(size < 2**mantissa, value * 2.0 ** (1 - bias - mantissa), normal)
        value = normal
    return value


def _encode_size(value: tl.tensor, exponent: tl.constexpr, mantissa: tl.constexpr) -> tl.tensor:
    """The reverse, rounding to nearest and ties to even."""
    # Added to a large enough power of two, a small value is rounded and lands in the lowest bits.
    if exponent == 0:
        size = (value + 2.0**23).to(tl.int32, bitcast=True) & 0xFFFF
    else:
        bias: tl.constexpr = 2 ** (exponent - 1) - 1
        cut: tl.constexpr = 23 - mantissa
        bits = value.to(tl.int32, bitcast=True)
        size = (bits + ((bits >> cut) & 1) + (2 ** (cut - 1) - 1 - (127 - bias) * 2**23)) >> cut
        if exponent < 8:
            small = (value + 2.0 ** (1 - bias + cut)).to(tl.int32, bitcast=True) & 0xFFFF
            size = tl.where(value < 2.0 ** (1 - bias), small, size)
    return size


_decode, _encode = triton.jit(_decode_size), triton.jit(_encode_size)


def _convert_pages(
    memory: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    block_ids: tl.tensor,
    first_page: tl.tensor,
    pages_per_block: tl.tensor,
    num_pages: tl.tensor,
    page_bytes: tl.tensor,
    num_rows: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    pool_exponent: tl.constexpr,
    code_exponent: tl.constexpr,
    limit: tl.constexpr,
    most: tl.constexpr,
    computed: tl.constexpr,
    to_device: tl.constexpr,
) -> None:
    """`memory` points to int8. `limit` is the largest code, and `most` the pool's largest value."""
    pool_mantissa: tl.constexpr = 15 - pool_exponent
    code_mantissa: tl.constexpr = 7 - code_exponent
    infinity: tl.constexpr = (2**pool_exponent - 1) * 2**pool_mantissa
    column = tl.arange(0, tile_columns)[None, :]
    task = tl.program_id(0)
    while task < num_pages:
        block = task // pages_per_block
        page = (first_page + task % pages_per_block).to(tl.int64)
        entry = table + 4 * page
        address = tl.load(entry) + tl.load(block_ids + block) * tl.load(entry + 1)
        stored = memory + tl.multiple_of(tl.load(offsets + block) + page * page_bytes, _ALIGNMENT)
        own_scales = (stored + num_rows * head_dim).to(tl.pointer_type(tl.float32))
        start = num_rows * 0
        while start < num_rows:
            row = start + tl.arange(0, tile_rows)
            present = row < num_rows
            inside = present[:, None] & (column < head_dim)
            rows = address + row // heads * tl.load(entry + 2) + row % heads * tl.load(entry + 3)
            rows = tl.multiple_of(rows.to(tl.pointer_type(tl.int16)), _ALIGNMENT)
            paged, codes = rows[:, None] + column, stored + row[:, None] * head_dim + column
            if not computed:
                scale = tl.load(scales + page * heads + row % heads)
            if to_device:
                if computed:
                    scale = tl.load(own_scales + row, mask=present, other=1.0)
                code = tl.load(codes, mask=inside, other=0).to(tl.int32)
                size = code & 0x7F if code_exponent > 0 else tl.abs(code)
                value = _decode(size, code_exponent, code_mantissa) * scale[:, None]
                bits = _encode(tl.minimum(value, most), pool_exponent, pool_mantissa)
                tl.store(paged, (bits | (code & 0x8000)).to(tl.int16), mask=inside)
            else:
                bits = tl.load(paged, mask=inside, other=0).to(tl.int32)
                bits = tl.where(bits & 0x7FFF > infinity, 0, bits)
                finite = bits & 0x7FFF < infinity
                value = tl.where(finite, _decode(bits & 0x7FFF, pool_exponent, pool_mantissa), 0.0)
                if computed:
                    scale = tl.maximum(tl.max(value, 1) * (1 / limit), _LEAST_SCALE)
                    tl.store(own_scales + row, scale, mask=present)
                value = tl.minimum(tl.math.div_rn(value, scale[:, None]), limit)
                size = _encode(tl.where(finite, value, limit), code_exponent, code_mantissa)
                negative = size | 0x80 if code_exponent > 0 else -size
                tl.store(codes, tl.where(bits < 0, negative, size).to(tl.int8), mask=inside)
            start += tile_rows
        task += tl.num_programs(0)


# Unspecialized, so that the start-up check compiles all that serving will need.
convert_pages = triton.jit(
    _convert_pages,
    do_not_specialize=[
        "offsets",
        "block_ids",
        "first_page",
        "pages_per_block",
        "num_pages",
        "page_bytes",
        "num_rows",
        "heads",
    ],
)


def constants(codec: Codec, to_device: bool) -> dict[str, Any]:
    columns = triton.next_power_of_2(codec.head_dim)
    return {
        "head_dim": codec.head_dim,
        "tile_rows": max(_TILE_VALUES // columns, 1),
        "tile_columns": columns,
        "pool_exponent": FORMATS[codec.pool_dtype][0],
        "code_exponent": FORMATS[codec.dtype][0],
        "limit": codec.limit,
        "most": torch.finfo(codec.pool_dtype).max,
        "computed": codec.computed,
        "to_device": to_device,
    }


class TritonCodecGather:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._table = torch.from_numpy(codec.table).to(codec.device)

    def __call__(
        self,
        memory: torch.Tensor,
        offsets: torch.Tensor,
        block_ids: torch.Tensor,
        layers: range,
        to_device: bool,
    ) -> None:
        codec, pages = self._codec, self._codec.pages(layers)
        num_pages = len(pages) * len(block_ids)
        convert_pages[grid(num_pages, memory)](
            memory.view(torch.int8),
            self._table,
            codec.scales,
            offsets,
            block_ids,
            pages.start,
            len(pages),
            num_pages,
            codec.page_bytes,
            codec.tokens * codec.heads,
            codec.heads,
            **constants(codec, to_device),
            **OPTIONS,
        )
