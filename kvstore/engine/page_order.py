"""What is known of the order within a layer's pages, for shards by head and for 8-bit codes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from kvstore.core.spec import KVSpec
from kvstore_kernels.pages import Layer, Pages

_AXES = ["kv", "token", "head", "dim"]
# How many values may share a computed scale. Each scale takes four bytes.
_RUNS = range(32, 257, 8)
_OTHER_RUNS = 128, 64, 32, 16, 8


@dataclass(frozen=True)
class PageOrder:
    """`unknown` says in a few words why any of the next two is missing."""

    unknown: str
    # Gives the dimension of a layer's tensors that counts KV heads, or raises ValueError.
    head_dim_of: Callable[[Layer], int] | None = None
    # Gives a layer's K and V as `[block, token, head, dim]`, once for each piece of a block.
    halves_of: Callable[[Layer], list[torch.Tensor]] | None = None
    # The whole model's. It matters only if ranks outnumber them.
    total_heads: int | None = None
    # Each layer's number in the whole model and how many that has, where the spec does not tell.
    model_layers: tuple[Sequence[int], int] | None = None


def named_order(
    spec: KVSpec, layout: str, block_dim: int, block_size: int, is_cut: bool
) -> PageOrder:
    """For a layout that names the dimensions besides the block's. `is_cut`: into head shards."""
    names = [name.strip() for name in layout.split(",")]
    sizes = [2, block_size, None if is_cut else spec.num_kv_heads, spec.head_dim]
    has_halves = sorted(names) == sorted(_AXES) and names[-1] == "dim"
    lacks = "is not kv,token,head in some order and then dim"
    return PageOrder(
        f"the layout {layout!r} {lacks if 'head' in names else 'names no dimension `head`'}",
        partial(_head_dim, names, block_dim, spec.num_kv_heads) if "head" in names else None,
        partial(_halves, names, block_dim, sizes) if has_halves else None,
        spec.total_kv_heads,
    )


def tensors_of(layer: Layer) -> list[torch.Tensor]:
    return [layer] if isinstance(layer, torch.Tensor) else list(layer)


def runs_of(layer: Layer, block_dim: int) -> list[torch.Tensor]:
    """A layer in any order, as tensors of `[block, any, any, values that share a scale]`."""
    pages = []
    for tensor, region in zip(tensors_of(layer), Pages([layer], block_dim).regions, strict=True):
        values = region.view.view(tensor.dtype)
        side_by_side = (size for dim, size in enumerate(tensor.shape) if tensor.stride(dim) == 1)
        # The innermost dimension is likely to be a head or a latent, whose values are alike.
        innermost, adjacent = max(side_by_side, default=1), values.shape[-1]
        rows = values.shape[-2] if values.dim() > 2 else 1
        choices = [each for each in (innermost, math.gcd(innermost, 128)) if each in _RUNS]
        # The kernels move scales four at a time.
        fitting = (
            run
            for run in (*choices, *_OTHER_RUNS)
            if not (adjacent % run or rows * adjacent // run % 4)
        )
        if not (length := next(fitting, 0)):
            raise ValueError(f"a block's {adjacent} adjacent values are not a multiple of 32")
        runs = [values.unflatten(-1, (-1, length))]
        while runs[0].dim() > 4:
            runs = [piece for each in runs for piece in each.unbind(1)]
        pages += [each if each.dim() == 4 else each.unsqueeze(2) for each in runs]
    return pages


def _head_dim(names: list[str], block_dim: int, heads: int | None, layer: Layer) -> int:
    tensors = tensors_of(layer)
    own = names[1:] if names[0] == "kv" and tensors[0].dim() == len(names) else list(names)
    own.insert(block_dim % tensors[0].dim(), "block")
    dim = own.index("head")
    found = {each.shape[dim] if each.dim() == len(own) else 0 for each in tensors}
    if len(found) > 1 or 0 in found or heads not in (None, *found):
        raise _misfit(tensors, names, f"head={heads or 'the same in each'}")
    return dim


def _halves(
    names: list[str], block_dim: int, sizes: list[int | None], layer: Layer
) -> list[torch.Tensor]:
    """The layout decides, and the sizes only confirm."""
    tensors = tensors_of(layer)
    parts = [tensor.movedim(block_dim, 0) for tensor in tensors]
    if len(parts) == 1 and parts[0].dim() == 5:
        parts = list(parts[0].unbind(1 + names.index("kv")))
    elif names[0] != "kv":
        parts = []
    others = [name for name in names if name != "kv"]
    order = [0, *(1 + others.index(name) for name in _AXES[1:])]
    halves = [part.permute(order) for part in parts if part.dim() == 4]
    found = [len(parts), *halves[0].shape[1:]] if halves and len(halves) == len(parts) else []
    if not found or any(size not in (None, real) for size, real in zip(sizes, found, strict=True)):
        expected = ", ".join(f"{a}={size}" for a, size in zip(_AXES, sizes, strict=True) if size)
        raise _misfit(tensors, names, expected)
    return halves


def _misfit(tensors: list[torch.Tensor], names: list[str], expected: str) -> ValueError:
    shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
    return ValueError(
        f"a layer of shape {shapes} is not blocks of {','.join(names)} with {expected}"
    )
