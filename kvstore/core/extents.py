"""Free space in the arena or on a drive. Blocks of any size share it, and holes merge."""

from bisect import bisect_left, insort


class Extents:
    def __init__(self, size: int) -> None:
        self.free = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        if size:
            self.give(0, size)

    def __len__(self) -> int:
        return len(self._by_size)

    @property
    def largest(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def take(self, size: int) -> int | None:
        """The offset of `size` units, cut from the smallest hole that fits."""
        position = bisect_left(self._by_size, (size, 0))
        if position == len(self._by_size):
            return None
        start = self._by_size[position][1]
        end = self._remove(start)
        if start + size < end:
            self._add(start + size, end)
        return start

    def take_many(self, size: int, most: int) -> list[int]:
        """As up to `most` calls of `take`."""
        offsets: list[int] = []
        while len(offsets) < most and self.largest >= size:
            length, start = self._by_size[bisect_left(self._by_size, (size, 0))]
            end = self._remove(start)
            stop = start + size * min(length // size, most - len(offsets))
            offsets += range(start, stop, size)
            if stop < end:
                self._add(stop, end)
        return offsets

    def touches_hole(self, start: int, size: int) -> bool:
        return start in self._start_of or start + size in self._end_of

    def end_of_hole(self, start: int) -> int | None:
        """None if no hole starts there."""
        return self._end_of.get(start)

    def give(self, start: int, size: int) -> None:
        end = start + size
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._add(start, end)

    def give_many(self, starts: list[int], size: int) -> None:
        """Neighbours are given as one."""
        first = end = 0
        for start in sorted(starts):
            if start != end:
                if first < end:
                    self.give(first, end - first)
                first = start
            end = start + size
        if first < end:
            self.give(first, end - first)

    def _add(self, start: int, end: int) -> None:
        insort(self._by_size, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start
        self.free += end - start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        self.free -= end - start
        return end
