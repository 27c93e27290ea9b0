"""How long a hit the tiers could give, over all of an engine's ranks and layer groups."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse, product, starmap, zip_longest
from operator import or_

from kvstore.core.index import Table
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import Reach, longest_hit
from kvstore.core.tiers import HostMemory, LowerTier
from kvstore.core.turns import Place
from kvstore_workers.stack import Stack

Reaches = Mapping[Namespace, Reach]


def reaches_of(namespaces: Sequence[Namespace]) -> Reaches:
    return {each: each.reach for each in namespaces}


class Survey:
    """It knows at once what host memory holds, if it is given the `host`. It pins nothing.

    Keys that were `hashed_here` are sure to be one chain, which is quicker to count.
    """

    def __init__(
        self, host: HostMemory | None, reaches: Reaches, span: Span, hashed_here: bool = False
    ) -> None:
        self._reaches, self._num_keys = reaches, len(span)
        self._tables = {each: host.table(each) if host else Table() for each in reaches}
        self._chains = {each: reach.chain(span).keys for each, reach in reaches.items()}
        self._held: dict[Namespace, bytearray] = {}
        for namespace, chain in self._chains.items():
            table = self._tables[namespace]
            if reaches[namespace].window:
                self._held[namespace] = bytearray(map(table.blocks.__contains__, chain))
            else:
                count = table.count_leading(chain) if hashed_here else len(table.match(chain))
                self._held[namespace] = bytearray(b"\1") * count

    @property
    def hit(self) -> int:
        return self._longest(list(self._reaches))

    @property
    def is_whole(self) -> bool:
        """Whether no other tier could make the hit longer."""
        unit = math.lcm(*(reach.stride for reach in self._reaches.values()))
        return self.hit + unit > self._num_keys

    def add(self, other: "Survey") -> None:
        """Count what another survey of the same span has found."""
        for namespace, theirs in other._held.items():
            both = zip_longest(self._held[namespace], theirs, fillvalue=0)
            self._held[namespace] = bytearray(starmap(or_, both))

    async def ask_lower(
        self, lower: Stack, place: Place, on_news: Callable[[], None] = lambda: None
    ) -> None:
        """If it is cancelled, what it has learnt so far still counts.

        `on_news` is called when one tier has made a prefix longer, and another may yet add more.
        """
        shared = [each for each in self._reaches if not each.private]
        full = [each for each in shared if not self._reaches[each].window]
        windowed = [each for each in shared if each not in full]
        await asyncio.gather(*(self._ask_for_prefix(lower, each, place, on_news) for each in full))
        limit = self._longest(full)
        # The last window is the likeliest, and spares asking about every block.
        for last, sources in product((True, False), zip_longest(*map(lower.sources, windowed))):
            if self.hit < limit:
                asked = (
                    self._ask_for_blocks(source, each, place, limit, last)
                    for each, source in zip(windowed, sources, strict=True)
                    if source
                )
                await asyncio.gather(*asked)

    def _longest(self, namespaces: Sequence[Namespace]) -> int:
        held = [self._held[each] for each in namespaces]
        return longest_hit([self._reaches[each] for each in namespaces], held, self._num_keys)

    async def _ask_for_prefix(
        self, lower: Stack, namespace: Namespace, place: Place, on_news: Callable[[], None]
    ) -> None:
        chain, in_host = self._chains[namespace], self._tables[namespace].blocks
        start = len(self._held[namespace])
        lacking = list(filterfalse(in_host.__contains__, chain[start:]))

        def note(found: int) -> None:
            count = chain.index(lacking[found], start) if found < len(lacking) else len(chain)
            self._held[namespace] = bytearray(b"\1") * count

        note(0)
        async for found in lower.leading_counts(namespace, lacking, place):
            note(found)
            if len(lower.tiers) > 1:
                on_news()

    async def _ask_for_blocks(
        self,
        source: tuple[LowerTier, Namespace],
        namespace: Namespace,
        place: Place,
        limit: int,
        last_window: bool,
    ) -> None:
        tier, name = source
        chain, held = self._chains[namespace], self._held[namespace]
        needed = self._reaches[namespace].needed(limit)
        lacking = [at for at in (needed if last_window else range(needed.start)) if not held[at]]
        found = await tier.has(name, [chain[at] for at in lacking], place)
        for at, is_held in zip(lacking, found, strict=True):
            held[at] = bool(is_held)
