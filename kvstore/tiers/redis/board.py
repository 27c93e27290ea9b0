"""The few small hashes through which the nodes of one Redis tell each other things."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import redis

from kvstore.core.errors import AccessError
from kvstore.core.tiers import Changes
from kvstore.tiers.redis.fleet import Fleet
from kvstore.tiers.redis.server import Server

T = TypeVar("T")

_VERSION = b"version"
# Other errors, such as a redirect or a full memory, pass.
_LASTING_ERRORS = "unknown command", "WRONGTYPE"


class RedisBoard:
    """Implements `Board`. Records are parsed on Redis's thread, since there may be many."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # The braces put them all on one shard of a Cluster.
        self._prefix = fleet.blocks.space.prefix + b"{fleet}:"
        # Each hash as `changes` last found it.
        self._seen: dict[str, dict[bytes, bytes]] = {}
        self._expected: dict[str, set[bytes]] = {}

    async def poll(self, names: Sequence[str], other: str, field: str) -> tuple[list[str], bool]:
        def ask(client: Any) -> list[bytes | None]:
            pipe = client.pipeline(transaction=False)
            for name in names:
                pipe.hget(self._key(name), _VERSION)
            return list(pipe.hget(self._key(other), field).execute())

        *versions, record = await self._run(ask)
        now = zip(names, versions, strict=True)
        stale = [name for name, version in now if version != self._seen.get(name, {}).get(_VERSION)]
        return [*stale, *filter(self._expected.get, names)], record is not None

    async def changes(self, name: str) -> Changes:
        expected = set(self._expected.get(name, ()))
        before = self._seen.get(name, {}) | dict.fromkeys(expected, b"")

        def ask(client: Any) -> Any:
            fields = client.hgetall(self._key(name))
            changed = _parse({x: text for x, text in fields.items() if before.get(x) != text})
            return fields, changed, [_text(field) for field in before.keys() - fields.keys()]

        self._seen[name], changed, removed = await self._run(ask)
        self._expected.get(name, set()).difference_update(expected)
        return Changes(changed, removed, was_lost=_VERSION not in self._seen[name])

    def expect(self, name: str, field: str) -> None:
        self._expected.setdefault(name, set()).add(field.encode())

    async def read(self, name: str) -> dict[str, Any]:
        return await self._run(lambda client: _parse(client.hgetall(self._key(name))))

    async def post(self, name: str, records: Mapping[str, Any]) -> None:
        def write(client: Any) -> None:
            pipe = client.pipeline(transaction=False)
            kept = {x: json.dumps(record) for x, record in records.items() if record is not None}
            if removed := records.keys() - kept.keys():
                pipe.hdel(self._key(name), *removed)
            pipe.hset(self._key(name), mapping=kept | {_VERSION.decode(): secrets.token_hex(8)})
            pipe.execute()

        await self._run(write)

    async def check_rights(self) -> None:
        """To all that an erasure's leader does. The key that it tries does not exist."""

        def attempt(client: Any) -> None:
            key, pipe = self._key("nothing"), client.pipeline(transaction=False)
            pipe.hget(key, _VERSION).hgetall(key).hdel(key, _VERSION).getrange(key, 0, 0)
            pipe.unlink(key).scan(0, count=1).execute()

        await self._run(attempt)

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    async def _run(self, work: Callable[[Any], T]) -> T:
        def run(server: Server) -> T:
            try:
                return work(server.client)
            except redis.ResponseError as error:
                is_denied = isinstance(error, redis.exceptions.NoPermissionError)
                if is_denied or any(text in str(error) for text in _LASTING_ERRORS):
                    raise AccessError(
                        f"Redis refuses a command on {_text(self._prefix)}*: run `kvstore doctor`"
                    ) from None
                raise

        await self._fleet.discovered()
        return await self._fleet.call(self._fleet.topology.owner(self._prefix), "admin", run)


def _parse(fields: Mapping[bytes, bytes]) -> dict[str, Any]:
    records = {}
    for field, text in fields.items():
        with suppress(ValueError, RecursionError):
            if field != _VERSION:
                records[_text(field)] = json.loads(text)
    return records


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
