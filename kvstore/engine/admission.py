"""Decides how much of each waiting request's prefix an engine's scheduler is promised, and when.

Requests get leases in queue order while the budget lasts, and until then a hint. The scheduler
asks `ready` in each step, and the request goes on without the rest once patience ends.
Nothing here waits. It runs on the scheduler's thread, and the link's thread only fills in leases.
"""

import heapq
import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from kvstore.core.advice import Advice
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.results import Reason
from kvstore.engine.attachment import Attachment
from kvstore.engine.joint_lease import AnyLease
from kvstore.engine.joint_link import AnyLink
from kvstore.engine.machines import Machines
from kvstore.engine.pace import LEAST_WAIT, Pace
from kvstore.engine.shards import Shards

# A fetch may run this long while its request waits in the queue anyway.
_QUEUE_SECONDS = 30.0
# The scheduler polls each deferred request in every step. Once nothing has arrived for this long,
# only so many are deferred, and the rest are computed.
_STALL_SECONDS = 0.1
_MOST_PUT_OFF = 32


@dataclass(eq=False)
class Waiting:
    """`span` is the `chain` from `start` on, where a block of every group starts."""

    start: int
    chain: Span
    span: Span
    place: tuple[int, int]
    # Whether the service has heard of the request, and whether in another way than by its fetch.
    is_known: bool = False
    is_reported: bool = False
    hint: AnyLease | None = None
    lease: AnyLease | None = None
    link: AnyLink | None = None
    # The bytes that count against the budget, and the hit in keys once it is known.
    charged: int = 0
    hit: int | None = None
    began: float = field(default_factory=time.monotonic)
    last_heard: float = 0.0
    # Counted from when the scheduler first asks, since its time in the queue costs nothing.
    deadline: float | None = None

    @property
    def from_remote(self) -> int:
        return sum(each.from_remote for each in (self.hint, self.lease) if each)

    @property
    def from_disk(self) -> int:
        return sum(each.from_disk for each in (self.hint, self.lease) if each)

    @property
    def obtainable(self) -> int:
        """In keys. A hint that ran out of room or time has not learnt where the hit ends."""
        found_the_end = self.hint and self.hint.reason is Reason.MISS
        return _ready(self.hint) if found_the_end else len(self.span)


