"""How much more a drive may be written to, so that it takes no more than a limit in 24 hours."""

import time
from collections import Counter
from collections.abc import Callable, Mapping

# This share of the budget is kept for blocks that are likely to come back.
RESERVED_SHARE = 0.25
# The present hour and 24 before it, so that any 24 hours are covered whole.
HOURS = 25


class Budget:
    def __init__(self, limit: int, clock: Callable[[], float] = time.time) -> None:
        self.limit, self._clock = limit, clock
        self.by_hour: Counter[int] = Counter()
        self._hour, self._spent, self._last_size = 0, 0, 1

    @property
    def left(self) -> int:
        if (hour := int(self._clock() // 3600)) != self._hour:
            self._hour, earlier, self.by_hour = hour, self.by_hour, Counter()
            for when, nbytes in earlier.items():
                if when > hour - HOURS:
                    self.by_hour[min(when, hour)] += nbytes  # The clock may have been set back.
            self._spent = self.by_hour.total()
        return max(self.limit - self._spent, 0)

    @property
    def is_tight(self) -> bool:
        """Whether another block like the last would have to be promising."""
        return self.left - self._last_size < self.limit * RESERVED_SHARE

    def allows(self, nbytes: int, is_promising: Callable[[], bool]) -> bool:
        self._last_size = nbytes
        return not self.is_tight or (nbytes <= self.left and is_promising())

    def spend(self, nbytes: int) -> None:
        """After `allows`. A negative amount gives back what a failed write was charged."""
        nbytes = max(nbytes, -self.by_hour[self._hour])
        self.by_hour[self._hour] += nbytes
        self._spent += nbytes

    def recall(self, by_hour: Mapping[int, int]) -> None:
        """Count what an earlier service wrote."""
        self.by_hour |= Counter(by_hour)
        self._hour = 0
