"""Seals prove that a Cluster's replica has missed no erasure and no clear.

A seal is a random value. It is first stored on every shard as a copy, and only then as each shard's
own. A sweep deletes its blocks, and then all the copies. So if a replica's own seal equals the copy
on another shard's primary, every finished sweep came before that seal, and the replica has had it.
Each starts with a higher number than the last, which tells who is behind where primaries disagree.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

import redis

from kvstore.core.errors import UnavailableError
from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.topology import Topology

Kind = Literal["own", "copy"]
# A shard keeps its seals under the first of these hash tags that it owns. Nodes can disagree on
# which that is while slots move, so a sweep deletes the copies under all of them.
_TAGS = [b"{%d}" % number for number in range(1024)]


class Held(NamedTuple):
    own: bytes | None
    copy: bytes | None

    def is_behind(self, other: "Held") -> bool:
        """Whether the other's seal is a later one, which went to all shards but never came here."""
        is_other_complete = other.own == other.copy != self.copy
        return bool(self.own) and is_other_complete and _number(self.own) < _number(other.own)


def new_seal(present: Iterable[Held]) -> bytes:
    """The clock keeps the numbers rising even if every shard has lost its seal."""
    number = max(time.time_ns(), *(_number(held.own) + 1 for held in present))
    return b"%016x%b" % (number, secrets.token_hex(8).encode())


def _number(seal: bytes | None) -> int:
    with suppress(ValueError):
        return int((seal or b"")[:16], 16)
    return 0


class Seals:
    """Calls that take a server block, and are safe on any thread."""

    def __init__(self, topology: Topology, prefix: bytes) -> None:
        self._topology, self._prefix = topology, prefix

    def read(self, server: Server, kind: Kind) -> bytes | None:
        """A replica that refuses counts as down. A primary that does is left in use."""
        key = self._key_on(server, kind)
        try:
            seal = key and server.client.get(key)
        except redis.ResponseError as error:
            if server.primary:
                raise
            if isinstance(error, redis.exceptions.MovedError):
                self._topology.note_change()
            # Taken for a missing seal, this would bring a new one, and disown the new primary.
            raise UnavailableError(f"Redis at {server.name} does not show its seal") from None
        return seal if isinstance(seal, bytes) else None

    def read_both(self, server: Server) -> Held:
        return Held(self.read(server, "own"), self.read(server, "copy"))

    def write(self, server: Server, kind: Kind, seal: bytes) -> bool:
        """False if the server refuses, as a full one may."""
        with suppress(redis.ResponseError):
            key = self._key_on(server, kind)
            return not key or bool(server.client.set(key, seal))
        return False

    def delete_own(self, server: Server) -> None:
        if key := self._key_on(server, "own"):
            server.client.unlink(key)

    def keys_of_copies(self) -> dict[Server | None, list[bytes]]:
        keys = defaultdict(list)
        for tag in _TAGS:
            keys[self._topology.owner(tag)].append(self._key("copy", tag))
        return keys

    def _key_on(self, server: Server, kind: Kind) -> bytes | None:
        owned = (tag for tag in _TAGS if self._topology.owner(tag) is (server.primary or server))
        return next((self._key(kind, tag) for tag in owned), None)

    def _key(self, kind: Kind, tag: bytes) -> bytes:
        return b"%bseal:%b:%b" % (self._prefix, tag, kind.encode())
