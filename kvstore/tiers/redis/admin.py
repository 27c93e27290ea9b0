"""What operators do to Redis: list, scan, verify and delete. It works on every shard."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import redis

from kvstore.core.errors import UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.tiers.redis import value
from kvstore.tiers.redis.fleet import Fleet
from kvstore.tiers.redis.resp import ReplyError, Wire, command
from kvstore.tiers.redis.server import Server

_VALUES_PER_STEP = 32


async def list_described(fleet: Fleet) -> list[Namespace]:
    """The namespaces whose descriptions are in Redis. The list is empty during an outage."""
    key, found = fleet.blocks.space.descriptions, []

    def read(server: Server) -> None:
        with suppress(redis.ResponseError):
            for _, text in server.client.hscan_iter(key):
                with suppress(ValueError, TypeError, AttributeError):
                    fields = json.loads(text)
                    if all(isinstance(field, str) for field in fields.values()):
                        found.append(Namespace(fields))

    with suppress(UnavailableError):
        await fleet.call(fleet.topology.owner(key), "admin", read)
    return found


async def scan(fleet: Fleet, namespace_id: str | None) -> AsyncIterator[tuple[Server, list[bytes]]]:
    """Our blocks' Redis keys, a page at a time."""
    space = fleet.blocks.space

    def page(server: Server, cursor: int) -> tuple[int, list[bytes]]:
        cursor, keys = server.client.scan(cursor, match=space.pattern(namespace_id), count=1000)
        return cursor, [key for key in keys if space.parse(key)]

    for server in await fleet.all_servers():
        cursor = None
        while cursor != 0:
            cursor, keys = await fleet.call(server, "admin", page, cursor or 0)
            yield server, keys


async def clear(fleet: Fleet, namespace_id: str | None) -> int:
    """Returns the number of values deleted."""
    deleted, key = 0, fleet.blocks.space.descriptions
    async for server, keys in scan(fleet, namespace_id):
        deleted += await fleet.call(server, "admin", fleet.blocks.delete, keys)
    words = (b"HDEL", key, namespace_id.encode()) if namespace_id else (b"UNLINK", key)
    owner = fleet.topology.owner(key)
    await fleet.call(owner, "admin", fleet.blocks.ask, "admin", [command(*words)])
    return deleted


async def verify(
    fleet: Fleet, stats: Stats, namespace_id: str | None, drop: bool
) -> AsyncIterator[dict[str, Any]]:
    totals: dict[str, Any] = {"bad_keys": []} | dict.fromkeys(
        ("checked_values", "checked_bytes", "bad_values", "dropped_values"), 0
    )
    yield totals
    async for server, page in scan(fleet, namespace_id):
        for start in range(0, len(page), _VALUES_PER_STEP):
            keys = page[start : start + _VALUES_PER_STEP]
            checked_bytes, bad = await fleet.call(server, "admin", _check_values, fleet, keys)
            totals["checked_values"] += len(keys)
            totals["checked_bytes"] += checked_bytes
            totals["bad_values"] += len(bad)
            totals["bad_keys"] = [*totals["bad_keys"], *(key.decode() for key in bad)][:100]
            stats.checksum_failures += len(bad)
            if drop:
                totals["dropped_values"] += await fleet.call(
                    server, "admin", fleet.blocks.delete, bad
                )
            yield totals


def _check_values(
    server: Server, fleet: Fleet, redis_keys: Sequence[bytes]
) -> tuple[int, list[bytes]]:
    """The bytes read, and the keys whose values fail their checksums. It blocks."""
    scratch = memoryview(bytearray(value.HEADER_BYTES + value.PART_BYTES))
    checked_bytes, bad = 0, []

    def is_sound(key: bytes, wire: Wire) -> bool:
        nonlocal checked_bytes
        if (length := wire.value_length()) is None:
            return True
        checked_bytes += max(length, 0)
        if not 0 <= length <= len(scratch):
            wire.skip_value(length)
            return False
        wire.value_into(stored := scratch[:length])
        parsed = fleet.blocks.space.parse(key)
        assert parsed
        header, payload = stored[: value.HEADER_BYTES], stored[value.HEADER_BYTES :]
        return value.check_header(bytes(header), *parsed, payload) is not None

    with server.wire() as wire:
        for key in redis_keys:
            wire.send(request := [command(b"GET", key)])
            check = partial(is_sound, key)
            try:
                sound = check(wire)
            except ReplyError as error:
                sound = fleet.topology.follow(server, error, "admin", request, check)
            if not sound:
                bad.append(key)
    return checked_bytes, bad
