"""Prefetches that a router or an operator asks for, across all the ranks of an engine."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kvstore.core.errors import ConflictError, LimitError, NotFoundError
from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.prompt import Prompt
from kvstore.core.reason import Reason
from kvstore.core.results import PrefetchResult
from kvstore.core.turns import Callers, Place, Seats
from kvstore.node.engines import Progress, RankControl
from kvstore.node.joint_fetch import JointFetch
from kvstore.node.node import Node
from kvstore.node.targets import Target
from kvstore_workers.tasks import Tasks

# How long a rank gets, past the deadline or a cancel, to say how far it got.
_RANK_GRACE = 0.05
# An engine that has not taken up an order by then is in a long step, so Redis is read without it.
_ENGINE_PATIENCE = 0.05
# A finished prefetch can be watched for this long after its pins end, if there are not too many.
_MEMORY_SECONDS = 60.0
_MAX_REMEMBERED = 1 << 16
# The keys that running hints hold together: 256 prompts of 128k tokens, in 16-token blocks.
_MAX_SEATED_KEYS = 1 << 21

Keep = Callable[[Sequence[Sequence[Block]]], None]


class Hint:
    """`keep` is given the ready host blocks at the end, to pin for as long as it likes."""

    def __init__(self, node: Node, name: str, target: Target, span: Span, keep: Keep) -> None:
        self._node = node
        self.name = name
        self.request = (target.namespaces, len(span), span.keys[-1:])
        self._target, self._span, self._keep = target, span, keep
        self.state = PrefetchResult(total_blocks=len(span), block_size=target.recipe.block_size)
        # The engine's ranks, or the scheduler that acts for them.
        self._owners: list[RankControl] = []
        self._parts: list[Progress] = []
        self._fetch: JointFetch | None = None
        # Blocks that came from Redis before the engine asked. To it, they were in host memory.
        self._read_early = 0
        self._changed = asyncio.Event()
        self._patience: asyncio.Timeout | None = None
        self._cancelled = self._released = False

    async def run(self, for_device: Prompt | None, timeout: float, priority: int) -> None:
        """With `for_device`, the span's prompt, the blocks go on to the engine's device."""
        self._deadline, self._priority = time.monotonic() + timeout, priority
        try:
            if for_device is None or self._node.mode is Mode.OFF:
                self._set_state("host", await self._fill_host(watched=True))
                return
            on_device = await self._fill_devices(for_device, timeout)
            shortfall = on_device.declined
            if on_device.reason is Reason.CAPACITY:
                shortfall = "the device has no room for them"
            elif on_device.reason is Reason.TIMEOUT and self._fetch:
                shortfall = "the engine was too busy to load them in time"
            if not shortfall:
                self._set_state("device", on_device)
                return
            # What did not reach the device is still worth having close by.
            in_host = await self._fill_host(watched=bool(on_device.declined))
            if on_device.declined:
                self._set_state("host", in_host, shortfall)
            elif not on_device.num_blocks:
                self._set_state("host", replace(in_host, reason=on_device.reason), shortfall)
            else:
                self._set_state("device", on_device)
        finally:
            if not self.state.reason:  # It failed, or the service is stopping.
                self._set_state("host", Progress(reason=Reason.CANCELLED))
            if self._fetch:
                self._fetch.release()
            self._span, self._fetch = Span([]), None

    async def states(self) -> AsyncIterator[PrefetchResult]:
        """The present state, then each later one that the reader keeps up with."""
        last = None
        while not (last and last.reason):
            while self.state == last:
                await self._changed.wait()
            yield (last := self.state)

    async def result(self) -> PrefetchResult:
        while not self.state.reason:
            await self._changed.wait()
        return self.state

    def cancel(self, release: bool = False) -> None:
        self._cancelled = True
        self._released |= release
        for owner in self._owners:
            owner.end_order(self.name, release)
        if self._fetch:
            self._fetch.stop(Reason.CANCELLED)
        if self._patience and not self._patience.expired():
            soon = asyncio.get_running_loop().time() + 10 * _RANK_GRACE
            self._patience.reschedule(min(soon, self._patience.when() or soon))

    async def _fill_devices(self, prompt: Prompt, timeout: float) -> Progress:
        engine, engines = self._target.engines[0], self._node.engines
        if self._cancelled:
            return Progress(reason=Reason.CANCELLED)
        if not engines.takes_device_hints(engine):
            return Progress(declined="the engine takes no hints into its own cache")
        ranks = [rank.control for rank in engine.ranks.values()]
        self._owners = ranks if engine.has_device_pool else [engines.schedulers[engine.name]]
        self._parts = parts = [Progress() for _ in self._owners]
        standby = asyncio.get_running_loop().call_later(_ENGINE_PATIENCE, self._start_host_fetch)

        silent = set(range(len(parts)))

        def report(which: int, part: Progress) -> None:
            if parts is self._parts:
                parts[which] = part
                silent.discard(which)
                if not (silent or part.reason):
                    standby.cancel()
                    self._leave_fetch_to_engine()
                self._set_state("device", replace(_shortest(parts), reason=None))

        for which, owner in enumerate(self._owners):
            details = None if engine.has_device_pool else prompt
            owner.order(
                self.name, self._span, details, timeout, self._priority, partial(report, which)
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout + _RANK_GRACE) as self._patience:
                while not all(part.reason for part in parts):
                    await self._changed.wait()
        standby.cancel()
        self._patience, self._parts = None, []
        for owner, part in zip(self._owners, parts, strict=True):
            if not part.reason:
                owner.end_order(self.name, release=False)
                part.reason = Reason.CANCELLED if self._cancelled else Reason.TIMEOUT
                self._start_host_fetch()
        return _shortest(parts) if parts else Progress(reason=Reason.MISS)

    def _start_host_fetch(self) -> None:
        if not (self._fetch or self._cancelled):
            namespaces, span = self._target.namespaces, self._span
            self._fetch = JointFetch(
                self._node, namespaces, span, self._priority, lambda _: self._notify()
            )
            self._fetch.start(self._deadline - time.monotonic())

    def _leave_fetch_to_engine(self) -> None:
        """Its own fetch has begun, and ours would only keep blocks pinned that it lets go of."""
        if fetch := self._fetch:
            self._read_early, self._fetch = fetch.from_remote, None
            fetch.release()

    async def _fill_host(self, watched: bool) -> Progress:
        self._start_host_fetch()
        if not (fetch := self._fetch):
            return Progress(reason=Reason.CANCELLED)
        while not fetch.reason:
            if watched:
                self._set_state("host", Progress(fetch.num_blocks, 0, fetch.from_remote))
            await self._changed.wait()
        chains = fetch.chains()
        # The tier was cleared meanwhile. Pins would keep blocks that nobody can find.
        if any(chain[0].table is None for chain in chains if chain):
            return Progress(reason=Reason.CANCELLED)
        if not self._released:
            self._keep(chains)
        return Progress(fetch.num_blocks, 0, fetch.from_remote, fetch.reason)

    def _set_state(self, tier: str, part: Progress, detail: str = "") -> None:
        below = max(part.num_blocks - part.from_device, 0)
        from_remote = min(part.from_remote + self._read_early, below)
        self.state = PrefetchResult(
            num_blocks=part.num_blocks,
            total_blocks=self.state.total_blocks,
            block_size=self.state.block_size,
            tier=tier,
            reason=part.reason,
            from_device=part.from_device,
            from_host=below - from_remote,
            from_remote=from_remote,
            detail=detail,
        )
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _shortest(parts: list[Progress]) -> Progress:
    """Among equals, the rank that had to go furthest down."""
    return min(parts, key=lambda part: (part.num_blocks, -part.from_remote, part.from_device))


class Hints:
    """The prefetches that callers can still watch, cancel or release, by name."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.tasks = Tasks()
        self._running: dict[str, Hint] = {}
        self._seats = Seats[Hint]()
        self._seated_keys = 0
        self._finished: dict[str, tuple[Hint, float]] = {}

    def start(
        self,
        name: str,
        target: Target,
        span: Span,
        for_device: Prompt | None,
        timeout: float,
        priority: int,
    ) -> Hint:
        node, name = self._node, name or secrets.token_hex(12)
        if for_device and len(target.engines) != 1:
            raise ConflictError(
                f"a prefetch to the device needs one engine, but {len(target.engines)} match:"
                " name the engine"
            )
        keep = partial(node.holds.add_hint, name, seconds=node.config.hint_ttl)
        hint = Hint(node, name, target, span, keep)
        self._forget_old()
        with suppress(NotFoundError):
            first = self.named(name)
            if first.request != hint.request:
                raise ConflictError(f"the id {name!r} belongs to another prefetch")
            return first
        # One that host memory can answer ends at once, and needs no seat.
        if for_device or not (self._is_crowded(hint) and node.host_has(target.namespaces, span)):
            self._seat(hint, Place.of(priority, Callers.HINTS))
        self._running[name] = hint
        task = self.tasks.start(hint.run(for_device, timeout, priority))
        task.add_done_callback(lambda _: self._remember(name))
        return hint

    def named(self, name: str) -> Hint:
        if name in self._running:
            return self._running[name]
        if name in self._finished:
            return self._finished[name][0]
        raise NotFoundError(f"there is no prefetch {name!r}: it is old, or the service restarted")

    def release(self, name: str) -> None:
        with suppress(NotFoundError):
            self.named(name).cancel(release=True)
        self._node.holds.drop_hint(name)

    def _is_full_for(self, hint: Hint) -> bool:
        keys = self._seated_keys + hint.state.total_blocks
        too_long = bool(self._seats) and keys > _MAX_SEATED_KEYS
        return too_long or len(self._seats) >= self._node.config.max_prefetches

    def _is_crowded(self, hint: Hint) -> bool:
        fetches = len(self._node.prefetcher.running)
        return self._is_full_for(hint) or fetches >= self._node.config.max_prefetches

    def _seat(self, hint: Hint, place: Place) -> None:
        """Less urgent hints are cancelled to make room, or else this one is refused."""
        while self._is_full_for(hint):
            if not (displaced := self._seats.gives_way_to(place)):
                raise LimitError(
                    f"{len(self._seats)} hints of {self._seated_keys} blocks are waiting, and none"
                    f" is less urgent: max_prefetches is {self._node.config.max_prefetches}, and"
                    f" they may have {_MAX_SEATED_KEYS} blocks"
                )
            self._unseat(displaced)
            displaced.cancel()
        self._node.check_seat(place)
        self._seats.add(hint, place)
        self._seated_keys += hint.state.total_blocks

    def _unseat(self, hint: Hint) -> None:
        if hint in self._seats.places:
            self._seats.discard(hint)
            self._seated_keys -= hint.state.total_blocks

    def _remember(self, name: str) -> None:
        self._unseat(self._running[name])
        until = time.monotonic() + self._node.config.hint_ttl + _MEMORY_SECONDS
        self._finished[name] = self._running.pop(name), until

    def _forget_old(self) -> None:
        while self._finished:
            name, (_, until) = next(iter(self._finished.items()))
            if until > time.monotonic() and len(self._finished) < _MAX_REMEMBERED:
                return
            del self._finished[name]
