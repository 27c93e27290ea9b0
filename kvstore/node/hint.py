"""A hint: a prefetch ahead of its request, from a router, an engine's queue or an operator."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.prompt import Prompt
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import Order
from kvstore.node.elsewhere import WarmElsewhere
from kvstore.node.engines import Progress, RankControl
from kvstore.node.fetch import Fetch, Query
from kvstore.node.holds import Chains, is_cleared
from kvstore.node.node import Node

# How long a rank gets to say how far it got: past the deadline, and after a cancel.
_REPORT_SECONDS = 0.05
_CANCEL_SECONDS = 0.5
# An engine that has not taken up an order by then is in a long step, so we fetch without it.
_HOST_FALLBACK_SECONDS = 0.05


class Hint:
    """Its blocks stay pinned in host memory for `hint_ttl`, or go to `keep` if that is given.

    With `everywhere`, it also reaches the host memory of the engine's other machines.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        query: Query,
        keep: Callable[[Chains], None] | None = None,
        everywhere: bool = False,
    ) -> None:
        self._everywhere = everywhere and any(each.ranks_elsewhere for each in query.target.engines)
        self._elsewhere: WarmElsewhere | None = None
        self._node, self.name, self._query, self._keep = node, name, query, keep
        target, span = query.target, query.span
        # A repeated id must come with the same prompt.
        self.identity = (target.namespaces, len(span), span.keys[-1:])
        self._deadline = time.monotonic() + query.timeout
        self.state = PrefetchResult(total_blocks=len(span), block_size=target.recipe.block_size)
        # The engine's ranks, or the scheduler that acts for them.
        self._owners: list[RankControl] = []
        self._parts: list[Progress] = []
        self._fetch: Fetch | None = None
        # Blocks that we fetched before the engine asked. To it, they were in host memory.
        self._read_early = Progress()
        self._changed = asyncio.Event()
        self._reports_due: asyncio.Timeout | None = None
        self._cancelled = self._released = False

    async def run(self, for_device: Prompt | None = None) -> None:
        """With `for_device`, the span's prompt, the blocks go on to the engine's device."""
        try:
            if for_device is None or self._node.mode is Mode.OFF:
                cause = "the service's mode is off" if for_device else ""
                self._set_state("host", await self._fill_host(watched=True), cause)
                return
            on_device = await self._fill_devices(for_device)
            shortfall = on_device.declined
            if on_device.reason is Reason.CAPACITY:
                shortfall = "the device has no room for them"
            elif on_device.reason is Reason.TIMEOUT and self._fetch:
                shortfall = "the engine was too busy to load them in time"
            if shortfall:  # What did not reach the device is still worth having close by.
                in_host = await self._fill_host(watched=bool(on_device.declined))
                if on_device.declined or not on_device.num_blocks:
                    reason = (in_host if on_device.declined else on_device).reason
                    self._set_state("host", replace(in_host, reason=reason), shortfall)
                    return
            self._set_state("device", on_device)
        finally:
            if not self.state.reason:  # It failed, or the service is stopping.
                self._set_state("host", Progress(reason=Reason.CANCELLED))
            if self._fetch:
                self._fetch.release()
            # A finished hint is remembered, but not its keys.
            self._query, self._fetch = replace(self._query, span=Span([])), None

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
        if self._elsewhere:
            self._elsewhere.end(Reason.CANCELLED, release)
        if self._reports_due and not self._reports_due.expired():
            soon = asyncio.get_running_loop().time() + _CANCEL_SECONDS
            self._reports_due.reschedule(min(soon, self._reports_due.when() or soon))

    async def _fill_devices(self, prompt: Prompt) -> Progress:
        query, engines = self._query, self._node.engines
        engine = query.target.engines[0]
        if self._cancelled:
            return Progress(reason=Reason.CANCELLED)
        if not engines.takes_device_hints(engine):
            return Progress(declined="the engine takes no hints into its own cache")
        self._owners = engines.device_owners(engine)
        self._parts = parts = [Progress() for _ in self._owners]
        loop = asyncio.get_running_loop()
        standby = loop.call_later(_HOST_FALLBACK_SECONDS, self._start_host_fetch)
        silent = set(range(len(parts)))

        def report(which: int, part: Progress) -> None:
            if parts is self._parts:
                parts[which] = part
                silent.discard(which)
                if not (silent or part.reason):
                    standby.cancel()
                    self._leave_fetch_to_engine()
                self._set_state("device", replace(_shortest(parts), reason=None))

        details, ttl = Prompt() if engine.has_device_pool else prompt, self._node.config.hint_ttl
        order = Order(
            self.name, query.span, details, self._deadline, query.place.priority, ttl, query.advised
        )
        for which, owner in enumerate(self._owners):
            owner.order(order, partial(report, which))
        with suppress(TimeoutError):
            async with asyncio.timeout(query.timeout + _REPORT_SECONDS) as self._reports_due:
                while not all(part.reason for part in parts):
                    await self._changed.wait()
        standby.cancel()
        self._reports_due, self._parts = None, []
        for owner, part in zip(self._owners, parts, strict=True):
            if not part.reason:
                owner.end_order(self.name, release=False)
                part.reason = Reason.CANCELLED if self._cancelled else Reason.TIMEOUT
                self._start_host_fetch()
        return _shortest(parts) if parts else Progress(reason=Reason.MISS)

    def _start_host_fetch(self) -> None:
        if not (self._fetch or self._cancelled):
            query = replace(self._query, timeout=self._deadline - time.monotonic())
            self._fetch = Fetch(self._node.fetcher, query)
            self._fetch.start(self._notify)

    def _leave_fetch_to_engine(self) -> None:
        """The engine is fetching now. Our fallback would keep the blocks that it copies pinned."""
        if fetch := self._fetch:
            self._read_early, self._fetch = _progress_of(fetch), None
            fetch.release()

    async def _fill_host(self, watched: bool) -> Progress:
        self._start_host_fetch()
        if not (fetch := self._fetch):
            return Progress(reason=Reason.CANCELLED)
        holds = self._node.holds
        holds.hints.expect(self.name, fetch.span.keys)
        others = self._warm_other_machines()
        try:
            while not (fetch.reason and all(part.reason for part in others)):
                if watched:
                    progress = _shortest([_progress_of(fetch), *others])
                    self._set_state("host", replace(progress, reason=None))
                await self._changed.wait()
        finally:
            awaits_request = holds.hints.drop(self.name) and not self._released
        chains = fetch.blocks()
        # The tier was cleared meanwhile. Pins would keep blocks that nobody can find.
        if is_cleared(chains):
            return Progress(reason=Reason.CANCELLED)
        if self._keep:
            self._keep(chains)
        elif awaits_request:
            holds.add_hint(self.name, chains, self._node.config.hint_ttl)
        return _shortest([_progress_of(fetch), *others])

    def _warm_other_machines(self) -> list[Progress]:
        """Their parts, which are kept up to date."""
        if not self._everywhere or self._cancelled or self._node.mode is Mode.OFF:
            return []
        # No caller's id has a character that cannot be printed.
        node, query, name = self._node, self._query, f"{self.name}\0elsewhere"
        priority, ttl = query.place.priority, node.config.hint_ttl
        order = Order(
            name, query.span, Prompt(), self._deadline, priority, ttl, to_other_machines=True
        )
        self._elsewhere = WarmElsewhere(node.engines, query.target, order, self._notify)
        return self._elsewhere.parts

    def _set_state(self, tier: str, part: Progress, detail: str = "") -> None:
        below = max(part.num_blocks - part.from_device, 0)
        from_remote = min(part.from_remote + self._read_early.from_remote, below)
        self.state = replace(
            self.state,
            num_blocks=part.num_blocks,
            tier=tier,
            reason=part.reason,
            from_device=part.from_device,
            from_host=below - from_remote,
            from_remote=from_remote,
            from_disk=min(part.from_disk + self._read_early.from_disk, from_remote),
            detail=detail,
        )
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _progress_of(fetch: Fetch) -> Progress:
    return Progress(fetch.num_blocks, 0, fetch.from_lower, fetch.reason, from_disk=fetch.from_disk)


def _shortest(parts: list[Progress]) -> Progress:
    """Among equals, the rank that had to go furthest down."""
    return min(
        parts,
        key=lambda part: (part.num_blocks, -part.from_remote, part.from_disk, part.from_device),
    )
