"""Redis as a `LowerTier`: each call is shared out among the servers that own its keys."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeVar

import redis

from kvstore.config import CacheConfig
from kvstore.core.errors import UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.core.stats import REDIS_FAILED, Stats
from kvstore.core.tenants import Ruling
from kvstore.core.tiers import Board, Interrupt, Judge, Outgoing, Straggler, serve_all
from kvstore.core.turns import Place
from kvstore.tiers.redis.blocks import LEAST_IN_FLIGHT
from kvstore.tiers.redis.board import RedisBoard
from kvstore.tiers.redis.census import Census, Tally
from kvstore.tiers.redis.fleet import Fleet
from kvstore.tiers.redis.replicas import Replicas
from kvstore.tiers.redis.resp import ReplyError, command
from kvstore.tiers.redis.server import Purpose, Server
from kvstore.tiers.redis.verifier import Verifier

log = logging.getLogger(__name__)

T = TypeVar("T")
# Runs on a server's thread, with its share of some keys and their positions among them all.
Work = Callable[[Server, Sequence[bytes], Sequence[int]], T]

_USUAL_PLACE = Place()
KEYS_A_CALL = 4096
_MOST_SWEEPS = 3
BYTES_A_SECOND = 3e9
# Redis may evict a namespace's description, so one that is in use is written again this often.
_DESCRIBE_SECONDS = 5.0


class RedisTier(Fleet):
    name, level = "Redis", "remote"

    def __init__(self, config: CacheConfig, stats: Stats) -> None:
        super().__init__(config, stats)
        self.width = config.redis_connections
        board = RedisBoard(self)
        self.board: Board = board
        self.check_rights_to_erase = board.check_rights
        self._described: dict[Namespace, float] = {}
        self._replicas = Replicas(self, self._empty)
        self._tasks.start(self._replicas.keep_tending())

    async def count_leading(self, namespace: Namespace, keys: Sequence[bytes], place: Place) -> int:

        def count(server: Server, share: Sequence[bytes], _: object) -> int:
            return self.blocks.count_leading(server, namespace, share)

        for start in range(0, len(keys), KEYS_A_CALL):
            counts = await self._on_each(keys[start : start + KEYS_A_CALL], "lookup", count, place)
            if gaps := [share[held or 0] for share, held in counts if held != len(share)]:
                return start + min(gaps)
        return len(keys)

    async def has(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place
    ) -> list[bool | None]:
        return await self._ask_each("lookup", self.blocks.exist, namespace, keys, place)

    async def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> list[bool | None]:
        return await self._ask_each("write", self.blocks.renew, namespace, keys, Place())

    async def read(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        into: Sequence[memoryview],
        report: Callable[[int, bool], None],
        interrupt: Interrupt,
        judge: Judge = serve_all,
    ) -> list[Straggler]:
        reported: set[int] = set()

        def read(server: Server, share: Sequence[bytes], at: Sequence[int]) -> int:
            if server.primary:  # The replica goes on from where its primary broke off.
                at = [position for position in at if position not in reported]
                share = [keys[position] for position in at]

            def tell(number: int, sound: bool) -> None:
                reported.add(at[number])
                report(at[number], sound)

            def ask(number: int, tenant: bytes) -> Ruling:
                return judge(at[number], tenant)

            # Unread replies take Redis's memory and slow it down, so only a longer link gets more.
            round_trip = min((server.primary or server).round_trips, default=0)
            in_flight = LEAST_IN_FLIGHT + int(round_trip * BYTES_A_SECOND)
            targets = [into[position] for position in at]
            return self.blocks.read(
                server, namespace, share, targets, tell, in_flight, interrupt, ask
            )

        if corrupt := sum(count or 0 for _, count in await self._on_each(keys, "read", read)):
            self._stats.checksum_failures += corrupt
            log.warning("%d corrupt blocks of namespace %s in Redis", corrupt, namespace.id)
        return []

    async def write(self, namespace: Namespace, blocks: Outgoing) -> dict[int, str]:
        def write(server: Server, share: Sequence[bytes], at: Sequence[int]) -> int:
            tenants = blocks.tenants and [blocks.tenants[each] for each in at]
            return self.blocks.write(
                server, namespace, share, [blocks.data[x] for x in at], tenants
            )

        outcomes = await self._on_each(blocks.keys, "write", write)
        if written := sum(count or 0 for _, count in outcomes):
            self._stats.remote["written_bytes"] += written * namespace.block_bytes
            await self._describe(namespace)
        return {at: REDIS_FAILED for share, count in outcomes if count is None for at in share}

    async def namespaces(self) -> list[Namespace]:
        """Those whose descriptions are in Redis. The list is empty during an outage."""
        key, found = self.blocks.space.descriptions, []

        def read(server: Server) -> None:
            with suppress(redis.ResponseError):
                for _, text in server.client.hscan_iter(key):
                    with suppress(ValueError, TypeError, AttributeError):
                        fields = json.loads(text)
                        if all(isinstance(field, str) for field in fields.values()):
                            found.append(Namespace(fields))

        with suppress(UnavailableError):
            await self.call(self.topology.owner(key), "admin", read)
        return found

    async def has_blocks_of(self, namespace_id: str) -> bool:
        async for _, keys in self._scan(namespace_id):
            if keys:
                return True
        return False

    async def erase(self, namespace_id: str | None) -> int:
        deleted, key = 0, self.blocks.space.descriptions
        async for server, keys in self._scan(namespace_id):
            deleted += await self.call(server, "admin", self.blocks.delete, keys)
        words = (b"HDEL", key, namespace_id.encode()) if namespace_id else (b"UNLINK", key)
        owner = self.topology.owner(key)
        await self.call(owner, "admin", self.blocks.ask, "admin", [command(*words)])
        self._described.clear()
        await self._replicas.renew_seals()
        return deleted

    async def erase_tenants(self, tenants: Collection[bytes]) -> int:
        deleted, before, delete = 0, await self.layout(), self.blocks.delete_of_tenants
        for _ in range(_MOST_SWEEPS):
            async for server, keys in self._scan(None):
                deleted += await self.call(server, "admin", delete, keys, tenants) if keys else 0
            # Keys may have moved behind us, to another shard or another primary.
            if before == (before := await self.layout()):
                await self._replicas.renew_seals()
                return deleted
        raise UnavailableError("Redis's keys keep moving between its servers")

    async def census(self) -> tuple[dict[str, dict[str, float]], bool]:
        totals: defaultdict[str, Tally] = defaultdict(Tally)
        servers = await self.all_servers()
        counts = [Census(self.blocks.space) for _ in servers]

        async def count(server: Server, census: Census) -> None:
            while await self.call(server, "admin", census.step):
                pass
            for name, tally in census.tallies.items():
                totals[name].blocks += tally.blocks
                totals[name].idle_seconds += tally.idle_seconds

        await asyncio.gather(*map(count, servers, counts))
        is_estimate = any(each.is_estimate for each in counts)
        return {name: tally.as_fields() for name, tally in totals.items()}, is_estimate

    async def verify(self, namespace_id: str | None, drop: bool) -> AsyncIterator[dict[str, Any]]:
        verifier = Verifier(self.topology, self.blocks.space)
        async for server, keys in self._scan(namespace_id):
            while keys:
                checked = await self.call(server, "admin", verifier.step, keys)
                keys, bad = keys[checked.values :], checked.bad_keys
                self._stats.checksum_failures += len(bad)
                dropped = await self.call(server, "admin", self.blocks.delete, bad) if drop else 0
                yield {
                    "checked_values": checked.values,
                    "checked_bytes": checked.nbytes,
                    "bad_values": len(bad),
                    "dropped_values": dropped,
                    "bad_keys": [key.decode() for key in bad],
                }

    async def _empty(self, server: Server) -> None:
        async for _, keys in self._scan(None, [server]):
            await self.call(server, "admin", self.blocks.delete, keys)

    async def _scan(
        self, namespace_id: str | None, servers: Sequence[Server] = ()
    ) -> AsyncIterator[tuple[Server, list[bytes]]]:
        """Our blocks' Redis keys on these shards, or else on all, a page at a time."""
        space = self.blocks.space

        def page(server: Server, cursor: int) -> tuple[int, list[bytes]]:
            cursor, keys = server.client.scan(cursor, match=space.pattern(namespace_id), count=1000)
            return cursor, [key for key in keys if space.parse(key)]

        for server in servers or await self.all_servers():
            cursor = None
            while cursor != 0:
                cursor, keys = await self.call(server, "admin", page, cursor or 0)
                yield server, keys

    async def _on_each(
        self, keys: Sequence[bytes], purpose: Purpose, work: Work[T], place: Place = _USUAL_PLACE
    ) -> list[tuple[Sequence[int], T | None]]:
        """Each shard's positions among the keys, and its result or None."""
        # Write-back must hear from the primary: what only a replica has is not safely stored.
        is_reading = purpose in ("lookup", "read")

        async def attempt(server: Server | None, at: Sequence[int]) -> tuple[Sequence[int], Any]:
            share = keys if len(at) == len(keys) else [keys[position] for position in at]
            if not server:
                return at, None
            is_doubted = is_reading and server.was_promoted
            if not is_doubted or await self._replicas.is_current(server, place):
                with suppress(UnavailableError):
                    return at, await self.call(server, purpose, work, share, at, place=place)
            if is_reading:
                async for replica in self._replicas.stand_ins(server, place):
                    with suppress(UnavailableError):
                        return at, await self.call(replica, purpose, work, share, at, place=place)
            return at, None

        await (self._replicas.has_looked.wait() if is_reading else self.discovered())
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
        def ask(server: Server, share: Sequence[bytes], _: object) -> list[bool]:
            return question(server, namespace, share)

        answers: list[bool | None] = [None] * len(keys)
        for start in range(0, len(keys), KEYS_A_CALL):
            asked = keys[start : start + KEYS_A_CALL]
            for share, flags in await self._on_each(asked, purpose, ask, place):
                for position, flag in zip(share, flags or (), strict=False):
                    answers[start + position] = flag
        return answers

    async def _describe(self, namespace: Namespace) -> None:
        key, now = self.blocks.space.descriptions, time.monotonic()
        # They were entered in the order in which they end.
        for ended in list(takewhile(lambda each: self._described[each] <= now, self._described)):
            del self._described[ended]
        if namespace in self._described:
            return
        self._described[namespace] = now + _DESCRIBE_SECONDS
        request = command(b"HSET", key, namespace.id.encode(), namespace.description.encode())

        def describe(server: Server) -> None:
            with suppress(ReplyError):  # Blocks are good without their description.
                self.blocks.ask(server, "admin", [request])

        with suppress(UnavailableError):
            await self.call(self.topology.owner(key), "write", describe)
