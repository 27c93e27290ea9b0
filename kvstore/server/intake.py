"""Refuses gRPC calls early, once the requests in progress are more than the service can serve."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kvstore.core.errors import LimitError
from kvstore.core.text import format_size

# Each class of size has its own budget, so that a flood of long prompts keeps out no short one.
_SIZE_CLASSES = (4 << 10, 64 << 10, 1 << 20)
# About 60 prompts of 128k tokens, which take about a second to hash.
_BUDGET_BYTES = 24 << 20


class Intake:
    def __init__(self) -> None:
        self._in_progress = Counter[int]()

    @contextmanager
    def admit(self, size: int) -> Iterator[None]:
        """A request that is alone in its class gets in, however large it is."""
        size_class = bisect(_SIZE_CLASSES, size)
        if (taken := self._in_progress[size_class]) and taken + size > _BUDGET_BYTES:
            raise LimitError(
                f"the service is overloaded, with {format_size(taken)} of requests like this one"
                " in progress: send fewer at once"
            )
        self._in_progress[size_class] += size
        try:
            yield
        finally:
            self._in_progress[size_class] -= size
