"""A lease on the prefix that the services of all an engine's machines have."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.client.link import HostLease, Link
from kvstore.core.keys import Span
from kvstore.core.results import Reason
from kvstore.core.session import Shard


@dataclass
class _Part:
    link: Link
    shards: list[Shard]
    lease: HostLease


class JointLease:
    """As a `HostLease`. With `exact`, a machine cannot serve a shorter hit than the one it found.

    Those with longer hits then fetch again, up to the shortest, until all are equal.
    """

    arena: Any = None

    def __init__(
        self, lock: threading.Condition, on_change: Callable[[], None], exact: bool
    ) -> None:
        self._lock, self._exact = lock, exact
        self._on_change: Callable[[], None] | None = on_change
        self._parts: list[_Part] = []
        # For each shard: its part, and its place among that part's shards.
        self._places: list[tuple[_Part, int]] = []
        self._is_fetching = self._stopped = False
        self._cause: Reason | None = None
        self.num_blocks = self.from_remote = self.from_disk = 0
        # Set last, so a reader that sees it also sees every offset.
        self.reason: Reason | None = None

    @property
    def boot_ids(self) -> list[str]:
        return [part.link.boot_id for part in self._parts]

    @property
    def most_pinned(self) -> int:
        """In keys. A machine that has more than the hit keeps it all until the release."""
        return max((part.lease.num_blocks for part in self._parts), default=0)

    def start(
        self,
        links: Sequence[Link],
        shards: Sequence[tuple[Link, Shard]],
        span: Span,
        timeout: float,
        priority: int,
        hint: bool,
        hinted: bool,
    ) -> None:
        self._span, self._priority, self._is_hint = span, priority, hint
        self._deadline = time.monotonic() + timeout
        with self._lock:
            parts = {link: _Part(link, [], link.new_lease(self._hear)) for link in links}
            self._parts = list(parts.values())
            for link, shard in shards:
                self._places.append((parts[link], len(parts[link].shards)))
                parts[link].shards.append(shard)
            self._fetch(self._parts, hinted)

    def offsets(self, shard: int, start: int, stop: int) -> list[int]:
        part, place = self._places[shard]
        return part.lease.offsets(place, start, stop)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for part in self._parts:
                part.lease.stop()

    def release_before(self, position: int) -> None:
        for part in self._parts:
            part.lease.release_before(position)

    def release(self) -> None:
        with self._lock:
            self._on_change, self._span = None, Span([])
            for part in self._parts:
                part.lease.release()

    def _fetch(self, parts: Sequence[_Part], hinted: bool) -> None:
        timeout = max(self._deadline - time.monotonic(), 0)
        self._is_fetching = True  # A closed link answers at once.
        for part in parts:
            asked = part.shards, self._span, timeout, self._priority
            part.link.fetch(part.lease, *asked, hint=self._is_hint, hinted=hinted)
        self._is_fetching = False
        self._hear()

    def _hear(self) -> None:
        with self._lock:
            on_change = self._on_change
            if not on_change or self.reason or self._is_fetching:
                return
            # The reasons first: a lease that has one has all its blocks.
            ended = [part.lease for part in self._parts if part.lease.reason]
            counts = [part.lease.num_blocks for part in self._parts]
            shortest = min(ended, key=lambda lease: lease.num_blocks, default=None)
            limit = shortest.num_blocks if shortest else None
            if shortest and shortest.reason is not Reason.COMPLETE:
                self._cause = shortest.reason
            if not self._exact:
                self._advance(min(counts), is_final=limit == min(counts))
            elif limit == 0 or (len(ended) == len(counts) and limit == max(counts)):
                self._advance(limit or 0, is_final=True)
            elif len(ended) == len(counts) and self._stopped:
                self._advance(0, is_final=True)
            elif limit and len(ended) == len(counts):
                return self._fetch_again(limit)
            else:
                return
            on_change()

    def _advance(self, num_blocks: int, is_final: bool) -> None:
        leases = [part.lease for part in self._parts]
        # Host memory has a chain's head, so what lies past the hit came from below first.
        below = [(max(x.from_remote - (x.num_blocks - num_blocks), 0), x.from_disk) for x in leases]
        furthest, from_disk = max(below, key=lambda each: (each[0], -each[1]))
        furthest = min(furthest, num_blocks)
        self.num_blocks, self.from_remote = num_blocks, furthest
        self.from_disk = min(from_disk, furthest)
        if is_final:
            self.reason, self._span = self._cause or Reason.COMPLETE, Span([])
            self.stop()

    def _fetch_again(self, limit: int) -> None:
        longer = [part for part in self._parts if part.lease.num_blocks > limit]
        self._span = self._span.cut(0, limit)
        for part in longer:
            part.lease.release()
            part.lease = part.link.new_lease(self._hear)
        self._fetch(longer, hinted=True)


AnyLease = HostLease | JointLease
