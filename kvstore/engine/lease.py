"""Device blocks that a request holds."""

from typing import Self

from kvstore.engine.core import Core
from kvstore.engine.pool import BlockPool, Claim
from kvstore_workers.interrupts import uninterrupted


class Lease:
    """Blocks that stay in place until `release`. Those that were hit or committed are shared:
    read them, but write only to new ones."""

    def __init__(self, core: Core, pool: BlockPool, claim: Claim, epoch: int) -> None:
        self._core, self._pool, self._claim = core, pool, claim
        # It commits nothing for a tenant that has been erased since.
        self._epoch = epoch
        self._released = False
        # The leading blocks that have been sent down already.
        self._saved = 0

    @property
    def block_ids(self) -> list[int]:
        """Indices into the first dimension of `store.layers`. Empty once released."""
        with self._core.lock:
            return self._claim.block_ids

    @property
    def num_blocks(self) -> int:
        return len(self._claim.blocks)

    @uninterrupted
    def extend(self, count: int) -> list[int]:
        """Add `count` new blocks and give their ids, or raise CapacityError and change nothing."""
        if type(count) is not int or count < 0:
            raise ValueError(f"a number of blocks is an integer from 0 up, not {count!r}")
        with self._core.lock:
            self._core.require_open()
            self._require_held()
            self._core.collect_abandoned()
            self._pool.allocate(self._claim, count)
            if self._released:  # By another thread, while we waited for a save.
                self._pool.release(self._claim)
                self._require_held()
            self._core.streams.follow()
            return [block.slot for block in self._claim.blocks[self.num_blocks - count :]]

    @uninterrupted
    def release(self) -> None:
        """Safe to repeat. Work that the current stream has queued on the blocks still finishes."""
        with self._core.lock:
            self._released = True
            if self._claim.blocks:
                self._core.streams.mark()
                self._pool.release(self._claim)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _require_held(self) -> None:
        if self._released:
            raise ValueError("the lease has been released")
