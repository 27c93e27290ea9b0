"""A write-back for each lower tier, so that a slow or dead one does not hold up another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tiers import HostMemory
from kvstore_workers.backlog import Receipt
from kvstore_workers.stack import Stack
from kvstore_workers.write_back import WriteBack

# A slow disk must not keep blocks from Redis, so saves give it only this share of their patience.
_PATIENCE_ABOVE_THE_LOWEST = 0.2


class Writers:
    """Its calls are WriteBack's. A block counts as dropped if the lowest tier lacks it."""

    def __init__(
        self,
        host: HostMemory,
        lower: Stack,
        stats: Stats,
        cap: int,
        is_paused: Callable[[Namespace], bool],
        may_share_tenants: Callable[[], Awaitable[bool]],
    ) -> None:
        dropped = {"disk": stats.dropped_by_disk, "remote": stats.dropped}
        gates = {"disk": None, "remote": may_share_tenants}
        self.of = {
            tier: WriteBack(host, tier, dropped[tier.level], cap, is_paused, gates[tier.level])
            for tier in lower.tiers
        }
        *self._upper, self.lowest = self._every = list(self.of.values())
        self.cap = cap

    @property
    def queued_bytes(self) -> int:
        return max(each.queued_bytes for each in self._every)

    @property
    def crashed(self) -> bool:
        return any(each.tasks.crashed for each in self._every)

    def has_room(self, nbytes: int) -> bool:
        return all(each.has_room(nbytes) for each in self._every)

    async def wait_for_room(self, nbytes: int, timeout: float) -> None:
        for each in self._upper:
            await each.wait_for_room(nbytes, timeout * _PATIENCE_ABOVE_THE_LOWEST)
        await self.lowest.wait_for_room(nbytes, timeout)

    def write(
        self, namespace: Namespace, span: Span, filled: Sequence[Block], old: Sequence[bytes]
    ) -> Receipt:
        receipt = self.lowest.write(namespace, span, filled, old)
        for each in self._upper:
            receipt.wait_for(each.write(namespace, span, filled, old))
        return receipt

    def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> None:
        """This also copies to each tier what was read from another."""
        for each in self._every:
            each.renew(namespace, keys)

    def enable(self, enabled: bool) -> None:
        for each in self._every:
            each.enable(enabled)

    async def wait_for_running_writes(self) -> None:
        if tasks := [task for each in self._every for task in each.tasks.running]:
            await asyncio.wait(tasks)

    async def finish(self, timeout: float) -> None:
        await asyncio.gather(*(each.finish(timeout) for each in self._every))
