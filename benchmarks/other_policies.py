"""ARC and S3-FIFO as their papers describe them, to be replayed beside our policies.

Neither knows of chains. Each request's blocks reach them deepest first, so that, as with our
LRU, a chain loses its end before its start.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Protocol

_Queue = OrderedDict[bytes, int]


class Cache(Protocol):
    def __contains__(self, key: bytes) -> bool: ...
    def access(self, key: bytes) -> None: ...


class ARC:
    """Megiddo and Modha, FAST 2003."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._target = capacity, 0.0
        self._once, self._often, self._once_ghosts, self._often_ghosts = (
            _Queue() for _ in range(4)
        )

    def __contains__(self, key: bytes) -> bool:
        return key in self._once or key in self._often

    def access(self, key: bytes) -> None:
        once, often, capacity = self._once, self._often, self._capacity
        once_ghosts, often_ghosts = self._once_ghosts, self._often_ghosts
        if key in self:
            del (once if key in once else often)[key]
        elif key in once_ghosts:
            step = max(len(often_ghosts) / len(once_ghosts), 1)
            self._target = min(self._target + step, capacity)
            self._make_room(False)
            del once_ghosts[key]
        elif key in often_ghosts:
            self._target = max(self._target - max(len(once_ghosts) / len(often_ghosts), 1), 0)
            self._make_room(True)
            del often_ghosts[key]
        else:
            if len(once) + len(once_ghosts) == capacity:
                (once_ghosts or once).popitem(last=False)
            elif len(once) + len(often) + len(once_ghosts) + len(often_ghosts) == 2 * capacity:
                often_ghosts.popitem(last=False)
            self._make_room(False)
            once[key] = 0
            return
        often[key] = 0

    def _make_room(self, was_often: bool) -> None:
        size = len(self._once)
        if size + len(self._often) < self._capacity:
            return
        if size and (
            size > self._target or (was_often and size == self._target) or not self._often
        ):
            self._once_ghosts[self._once.popitem(last=False)[0]] = 0
        else:
            self._often_ghosts[self._often.popitem(last=False)[0]] = 0


class S3FIFO:
    """Yang and others, SOSP 2023. The queues' values count a block's hits, up to 3."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._small, self._main, self._ghosts = _Queue(), _Queue(), _Queue()

    def __contains__(self, key: bytes) -> bool:
        return key in self._small or key in self._main

    def access(self, key: bytes) -> None:
        small, main = self._small, self._main
        if key in self:
            queue = small if key in small else main
            queue[key] = min(queue[key] + 1, 3)
            return
        was_ghost = self._ghosts.pop(key, None) is not None
        while len(small) + len(main) >= self._capacity:
            self._advance()
        (main if was_ghost else small)[key] = 0

    def _advance(self) -> None:
        if len(self._small) >= self._capacity / 10 or not self._main:
            key, hits = self._small.popitem(last=False)
            (self._main if hits > 1 else self._ghosts)[key] = 0
            if len(self._ghosts) > 0.9 * self._capacity:
                self._ghosts.popitem(last=False)
        else:
            key, hits = self._main.popitem(last=False)
            if hits:
                self._main[key] = hits - 1


OTHERS: dict[str, Callable[[int], Cache]] = {"ARC": ARC, "S3-FIFO": S3FIFO}


def count_hits(cache: Cache, chains: Iterable[Sequence[bytes]]) -> int:
    hits = 0
    for chain in chains:
        hits += len(list(takewhile(cache.__contains__, chain)))
        for key in reversed(chain):
            cache.access(key)
    return hits
