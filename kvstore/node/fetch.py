"""A fetch: a lease on the longest prefix that all of an engine's ranks and layer groups have."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import EVERY_BLOCK, ceil_div
from kvstore.core.results import Reason
from kvstore.core.stats import Stats
from kvstore.core.tiers import HostMemory
from kvstore.core.turns import Place, Seats
from kvstore.node.engines import Target
from kvstore.node.erased import Erased
from kvstore.node.survey import Survey, reaches_of
from kvstore_workers.prefetch import Chain, Prefetcher
from kvstore_workers.stack import Stack
from kvstore_workers.writers import Writers


@dataclass(frozen=True)
class Query:
    """What a fetch or a hint asks for, how urgently, and for how many seconds."""

    target: Target
    span: Span
    place: Place
    timeout: float
    # Its own read must not count as the return that the advice waits for.
    advised: bool = False


@dataclass
class Fetcher:
    """What a node's fetches share. `seats` limits those that need a lower tier."""

    host: HostMemory
    lower: Stack
    prefetcher: Prefetcher
    writer: Writers | None
    stats: Stats
    seats: "Seats[Fetch]"
    erased: Erased
    # While it is false, every fetch is a miss.
    enabled: bool = True

    def abandon(self, concerns: Callable[[Namespace], bool]) -> None:
        """End these namespaces' fetches, and throw away what is on its way for them."""
        for fetch in list(self.seats.seated):
            if any(map(concerns, fetch.reaches)):
                fetch.stop(Reason.CANCELLED)
        self.prefetcher.discard_reads(concerns)


