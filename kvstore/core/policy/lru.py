"""Least recently used first, and within a chain the deepest first. O(1) a block."""

from collections.abc import Iterator, Sequence

from kvstore.core.policy.base import Policy, T, drain, empty_ring, move_to_end


class LRU(Policy[T]):
    def __init__(self) -> None:
        self._seam = empty_ring()

    def use(self, chain: Sequence[T], parent: T | None) -> None:
        move_to_end(self._seam, reversed(chain))

    def victims(self) -> Iterator[T]:
        return drain(self._seam)

    def restore(self, block: T) -> None:
        block.link(self._seam, self._seam.newer)
