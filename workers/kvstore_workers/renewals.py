"""Keys that have been used in host memory, which a lower tier has yet to hear of."""

from collections import deque
from collections.abc import Sequence

from kvstore.core.split_dict import SplitDict

# A key covers all before it. So of this many, if the ends and the middle wait, the rest do too.
_STRETCH = 257


class Renewals:
    """One namespace's, oldest first and each once. A chain that is all there costs little."""

    def __init__(self) -> None:
        self.keys = SplitDict[None]()
        self._order: deque[bytes] = deque()

    def __len__(self) -> int:
        return len(self._order)

    def add(self, chain: Sequence[bytes]) -> None:
        part_of = self.keys.part_of
        for start in range(0, len(chain), _STRETCH):
            probes = chain[start : start + _STRETCH : _STRETCH // 2]
            if len(probes) < 3 or not all(map(self.keys.__contains__, probes)):
                for key in chain[start : start + _STRETCH]:
                    if key not in (part := part_of[key[-1]]):
                        part[key] = None
                        self._order.append(key)
                self.keys.split_if_large()

    def take(self, most: int) -> list[bytes]:
        keys = [self._order.popleft() for _ in range(min(most, len(self._order)))]
        for key in keys:
            del self.keys.part_of[key[-1]][key]
        return keys
