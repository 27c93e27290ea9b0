"""What operators do to Redis: list, scan, verify and delete. It works on every shard."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

import redis

from kvstore.core.errors import UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.tiers.redis import value
from kvstore.tiers.redis.resp import ReplyError, Wire, command
from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.tier import RemoteTier


async def list_described(remote: RemoteTier) -> list[Namespace]:
    """In an outage, none."""
    key, found = remote.blocks.space.descriptions, []

    def read(server: Server) -> None:
        with suppress(redis.ResponseError):
            for _, text in server.client.hscan_iter(key):
                with suppress(ValueError, TypeError, AttributeError):
                    fields = json.loads(text)
                    if all(isinstance(field, str) for field in fields.values()):
                        found.append(Namespace(fields))

    with suppress(UnavailableError):
        await remote.call(remote.topology.owner(key), "admin", read)
    return found


async def scan(
    remote: RemoteTier, namespace_id: str | None
) -> AsyncIterator[tuple[Server, list[bytes]]]:
    """Our blocks' Redis keys, a page at a time."""
    space = remote.blocks.space

    def page(server: Server, cursor: int) -> tuple[int, list[bytes]]:
        cursor, keys = server.client.scan(cursor, match=space.pattern(namespace_id), count=1000)
        return cursor, [key for key in keys if space.parse(key)]

    for server in await remote.all_servers():
        cursor = None
        while cursor != 0:
            cursor, keys = await remote.call(server, "admin", page, cursor or 0)
            yield server, keys


async def clear(remote: RemoteTier, namespace_id: str | None) -> int:
    """Returns the number of values deleted."""
    deleted, key = 0, remote.blocks.space.descriptions
    async for server, keys in scan(remote, namespace_id):
        deleted += await remote.call(server, "admin", remote.blocks.delete, keys)
    words = (b"HDEL", key, namespace_id.encode()) if namespace_id else (b"UNLINK", key)
    owner = remote.topology.owner(key)
    await remote.call(owner, "admin", remote.blocks.ask, "admin", [command(*words)])
    remote.described.clear()
    return deleted


def verify(
    server: Server, remote: RemoteTier, redis_keys: Sequence[bytes]
) -> tuple[int, list[bytes]]:
    """The bytes read, and the keys whose values fail their checksums. It blocks."""
    scratch = memoryview(bytearray(value.HEADER_BYTES + value.PART_BYTES))
    checked_bytes, bad = 0, []

    def is_sound(key: bytes, wire: Wire) -> bool:
        nonlocal checked_bytes
        try:
            length = wire.value_length()
        except ReplyError as error:
            if str(error).startswith("WRONGTYPE"):
                return False
            raise
        if length is None:
            return True
        checked_bytes += length
        if length > len(scratch):
            wire.skip_value(length)
            return False
        wire.value_into(stored := scratch[:length])
        parsed = remote.blocks.space.parse(key)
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
                sound = remote.topology.follow(server, error, "admin", request, check)
            if not sound:
                bad.append(key)
    return checked_bytes, bad
