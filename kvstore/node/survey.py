"""How long a hit the tiers could give, over all of an engine's ranks and layer groups."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from itertools import filterfalse

from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import Reach, longest_hit
from kvstore.core.tiers import HostMemory, LowerTier
from kvstore.core.turns import Place

Reaches = Mapping[Namespace, Reach]


def reaches_of(namespaces: Sequence[Namespace]) -> Reaches:
    return {each: each.reach for each in namespaces}


class Survey:
    """It knows what host memory holds at once, and pins nothing."""

    def __init__(self, host: HostMemory, reaches: Reaches, span: Span) -> None:
        self._host, self._reaches, self._num_keys = host, reaches, len(span)
        self._chains = {each: reach.chain(span).keys for each, reach in reaches.items()}
        self._held: dict[Namespace, bytearray] = {}
        for namespace, chain in self._chains.items():
            table = host.table(namespace)
            if reaches[namespace].window:
                self._held[namespace] = bytearray(map(table.blocks.__contains__, chain))
            else:
                self._held[namespace] = bytearray(b"\1") * len(table.match(chain))

    @property
    def hit(self) -> int:
        return self._longest(list(self._reaches))

    @property
    def is_whole(self) -> bool:
        """Whether no other tier could make the hit longer."""
        unit = math.lcm(*(reach.stride for reach in self._reaches.values()))
        return self.hit + unit > self._num_keys

    async def ask_lower(self, lower: LowerTier, place: Place) -> None:
        """If it is cancelled, what it has learnt so far still counts."""
        shared = [each for each in self._reaches if not each.private]
        full = [each for each in shared if not self._reaches[each].window]
        windowed = [each for each in shared if each not in full]
        await asyncio.gather(*(self._ask_for_prefix(lower, each, place) for each in full))
        limit = self._longest(full)
        # The last window is the likeliest, and spares asking about every block.
        for last in (True, False):
            if windowed and self.hit < limit:
                asked = (self._ask_for_blocks(lower, each, place, limit, last) for each in windowed)
                await asyncio.gather(*asked)

    def _longest(self, namespaces: Sequence[Namespace]) -> int:
        held = [self._held[each] for each in namespaces]
        return longest_hit([self._reaches[each] for each in namespaces], held, self._num_keys)

    async def _ask_for_prefix(self, lower: LowerTier, namespace: Namespace, place: Place) -> None:
        chain, in_host = self._chains[namespace], self._host.table(namespace).blocks
        lacking = list(filterfalse(in_host.__contains__, chain[len(self._held[namespace]) :]))
        found = await lower.count_leading(namespace, lacking, place)
        count = chain.index(lacking[found]) if found < len(lacking) else len(chain)
        self._held[namespace] = bytearray(b"\1") * count

    async def _ask_for_blocks(
        self, lower: LowerTier, namespace: Namespace, place: Place, limit: int, last_window: bool
    ) -> None:
        chain, held = self._chains[namespace], self._held[namespace]
        needed = self._reaches[namespace].needed(limit)
        lacking = [at for at in (needed if last_window else range(needed.start)) if not held[at]]
        found = await lower.has(namespace, [chain[at] for at in lacking], place)
        for at, is_held in zip(lacking, found, strict=True):
            held[at] = bool(is_held)
