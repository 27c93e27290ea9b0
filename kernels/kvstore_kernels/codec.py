"""Where a 16-bit pool's rows lie, and where their 8-bit codes lie in a stored block."""

from collections.abc import Sequence

import numpy as np
import torch

from kvstore_kernels.quantize import LIMITS

# Bits of exponent and of mantissa. The kernels convert by integer arithmetic, since not every
# device has instructions for these. int8 counts as a magnitude with no exponent.
FORMATS = {
    torch.bfloat16: (8, 7),
    torch.float16: (5, 10),
    torch.float8_e4m3fn: (4, 3),
    torch.float8_e5m2: (5, 2),
    torch.int8: (0, 7),
}
# In bytes. It lets the kernels move whole vectors.
ALIGNMENT = 16


class Codec:
    """`halves` are each layer's K and then its V, as `[block, token, head, dim]`.

    A layer may instead be cut into `per_layer` tensors of that form in any other way.

    `scales` is `[half, head]`. With None, each row of `dim` values gets a scale of its own.
    Each half is stored as a page: its codes, then any such scales as float32.
    `table` has a row for each half: its address, and its strides in bytes by block, token and head.
    """

    def __init__(
        self,
        halves: Sequence[torch.Tensor],
        dtype: torch.dtype,
        scales: torch.Tensor | None,
        per_layer: int = 2,
    ) -> None:
        first, self._per_layer = halves[0], per_layer
        if len({(half.shape, half.dtype) for half in halves}) > 1:
            raise ValueError("the layers of a group differ in shape or dtype")
        if first.dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"the pool is {first.dtype}, not float16 or bfloat16")
        self.halves = [half.detach() for half in halves]
        self.dtype, self.pool_dtype, self.device = dtype, first.dtype, first.device
        self.limit = LIMITS[dtype]
        _, self.tokens, self.heads, self.head_dim = first.shape
        self.table = np.array(
            [
                [half.data_ptr(), *(2 * half.stride(d) * (half.shape[d] > 1) for d in range(3))]
                for half in halves
            ],
            dtype=np.int64,
        )
        whole_rows = all(half.stride(3) == 1 for half in halves)
        if not whole_rows or 2 * self.head_dim % ALIGNMENT or (self.table % ALIGNMENT).any():
            raise ValueError(
                f"a head's {self.head_dim} values must lie side by side, and start and end on"
                f" multiples of {ALIGNMENT} bytes"
            )
        self.computed = scales is None
        given = torch.ones(1) if scales is None else scales
        self.scales = given.expand(len(halves), self.heads).float().contiguous().to(self.device)
        rows = self.tokens * self.heads
        self.code_bytes = rows * self.head_dim
        self.page_bytes = self.code_bytes + 4 * rows * self.computed
        if self.page_bytes % ALIGNMENT:
            raise ValueError(f"the block size is {self.tokens}, not a multiple of 4")
        self.block_bytes = len(halves) * self.page_bytes

    def pages(self, layers: range) -> range:
        return range(self._per_layer * layers.start, self._per_layer * layers.stop)

    def extent(self, layers: range) -> tuple[int, int]:
        """Where these layers start and end in a stored block."""
        pages = self.pages(layers)
        return pages.start * self.page_bytes, pages.stop * self.page_bytes
