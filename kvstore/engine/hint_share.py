"""The cap on what hints may cost a device cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Generic, TypeVar

B = TypeVar("B", bound=Hashable)


class HintShare(Generic[B]):
    """The blocks that hints have brought and no request has used yet.

    Hints may fill any empty blocks. But while there are more of these than `limit`, they are
    evicted before any other, so they never keep more than `limit` cached blocks out of the pool.
    """

    def __init__(self, limit: int, is_idle: Callable[[B], bool]) -> None:
        self._limit, self._is_idle = limit, is_idle
        # In the order of eviction: the oldest hint first, and each from its tail.
        self._blocks: OrderedDict[B, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, block: B) -> bool:
        return block in self._blocks

    def add(self, blocks: Iterable[B]) -> None:
        self._blocks.update(dict.fromkeys(blocks))

    def renew(self, chain: Sequence[B]) -> None:
        """A hint has named this chain, given head first, so it is the last to go."""
        for block in reversed(chain):
            if block in self._blocks:
                self._blocks.move_to_end(block)

    def discard(self, blocks: Iterable[B]) -> None:
        """These have been used or evicted."""
        if self._blocks:
            for block in blocks:
                self._blocks.pop(block, None)

    def clear(self) -> None:
        self._blocks.clear()

    def surplus(self, incoming: int = 0) -> int:
        """How far over the limit they are, with so many more on their way."""
        return max(len(self._blocks) + incoming - self._limit, 0)

    def oldest(self, count: int) -> list[B]:
        """Up to `count` that can be evicted now."""
        return list(islice(filter(self._is_idle, self._blocks), max(count, 0)))

    def room(self, wanted: int, empty: int) -> int:
        """How many of `wanted` blocks a hint may take from a pool with `empty` unused ones."""
        without_evicting = max(empty, self._limit - len(self._blocks))
        return min(without_evicting + len(self.oldest(wanted - without_evicting)), wanted)
