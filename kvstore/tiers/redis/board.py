"""The few small hashes through which the nodes of one Redis tell each other things."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import redis

from kvstore.core.errors import AccessError
from kvstore.tiers.redis.fleet import Fleet
from kvstore.tiers.redis.server import Server

_VERSION = b"version"
# Other errors, such as a redirect or a full memory, pass.
_LASTING_ERRORS = "unknown command", "WRONGTYPE"


class RedisBoard:
    """Implements `Board`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # The braces put them all on one shard of a Cluster.
        self._prefix = fleet.blocks.space.prefix + b"{fleet}:"

    async def versions(self, names: Sequence[str]) -> list[str]:
        def ask(pipe: Any) -> None:
            for name in names:
                pipe.hget(self._key(name), _VERSION)

        return [_text(version or b"") for version in await self._run(ask)]

    async def read(self, name: str) -> tuple[str, dict[str, Any]]:
        (fields,) = await self._run(lambda pipe: pipe.hgetall(self._key(name)))
        version, records = fields.pop(_VERSION, b""), {}
        for field, text in fields.items():
            with suppress(ValueError):
                if isinstance(record := json.loads(text), dict):
                    records[_text(field)] = record
        return _text(version), records

    async def post(self, name: str, records: Mapping[str, Any]) -> None:
        kept = {
            field: json.dumps(record) for field, record in records.items() if record is not None
        }

        def write(pipe: Any) -> None:
            if removed := records.keys() - kept.keys():
                pipe.hdel(self._key(name), *removed)
            pipe.hset(self._key(name), mapping=kept | {_VERSION.decode(): secrets.token_hex(8)})

        await self._run(write)

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    async def _run(self, queue: Callable[[Any], object]) -> Any:
        def run(server: Server) -> Any:
            pipe = server.client.pipeline(transaction=False)
            queue(pipe)
            try:
                return pipe.execute()
            except redis.ResponseError as error:
                is_denied = isinstance(error, redis.exceptions.NoPermissionError)
                if is_denied or any(text in str(error) for text in _LASTING_ERRORS):
                    key = _text(self._prefix)
                    raise AccessError(
                        f"Redis refuses our hashes {key}*: see `kvstore doctor`"
                    ) from None
                raise

        await self._fleet.all_servers()
        return await self._fleet.call(self._fleet.topology.owner(self._prefix), "admin", run)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
