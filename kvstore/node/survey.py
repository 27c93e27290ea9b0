"""How long a hit the tiers could give, over all of an engine's ranks and layer groups."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse

from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import longest_hit
from kvstore.core.turns import Place
from kvstore.tiers.host.tier import HostTier
from kvstore.tiers.redis.tier import RemoteTier


class Survey:
    """It knows what host memory holds at once, and pins nothing."""

    def __init__(self, host: HostTier, namespaces: Sequence[Namespace], span: Span) -> None:
        self._host, self._namespaces, self._num_keys = host, namespaces, len(span)
        self._chains = {each: each.reach.chain(span).keys for each in namespaces}
        self._held: dict[Namespace, bytearray] = {}
        for namespace, chain in self._chains.items():
            table = host.table(namespace)
            if namespace.reach.window:
                self._held[namespace] = bytearray(map(table.blocks.__contains__, chain))
            else:
                self._held[namespace] = bytearray(b"\1") * len(table.match(chain))

    @property
    def hit(self) -> int:
        return self._longest(self._namespaces)

    @property
    def is_whole(self) -> bool:
        """Whether no other tier could make the hit longer."""
        unit = math.lcm(*(each.reach.stride for each in self._namespaces))
        return self.hit + unit > self._num_keys

    async def ask_redis(self, remote: RemoteTier, timeout: float, place: Place) -> None:
        """What has been learnt by the timeout counts."""
        shared = [each for each in self._namespaces if not each.private]
        full = [each for each in shared if not each.reach.window]
        windowed = [each for each in shared if each.reach.window]
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.gather(*(self._ask_for_prefix(remote, each, place) for each in full))
                if not windowed:
                    return
                # The last window is the likeliest, and spares asking about every block.
                limit = self._longest(full)
                for last in (True, False):
                    if self.hit < limit:
                        await asyncio.gather(
                            *(
                                self._ask_for_blocks(remote, each, place, limit, last)
                                for each in windowed
                            )
                        )

    def _longest(self, namespaces: Sequence[Namespace]) -> int:
        held = [self._held[each] for each in namespaces]
        return longest_hit([each.reach for each in namespaces], held, self._num_keys)

    async def _ask_for_prefix(self, remote: RemoteTier, namespace: Namespace, place: Place) -> None:
        chain, in_host = self._chains[namespace], self._host.table(namespace).blocks
        lacking = list(filterfalse(in_host.__contains__, chain[len(self._held[namespace]) :]))
        found = await remote.count_leading(namespace, lacking, place)
        count = chain.index(lacking[found]) if found < len(lacking) else len(chain)
        self._held[namespace] = bytearray(b"\1") * count

    async def _ask_for_blocks(
        self, remote: RemoteTier, namespace: Namespace, place: Place, limit: int, last_window: bool
    ) -> None:
        chain, held = self._chains[namespace], self._held[namespace]
        needed = namespace.reach.needed(limit)
        lacking = [at for at in (needed if last_window else range(needed.start)) if not held[at]]
        found = await remote.exist(namespace, [chain[at] for at in lacking], place)
        for at, is_held in zip(lacking, found, strict=True):
            held[at] = bool(is_held)
