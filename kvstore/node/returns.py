"""Callers' advice on when conversations return: it ranks their blocks, and prefetches in time."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from kvstore.core.advice import Advice, Outlook
from kvstore.core.index import Table
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.policy.advised_chain import AdvisedChain
from kvstore.core.stats import Stats
from kvstore.core.tenants import is_among
from kvstore.tiers.host.tier import HostTier

# Some advice ends early when there are more chains than this, or more bytes in them.
MAX_CHAINS, _MAX_BYTES = 4096, 128 << 20
_BYTES_A_BLOCK = 256
# Ranking takes the event loop's time, so one piece of advice gets no more blocks than the first,
# and no more than the second in one turn of the loop.
_MAX_RANKED, _RANKED_AT_ONCE = 1 << 16, 2048
_MAX_NAMES = 64
# Callers guess, so the prefetch starts early by this share of their time, within these bounds.
_LEAD_SHARE, _LEAST_LEAD, _MOST_LEAD = 0.5, 0.5, 10.0


@dataclass(eq=False)
class _Given:
    # With several ranks or groups, the first stands for all.
    namespace: Namespace
    last_key: bytes
    tenant: bytes
    chain: AdvisedChain
    size: int
    # It ends once an engine's callers have released all of these.
    names: set[bytes]
    timers: list[asyncio.TimerHandle] = field(default_factory=list)
    # Ranks the next of its blocks.
    ranking: asyncio.TimerHandle | None = None


class Returns:
    def __init__(self, host: HostTier, stats: Stats) -> None:
        self._host, self._stats = host, stats
        self._after = asyncio.get_running_loop().call_later
        # Oldest first. Those that are over are in both, and are the first to be forgotten.
        self.given: dict[_Given, None] = {}
        self._over: dict[_Given, None] = {}
        self._by_last_key: dict[Namespace, dict[bytes, _Given]] = {}
        self._size = 0

    def add(
        self,
        advice: Advice,
        namespaces: Sequence[Namespace],
        span: Span,
        prefetch: Callable[[], None],
        prefetch_bytes: int,
        names: Collection[bytes] = (),
    ) -> None:
        """`prefetch_bytes` is the memory that `prefetch` keeps alive."""
        self._stats.advice["accepted"] += 1
        if given := self._rank(advice, namespaces, span, prefetch_bytes, names):
            given.timers += [self._after(delay, prefetch) for delay in _prefetch_delays(advice)]

    def rank_early(self, advice: Advice, namespaces: Sequence[Namespace], span: Span) -> None:
        """For a request that has only arrived. Its whole blocks may be just a retained start."""
        if span.keys[-1] not in self._by_last_key.get(namespaces[0], ()):
            self._rank(advice, namespaces, span)

    def _rank(
        self,
        advice: Advice,
        namespaces: Sequence[Namespace],
        span: Span,
        prefetch_bytes: int = 0,
        names: Collection[bytes] = (),
    ) -> _Given | None:
        """As `add`, with no prefetch. Returns the advice, if it is kept."""
        if not span.keys:
            return None
        namespace, last_key = namespaces[0], span.keys[-1]
        self.mark_returned(namespaces, span)
        if earlier := self._by_last_key.get(namespace, {}).get(last_key):
            names = [*names, *earlier.names][:_MAX_NAMES] if names else ()
            self._end(earlier)
        blocks = self._blocks(namespaces, span)
        size = _BYTES_A_BLOCK * max(len(blocks), len(span)) + prefetch_bytes
        chain = self._host.policy.advise(advice, blocks[:_RANKED_AT_ONCE], len(blocks))
        given = _Given(namespace, last_key, span.tenant, chain, size, set(names))
        self._rank_later(given, blocks, _RANKED_AT_ONCE)
        given.timers.append(self._after(advice.lifetime, self._end, given))
        self._by_last_key.setdefault(namespace, {})[last_key] = given
        self.given[given] = None
        self._size += size
        while len(self.given) > MAX_CHAINS or (self._size > _MAX_BYTES and len(self.given) > 1):
            self._end(next(iter(self._over or self.given)))
        if advice.outlook is Outlook.OVER:
            self._over[given] = None
        return given if given in self.given else None

    def mark_returned(self, namespaces: Sequence[Namespace], span: Span) -> None:
        """A request has come. Its span may start after the advice's end, at its device hit's."""
        for ending in filter(None, map(self._by_last_key.get, namespaces)):
            found = filter(None, map(ending.get, itertools.chain([span.parent or b""], span.keys)))
            for given in dict.fromkeys(found):
                if given.chain.advice.outlook is not Outlook.RETAINED:
                    self._end(given)

    def release(self, names: Collection[bytes]) -> None:
        for given in [each for each in self.given if each.names] if names else ():
            given.names.difference_update(names)
            if not given.names:
                self._end(given)

    def erase(self, tenants: Collection[bytes]) -> None:
        """Their advice holds their keys, and may hold their tokens."""
        for given in [each for each in self.given if is_among(each.tenant, tenants)]:
            self._end(given)

    def _rank_later(self, given: _Given, blocks: list[tuple[Table, bytes]], start: int) -> None:
        def rank() -> None:
            self._host.policy.extend(given.chain, blocks[start : start + _RANKED_AT_ONCE])
            self._rank_later(given, blocks, start + _RANKED_AT_ONCE)

        given.ranking = self._after(0, rank) if start < len(blocks) else None

    def _end(self, given: _Given) -> None:
        ending = self._by_last_key[given.namespace]
        del ending[given.last_key], self.given[given]
        if not ending:
            del self._by_last_key[given.namespace]
        self._over.pop(given, None)
        self._size -= given.size
        self._host.policy.withdraw(given.chain)
        if given.ranking:
            given.ranking.cancel()
        while given.timers:
            given.timers.pop().cancel()

    def _blocks(self, namespaces: Sequence[Namespace], span: Span) -> list[tuple[Table, bytes]]:
        """The ranks' blocks in turn, so that all lose their tails together.

        Of a window, only the end: other prompts may need what lies before it.
        """
        chains = []
        for namespace in namespaces:
            reach, table = namespace.reach, self._host.table(namespace)
            keys = reach.chain(span).keys[reach.needed(len(span)).start :]
            chains.append(zip(itertools.repeat(table), keys))
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*chains)))
        return list(itertools.islice(in_turn, _MAX_RANKED))


def _prefetch_delays(advice: Advice) -> list[float]:
    """The second costs little if the blocks are still there, and brings them back if not."""
    if advice.outlook is not Outlook.RETURNS:
        return []
    lead = min(max(_LEAD_SHARE * advice.seconds, _LEAST_LEAD), _MOST_LEAD)
    return sorted({max(advice.seconds - early, 0) for early in (lead, lead / 4)})
