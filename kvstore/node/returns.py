"""Callers' advice on when conversations return: it ranks their blocks, and prefetches in time."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from kvstore.core.advice import MAX_SECONDS, Advice, Outlook
from kvstore.core.index import Table
from kvstore.core.kept_hints import KeptHints
from kvstore.core.keys import Span
from kvstore.core.stats import Stats
from kvstore.node.engines import Target
from kvstore.tiers.host.tier import HostTier

# The oldest advice ends when there are more chains than this, or more keys in them.
MAX_CHAINS, MAX_KEYS = 4096, 1 << 19
# Advice lapses once its caller is late by as long as it said, and by this much more.
_GRACE_SECONDS = 10.0
# Callers guess, so the prefetch starts early by this share of their time, within these bounds.
_LEAD_SHARE, _LEAST_LEAD, _MOST_LEAD = 0.5, 0.5, 10.0


@dataclass
class _Given:
    num_keys: int
    # It ends once an engine's callers have released all of these.
    names: set[bytes]


class Returns:
    def __init__(self, host: HostTier, stats: Stats) -> None:
        self._host, self._stats = host, stats
        self._after = asyncio.get_running_loop().call_later
        self._kept = KeptHints(self._after, on_wasted=lambda: None)
        self.given: dict[str, _Given] = {}
        self._numbers = itertools.count()
        self._num_keys = 0

    def add(
        self,
        advice: Advice,
        target: Target,
        span: Span,
        prefetch: Callable[[], None],
        names: Collection[bytes] = (),
    ) -> None:
        self._stats.advice["accepted"] += 1
        self.mark_returned(span.keys)
        if not span.keys:
            return
        chain = self._host.policy.advise(advice, self._blocks(advice, target, span))
        timers = [self._after(delay, prefetch) for delay in _prefetch_delays(advice)]
        number = str(next(self._numbers))

        def end() -> None:
            self._num_keys -= self.given.pop(number).num_keys
            self._host.policy.withdraw(chain)
            for timer in timers:
                timer.cancel()

        given = self.given[number] = _Given(len(span) * len(target.namespaces), set(names))
        self._num_keys += given.num_keys
        # Retention outlasts the requests that use it.
        last_keys = () if advice.outlook is Outlook.RETAINED else span.keys[-2:]
        self._kept.keep(number, last_keys, _lifetime(advice), end)
        while len(self.given) > MAX_CHAINS or (self._num_keys > MAX_KEYS and len(self.given) > 1):
            self._kept.drop(next(iter(self.given)))

    def mark_returned(self, keys: list[bytes]) -> None:
        self._kept.mark_used(keys)

    def release(self, names: Collection[bytes]) -> None:
        for number, given in list(self.given.items()) if names else ():
            if given.names:
                given.names.difference_update(names)
                if not given.names:
                    self._kept.drop(number)

    def _blocks(self, advice: Advice, target: Target, span: Span) -> Iterator[tuple[Table, bytes]]:
        """The ranks' blocks in turn, so that all lose their tails together."""
        chains = []
        for namespace in target.namespaces:
            reach, keys = namespace.reach, namespace.reach.chain(span).keys
            first = 0 if advice.outlook is Outlook.OVER else reach.needed(len(span)).start
            chains.append(zip(itertools.repeat(self._host.table(namespace)), keys[first:]))
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*chains)))


def _prefetch_delays(advice: Advice) -> list[float]:
    """The second costs little if the blocks are still there, and brings them back if not."""
    if advice.outlook is not Outlook.RETURNS:
        return []
    lead = min(max(_LEAD_SHARE * advice.seconds, _LEAST_LEAD), _MOST_LEAD)
    return sorted({max(advice.seconds - early, 0) for early in (lead, lead / 4)})


def _lifetime(advice: Advice) -> float:
    if advice.outlook is Outlook.RETURNS:
        return 2 * advice.seconds + _GRACE_SECONDS
    return advice.seconds if advice.outlook is Outlook.RETAINED else MAX_SECONDS
