"""The tiers, the workers and the engines of one machine, and the rules that all callers share."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakSet

from kvstore.config import DEFAULT_HOST_MEMORY, CacheConfig
from kvstore.config.tiers import quotas_of
from kvstore.core.advice import Advice
from kvstore.core.errors import AccessError, ConfigError, LimitError
from kvstore.core.keys import Span
from kvstore.core.memory import check_budget
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.numa import choose_nodes
from kvstore.core.session import Hits
from kvstore.core.stats import Stats
from kvstore.core.text import format_size
from kvstore.core.turns import Callers, Party, Place, Seats
from kvstore.node.engines import Engines
from kvstore.node.erased import Erased
from kvstore.node.fetch import Fetch, Fetcher
from kvstore.node.forgetting import Forgetting
from kvstore.node.hasher import Hasher
from kvstore.node.holds import Holds
from kvstore.node.lesson_keeper import LessonKeeper
from kvstore.node.recorder import Recorder
from kvstore.node.reservation import Reservation, batch_blocks, find_batch
from kvstore.node.returns import Returns
from kvstore.node.survey import Survey, reaches_of
from kvstore.node.sweep import sweep
from kvstore.node.trace_key import keep_trace_key_shared
from kvstore.tiers.host.tier import HostTier
from kvstore_workers.prefetch import Prefetcher
from kvstore_workers.stack import Stack
from kvstore_workers.writers import Writers

log = logging.getLogger(__name__)

# How long a save waits for the lower tier to catch up, before it goes on and is written later.
WRITE_PATIENCE = 0.5
# Bounds callers' namespaces, which take our own memory: their descriptions, and this much for each.
_NAMESPACE_BUDGET = 64 << 20
_NAMESPACE_OVERHEAD = 1024
# A namespace with more blocks than this is swept in the background when its engine leaves.
_MOST_CLEARED_AT_ONCE = 2048


class Node:
    """Create it inside the event loop that will use it."""

    def __init__(
        self, config: CacheConfig, open_lower: Callable[[CacheConfig, Stats], Stack]
    ) -> None:
        size = config.host_memory or DEFAULT_HOST_MEMORY
        check_budget(size)
        self.numa_nodes = choose_nodes(config.host_numa_nodes, size)
        self.config = config
        self.boot_id = secrets.token_hex(8)
        self.started = time.monotonic()
        self.mode = Mode.ON
        self.stats = stats = Stats()
        self.name = config.node_name or os.uname().nodename
        self.engines, self.erased = Engines(), Erased()
        self.forgetting = Forgetting(self.engines, self.erased)
        # For its Fleet, if it has a Redis.
        self.heard_of_erasures_at: float | None = None
        self.before_exit: list[Callable[[], Awaitable[None]]] = []
        self._recorder = config.trace_file and Recorder(
            config.trace_file, config.max_trace_size, config.trace_key_file
        )
        self.lower = open_lower(config, stats)
        self.host = HostTier(
            size, stats, config.eviction_policy, quotas_of(config), self.numa_nodes
        )
        cap = config.max_write_queue or size // 4
        self.writer = (
            Writers(
                self.host, self.lower, stats, cap, self._is_paused, lambda: self.erased.may_write()
            )
            if self.lower.tiers
            else None
        )
        prefetcher = Prefetcher(self.host, self.lower, stats, self._writes_hold_room, self.erased)
        self.tasks, self.seats = prefetcher.tasks, Seats[Fetch](config.max_prefetches)
        self.fetcher = Fetcher(
            self.host, self.lower, prefetcher, self.writer, stats, self.seats, self.erased
        )
        self.holds = Holds(self.host, stats, config.max_pinned or size // 2)
        self.returns = Returns(self.host, stats)
        self.hasher = Hasher(config.max_remembered_keys)
        self._reservations: WeakSet[Reservation] = WeakSet()
        self._new_namespaces = 0
        self._pauses: list[Callable[[Namespace], bool]] = []
        self.host.on_release = prefetcher.wake
        self.host.yield_pins = self.holds.yield_oldest_hint
        self.host.yield_pins_of = self.holds.yield_oldest_hint_of
        self.host.count_yielding_pins = self.holds.count_hint_pins
        if self.lower.disk and self.host.policy.lessons():
            keeper = LessonKeeper(self.host.policy, self.lower.disk)
            self.tasks.start(keeper.run())
            self.before_exit.append(keeper.save)
        if self._recorder and self.lower.remote and not config.trace_key_file:
            self._recorder.has_secret.clear()
            self.tasks.start(keep_trace_key_shared(self._recorder, self.lower.remote.board))

    @property
    def broken(self) -> bool:
        """Whether only a restart can help."""
        crashed = self.tasks.crashed or bool(self.writer and self.writer.crashed)
        return crashed or any(tier.stuck for tier in self.lower.tiers)

    def check_fits(self, namespace: Namespace) -> None:
        if namespace.slot_bytes > self.host.size:
            raise ConfigError(
                f"one block takes {format_size(namespace.block_bytes)}, but the service's"
                f" host_memory is {format_size(self.host.size)}"
            )

    def admit_namespace(self, namespace: Namespace) -> Namespace:
        """Our one copy of a namespace that a gRPC caller names. Engines' own need no admission."""
        self.check_fits(namespace)
        if known := self.host.namespaces.get(namespace.id):
            return known
        # A sweep visits every namespace, so the more there are, the rarer it is.
        self._new_namespaces += 1
        if self._new_namespaces > len(self.host.tables) // 8:
            self._new_namespaces = 0
            self.forget_idle_namespaces()
        count = len(self.host.tables)
        if self.host.described_bytes + count * _NAMESPACE_OVERHEAD >= _NAMESPACE_BUDGET:
            raise LimitError(
                f"host memory has blocks of {count} namespaces, and can keep track of no more:"
                " clear some, or give them shorter fields"
            )
        return namespace

    def check_request(self, num_keys: int, salted: bool) -> None:
        if num_keys > self.config.max_request_keys:
            raise LimitError(
                f"the request has {num_keys} blocks, and max_request_keys is"
                f" {self.config.max_request_keys}"
            )
        if self.config.require_salt and not salted:
            raise AccessError("this service has require_salt set, and the request has no salt")

    def check_seat(self, place: Place) -> None:
        if not self.seats.has_seat_for(place):
            raise LimitError(
                f"{self.config.max_prefetches} prefetches are waiting, which is max_prefetches,"
                " and none is less urgent than this one"
            )

    def host_has(self, namespaces: Sequence[Namespace], span: Span) -> bool:
        return Survey(self.host, reaches_of(namespaces), span).is_whole

    async def lookup(
        self,
        namespaces: Sequence[Namespace],
        span: Span,
        timeout: float,
        party: Party = Callers.LOOKUPS,
    ) -> Hits:
        started = time.monotonic()
        hits = await self.survey_tiers(namespaces, span, started + timeout, party)
        self.stats.observe("lookup", "host", time.monotonic() - started)
        return hits

    async def survey_tiers(
        self,
        namespaces: Sequence[Namespace],
        span: Span,
        deadline: float,
        party: Party = Callers.LOOKUPS,
        hashed_here: bool = False,
    ) -> Hits:
        if self.mode is Mode.OFF or self.erased.is_blocked(span.tenant):
            return Hits(0, 0, 0)
        reaches, place = reaches_of(namespaces), Place(party=party)
        survey = Survey(self.host, reaches, span, hashed_here)
        in_host, on_disk = survey.hit, 0
        # The disk answers from memory, so no timeout needs to cut it short.
        if self.lower.disk:
            disk_alone = Survey(None, reaches, span)
            await disk_alone.ask_lower(Stack(self.lower.disk, None), place)
            on_disk = disk_alone.hit
            survey.add(disk_alone)
        if self.lower.tiers and not survey.is_whole:
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await survey.ask_lower(self.lower, place)
        return Hits(survey.hit, in_host, on_disk)

    def record_request(
        self,
        namespaces: Sequence[Namespace],
        span: Span,
        record: bool = True,
        advice: Advice | None = None,
    ) -> None:
        """For the policy and the trace. Call it once for each request, and not for its hints."""
        if self.mode is Mode.OFF or not span.keys:
            return
        windowed = any(namespace.reach.window for namespace in namespaces)
        hit = Survey(self.host, reaches_of(namespaces), span).hit if windowed else 0
        for namespace in namespaces:
            table, reach = self.host.table(namespace), namespace.reach
            keys, passed = reach.chain(span).keys, reach.needed(hit).start
            self.host.index.record_request(table, keys, passed, span.tenant)
        self.returns.mark_returned(namespaces, span)
        if advice and namespaces:
            self.returns.rank_early(advice, namespaces, span)
        if self._recorder and record and namespaces:
            self._recorder.record(namespaces[0], span.keys, advice)

    def keep_on_disk(self, namespaces: Sequence[Namespace], span: Span) -> None:
        """It counts as a use there, and offers again what the write budget has kept out."""
        if self.writer and self.lower.disk:
            for namespace in (each for each in namespaces if not each.private):
                self.writer.of[self.lower.disk].renew(namespace, namespace.reach.chain(span).keys)

    async def reserve(
        self, namespace: Namespace, span: Span, optional: bool = False
    ) -> Reservation | None:
        """Room for the next batch of a save, or None if there is none or saves are off."""
        writer = None if namespace.private else self.writer
        if writer:
            await writer.wait_for_room(self._batch_bytes(namespace, span, writer), WRITE_PATIENCE)
        reservation = self._reserve_now(namespace, span, writer, optional)
        if not reservation and writer and writer.queued_bytes:
            await writer.wait_for_room(writer.cap, WRITE_PATIENCE / 2)
            reservation = self._reserve_now(namespace, span, writer, optional)
        return reservation

    def reserve_ahead(self, earlier: Reservation, span: Span) -> Reservation | None:
        """Room for the batch after one that is still being filled, if that takes no wait."""
        namespace = earlier.namespace
        writer = None if namespace.private else self.writer
        if earlier.stale:
            return None
        if writer and not writer.has_room(
            earlier.size + self._batch_bytes(namespace, span, writer)
        ):
            return None
        earlier.successor = self._reserve_now(namespace, span, writer, earlier.optional, ahead=True)
        return earlier.successor

    def void_saves(self, concerns: Callable[[Reservation], bool]) -> None:
        """Those that have begun are discarded when they are committed."""
        for reservation in self._reservations:
            reservation.stale |= concerns(reservation)

    @contextmanager
    def saves_paused(self, concerns: Callable[[Namespace], bool]) -> Iterator[None]:
        """Refuse these namespaces' saves, and void those that have begun."""
        self.void_saves(lambda reservation: concerns(reservation.namespace))
        self._pauses.append(concerns)
        try:
            yield
        finally:
            self._pauses.remove(concerns)

    def set_mode(self, mode: Mode) -> None:
        log.warning("the mode is now %s", mode)
        self.mode = mode
        if self.writer:
            self.writer.enable(mode is Mode.ON)
        self.fetcher.enabled = mode is not Mode.OFF and not self.host.sealed
        if mode is Mode.OFF:
            self.fetcher.abandon(lambda _: True)
        for rank in self.engines.all_ranks():
            rank.control.send_settings(mode)

    def note_change_of_engines(self) -> None:
        self.lower.formers = self.engines.former_namespaces()
        self.forget_idle_namespaces()

    def forget_idle_namespaces(self) -> None:
        in_use = {each for rank in self.engines.all_ranks() for each in rank.namespaces}
        large = set()
        for namespace, table in list(self.host.tables.items()):
            if namespace in in_use or (table.blocks and not namespace.private):
                continue
            self.host.forget(namespace)
            if len(table.blocks) > _MOST_CLEARED_AT_ONCE:
                large.add(table)
            else:
                self.host.index.clear(table)
        if large:
            self.tasks.start(sweep(self.host, self.holds, lambda block: block.table in large))

    async def drain(self) -> None:
        """Stop handing out memory, and give pending writes a bounded time."""
        self.host.sealed, self.fetcher.enabled = True, False
        self.fetcher.abandon(lambda _: True)
        if self.writer:
            await self.writer.finish(self.config.drain_timeout)
            for tier, writer in self.writer.of.items():
                if left := writer.unwritten_blocks:
                    log.warning("%d blocks were not written to %s before stopping", left, tier.name)
        for finish in self.before_exit:
            await finish()

    def close(self) -> None:
        self.lower.close()
        if self._recorder:
            self._recorder.close(timeout=2)
        self.host.close()

    def _batch_bytes(self, namespace: Namespace, span: Span, writer: Writers) -> int:
        lacking = find_batch(self.host.table(namespace), span).count(None)
        return min(lacking, batch_blocks(namespace, self.host, writer)) * namespace.block_bytes

    def _reserve_now(
        self,
        namespace: Namespace,
        span: Span,
        writer: Writers | None,
        optional: bool,
        ahead: bool = False,
    ) -> Reservation | None:
        if self.mode is not Mode.ON or self.host.sealed or self._is_paused(namespace):
            return None
        if self.erased.is_blocked(span.tenant):
            return None
        reservation = Reservation(self.host, writer, namespace, span, ahead, optional)
        self._reservations.add(reservation)
        return reservation if reservation.num_keys else None

    def _is_paused(self, namespace: Namespace) -> bool:
        return any(concerns(namespace) for concerns in self._pauses)

    def _writes_hold_room(self) -> bool:
        return bool(self.writer and self.writer.queued_bytes)
