"""The prefetches of waiting requests: hints at first, then leases in queue order.

It runs on the scheduler's thread, and waits for nothing. The link's thread only fills in leases.
"""

import heapq
import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from kvstore.client.link import HostLease, Link
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.reason import Reason
from kvstore.engine.attachment import Attachment
from kvstore.engine.pace import LEAST_WAIT, Pace
from kvstore.engine.shards import Shards

# A fetch may run this long while its request waits in the queue anyway.
_QUEUE_SECONDS = 30.0
# vLLM goes over every request that we put off, in every step. Once nothing has arrived for this
# long, only so many are put off, and the rest give way.
_STALL_SECONDS = 0.1
_MOST_PUT_OFF = 32


@dataclass(eq=False)
class Wanted:
    """A request's keys from `start` on, which is where a block of every group starts."""

    start: int
    span: Span
    place: tuple[int, int]
    hint: HostLease | None = None
    lease: HostLease | None = None
    link: Link | None = None
    # The bytes that count against the budget, and the hit in keys once it is known.
    charged: int = 0
    hit: int | None = None
    began: float = field(default_factory=time.monotonic)
    last_heard: float = 0.0
    # Set when the request could first have run. Its time in the queue before that is free.
    deadline: float | None = None

    @property
    def from_remote(self) -> int:
        return sum(each.from_remote for each in (self.hint, self.lease) if each)


class Fetches:
    def __init__(self, attachment: Attachment, pace: Pace, budget: int | None) -> None:
        self._attachment, self._pace, self._budget = attachment, pace, budget
        self._wanted: dict[str, Wanted] = {}
        self._queue: list[tuple[tuple[int, int], Wanted]] = []
        # Appended to by the link's thread.
        self._changed: deque[Wanted] = deque()
        self._arrivals = itertools.count()
        self._charged = self._put_off = 0
        self._last_progress = 0.0

    def use(self, shards: Shards) -> None:
        """Fetch from these, and forget what was found in others."""
        for request_id in list(self._wanted):
            self.drop(request_id)
        self._shards = shards

    def get(self, request_id: str) -> Wanted | None:
        return self._wanted.get(request_id)

    def add(self, request_id: str, start: int, span: Span, priority: int) -> Wanted:
        self.drop(request_id)
        wanted = self._wanted[request_id] = Wanted(start, span, (priority, next(self._arrivals)))
        if not (span.keys and self._attachment.link) or self._attachment.mode is Mode.OFF:
            wanted.hit = 0
            return wanted
        heapq.heappush(self._queue, (wanted.place, wanted))
        self._promote()
        if wanted.hit is None and not wanted.lease:
            wanted.hint = self._fetch(wanted, span, hint=True)
        return wanted

    def end_step(self) -> None:
        self._put_off = 0
        self._promote()

    def ready(self, wanted: Wanted) -> int | None:
        """How many keys can be promised, or None if that is worth waiting for."""
        if wanted.hit is None:
            now = time.monotonic()
            stalled = now - max(self._last_progress, wanted.began) > _STALL_SECONDS
            if wanted.deadline is None:
                tokens = len(wanted.span) * self._shards.key_size
                wanted.deadline = now + self._pace.patience(tokens)
            if _done(wanted.lease) or (_done(wanted.hint) and not _ready(wanted.hint)):
                self._settle(wanted, gave_way=False)
            elif (
                now > wanted.deadline
                or (stalled and self._put_off >= _MOST_PUT_OFF)
                or not self._attachment.link
            ):
                self._settle(wanted, gave_way=True)
            else:
                self._put_off += 1
                return None
        # Workers keep a dead service's arena only for what was promised before it died.
        return wanted.hit if wanted.link and not wanted.link.closed else 0

    def detach(self, request_id: str) -> Wanted:
        """Take it over. It stays pinned and charged until `release`."""
        return self._wanted.pop(request_id)

    def drop(self, request_id: str) -> None:
        if wanted := self._wanted.pop(request_id, None):
            self.release(wanted)

    def release(self, wanted: Wanted) -> None:
        wanted.hit = 0
        self._charge(wanted, 0)
        for lease in filter(None, (wanted.hint, wanted.lease)):
            lease.release()

    def _promote(self) -> None:
        """Turn hints into leases, from the head of the queue, while the budget lasts."""
        while self._changed:
            wanted = self._changed.popleft()
            if wanted.hit is None and _done(wanted.lease):
                self._settle(wanted, gave_way=False)
        while self._queue:
            wanted, link = self._queue[0][1], self._attachment.link
            count = _ready(wanted.hint) if _done(wanted.hint) else len(wanted.span)
            if wanted.hit is None and link and count:
                budget = self._budget or link.arena_bytes // 2
                if self._charged and self._charged + self._shards.bytes_of(count) > budget:
                    return
                self._charge(wanted, count)
                wanted.link = link
                wanted.lease = self._fetch(wanted, wanted.span.cut(0, count), hint=False)
            elif wanted.hit is None:
                self._settle(wanted, gave_way=False)
            heapq.heappop(self._queue)

    def _fetch(self, wanted: Wanted, span: Span, hint: bool) -> HostLease | None:
        if not (link := self._attachment.link):
            return None
        priority, arrival = wanted.place
        # Leases go before hints, and each kind in the queue's order. Routers' 0 comes between.
        # The service compares the low 40 bits, the arrival, only among this engine's fetches.
        place = (max(min(priority, 1 << 19), -(1 << 19)) << 40) + arrival
        place += 1 << 60 if hint else -(1 << 60)
        lease = HostLease(link, partial(self._on_progress, wanted))
        timeout = _QUEUE_SECONDS + self._pace.longest
        link.fetch(
            lease, self._shards.of(), span, timeout, place, hint=hint, hinted=bool(wanted.hint)
        )
        return lease

    def _on_progress(self, wanted: Wanted) -> None:
        wanted.last_heard = self._last_progress = time.monotonic()
        self._changed.append(wanted)

    def _settle(self, wanted: Wanted, gave_way: bool) -> None:
        lease, wanted.hit = wanted.lease, _ready(wanted.lease)
        self._charge(wanted, wanted.hit)
        if wanted.hint:
            wanted.hint.release()
        if lease and wanted.hit:
            lease.stop()
        elif lease:
            lease.release()
        seconds = (time.monotonic() if gave_way else wanted.last_heard) - wanted.began
        timed_out = gave_way or bool(lease and lease.reason is Reason.TIMEOUT)
        # A fetch that was given no time, or that waited for the budget, says nothing of the link.
        fair = not (self._pace.loading_is_slower or wanted.hint)
        if fair and (wanted.from_remote or (timed_out and seconds > 2 * LEAST_WAIT)):
            self._pace.load.add(wanted.from_remote * self._shards.key_size, seconds)

    def _charge(self, wanted: Wanted, keys: int) -> None:
        size = self._shards.bytes_of(keys)
        self._charged += size - wanted.charged
        wanted.charged = size


def _done(lease: HostLease | None) -> bool:
    return bool(lease and lease.reason)


def _ready(lease: HostLease | None) -> int:
    return lease.num_blocks if lease else 0