class Fetch:
    """`num_blocks` keys are ready and pinned, and `reason` is set at the end. Call `release`.

    With full attention the hit grows as blocks arrive. With a window or a recurrent state, the
    hit's end decides which blocks are needed, so `num_blocks` stays 0 until the end. Such a fetch
    also surveys the engine's other ranks, so all choose one length. `every_block` ignores windows.
    """

    def __init__(self, fetcher: Fetcher, query: Query, every_block: bool = False) -> None:
        self._fetcher, self.span, self._place = fetcher, query.span, query.place
        self._timeout, ours = query.timeout, query.target.namespaces
        ranks = [*ours, *(each for engine in query.target.engines for each in engine.namespaces)]
        self._grows = every_block or all(each.reach == EVERY_BLOCK for each in ranks)
        self.reaches = {each: EVERY_BLOCK if self._grows else each.reach for each in ours}
        self._surveyed = self.reaches if self._grows else reaches_of(ranks)
        # One for each namespace. They hold the blocks that a hit of `_goal` keys needs.
        self.chains: list[Chain] = []
        self._goal = self.num_blocks = 0
        self.reason: Reason | None = None
        self._reason_at_limit = Reason.MISS
        self._on_progress: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._asking: asyncio.Task[None] | None = None
        self._started, self._streaming = time.monotonic(), False

    def start(self, on_progress: Callable[[], None], streaming: bool = False) -> None:
        """Pins what host memory has, which may end it. `on_progress` tells only of later changes.

        A `streaming` holder releases blocks as it goes.
        """
        fetcher, self._streaming = self._fetcher, streaming
        if self.span.tenant in fetcher.erased.erasures:
            self._drop_blocks_without_tenant()
        self._open_chains(len(self.span) if self._grows and self._is_enabled else 0)
        is_private = any(namespace.private for namespace in self.reaches)
        if not self._is_enabled:
            self.stop(Reason.MISS)
        elif self.num_blocks == len(self.span) or (survey := self._survey()).is_whole:
            self.stop(Reason.COMPLETE)
        elif not fetcher.lower.usable or is_private:
            self.stop(Reason.MISS)
        elif self._timeout <= 0:
            self.stop(Reason.TIMEOUT)
        elif (displaced := fetcher.seats.take(self, self._place)) is None:
            self.stop(Reason.CAPACITY)
        else:
            for other in displaced:
                other.stop(Reason.CAPACITY)
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._time_out)
            self._asking = fetcher.prefetcher.tasks.start(self._ask(survey))
            self._on_progress = on_progress

    def blocks(self, start: int = 0) -> list[list[Block]]:
        """Each namespace's blocks that the hit needs, from the `start`th of those on."""
        counts = (len(reach.needed(self.num_blocks)) for reach in self.reaches.values())
        return [each.blocks[start:count] for each, count in zip(self.chains, counts, strict=True)]

    @property
    def from_lower(self) -> int:
        """In keys, for the namespace that took most from below host memory."""
        return self._keys_from("disk", "remote")

    @property
    def from_disk(self) -> int:
        """Those of `from_lower` for which no namespace needed Redis."""
        return self.from_lower - self._keys_from("remote")

    def stop(self, reason: Reason) -> None:
        """End with the prefix that is ready."""
        if self.reason:
            return
        fetcher, self.reason = self._fetcher, reason
        fetcher.seats.discard(self)
        for pending in (self._timer, self._asking):
            if pending:
                pending.cancel()
        self._asking = None
        if not self._grows:
            # A window that lacks a block is of no use, but host memory may have an earlier one.
            if not self._goal or any(len(each.blocks) < len(each.span) for each in self.chains):
                self._open_chains(self._survey().hit if self._is_enabled else 0)
            self.num_blocks = self._goal
        for chain in self.chains:
            fetcher.prefetcher.stop(chain)
            self._count(chain, reason)
        on_progress, self._on_progress = self._on_progress, None
        if on_progress:
            on_progress()

    def release_before(self, position: int) -> None:
        for chain in self.chains:
            self._fetcher.prefetcher.release(chain, position)

    def release(self) -> None:
        self.stop(Reason.CANCELLED)
        self._replace_chains([])

    @property
    def _is_enabled(self) -> bool:
        return self._fetcher.enabled and not self._fetcher.erased.is_blocked(self.span.tenant)

    def _drop_blocks_without_tenant(self) -> None:
        """They are from before blocks had tenants, and a hint with bare keys brought them up."""
        host = self._fetcher.host
        for namespace in self.reaches:
            found = filter(None, host.table(namespace).find(self.span.keys))
            host.index.remove_all({block: None for block in found if not block.tenant})

    def _keys_from(self, *tiers: str) -> int:
        hit, most = self.num_blocks, 0
        for chain, reach in zip(self.chains, self.reaches.values(), strict=True):
            blocks = sum(chain.sources[tier] for tier in tiers)
            if reach.window:
                most = max(most, ceil_div(hit * blocks, max(len(chain.blocks), 1)))
            else:
                most = max(most, hit - (len(chain.blocks) - blocks) * reach.stride)
        return most

    def _survey(self) -> Survey:
        return Survey(self._fetcher.host, self._surveyed, self.span)

    def _open_chains(self, goal: int) -> None:
        """For a hit of so many keys. The new chains pin before the old ones let go."""
        self._goal, chains = goal, []
        for namespace, reach in self.reaches.items():
            needed = reach.needed(goal)
            span = reach.chain(self.span)
            if len(needed) < len(span):
                span = span.cut(needed.start, needed.stop)
            chains.append(Chain(namespace, span, self._place, self._on_chain))
            self._fetcher.prefetcher.open(chains[-1], self._streaming)
        self._replace_chains(chains)
        if self._grows:
            self.num_blocks = min(len(chain.blocks) for chain in chains)

    def _replace_chains(self, chains: list[Chain]) -> None:
        prefetcher, writer = self._fetcher.prefetcher, self._fetcher.writer
        old, self.chains = self.chains, chains
        for chain in old:
            prefetcher.stop(chain)
            prefetcher.release(chain)
            if writer and not chain.namespace.private:
                writer.renew(chain.namespace, chain.span.keys[: len(chain.blocks)])

    async def _ask(self, survey: Survey) -> None:
        """Find the hit's end first, so that nothing is evicted for blocks that are of no use."""

        def read_so_far() -> None:
            """What the disk has need not wait for Redis's answer."""
            if self._grows and self._asking:
                self._read_up_to(survey.hit)

        await survey.ask_lower(self._fetcher.lower, self._place, read_so_far)
        if self._asking:
            self._asking = None
            self._read_up_to(survey.hit, Reason.COMPLETE if survey.is_whole else Reason.MISS)

    def _read_up_to(self, hit: int, reason_at_limit: Reason | None = None) -> None:
        if self._grows:
            for chain in self.chains:
                chain.limit = hit
        else:
            self._open_chains(hit)
        self._on_chain(reason_at_limit)
        for chain in self.chains:
            self._fetcher.prefetcher.read(chain)
        self._fetcher.prefetcher.wake()

    def _on_chain(self, reason_at_limit: Reason | None) -> None:
        if self.reason:
            return
        chains, before = self.chains, self.num_blocks
        self._reason_at_limit = reason_at_limit or self._reason_at_limit
        if reason_at_limit and self._asking:  # A read has ended the hit, whatever Redis says.
            self._asking.cancel()
            self._asking = None
        if self._grows:  # No chain is of use past the end of the shortest.
            limit = min(chain.limit for chain in chains)
            for chain in chains:
                chain.limit = limit
            self.num_blocks = min(len(chain.blocks) for chain in chains)
        ended = [each for each in chains if len(each.blocks) >= each.limit and not self._asking]
        if self.num_blocks == len(self.span):
            self.stop(Reason.COMPLETE)
        elif len(ended) == len(chains) or any(map(self._leaves_no_hit, ended)):
            self.stop(self._reason_at_limit)
        elif self.num_blocks > before and self._on_progress:
            self._on_progress()

    def _leaves_no_hit(self, chain: Chain) -> bool:
        """Whether it has ended so short that the other chains would read in vain."""
        if self._grows or len(chain.blocks) == len(chain.span):
            return False
        alone = {chain.namespace: self.reaches[chain.namespace]}
        return not Survey(self._fetcher.host, alone, self.span).hit

    def _time_out(self) -> None:
        self._fetcher.prefetcher.land_arrivals()
        self.stop(Reason.TIMEOUT)

    def _count(self, chain: Chain, reason: Reason) -> None:
        stats, lower = self._fetcher.stats, self._fetcher.lower
        queried = len(self.reaches[chain.namespace].needed(len(self.span)))
        stats.outcomes[reason] += 1
        deepest = "host"
        for level in ("host", *(tier.level for tier in lower.tiers)):
            getattr(stats, level).update(queried_blocks=queried, hit_blocks=chain.sources[level])
            # Only a fetch that asks the lower tiers has a timer.
            deepest = level if self._timer and queried else deepest
            queried -= chain.sources[level]
        stats.observe("prefetch", deepest, time.monotonic() - self._started)
