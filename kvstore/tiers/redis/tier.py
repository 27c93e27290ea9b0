"""The remote tier as the event loop sees it: all servers at once, each on threads of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeVar

from kvstore.config import CacheConfig
from kvstore.core.errors import UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.turns import Place
from kvstore.tiers.redis.blocks import RedisBlocks
from kvstore.tiers.redis.lane import Lane
from kvstore.tiers.redis.resp import Interrupt, ReplyError, command
from kvstore.tiers.redis.server import Purpose, Server
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.url import RedisUrl
from kvstore_workers.tasks import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROBE_SECONDS = 0.5
_KEYS_A_CALL = 4096
_LEAST_IN_FLIGHT = 6 << 20
_BYTES_A_SECOND = 3e9
# Redis may evict a namespace's description, so one that is in use is written again this often.
_DESCRIBE_SECONDS = 5.0
_USUAL_PLACE = Place()


class RemoteTier:
    """A server that is down holds nothing and takes nothing, and the others go on."""

    def __init__(self, config: CacheConfig, stats: Stats) -> None:
        self.topology = Topology(RedisUrl(config), self._count_error, self._note_progress)
        self.blocks = RedisBlocks(self.topology, config.redis_key_prefix, config.redis_ttl)
        self.width = config.redis_connections
        self.described: dict[Namespace, float] = {}
        self._stats = stats
        self._stuck_after = 30 + 64 * config.redis_timeout
        # When each busy thread last got anywhere.
        self._running: dict[int, float] = {}
        # Threads for each purpose, so that a lookup never waits behind bulk traffic.
        self._lanes: dict[tuple[Server, Purpose], Lane] = {}
        self._discoverer = ThreadPoolExecutor(1, "redis-discover")
        self._first_look = asyncio.Event()
        self._tasks = Tasks()
        self._tasks.start(self._keep_topology())
        self._tasks.start(self._keep_probing())

    @property
    def usable(self) -> bool:
        return not self._first_look.is_set() or not all(s.outage for s in self.topology.servers)

    @property
    def healthy(self) -> bool:
        return not (self.topology.problem or any(s.outage for s in self.topology.servers))

    @property
    def problem(self) -> str:
        servers = self.topology.servers
        for server in sorted(servers, key=lambda server: not server.outage):
            if problem := server.outage or server.write_refusal:
                return f"{server.name}: {problem}" if len(servers) > 1 else problem
        return self.topology.problem

    @property
    def round_trip(self) -> float:
        return max((s.round_trips[-1] for s in self.topology.servers if s.round_trips), default=0)

    @property
    def stuck(self) -> bool:
        """Whether a call has outlived all its timeouts. An outage or a slow link never does."""
        oldest = min(self._running.copy().values(), default=time.monotonic())
        return time.monotonic() - oldest > self._stuck_after or self._tasks.crashed

    async def all_servers(self) -> list[Server]:
        await self._first_look.wait()
        if self.topology.problem:
            raise self._unserved()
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
            raise self._unserved()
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

    async def count_leading(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place = _USUAL_PLACE
    ) -> int:
        """How many leading blocks Redis has. An outage is a miss."""

        def count(server: Server | None, share: Sequence[bytes], _: object) -> Awaitable[int]:
            return self.call(
                server, "lookup", self.blocks.count_leading, namespace, share, place=place
            )

        for start in range(0, len(keys), _KEYS_A_CALL):
            counts = await self._on_each(keys[start : start + _KEYS_A_CALL], count)
            if gaps := [share[held or 0] for share, held in counts if held != len(share)]:
                return start + min(gaps)
        return len(keys)

    async def exist(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place = _USUAL_PLACE
    ) -> list[bool | None]:
        """Whether Redis holds each block, or None where its server is down."""
        return await self._ask_each("lookup", self.blocks.exist, namespace, keys, place)

    async def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> list[bool | None]:
        """As `exist`, and counts as a use."""
        return await self._ask_each("write", self.blocks.renew, namespace, keys, _USUAL_PLACE)

    async def read(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        targets: Sequence[memoryview],
        report: Callable[[int, bool], None],
        interrupt: Interrupt | None = None,
    ) -> None:
        """See RedisBlocks.read. Reports come on any thread, and none for a server that is down."""

        def read(
            server: Server | None, share: Sequence[bytes], at: Sequence[int]
        ) -> Awaitable[int]:
            # Unread replies take Redis's memory and slow it down, so only a longer link gets more.
            round_trip = min(server.round_trips if server else (), default=0)
            return self.call(
                server,
                "read",
                self.blocks.read,
                namespace,
                share,
                [targets[position] for position in at],
                lambda number, sound: report(at[number], sound),
                _LEAST_IN_FLIGHT + int(round_trip * _BYTES_A_SECOND),
                interrupt,
            )

        if corrupt := sum(count or 0 for _, count in await self._on_each(keys, read)):
            self._stats.checksum_failures += corrupt
            log.warning("%d corrupt blocks of namespace %s in Redis", corrupt, namespace.id)

    def new_interrupt(self) -> Interrupt:
        return Interrupt()

    async def write(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        sources: Sequence[memoryview],
        on_failure: Callable[[Sequence[int]], None] = lambda _: None,
    ) -> int:
        """Returns the number of blocks that Redis may not hold. `on_failure` gets their places."""

        def write(
            server: Server | None, share: Sequence[bytes], at: Sequence[int]
        ) -> Awaitable[int]:
            blocks = [sources[position] for position in at]
            return self.call(server, "write", self.blocks.write, namespace, share, blocks)

        outcomes = await self._on_each(keys, write)
        if written := sum(count or 0 for _, count in outcomes):
            self._stats.remote["written_bytes"] += written * namespace.block_bytes
            await self._describe(namespace)
        failed = [position for share, count in outcomes if count is None for position in share]
        on_failure(failed)
        return len(failed)

    def close(self) -> None:
        for task in self._tasks.running:
            task.cancel()
        for lane in self._lanes.values():
            lane.close(run_queued=False)
        self._discoverer.shutdown(wait=False, cancel_futures=True)
        self.topology.close()

    async def _on_each(
        self,
        keys: Sequence[bytes],
        work: Callable[[Server | None, Sequence[bytes], Sequence[int]], Awaitable[T]],
    ) -> list[tuple[Sequence[int], T | None]]:
        """Each server's positions among the keys, and its result or None."""

        async def attempt(server: Server | None, at: Sequence[int]) -> tuple[Sequence[int], Any]:
            share = keys if len(at) == len(keys) else [keys[position] for position in at]
            with suppress(UnavailableError):
                return at, await work(server, share, at)
            return at, None

        await self._first_look.wait()
        attempts = [attempt(*share) for share in self.topology.share_out(keys).items()]
        return [await attempts[0]] if len(attempts) == 1 else await asyncio.gather(*attempts)

    async def _ask_each(
        self,
        purpose: Purpose,
        question: Callable[..., list[bool]],
        namespace: Namespace,
        keys: Sequence[bytes],
        place: Place,
    ) -> list[bool | None]:
        def ask(server: Server | None, share: Sequence[bytes], _: object) -> Awaitable[list[bool]]:
            return self.call(server, purpose, question, namespace, share, place=place)

        answers: list[bool | None] = [None] * len(keys)
        for start in range(0, len(keys), _KEYS_A_CALL):
            for share, flags in await self._on_each(keys[start : start + _KEYS_A_CALL], ask):
                for position, flag in zip(share, flags or (), strict=False):
                    answers[start + position] = flag
        return answers

    async def _describe(self, namespace: Namespace) -> None:
        key, now = self.blocks.space.descriptions, time.monotonic()
        # They were entered in the order in which they end.
        for ended in list(takewhile(lambda each: self.described[each] <= now, self.described)):
            del self.described[ended]
        if namespace in self.described:
            return
        self.described[namespace] = now + _DESCRIBE_SECONDS
        request = command(b"HSET", key, namespace.id.encode(), namespace.description.encode())

        def describe(server: Server) -> None:
            with suppress(ReplyError):  # Blocks are good without their description.
                self.blocks.ask(server, "admin", [request])

        with suppress(UnavailableError):
            await self.call(self.topology.owner(key), "write", describe)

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
                self._first_look.set()
            for retired in [lane for lane in self._lanes if lane[0].retired]:
                self._lanes.pop(retired).close(run_queued=True)
            await asyncio.sleep(_PROBE_SECONDS / 2)

    async def _keep_probing(self) -> None:
        """Each server apart, so that one that is frozen holds up no other's return."""
        probing: set[Server] = set()

        def round_trip(server: Server) -> float:
            started = time.monotonic()
            self.blocks.probe(server)
            return time.monotonic() - started

        async def probe(server: Server) -> None:
            with suppress(UnavailableError):
                server.round_trips.append(await self.call(server, "probe", round_trip))
            probing.remove(server)

        await self._first_look.wait()
        while True:
            for server in set(self.topology.servers) - probing:
                probing.add(server)
                self._tasks.start(probe(server))
            await asyncio.sleep(_PROBE_SECONDS)

    def _unserved(self) -> UnavailableError:
        return UnavailableError(f"Redis at {self.topology.url.shown}: {self.topology.problem}")

    def _count_error(self) -> None:
        self._stats.redis_errors += 1

    def _note_progress(self) -> None:
        if (thread := threading.get_ident()) in self._running:
            self._running[thread] = time.monotonic()
