"""A dict that can grow to millions of keys without holding up its thread.

As keys come and go, Python now and then rebuilds a dict in one step, which takes about 50 ms
for a million. Here each part is rebuilt alone.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Generic, TypeVar

V = TypeVar("V")

# One for each value of a byte.
NUM_PARTS = 256
_MOST_UNSPLIT = 1 << 13


class SplitDict(Generic[V]):
    """Its keys are digests, which are never empty.

    To change it, or in a loop that must be fast, use the plain dict `part_of[key[-1]]`.
    """

    def __init__(self) -> None:
        self.parts: list[dict[bytes, V]] = [{}]
        self.part_of = self.parts * NUM_PARTS

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __contains__(self, key: bytes | None) -> bool:
        return key in self.part_of[key[-1]] if key else False

    def values(self) -> Iterator[V]:
        return chain.from_iterable(map(dict.values, self.parts))

    def split_if_large(self) -> None:
        """Call it after adding keys."""
        if len(self.parts) == 1 and len(whole := self.parts[0]) > _MOST_UNSPLIT:
            self.parts = self.part_of[:] = [{} for _ in range(NUM_PARTS)]
            for key, value in whole.items():
                self.parts[key[-1]][key] = value
