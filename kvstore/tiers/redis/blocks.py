"""Blocks on one Redis server. Every call blocks, and is safe on any thread."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from kvstore.core.errors import UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.core.tenants import NO_TENANT, Ruling, is_among
from kvstore.core.tiers import Interrupt, Judge, serve_all
from kvstore.tiers.redis import value
from kvstore.tiers.redis.resp import Buffer, ReplyError, Wire, bulk, command
from kvstore.tiers.redis.server import Purpose, Server
from kvstore.tiers.redis.topology import Topology, is_redirect

_ABSENT = b""
# A lookup asks for this many keys first, since most misses are at a chain's start. On a hit, the
# extra round trip is small beside the time to load a long chain.
_FIRST_KEYS = 32
_KEYS_PER_EXISTS = 128


class RedisBlocks:
    def __init__(self, topology: Topology, key_prefix: str, ttl: float) -> None:
        self.space = value.KeySpace(key_prefix)
        self._topology = topology
        self._ttl_ms = max(int(ttl * 1000), 1) if ttl else 0

    def exist(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> list[bool]:
        return self._ask_blocks(server, "lookup", namespace, keys, b"EXISTS")

    def renew(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> list[bool]:
        """As `exist`, and counts as a use for the lifetime and for Redis's own eviction."""
        words = (b"PEXPIRE", b"%d" % self._ttl_ms) if self._ttl_ms else (b"TOUCH",)
        return self._ask_blocks(server, "write", namespace, keys, *words)

    def count_leading(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> int:
        def leading(start: int, stop: int) -> int:
            return start + [*self.exist(server, namespace, keys[start:stop]), False].index(False)

        if len(keys) <= 2 * _KEYS_PER_EXISTS:
            return leading(0, len(keys))
        if (count := leading(0, _FIRST_KEYS)) < _FIRST_KEYS:
            return count
        if self._topology.is_cluster:  # It refuses a command whose keys lie in several slots.
            return leading(count, len(keys))
        count += self._count_in_runs(server, namespace, keys[count:])
        return leading(count, min(count + _KEYS_PER_EXISTS, len(keys)))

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
        parts = value.count_parts(namespace.block_bytes)
        names = value.value_names(namespace.id, keys, parts)
        corrupt: list[bytes] = []
        erased: list[bytes] = []
        with server.wire() as wire, (interrupt or Interrupt()).covering(wire.hang_up):
            blocks = list(map(value.split, targets))
            values = self._read_values(server, wire, names, blocks, bytes_in_flight)
            for position in range(len(targets)):
                writers = set(islice(values, parts))
                # Two writers' KV for the same tokens can differ, so parts of both make no block.
                sound = len(writers) == 1 and _ABSENT not in writers and None not in writers
                if not sound and (None in writers or _ABSENT not in writers):
                    corrupt += names[position * parts : (position + 1) * parts]
                ruling = judge(position, value.tenant_in(writers.pop() or b"")) if sound else None
                if ruling is Ruling.DELETE:
                    erased += names[position * parts : (position + 1) * parts]
                report(position, ruling is Ruling.SERVE)
        with suppress(ReplyError, UnavailableError):  # A replica refuses, and reads still work.
            self.delete(server, [self.space.prefix + name for name in corrupt + erased])
        return len(corrupt) // parts

    def write(
        self,
        server: Server,
        namespace: Namespace,
        keys: Sequence[bytes],
        sources: Sequence[memoryview],
        tenants: Sequence[bytes] = (),
    ) -> int:
        """Store the blocks that the server lacks, and return how many that was."""
        lacking = [at for at, held in enumerate(self.renew(server, namespace, keys)) if not held]
        if not lacking:
            return 0
        requests: list[list[Buffer]] = []
        with server.wire() as wire:
            sent = unsent_bytes = 0
            for at in lacking:
                writer = value.new_writer(tenants[at] if tenants else NO_TENANT)
                for request in self._set_requests(namespace, keys[at], sources[at], writer):
                    requests.append(request)
                    unsent_bytes += len(request[1])
                    # Sent while the checksum has it in the CPU's cache.
                    if unsent_bytes >= 1 << 20:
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

    def verify(self, server: Server, redis_keys: Sequence[bytes]) -> tuple[int, list[bytes]]:
        """The bytes read, and the keys whose values fail their checksums."""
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
            parsed = self.space.parse(key)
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
                    sound = self._topology.follow(server, error, "admin", request, check)
                if not sound:
                    bad.append(key)
        return checked_bytes, bad

    def delete_of_tenants(
        self, server: Server, redis_keys: Sequence[bytes], tenants: Collection[bytes]
    ) -> int:
        """Those of these values that an erasure of the tenants takes."""
        where = [b"%d" % offset for offset in value.TENANT_RANGE]
        requests = [command(b"GETRANGE", key, *where) for key in redis_keys]
        theirs = []
        with server.wire() as wire:
            # Or every value would count as just used. Redis before 7.2 refuses, as may its ACL.
            wire.send([command(b"CLIENT", b"NO-TOUCH", b"ON"), *requests])
            with suppress(ReplyError):
                wire.status()
            for key, request in zip(redis_keys, requests, strict=True):
                try:
                    tenant = _read_tenant(wire)
                except ReplyError as error:
                    tenant = self._topology.follow(server, error, "admin", [request], _read_tenant)
                if is_among(tenant, tenants):
                    theirs.append(key)
            wire.send([command(b"CLIENT", b"NO-TOUCH", b"OFF")])
            with suppress(ReplyError):
                wire.status()
        return self.delete(server, theirs)

    def delete(self, server: Server, redis_keys: Sequence[bytes]) -> int:
        return sum(self.ask(server, "admin", [command(b"UNLINK", key) for key in redis_keys]))

    def ask(self, server: Server, purpose: Purpose, requests: Sequence[bytes]) -> list[bool]:
        """The answers to commands that each give 0 or 1."""
        return self._ask(server, purpose, b"".join(requests), len(requests), requests.__getitem__)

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
        payloads = value.split(block)
        for part, name in enumerate(value.value_names(namespace.id, [key], len(payloads))):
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
        window, asked = max(in_flight // len(blocks[0][0]), 1), 0
        requests = [command(b"GET", self.space.prefix + name) for name in names]
        payloads = chain.from_iterable(map(enumerate, blocks))
        for position, (part, payload) in enumerate(payloads):
            if asked - position <= window // 2 and asked < len(names):
                wire.send([b"".join(requests[asked : position + window])])
                asked = position + window
            read = partial(_read_value, names[position], part, payload)
            try:
                writer = read(wire)
            except ReplyError as error:
                writer = self._topology.follow(server, error, "read", [requests[position]], read)
            yield writer

    def _count_in_runs(self, server: Server, namespace: Namespace, keys: Sequence[bytes]) -> int:
        """The blocks before the first run that lacks one. A command gives only a run's count."""
        parts = value.count_parts(namespace.block_bytes)
        runs = [keys[at : at + _KEYS_PER_EXISTS] for at in range(0, len(keys), _KEYS_PER_EXISTS)]
        with server.wire() as wire:
            wire.send(
                [
                    b"*%d\r\n" % (1 + len(run) * parts)
                    + bulk(b"EXISTS")
                    + self._encode_keys(namespace, run, b"", b"")
                    for run in runs
                ]
            )
            whole = [wire.status() == b":%d" % (len(run) * parts) for run in runs]
        return min([*whole, False].index(False) * _KEYS_PER_EXISTS, len(keys))

    def _ask_blocks(
        self,
        server: Server,
        purpose: Purpose,
        namespace: Namespace,
        keys: Sequence[bytes],
        verb: bytes,
        *arguments: bytes,
    ) -> list[bool]:
        """Whether the command gave 1 for every part of each block."""
        if not keys:
            return []
        parts = value.count_parts(namespace.block_bytes)
        start = b"*%d\r\n" % (2 + len(arguments)) + bulk(verb)
        requests = self._encode_keys(namespace, keys, start, b"".join(map(bulk, arguments)))

        def request(position: int) -> bytes:
            part, at = divmod(position, len(keys))
            name = value.value_names(namespace.id, [keys[at]], parts)[part]
            return command(verb, self.space.prefix + name, *arguments)

        flags = self._ask(server, purpose, requests, parts * len(keys), request)
        return flags if parts == 1 else [all(flags[at :: len(keys)]) for at in range(len(keys))]

    def _ask(
        self,
        server: Server,
        purpose: Purpose,
        requests: bytes,
        count: int,
        request: Callable[[int], bytes],
    ) -> list[bool]:
        if not count:
            return []
        with server.wire() as wire:
            wire.send([requests])
            flags, errors = wire.flags(count)
        for position, error in errors.items():
            again = [request(position)]
            flags[position] = self._topology.follow(server, error, purpose, again, Wire.flag)
        return flags

    def _encode_keys(
        self, namespace: Namespace, keys: Sequence[bytes], start: bytes, end: bytes
    ) -> bytes:
        """Each value's Redis key between `start` and `end`: all first parts, then all second ones.

        All keys of a namespace have one length, so this needs no Python loop over them.
        """
        size, pieces = len(keys[0]), []
        in_hex = b"".join(keys).hex(" ", size).encode()
        for part in range(value.count_parts(namespace.block_bytes)):
            before, after = self.space.around_key(namespace.id, part)
            before = b"%b$%d\r\n%b" % (start, len(before) + 2 * size + len(after), before)
            after += b"\r\n" + end
            pieces += [before, in_hex.replace(b" ", after + before), after]
        return b"".join(pieces)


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
