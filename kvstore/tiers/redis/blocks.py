"""Blocks on one Redis server. Every call blocks, and is safe on any thread."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice

from kvstore.core.errors import UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.core.tenants import NO_TENANT, Ruling, is_among
from kvstore.core.tiers import Interrupt, Judge, serve_all
from kvstore.tiers.redis import value
from kvstore.tiers.redis.presence import Presence
from kvstore.tiers.redis.resp import Buffer, ReplyError, Wire, bulk, command
from kvstore.tiers.redis.server import Purpose, Server
from kvstore.tiers.redis.topology import Topology, is_redirect

_ABSENT = b""
# Unread replies take Redis's memory and slow it down.
LEAST_IN_FLIGHT = 6 << 20


class RedisBlocks:
    def __init__(self, topology: Topology, key_prefix: str, ttl: float) -> None:
        self.space = value.KeySpace(key_prefix)
        self._topology = topology
        self._ttl_ms = max(int(ttl * 1000), 1) if ttl else 0
        self._presence = partial(Presence, topology, self.space)
        self._renewal = (b"PEXPIRE", b"%d" % self._ttl_ms) if self._ttl_ms else (b"TOUCH",)

    def exist(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> list[bool]:
        with server.wire() as wire:
            return self._presence(server, wire, namespace).are_held(keys)

    def renew(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> list[bool]:
        """As `exist`, and counts as a use for the lifetime and for Redis's own eviction."""
        with server.wire() as wire:
            return self._presence(server, wire, namespace, "write", self._renewal).are_held(keys)

    def count_leading(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> int:
        with server.wire() as wire:
            return self._presence(server, wire, namespace).count_leading(keys)

    def read(
        self,
        server: Server,
        namespace: Namespace,
        keys: Sequence[bytes],
        targets: Sequence[memoryview],
        report: Callable[[int, bool], None],
        bytes_in_flight: int,
        interrupt: Interrupt | None = None,
        judge: Judge = serve_all,
    ) -> int:
        """Fill the targets, reporting each one's position and whether it is sound.

        Returns the number of corrupt blocks. They are deleted, so that they can be stored again.
        """
        cuts, corrupt = value.cuts_of(namespace.block_bytes), 0
        left: Sequence[int] = range(len(keys))
        doomed: list[bytes] = []
        with server.wire() as wire, (interrupt or Interrupt()).covering(wire.hang_up):
            for cut in cuts:
                asked, left, parts = left, (unread := []), len(cut.labels)
                names = cut.names(namespace.id, [keys[at] for at in asked])
                blocks = [cut.split(targets[at]) for at in asked]
                values = self._read_values(server, wire, names, blocks, bytes_in_flight)
                for number, position in enumerate(asked):
                    writers = set(islice(values, parts))
                    ruling = None
                    if None in writers:
                        ruling, corrupt = Ruling.DELETE, corrupt + 1
                    elif len(writers) > 1 and _ABSENT not in writers:
                        # Two wrote it at once. Their KV can differ, so their parts make no block.
                        ruling = Ruling.DELETE
                    elif _ABSENT not in writers:
                        ruling = judge(position, value.tenant_in(writers.pop() or b""))
                    if ruling is Ruling.DELETE:
                        doomed += names[number * parts : (number + 1) * parts]
                    if ruling is Ruling.SERVE or cut is cuts[-1]:
                        report(position, ruling is Ruling.SERVE)
                    else:
                        unread.append(position)
        with suppress(ReplyError, UnavailableError):  # A replica refuses, and reads still work.
            self.delete(server, [self.space.prefix + name for name in doomed])
        return corrupt

    def write(
        self,
        server: Server,
        namespace: Namespace,
        keys: Sequence[bytes],
        sources: Sequence[memoryview],
        tenants: Sequence[bytes] = (),
    ) -> int:
        """Store the blocks that the server lacks, and return how many that was."""
        requests: list[list[Buffer]] = []
        parts = len(value.cuts_of(namespace.block_bytes)[0].labels)
        with server.wire() as wire:
            presence = self._presence(server, wire, namespace, "write", self._renewal)
            lacking = [at for at, cut in enumerate(presence.cuts_holding(keys)) if not cut]
            if not lacking:
                return 0
            sent = unsent_bytes = 0
            for at in lacking:
                writer = value.new_writer(tenants[at] if tenants else NO_TENANT)
                for request in self._set_requests(namespace, keys[at], sources[at], writer):
                    requests.append(request)
                    unsent_bytes += len(request[1])
                    # Sent while the checksum has it in the CPU's cache.
                    if unsent_bytes >= 1 << 20 and not _strands_last_part(len(requests), parts):
                        wire.send(list(chain.from_iterable(requests[sent:])))
                        sent, unsent_bytes = len(requests), 0
            wire.send(list(chain.from_iterable(requests[sent:])))
            for request in requests:
                try:
                    wire.status()
                except ReplyError as error:
                    self._topology.follow(server, error, "write", request, Wire.status)
        server.note_write()
        return len(lacking)

    def delete_of_tenants(
        self, server: Server, redis_keys: Sequence[bytes], tenants: Collection[bytes]
    ) -> int:
        """Those of these values that an erasure of the tenants takes."""
        where = [b"%d" % offset for offset in value.TENANT_RANGE]
        requests = [command(b"GETRANGE", key, *where) for key in redis_keys]
        theirs = []
        with server.wire() as wire, without_touching(wire):
            wire.send(requests)
            for key, request in zip(redis_keys, requests, strict=True):
                try:
                    tenant = _read_tenant(wire)
                except ReplyError as error:
                    tenant = self._topology.follow(server, error, "admin", [request], _read_tenant)
                if is_among(tenant, tenants):
                    theirs.append(key)
        return self.delete(server, theirs)

    def delete(self, server: Server, redis_keys: Sequence[bytes]) -> int:
        return sum(self.ask(server, "admin", [command(b"UNLINK", key) for key in redis_keys]))

    def ask(self, server: Server, purpose: Purpose, requests: Sequence[bytes]) -> list[bool]:
        """The answers to commands that each give 0 or 1."""
        if not requests:
            return []
        with server.wire() as wire:
            wire.send([b"".join(requests)])
            counts, errors = wire.counts(len(requests))
        for at, error in errors.items():
            counts[at] = self._topology.follow(server, error, purpose, [requests[at]], Wire.count)
        return list(map(bool, counts))

    def probe(self, server: Server) -> None:
        """A real read, because PING also succeeds for a user who may not touch our keys."""
        keys = [self._topology.tagged_for(server, self.space.prefix)]
        if not self._topology.is_cluster:  # With two slots, a Cluster cannot pass for one server.
            keys.append(self.space.descriptions)
        with server.wire() as wire:
            wire.send([command(b"EXISTS", *keys)])
            try:
                wire.status()
            except ReplyError as error:
                if str(error).startswith("CROSSSLOT"):
                    raise ReplyError("CROSSSLOT: allow this user CLUSTER SLOTS") from None
                if not is_redirect(error):
                    raise

    def _set_requests(
        self, namespace: Namespace, key: bytes, block: memoryview, writer: bytes
    ) -> Iterator[list[Buffer]]:
        lifetime = [b"PX", b"%d" % self._ttl_ms] if self._ttl_ms else []
        start = b"*%d\r\n" % (3 + len(lifetime)) + bulk(b"SET")
        end = b"\r\n" + b"".join(map(bulk, lifetime))
        cut = value.cuts_of(namespace.block_bytes)[0]
        payloads = cut.split(block)
        for part, name in enumerate(cut.names(namespace.id, [key])):
            payload = payloads[part]
            length = b"$%d\r\n" % (value.HEADER_BYTES + len(payload))
            header = value.make_header(name, part, writer, payload)
            yield [start + bulk(self.space.prefix + name) + length + header, payload, end]

    def _read_values(
        self,
        server: Server,
        wire: Wire,
        names: Sequence[bytes],
        blocks: Sequence[Sequence[memoryview]],
        in_flight: int,
    ) -> Iterator[bytes | None]:
        """For each part of each block: its writer's id, or _ABSENT, or None if it is corrupt."""
        if not blocks:
            return
        parts, asked = len(blocks[0]), 0
        window = max(in_flight * parts // sum(map(len, blocks[0])), 1)
        requests = [command(b"GET", self.space.prefix + name) for name in names]
        payloads = chain.from_iterable(map(enumerate, blocks))
        for position, (part, payload) in enumerate(payloads):
            if asked - position <= window // 2 and asked < len(names):
                end = position + window + _strands_last_part(position + window, parts)
                wire.send([b"".join(requests[asked:end])])
                asked = end
            read = partial(_read_value, names[position], part, payload)
            try:
                writer = read(wire)
            except ReplyError as error:
                writer = self._topology.follow(server, error, "read", [requests[position]], read)
            yield writer


@contextmanager
def without_touching(wire: Wire) -> Iterator[None]:
    """Reads in here count as no use, so that a sweep does not upset the order of eviction.

    Redis before 7.2 refuses, as may its ACL. After an error the connection is closed anyway.
    """

    def switch(state: bytes) -> None:
        wire.send([command(b"CLIENT", b"NO-TOUCH", state)])
        with suppress(ReplyError):
            wire.status()

    switch(b"ON")
    yield
    switch(b"OFF")


def _strands_last_part(values: int, parts: int) -> bool:
    """Whether a send that ends after so many values would leave only a block's last one behind.

    That one is often tiny. Kept together, the two seldom get another writer's between them.
    """
    return parts > 1 and values % parts == parts - 1


def _read_tenant(wire: Wire) -> bytes:
    if (length := wire.value_length()) is None or length < 0:
        return NO_TENANT
    wire.value_into(memoryview(start := bytearray(length)))
    return value.tenant_in(bytes(start))


def _read_value(name: bytes, part: int, payload: memoryview, wire: Wire) -> bytes | None:
    if (length := wire.value_length()) is None:
        return _ABSENT
    if length != value.HEADER_BYTES + len(payload):
        wire.skip_value(length)
        return None
    header = bytearray(value.HEADER_BYTES)
    wire.value_into(memoryview(header), payload)
    return value.check_header(bytes(header), name, part, payload)
