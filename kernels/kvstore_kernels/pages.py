"""Where each block's bytes lie in a set of tensors, worked out from their strides alone."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

Layer = torch.Tensor | Sequence[torch.Tensor]

WORD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_PAGES_PER_TENSOR = 4096


@dataclass(frozen=True)
class Region:
    """One tensor as `[block, ..., byte]`, in memory order, and its place in a stored block."""

    view: torch.Tensor
    start: int
    end: int
    layer: int


class Pages:
    """A stored block is its pages end to end: layer by layer, tensor by tensor, in memory order.

    `table` has a row for each page: its address in block 0, the distance to the same page of the
    next block, its length, and its offset in a stored block.
    """

    def __init__(self, layers: Sequence[Layer], block_dim: int = 0) -> None:
        grouped = [[layer] if isinstance(layer, torch.Tensor) else list(layer) for layer in layers]
        if not grouped or not all(grouped):
            raise ValueError("every layer needs at least one tensor, and there must be a layer")
        self.regions: list[Region] = []
        self.block_bytes = 0
        self._first_row = [0]
        rows: list[tuple[int, int, int, int]] = []
        shapes = []
        for layer, tensors in enumerate(grouped):
            for tensor in tensors:
                view, shape = _byte_view(tensor, block_dim)
                shapes.append(shape)
                start, length = self.block_bytes, view.shape[-1]
                for offset in _page_offsets(view):
                    rows.append(
                        (view.data_ptr() + offset, view.stride(0), length, self.block_bytes)
                    )
                    self.block_bytes += length
                self.regions.append(Region(view, start, self.block_bytes, layer))
            self._first_row.append(len(rows))
        views = [region.view for region in self.regions]
        if len(kinds := {(view.shape[0], str(view.device)) for view in views}) > 1:
            raise ValueError(f"the tensors differ in their blocks or device: {sorted(kinds)}")
        self.num_blocks, self.device = views[0].shape[0], views[0].device
        self.num_layers = len(grouped)
        self.table = np.array(rows, dtype=np.int64)
        # The widest unit that every address and length is a multiple of.
        self.word = math.gcd(8, int(np.gcd.reduce(self.table, axis=None)))
        self.description = "; ".join(
            f"{len(list(run))} x {shape}" for shape, run in itertools.groupby(shapes)
        )

    def rows(self, layers: range) -> slice:
        return slice(self._first_row[layers.start], self._first_row[layers.stop])

    def extent(self, layers: range) -> tuple[int, int]:
        """Where these layers start and end in a stored block."""
        rows = self.table[self.rows(layers)]
        return int(rows[0, 3]), int(rows[-1, 3] + rows[-1, 2])

    @property
    def largest_layer_bytes(self) -> int:
        extents = (self.extent(range(layer, layer + 1)) for layer in range(self.num_layers))
        return max(end - start for start, end in extents)

    @property
    def blocks_are_runs(self) -> bool:
        """Whether each block lies in one allocation just as it is stored."""
        address, stride, _, offset = self.table.T
        storages = {region.view.untyped_storage().data_ptr() for region in self.regions}
        in_order = (address - offset == address[0]).all() and (stride == stride[0]).all()
        return bool(in_order) and len(storages) == 1


def _byte_view(tensor: torch.Tensor, block_dim: int) -> tuple[torch.Tensor, str]:
    """The view for a Region, and a description of one block's logical and physical order."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"a layer is a dense tensor or a list of them, not {type(tensor).__name__}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensors must be on the CPU or on CUDA, not on {tensor.device}")
    if not -tensor.dim() <= block_dim < tensor.dim() or not tensor.numel():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no blocks in dim {block_dim}")
    blocks, item = tensor.movedim(block_dim, 0), tensor.element_size()
    dims = sorted((d for d in range(blocks.dim()) if blocks.shape[d] > 1), key=blocks.stride)
    reach = 1
    for dim in dims:
        if blocks.stride(dim) < reach:
            raise ValueError(
                f"a tensor of shape {list(tensor.shape)} and strides {list(tensor.stride())}"
                " overlaps itself, so its blocks cannot be written one by one"
            )
        reach += blocks.stride(dim) * (blocks.shape[dim] - 1)
    inner = [dim for dim in dims if dim]
    description = "{}{} in order {}".format(
        str(tensor.dtype).removeprefix("torch."),
        list(blocks.shape[1:]),
        [dim - 1 for dim in reversed(inner)],
    )
    run = 1
    while inner and blocks.stride(inner[0]) == run:
        run *= blocks.shape[inner.pop(0)]
    outer = [0, *reversed(inner)]
    if (pages := math.prod(blocks.shape[dim] for dim in inner)) > _MAX_PAGES_PER_TENSOR:
        raise ValueError(
            f"a tensor with strides {list(tensor.stride())} scatters a block over {pages} pieces of"
            f" {run * item} bytes, and the most is {_MAX_PAGES_PER_TENSOR}"
        )
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(),
        int(tensor.storage_offset()) * item,
        [*(blocks.shape[dim] for dim in outer), run * item],
        [*(blocks.stride(dim) * item for dim in outer), 1],
    )
    return view, description.replace(", ", ",")


def _page_offsets(view: torch.Tensor) -> list[int]:
    steps = [
        range(0, view.shape[d] * view.stride(d), view.stride(d)) for d in range(1, view.dim() - 1)
    ]
    return [sum(parts) for parts in itertools.product(*steps)]
