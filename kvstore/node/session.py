"""What one engine process holds in the service. All of it comes back when its socket closes."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from kvstore.core.advice import Advice
from kvstore.core.errors import ConflictError, LimitError
from kvstore.core.kept_hints import QUEUE_HINT
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import EVERY_BLOCK
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import Hits, Identity
from kvstore.core.stats import TIER_COUNTS, TIER_GAUGES
from kvstore.core.text import check_name
from kvstore.node.agreement import Verdict
from kvstore.node.engines import MAX_ADAPTERS, Engine, Rank, RankControl
from kvstore.node.fetch import Fetch, Query
from kvstore.node.hint import Hint
from kvstore.node.node import Node
from kvstore.node.reservation import Reservation
from kvstore.node.tracking import DiskTracker, HostTracker

log = logging.getLogger(__name__)

_MAX_LEASES = 1 << 16


class Session:
    def __init__(self, node: Node, control: RankControl) -> None:
        self._node, self._control = node, control
        self.engine_name = ""
        # A scheduler's: those that it has told its ranks to move to.
        self._coming: Sequence[Namespace] = ()
        self._member: tuple[Engine, Rank] | None = None
        self._fetches: dict[int, Fetch] = {}
        self._hints: dict[int, Hint] = {}
        # None while the room is still being waited for.
        self._reservations: dict[int, Reservation | None] = {}
        self.in_host, self.on_disk = HostTracker(node, control), DiskTracker(node, control)
        self._pending_adapters: deque[tuple[str, str, str]] = deque(maxlen=MAX_ADAPTERS)
        self._last_engine: Engine | None = None

    def attach(self, identity: Identity) -> None:
        number, namespaces = identity.rank, identity.namespaces
        name = self.engine_name = check_name(identity.engine)
        if number is None:
            self._node.engines.schedulers[name], self._coming = self._control, namespaces
            return
        if not namespaces:
            raise ValueError("a rank has a namespace")
        for namespace in namespaces:
            self._node.check_fits(namespace)
            former = identity.formers.get(namespace.id, namespace)
            if _storage(former) != _storage(namespace):
                raise ValueError("a former namespace must have the same keys and size of block")
        if self._member:
            self._member[1].identity = identity
        else:
            rank = Rank(number, identity, self._control)
            engines, num_ranks = self._node.engines, identity.num_ranks
            self._member = engines.attach(name, num_ranks, identity.has_device_pool, rank), rank
            ids = ", ".join(namespace.id for namespace in namespaces)
            log.info("engine %r attached rank %d, in namespace %s", name, number, ids)
        for namespace in namespaces:
            self._node.host.table(namespace)
        self._node.note_change_of_engines()

    def namespace_of(self, number: int, expected_id: str) -> Namespace:
        """Refused unless that rank is attached to this boot, and so has mapped this arena."""
        rank = self._node.engines.named(self.engine_name).ranks.get(number)
        for namespace in (*rank.namespaces, *self._coming) if rank else ():
            if namespace.id == expected_id:
                return namespace
        raise ConflictError(f"rank {number} is not attached in namespace {expected_id}")

    async def find(self, span: Span, timeout: float) -> Hits:
        self._node.check_request(len(span), span.salted)
        engine = self._node.engines.named(self.engine_name)
        engine.require_whole()
        return await self._node.lookup(engine.namespaces, span, timeout, engine.name)

    def fetch(
        self, lease_id: int, query: Query, streaming: bool, tell: Callable[[Fetch], None]
    ) -> None:
        """`tell` hears of what host memory has before this returns, and then of each change."""
        self._check_new(lease_id, query.span)
        node, fetch = self._node, Fetch(self._node.fetcher, query)

        def on_progress() -> None:
            tell(fetch)
            if fetch.reason not in (None, Reason.CANCELLED):
                node.holds.hints.mark_used(fetch.span.keys)
            for chain in fetch.chains if fetch.reason else ():
                node.stats.host["read_bytes"] += len(chain.blocks) * chain.namespace.block_bytes

        self._fetches[lease_id] = fetch
        fetch.start(on_progress, streaming)
        if fetch.num_blocks or fetch.reason:
            on_progress()

    def hint(self, lease_id: int, query: Query, tell: Callable[[PrefetchResult], None]) -> None:
        """For a request in the engine's queue. `tell` hears only of the end."""
        self._check_new(lease_id, query.span)
        self._hints[lease_id] = Hint(self._node, self._hint_name(lease_id), query)
        task = self._node.tasks.start(self._hints[lease_id].run())
        task.add_done_callback(lambda _: tell(self._hints.pop(lease_id).state))

    def record_request(
        self, namespaces: Sequence[Namespace], span: Span, advice: Advice | None = None
    ) -> None:
        """Each rank asks for itself, so a request counts once for a namespace that ranks share."""
        earlier: set[Namespace] = set()
        if self._member:
            engine, rank = self._member
            ranks = (each for each in engine.ranks.values() if each.number < rank.number)
            earlier = {namespace for each in ranks for namespace in each.namespaces}
        ours = [namespace for namespace in namespaces if namespace not in earlier]
        self._node.record_request(ours, span, record=not earlier, advice=advice)

    def stop(self, lease_id: int) -> None:
        if fetch := self._fetches.get(lease_id):
            fetch.stop(Reason.CANCELLED)
        elif hint := self._hints.get(lease_id):
            hint.cancel()

    def drop(self, lease_id: int, before: int | None = None) -> None:
        if before is not None:
            if fetch := self._fetches.get(lease_id):
                fetch.release_before(before)
        elif fetch := self._fetches.pop(lease_id, None):
            fetch.release()
        elif reservation := self._reservations.pop(lease_id, None):
            reservation.abort()
        else:
            if hint := self._hints.get(lease_id):
                hint.cancel(release=True)
            self._node.holds.hints.drop(self._hint_name(lease_id))

    def reserve(
        self, lease_id: int, namespace: Namespace, span: Span, follows: int = 0
    ) -> "asyncio.Future[Reservation | None]":
        self._check_new(lease_id, span)
        may_save = self._node.forgetting.may_save(self.engine_name, span.tenant)
        if (earlier := self._reservations.get(follows)) or not may_save:
            # At once, since the earlier one's commit may be the very next message.
            reservation = self._node.reserve_ahead(earlier, span) if earlier and may_save else None
            if reservation:
                self._reservations[lease_id] = reservation
            answer = asyncio.get_running_loop().create_future()
            answer.set_result(reservation)
            return answer
        # Entered at once, so that a drop which comes during the wait is not lost.
        self._reservations[lease_id] = None
        return asyncio.ensure_future(self._reserve(lease_id, namespace, span))

    def commit(self, lease_id: int) -> "asyncio.Future[int]":
        """The future gives the number of blocks that did not reach the lower tier."""
        reservation = self._reservations.pop(lease_id, None)
        if reservation is None:
            raise ConflictError(f"there is no reservation {lease_id}")
        return reservation.commit().done

    def vote(
        self, topic: bytes, hit: Verdict, deadline: float, tell: Callable[[int, Reason], None]
    ) -> None:
        if self._member and self._member[0].is_whole:
            engine, rank = self._member
            exact = any(each.reach != EVERY_BLOCK for each in engine.namespaces)
            engine.agreement.vote(rank.number, topic, hit, deadline, tell, exact)
        else:
            tell(0, Reason.MISS)

    def report(
        self,
        gauges: Mapping[str, int],
        counts: Mapping[str, int],
        adapters: Iterable[tuple[str, str, str]],
    ) -> None:
        stats = self._node.stats
        stats.device.update({name: counts.get(name, 0) for name in TIER_COUNTS})
        stats.dropped["engine"] += counts.get("dropped_blocks", 0)
        stats.advice["ignored"] += counts.get("ignored_advice", 0)
        stats.wasted_prefetches += counts.get("wasted_prefetches", 0)
        stats.used_prefetches += counts.get("used_prefetches", 0)
        if self._member:
            self._member[1].gauges = {name: gauges.get(name, 0) for name in TIER_GAUGES}
        self._pending_adapters += adapters
        engine = self._node.engines.by_name.get(self.engine_name)
        # A scheduler may attach before its ranks, or outlive them while they sleep.
        if engine and self._last_engine and engine is not self._last_engine:
            engine.adapters = self._last_engine.adapters | engine.adapters
        while engine and self._pending_adapters:
            engine.note_adapter(*self._pending_adapters.popleft())
        self._last_engine = engine or self._last_engine

    def close(self) -> None:
        self.in_host.close()
        self.on_disk.close()
        for lease_id in [*self._fetches, *self._hints, *self._reservations]:
            self.drop(lease_id)
        kept, ours = self._node.holds.hints, self._hint_name("")
        for name in [name for name in kept.by_name if name.startswith(ours)]:
            kept.drop(name)
        if self._node.engines.schedulers.get(self.engine_name) is self._control:
            del self._node.engines.schedulers[self.engine_name]
        if self._member:
            self._node.engines.detach(*self._member)
            self._node.note_change_of_engines()
            log.info("engine %r detached rank %d", self.engine_name, self._member[1].number)

    async def _reserve(self, lease_id: int, namespace: Namespace, span: Span) -> Reservation | None:
        moment = self._node.erased.moment
        # Ranks and layer groups save one by one, and a hit needs the same blocks of them all.
        engine = self._node.engines.by_name.get(self.engine_name)
        is_alone = bool(engine and engine.num_ranks == 1 and len(engine.namespaces) == 1)
        # A lower tier gets its blocks through host memory.
        optional = is_alone and namespace.reach == EVERY_BLOCK and not self._node.lower.tiers
        reservation = await self._node.reserve(namespace, span, optional)
        # An erasure may have come and gone during the wait.
        is_void = self._node.erased.is_void(span.tenant, moment)
        if reservation and lease_id in self._reservations and not is_void:
            self._reservations[lease_id] = reservation
            return reservation
        self._reservations.pop(lease_id, None)
        if reservation:
            reservation.abort()
        return None

    def _check_new(self, lease_id: int, span: Span) -> None:
        self._node.check_request(len(span), span.salted)
        leases: list[Collection[int]] = [self._fetches, self._hints, self._reservations]
        if any(lease_id in each for each in leases):
            raise ValueError(f"lease {lease_id} exists already")
        if sum(len(each) for each in leases) >= _MAX_LEASES:
            raise LimitError(f"this engine holds {_MAX_LEASES} leases")

    def _hint_name(self, lease_id: int | str) -> str:
        return f"{QUEUE_HINT}{id(self):x}/{lease_id}"


def _storage(namespace: Namespace) -> object:
    return namespace.block_bytes, namespace.recipe, namespace.reach, namespace.private
