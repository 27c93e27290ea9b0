"""The whole copy path for a GPU, in the shape of a kernel, for the checks that take one."""

from kvstore_kernels.codec import Codec
from kvstore_kernels.mover import Mover
from kvstore_kernels.pages import Pages
from kvstore_kernels.staged import StagedKernel


def through_mover(pool, lock=True):
    if isinstance(pool, Codec):
        mover = Mover(Pages(list(zip(pool.halves[::2], pool.halves[1::2], strict=True))), pool)
    else:
        mover = Mover(pool)
    assert isinstance(mover._kernel, StagedKernel), "the kernel failed its check"

    def copy(transfer):
        host, offsets, block_ids, layers, to_device = transfer
        assert not lock or host.prepare().wait(60)
        places, after = (offsets.tolist(), block_ids.tolist()), [mover.streams.mark()]
        mover.copy(host, *places, to_device=to_device, after=after, layers=layers)

    return copy
