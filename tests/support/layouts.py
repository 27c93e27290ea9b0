"""The ways that engines lay out KV, as views whose first dimension counts blocks."""

import mmap

import numpy as np
import torch

from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.pages import Pages
from kvstore_kernels.reference import ReferenceKernel
from kvstore_kernels.transfer import Transfer

N = NUM_BLOCKS = 7

# With 2 tokens and 2 heads, several of these have the same shape.
LAYOUTS = {
    "block-first": lambda new: new(N, 2, 2, 2, 24),
    "kv-first": lambda new: new(2, N, 2, 2, 24).transpose(0, 1),
    "head-major": lambda new: new(N, 2, 2, 2, 24).transpose(2, 3),
    "heads-outside-blocks": lambda new: new(2, 2, N, 2, 24).permute(2, 0, 3, 1, 4),
    "fused": lambda new: new(N, 2, 2, 48),
    "padded": lambda new: new(N, 300)[:, 3:195].unflatten(1, (2, 2, 2, 24)),
    "strided": lambda new: new(N, 2, 2, 4, 24)[:, :, :, ::2],
    "apart": lambda new: [new(N, 2, 2, 24), new(N, 2, 2, 24)],
    "latent-and-index": lambda new: [new(N, 16, 72), new(N, 16, 11, dtype=torch.uint8)],
    "scales": lambda new: [new(N, 2, 3, 33, dtype=torch.int8), new(N, dtype=torch.int32)],
}


def random_layers(layout, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)

    def new(*shape, dtype=torch.int16):
        return torch.empty(shape, dtype=dtype).random_(generator=generator).to(device)

    return [LAYOUTS[layout](new) for _ in range(3)]


def tensors_of(layers):
    return [
        tensor for layer in layers for tensor in (layer if isinstance(layer, list) else [layer])
    ]


def check_round_trip(kind, layout, device):
    """A kernel stores what the reference does, brings it back, and touches nothing else."""
    source, target, expected = (random_layers(layout, seed, device) for seed in (1, 2, 2))
    pages = Pages(source)
    slot = -(-pages.block_bytes // 64) * 64
    host, check = (HostBuffer(mmap.mmap(-1, 5 * slot), device) for _ in range(2))
    offsets, from_ids, to_ids = np.array([3, 0, 1]) * slot, np.array([5, 0, 2]), np.array([1, 6, 3])
    kind(pages)(Transfer(host, offsets, from_ids, range(3), False))
    ReferenceKernel(pages)(Transfer(check, offsets, from_ids, range(3), False))
    for layers in (range(1, 3), range(1)):
        kind(Pages(target))(Transfer(host, offsets, to_ids, layers, True))
    for origin, result, wanted in zip(*map(tensors_of, (source, target, expected)), strict=True):
        wanted[to_ids] = origin[from_ids]
        assert bytes(result.untyped_storage().cpu()) == bytes(wanted.untyped_storage().cpu())
    assert torch.equal(host.bytes, check.bytes)
    assert not host.bytes[2 * slot : 3 * slot].any()
