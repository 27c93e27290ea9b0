"""Least recently used first, and within a chain the deepest first. O(1) a block."""

from collections.abc import Sequence

from kvstore.core.policy.base import Policy, T, empty_ring


class LRU(Policy[T]):
    def __init__(self) -> None:
        self._seam = empty_ring()

    def use(self, chain: Sequence[T], parent: T | None) -> None:
        seam = self._seam
        for block in reversed(chain):
            block.unlink()
            block.link(seam.older, seam)

    def pop(self) -> T | None:
        oldest: T = self._seam.newer
        if oldest is self._seam:
            return None
        oldest.unlink()
        return oldest

    def restore(self, block: T) -> None:
        block.link(self._seam, self._seam.newer)
