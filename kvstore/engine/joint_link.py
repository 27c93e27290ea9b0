"""A scheduler's sessions with the services of all its engine's machines, used as one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvstore.client.link import Link
from kvstore.core.advice import Advice
from kvstore.core.keys import Span
from kvstore.core.results import PrefetchResult
from kvstore.core.session import Hits, Shard, shortest_hits
from kvstore.engine.joint_lease import JointLease

T = TypeVar("T")


@dataclass(eq=False)
class JointLink:
    """As a `Link`. `by_rank` has None for a rank that is to be left out.

    An order's progress goes to the `origin`.
    """

    by_rank: Sequence[Link | None]
    origin: Link
    lock: threading.Condition
    has_windows: bool

    def __post_init__(self) -> None:
        self.links = list(dict.fromkeys(filter(None, self.by_rank)))
        self.arena_bytes = min(link.arena_bytes for link in self.links) * len(self.links)

    @property
    def usable(self) -> bool:
        return all(link.usable for link in self.links)

    @property
    def closed(self) -> bool:
        """Behind a broken network, a service that has died looks just like one that is silent."""
        return not self.usable

    @property
    def require_salt(self) -> bool:
        return any(link.require_salt for link in self.links)

    @property
    def has_disk(self) -> bool:
        return all(link.has_disk for link in self.links)

    def new_lease(self, on_change: Callable[[], None]) -> JointLease:
        return JointLease(self.lock, on_change, self.has_windows)

    def fetch(
        self,
        lease: Any,
        shards: Sequence[Shard],
        span: Span,
        timeout: float,
        priority: int,
        streaming: bool = False,
        hint: bool = False,
        hinted: bool = False,
    ) -> None:
        routed = [(link, shard) for shard in shards if (link := self.by_rank[shard.rank])]
        lease.start(self.links, routed, span, timeout, priority, hint, hinted)

    @property
    def takes_arrivals(self) -> bool:
        return all(link.takes_arrivals for link in self.links)

    def report_arrival(
        self, shards: Sequence[Shard], span: Span, advice: Advice | None = None
    ) -> None:
        for link in self.links if self.takes_arrivals else ():
            its_shards = [shard for shard in shards if self.by_rank[shard.rank] is link]
            link.report_arrival(its_shards, span, advice)

    def find(self, span: Span, timeout: float, tell: Callable[[Hits], None]) -> None:
        replies = _Replies[Hits](len(self.links), lambda hits: tell(shortest_hits(*hits)))
        for link in self.links:
            link.find(span, timeout, replies.add)

    def track(
        self,
        shards: Sequence[Shard],
        span: Span,
        label: bytes,
        on_disk: bool,
        on_tracked: Callable[[list[int]], None],
    ) -> None:
        def tell(positions: list[list[int]]) -> None:
            on_tracked(sorted(set.intersection(*map(set, positions))))

        by_link: dict[Link | None, list[Shard]] = {}
        for shard in shards:
            by_link.setdefault(self.by_rank[shard.rank], []).append(shard)
        replies = _Replies(len(by_link), tell)
        for link in filter(None, by_link):
            link.track(by_link[link], span, label, on_disk, replies.add)

    def advise(self, *advice: Any) -> None:
        for link in self.links:
            link.advise(*advice)

    def report_order(self, order_id: str, state: PrefetchResult) -> None:
        self.origin.report_order(order_id, state)


class _Replies(Generic[T]):
    def __init__(self, expected: int, tell: Callable[[list[T]], None]) -> None:
        self._expected, self._tell = expected, tell
        self._replies: list[T] = []
        self._lock = threading.Lock()

    def add(self, reply: T) -> None:
        with self._lock:
            self._replies.append(reply)
            is_last = len(self._replies) == self._expected
        if is_last:
            self._tell(self._replies)


AnyLink = Link | JointLink
