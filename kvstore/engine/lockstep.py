"""Admission for an engine whose ranks each run the same scheduler, and must decide alike.

Each rank leases its own blocks. A request goes on once all of them have pinned the same hit.
Every rank must make the same calls in the same order, since some of them are collective.
"""

from collections.abc import Callable, Sequence

from kvstore.core.keys import Span
from kvstore.engine.admission import Admission, Waiting
from kvstore.engine.shards import Shards

# Gives the least of all ranks' numbers, place by place.
Least = Callable[[list[int]], list[int]]

_STILL_FETCHING = 1 << 30


class Lockstep:
    def __init__(self, admission: Admission, least: Least) -> None:
        self._admission, self._least = admission, least
        # These two are the same on every rank, while a rank's leases may end at any time.
        self._asked: dict[str, None] = {}
        self._agreed: dict[str, int] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._asked)

    def use(self, shards: Shards) -> None:
        """One rank may call this alone. Its part of every hit is then lost."""
        self._has_windows = shards.has_windows
        self._admission.use(shards)

    def add(self, request_id: str, start: int, chain: Span, priority: int) -> None:
        """The device has the `chain` up to `start`."""
        self._asked.pop(request_id, None)
        self._agreed.pop(request_id, None)
        self._admission.add(request_id, start, chain, priority)

    def is_ready(self, request_id: str) -> bool:
        """Whether the request has its hit. Its patience runs from the first call."""
        if request_id not in self._agreed and request_id not in self._asked:
            self._asked[request_id] = None
            self._poll([request_id])
        return request_id in self._agreed

    def step(self) -> None:
        """One collective call covers all the requests that have been put off."""
        self._admission.end_step()
        if self._asked:
            self._poll(list(self._asked))

    def hit(self, request_id: str) -> range:
        """The positions of the keys that have been promised."""
        waiting = self._admission.get(request_id)
        start = waiting.start if waiting else 0
        return range(start, start + self._agreed.get(request_id, 0) if waiting else 0)

    def sources(self, request_id: str, count: int) -> dict[str, int]:
        """Which tiers this rank had the last so many keys of its hit from."""
        waiting = self._admission.get(request_id)
        below = min(waiting.from_remote, count) if waiting else 0
        disk = min(waiting.from_disk, below) if waiting else 0
        return {"host": count - below, "disk": disk, "remote": below - disk}

    def take(self, request_id: str) -> Waiting:
        """The request is loading. Give the result to `release` afterwards."""
        del self._agreed[request_id]
        return self._admission.detach(request_id)

    def release(self, waiting: Waiting) -> None:
        self._admission.release(waiting)

    def drop(self, request_id: str) -> None:
        self._asked.pop(request_id, None)
        self._agreed.pop(request_id, None)
        self._admission.drop(request_id)

    def _poll(self, request_ids: Sequence[str]) -> None:
        own = list(map(self._own_hit, request_ids))
        least = self._least(own + [-hit for hit in own])
        for at, request_id in enumerate(request_ids):
            shortest, longest = least[at], -least[len(own) + at]
            if shortest and longest == _STILL_FETCHING:
                continue
            if shortest and shortest < longest and self._has_windows:
                if own[at] > shortest:
                    self._fetch_again(request_id, shortest)
                continue
            del self._asked[request_id]
            self._agreed[request_id] = shortest
            if not shortest:
                self._admission.drop(request_id)

    def _own_hit(self, request_id: str) -> int:
        waiting = self._admission.get(request_id)
        hit = self._admission.ready(waiting) if waiting else 0
        return _STILL_FETCHING if hit is None else hit

    def _fetch_again(self, request_id: str, count: int) -> None:
        """A window or a state serves only its own end, so such a hit cannot just be cut short."""
        before = self._admission.get(request_id)
        assert before
        chain = before.chain.cut(0, before.start + count)
        again = self._admission.add(request_id, before.start, chain, before.place[0])
        again.deadline = before.deadline
