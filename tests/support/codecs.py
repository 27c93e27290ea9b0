"""Pools for the kernels that quantize, and the check that holds them to the reference."""

import itertools
import mmap

import numpy as np
import torch

from kvstore_kernels.codec import Codec
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.quantize import LIMITS
from kvstore_kernels.reference import ReferenceKernel
from kvstore_kernels.transfer import Transfer

# The pool's dtype, the codes', and whether scales are computed.
VARIANTS = list(itertools.product([torch.bfloat16, torch.float16], LIMITS, [True, False]))
HEAD_DIM = 80


def make_pool(pool_dtype, dtype, computed, seed, device="cpu"):
    """Two layers, padded, one half head-major. Blocks 0 and 2 hold every 16-bit pattern."""
    generator = torch.Generator().manual_seed(seed)
    memory = torch.randn(4, 7, 36, 3, HEAD_DIM + 8, generator=generator).to(pool_dtype)
    patterns = torch.arange(4 * 2 * 36 * 3 * HEAD_DIM).to(torch.int16).view(pool_dtype)
    memory[:, [0, 2], ..., :HEAD_DIM] = patterns.view(4, 2, 36, 3, HEAD_DIM)
    memory[:, 5, 0] = 0
    memory[:, 5, 1, :, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=pool_dtype)
    memory = memory.to(device)
    halves = [*memory[:3], memory[3].view(7, 3, 36, -1).transpose(1, 2)]
    # Powers of two make ties, and the largest scale overflows float16.
    scales = torch.tensor([[2**-6, 0.37, 600.0], [1.0, 3e-5, 0.02]]).repeat(2, 1)
    halves = [half[..., :HEAD_DIM] for half in halves]
    return Codec(halves, dtype, None if computed else scales), memory


def check_codec(kind, variant, device):
    """A kernel stores and loads the reference's bytes, and touches nothing else. Returns those."""
    results = []
    for each in (kind, ReferenceKernel):
        (source, _), (target, memory) = (make_pool(*variant, seed, device) for seed in (1, 2))
        host = HostBuffer(mmap.mmap(-1, 5 * source.block_bytes), torch.device(device))
        offsets = np.array([3, 0, 1]) * source.block_bytes
        each(source)(Transfer(host, offsets, np.array([5, 0, 2]), range(2), False))
        each(target)(Transfer(host, offsets, np.array([1, 6, 3]), range(1, 2), True))
        halfway = memory.view(torch.int16).cpu().clone()
        each(target)(Transfer(host, offsets, np.array([1, 6, 3]), range(1), True))
        results.append((memory.view(torch.int16).cpu(), halfway, host.bytes))
    for ours, expected in zip(*results, strict=True):
        assert torch.equal(ours, expected), variant
    return host.bytes.clone()