class Admission:
    """`budget` is the bytes that promises may pin. The default is half of the arena.

    It is divided among so many `sharers`, where each rank on a machine takes its own leases.
    """

    def __init__(
        self, attachment: Attachment | Machines, pace: Pace, budget: int | None, sharers: int = 1
    ) -> None:
        self._attachment, self._pace = attachment, pace
        self._budget, self._sharers = budget, sharers
        self._requests: dict[str, Waiting] = {}
        self._queue: list[tuple[tuple[int, int], Waiting]] = []
        # Appended to by the link's thread.
        self._changed: deque[Waiting] = deque()
        self._arrivals = itertools.count()
        self._charged = self._put_off = 0
        self._last_progress = 0.0

    def use(self, shards: Shards) -> None:
        """Fetch from these, and forget what was found in others."""
        for request_id in list(self._requests):
            self.drop(request_id)
        self._shards = shards

    def get(self, request_id: str) -> Waiting | None:
        return self._requests.get(request_id)

    def add(
        self,
        request_id: str,
        start: int,
        chain: Span,
        priority: int,
        advice: Advice | None = None,
    ) -> Waiting:
        """The device has the `chain` up to `start`."""
        earlier, link = self._requests.get(request_id), self._attachment.link
        is_new = not (earlier and earlier.is_known)
        span = chain.cut(start) if start <= len(chain) else Span([])
        self.drop(request_id)
        waiting = self._requests[request_id] = Waiting(
            start, chain, span, (priority, next(self._arrivals))
        )
        if not link or self._attachment.mode is Mode.OFF:
            waiting.hit = 0
            return waiting
        waiting.is_known = True
        waiting.is_reported = link.takes_arrivals and bool(start or advice or not is_new)
        if span.keys:
            heapq.heappush(self._queue, (waiting.place, waiting))
            self._promote()
            if waiting.hit is None and not waiting.lease:
                waiting.hint = self._fetch(waiting, span, hint=True)
        else:
            waiting.hit = 0
        if waiting.is_reported and is_new:
            link.report_arrival(self._shards.of(), chain, advice)
        return waiting

    def end_step(self) -> None:
        self._put_off = 0
        self._promote()

    def ready(self, waiting: Waiting) -> int | None:
        """How many keys can be promised, or None if that is worth waiting for."""
        if waiting.hit is None:
            now = time.monotonic()
            stalled = now - max(self._last_progress, waiting.began) > _STALL_SECONDS
            if waiting.deadline is None:
                tokens = len(waiting.span) * self._shards.key_size
                waiting.deadline = now + self._pace.patience(tokens)
            if _done(waiting.lease) or not waiting.obtainable:
                self._settle(waiting, stopped_waiting=False)
            elif (
                now > waiting.deadline
                or (stalled and self._put_off >= _MOST_PUT_OFF)
                or not self._attachment.link
            ):
                self._settle(waiting, stopped_waiting=True)
            else:
                self._put_off += 1
                return None
        # Workers keep a dead service's arena only for what was promised before it died.
        return waiting.hit if waiting.link and not waiting.link.closed else 0

    def detach(self, request_id: str) -> Waiting:
        """The request is loading. It stays pinned and charged until `release`."""
        return self._requests.pop(request_id)

    def drop(self, request_id: str) -> None:
        if waiting := self._requests.pop(request_id, None):
            self.release(waiting)

    def release(self, waiting: Waiting) -> None:
        waiting.hit = 0
        self._charge(waiting, 0)
        for lease in filter(None, (waiting.hint, waiting.lease)):
            lease.release()

    def _promote(self) -> None:
        """Turn hints into leases, from the head of the queue, while the budget lasts."""
        while self._changed:
            waiting = self._changed.popleft()
            if waiting.hit is None and _done(waiting.lease):
                self._settle(waiting, stopped_waiting=False)
        while self._queue:
            waiting, link = self._queue[0][1], self._attachment.link
            count = waiting.obtainable
            if waiting.hit is None and link and count:
                budget = (self._budget or link.arena_bytes // 2) // self._sharers
                if self._charged and self._charged + self._shards.bytes_of(count) > budget:
                    return
                self._charge(waiting, count)
                waiting.link = link
                waiting.lease = self._fetch(waiting, waiting.span.cut(0, count), hint=False)
            elif waiting.hit is None:
                self._settle(waiting, stopped_waiting=False)
            heapq.heappop(self._queue)

    def _fetch(self, waiting: Waiting, span: Span, hint: bool) -> AnyLease | None:
        if not (link := self._attachment.link):
            return None
        priority, arrival = waiting.place
        # Leases go before hints, and each kind in the queue's order. Routers' 0 comes between.
        # The service compares the low 40 bits, the arrival, only among this engine's fetches.
        place = (max(min(priority, 1 << 19), -(1 << 19)) << 40) + arrival
        place += 1 << 60 if hint else -(1 << 60)
        lease = link.new_lease(partial(self._on_progress, waiting))
        timeout = _QUEUE_SECONDS + self._pace.longest
        hinted = waiting.is_reported or bool(waiting.hint)
        link.fetch(lease, self._shards.of(), span, timeout, place, hint=hint, hinted=hinted)
        return lease

    def _on_progress(self, waiting: Waiting) -> None:
        waiting.last_heard = self._last_progress = time.monotonic()
        self._changed.append(waiting)

    def _settle(self, waiting: Waiting, stopped_waiting: bool) -> None:
        lease, waiting.hit = waiting.lease, _ready(waiting.lease)
        self._charge(waiting, lease.most_pinned if lease and waiting.hit else 0)
        if waiting.hint:
            waiting.hint.release()
        if lease and waiting.hit:
            lease.stop()
        elif lease:
            lease.release()
        # The link's thread may have ended the lease, and not yet noted the time.
        ended = (not stopped_waiting and waiting.last_heard) or time.monotonic()
        seconds = ended - waiting.began
        timed_out = stopped_waiting or bool(lease and lease.reason is Reason.TIMEOUT)
        # A fetch that was given no time, or that waited for the budget, says nothing of the link.
        measures_link = not (self._pace.loading_is_slower or waiting.hint)
        if measures_link and (waiting.from_remote or (timed_out and seconds > 2 * LEAST_WAIT)):
            self._pace.load.add(waiting.from_remote * self._shards.key_size, seconds)

    def _charge(self, waiting: Waiting, keys: int) -> None:
        size = self._shards.bytes_of(keys)
        self._charged += size - waiting.charged
        waiting.charged = size


def _done(lease: AnyLease | None) -> bool:
    return bool(lease and lease.reason)


def _ready(lease: AnyLease | None) -> int:
    return lease.num_blocks if lease else 0
