"""All of Redis's servers as the event loop sees them, each on threads of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from kvstore.config import CacheConfig
from kvstore.core.errors import UnavailableError
from kvstore.core.stats import Stats
from kvstore.core.turns import Place
from kvstore.tiers.redis.blocks import RedisBlocks
from kvstore.tiers.redis.lane import Lane
from kvstore.tiers.redis.server import Purpose, Server
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.url import RedisUrl
from kvstore_workers.tasks import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROBE_SECONDS = 0.5
_USUAL_PLACE = Place()
_UNCONFIRMED = "no other shard confirms that it has had every erasure and clear"


class Fleet:
    """While a server is down, calls to it fail at once. The others keep working."""

    def __init__(self, config: CacheConfig, stats: Stats) -> None:
        self.topology = Topology(RedisUrl(config), self._count_error, self._note_progress)
        self.blocks = RedisBlocks(self.topology, config.redis_key_prefix, config.redis_ttl)
        self._stats = stats
        self._stuck_after = 30 + 64 * config.redis_timeout
        # When each busy thread last made progress.
        self._running: dict[int, float] = {}
        # Threads for each purpose, so that a lookup never waits behind bulk traffic.
        self._lanes: dict[tuple[Server, Purpose], Lane] = {}
        self._discoverer = ThreadPoolExecutor(1, "redis-discover")
        self._discovery_ran = asyncio.Event()
        self._tasks = Tasks()
        self._tasks.start(self._keep_topology())
        self._tasks.start(self._keep_probing())

    @property
    def usable(self) -> bool:
        return not self._discovery_ran.is_set() or not all(s.outage for s in self.topology.servers)

    def status(self) -> dict[str, Any]:
        topology, servers = self.topology, self.topology.servers
        problems = [(server, _describe_outage(server)) for server in servers]
        problems += [(server, server.write_refusal) for server in servers]
        named = (f"{each.name}: " * (len(servers) > 1) + text for each, text in problems if text)
        round_trips = (each.round_trips[-1] for each in servers if each.round_trips)
        return {
            "url": topology.url.shown,
            "healthy": not (topology.problem or any(each.outage for each in servers)),
            "problem": next(named, topology.problem),
            "round_trip_seconds": max(round_trips, default=0),
        }

    @property
    def stuck(self) -> bool:
        """Whether a call has outlived all its timeouts. An outage or a slow link never does."""
        oldest = min(self._running.copy().values(), default=time.monotonic())
        return time.monotonic() - oldest > self._stuck_after or self._tasks.crashed

    async def discovered(self) -> None:
        """Wait for the first attempt to find the servers."""
        await self._discovery_ran.wait()

    async def layout(self) -> object:
        """Which server has which keys, as of now. It is only for comparing."""
        await self.discovered()  # Or this discovery would put off the one that others wait for.
        await asyncio.get_running_loop().run_in_executor(self._discoverer, self.topology.discover)
        return self.topology.layout

    async def all_servers(self) -> list[Server]:
        await self.discovered()
        if self.topology.problem:
            raise self._no_server_error()
        return self.topology.servers

    async def call(
        self,
        server: Server | None,
        purpose: Purpose,
        function: Callable[..., T],
        *arguments: Any,
        place: Place = _USUAL_PLACE,
    ) -> T:
        """`function(server, *arguments)`, or UnavailableError for whatever goes wrong."""
        if server is None:
            raise self._no_server_error()
        if purpose != "probe":
            server.require_up()

        def run() -> T:
            thread = threading.get_ident()
            self._running[thread] = time.monotonic()
            try:
                with server.guard(purpose):
                    return function(server, *arguments)
            finally:
                del self._running[thread]

        started = time.monotonic()
        if (server, purpose) not in self._lanes:
            self._lanes[server, purpose] = Lane(f"redis-{purpose}", server.lanes[purpose])
        result = await asyncio.wrap_future(self._lanes[server, purpose].submit(place, run))
        if purpose not in ("admin", "probe"):
            self._stats.observe(purpose, "remote", time.monotonic() - started)
        return result

    def close(self) -> None:
        for task in self._tasks.running:
            task.cancel()
        for lane in self._lanes.values():
            lane.close(run_queued=False)
        self._discoverer.shutdown(wait=False, cancel_futures=True)
        self.topology.close()

    async def _keep_topology(self) -> None:
        loop, failing = asyncio.get_running_loop(), False
        while True:
            if self.topology.may_have_changed:
                try:
                    await loop.run_in_executor(self._discoverer, self.topology.discover)
                    failing = False
                except UnavailableError as error:
                    if not failing:
                        log.warning("%s", error)
                    failing = True
                self._discovery_ran.set()
            for retired in [lane for lane in self._lanes if lane[0].retired]:
                self._lanes.pop(retired).close(run_queued=True)
            await asyncio.sleep(_PROBE_SECONDS / 2)

    async def _keep_probing(self) -> None:
        """Each server has its own probe, so a frozen one does not delay another's recovery."""
        probing: set[Server] = set()

        def round_trip(server: Server) -> float:
            started = time.monotonic()
            self.blocks.probe(server)
            return time.monotonic() - started

        async def probe(server: Server) -> None:
            with suppress(UnavailableError):
                server.round_trips.append(await self.call(server, "probe", round_trip))
            probing.remove(server)

        await self._discovery_ran.wait()
        while True:
            for server in set(self.topology.servers) - probing:
                probing.add(server)
                self._tasks.start(probe(server))
            await asyncio.sleep(_PROBE_SECONDS)

    def _no_server_error(self) -> UnavailableError:
        return UnavailableError(f"Redis at {self.topology.url.shown}: {self.topology.problem}")

    def _count_error(self) -> None:
        self._stats.lower_errors += 1

    def _note_progress(self) -> None:
        if (thread := threading.get_ident()) in self._running:
            self._running[thread] = time.monotonic()


def _describe_outage(server: Server) -> str:
    """Why a primary is not read, and whether a replica stands in for it."""
    if server.was_promoted and server.is_current is False and not server.outage:
        return f"it has become a primary, and is not read: {_UNCONFIRMED}"
    asked = [each for each in server.replicas if each.was_asked]
    if not (server.outage and asked):
        return server.outage
    start = f"{server.outage.rstrip('.')}. Its replica"
    for replica in asked:
        if replica.is_current and not replica.outage:
            return f"{start} {replica.name} is read instead"
    return f"{start} {asked[0].name} is not read: {asked[0].outage or _UNCONFIRMED}"
