"""Which server of a Cluster's shard may be read: its primary, or else a replica with the seal."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from kvstore.core.errors import UnavailableError
from kvstore.core.turns import Place
from kvstore.tiers.redis.fleet import Fleet
from kvstore.tiers.redis.seals import Held, Seals, new_seal
from kvstore.tiers.redis.server import Purpose, Server

log = logging.getLogger(__name__)

_TEND_SECONDS = 0.5


class Replicas:
    """`empty` deletes all our blocks from one server."""

    def __init__(self, fleet: Fleet, empty: Callable[[Server], Awaitable[object]]) -> None:
        self._fleet, self._topology, self._empty = fleet, fleet.topology, empty
        self._seals = Seals(fleet.topology, fleet.blocks.space.prefix)
        self._held: dict[Server, Held] = {}
        # No block may be read before this, since any primary may once have been a stale replica.
        self.has_looked = asyncio.Event()

    async def stand_ins(self, primary: Server, place: Place) -> AsyncIterator[Server]:
        """The replicas that may be read now. None may be while their primary is up."""
        for replica in primary.replicas:
            if primary.outage and await self.is_current(replica, place):
                yield replica

    async def is_current(self, server: Server, place: Place, purpose: Purpose = "lookup") -> bool:
        """Whether it has had every finished sweep. Never cached: one may finish at any time."""
        try:
            own, copy = await asyncio.gather(
                self._fleet.call(server, purpose, self._seals.read, "own", place=place),
                self._find_copy(place),
            )
        except UnavailableError:
            return False
        server.is_current = own is not None and own == copy
        return server.is_current

    async def renew_seals(self) -> None:
        """The last step of a sweep. A full Redis may refuse the new seal, but never a deletion."""
        if not self._topology.is_cluster:
            return
        for server, keys in self._seals.keys_of_copies().items():
            await self._fleet.call(server, "admin", self._fleet.blocks.delete, keys)
        servers = self._topology.servers
        # A promoted replica may have missed an earlier sweep, which a new seal would hide.
        if _need_seals(servers) and not any(each.was_promoted for each in servers):
            with suppress(UnavailableError):
                await self._seal(servers)

    async def keep_tending(self) -> None:
        await self._fleet.discovered()
        while True:
            servers = self._topology.servers
            if any(x.was_asked for each in servers if not each.outage for x in each.replicas):
                self._topology.note_change()  # Discovery closes these replicas' connections.
            before = self._held
            await self._look([each for each in servers if not each.outage], _need_seals(servers))
            self.has_looked.set()
            if down := [each for each in servers if each.outage]:
                # These are the only probes of replicas, so a healthy Cluster's get no connections.
                replicas = (replica for each in down for replica in each.replicas)
                await asyncio.gather(*(self.is_current(x, Place(), "probe") for x in replicas))
            elif _need_seals(servers) and self._held.keys() == set(servers):
                with suppress(UnavailableError):
                    # Seals that have just changed may be another node's work in progress.
                    await self._mend_seals(servers, is_settled=self._held == before)
            await asyncio.sleep(_TEND_SECONDS)

    async def _look(self, servers: list[Server], again: bool) -> None:
        """Read these primaries' seals, and doubt those that are behind another."""
        if len(servers) < 2 or not (again or set(servers) - self._held.keys()):
            return
        held = {}

        async def read(server: Server) -> None:
            with suppress(UnavailableError):
                held[server] = await self._fleet.call(server, "admin", self._seals.read_both)

        await asyncio.gather(*map(read, servers))
        self._held = held
        for server in _behind(held):
            server.was_promoted = True

    async def _find_copy(self, place: Place) -> bytes | None:
        for server in self._topology.servers:
            if not (server.outage or server.was_promoted):
                with suppress(UnavailableError):
                    read = self._fleet.call(server, "lookup", self._seals.read, "copy", place=place)
                    if copy := await read:
                        return copy
        return None

    async def _mend_seals(self, servers: list[Server], is_settled: bool) -> None:
        """Only while all shards are up, since a new seal would disown a lost shard's replicas."""
        held = self._held
        witnesses = held.keys() - _behind(held)
        for server in [each for each in servers if each.was_promoted]:
            own = held[server].own
            if own and any(held[other].copy != own for other in witnesses - {server}):
                if not is_settled:
                    return
                await self._empty(server)
                # Or it would be emptied again, if no new seal can be written.
                await self._fleet.call(server, "admin", self._seals.delete_own)
                log.warning(
                    "Deleted the blocks on Redis at %s: it has become a primary, and may have"
                    " missed an erasure or a clear",
                    server.name,
                )
            server.was_promoted = False
        seals = {seal for each in held.values() for seal in each}
        if is_settled and (None in seals or len(seals) > 1):
            await self._seal(servers)

    async def _seal(self, servers: list[Server]) -> None:
        seal = new_seal(await self._on_all(servers, self._seals.read_both))
        if all(await self._on_all(servers, self._seals.write, "copy", seal)):
            await self._on_all(servers, self._seals.write, "own", seal)

    async def _on_all(
        self, servers: list[Server], function: Callable[..., Any], *arguments: Any
    ) -> list[Any]:
        calls = (self._fleet.call(each, "admin", function, *arguments) for each in servers)
        return await asyncio.gather(*calls)


def _behind(held: dict[Server, Held]) -> set[Server]:
    distinct = set(held.values())
    return {server for server, ours in held.items() if any(map(ours.is_behind, distinct))}


def _need_seals(servers: list[Server]) -> bool:
    return len(servers) > 1 and any(each.replicas or each.was_promoted for each in servers)
