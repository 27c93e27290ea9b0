"""Whatever Redis sends: a documented error or a miss, in bounded time and memory.

The fuzzers run in a process of their own, which is this file, under a cap on its address space.
To fuzz for longer, run it with a seed and a number of rounds.
"""

import logging
import random
import re
import resource
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

from kvstore import CacheConfig, UnavailableError
from kvstore.core.namespace import Namespace
from kvstore.tiers.redis import value
from kvstore.tiers.redis.blocks import RedisBlocks
from kvstore.tiers.redis.resp import Wire, bulk
from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.url import RedisUrl

_HEADROOM = 96 << 20
_NAMESPACE = Namespace(
    {"model": "", "block_bytes": "96", "block_size": "1", "hash_algo": "xxhash", "hash_seed": ""}
)
_URL = RedisUrl(CacheConfig(redis_url="redis://127.0.0.1:1"))
_KEYS = [bytes([number]) * 16 for number in range(3)]
_BLOCKS = [bytes(range(start, start + 96)) for start in range(3)]
_PART_BYTES = 64  # So that these blocks are split.


def test_no_value_and_no_reply_does_harm():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr


_NUMBERS = [-2, -1, 0, 47, 80, 112, 16384, 65536, 2**28, 2**29 + 1, 2**63, 10**50]
_HOSTS = [b"", b"?", b"node", b"::1", b"a..b", b"a\0b", b"\xff", b"x" * 300]
_LINES = [b"+OK", b":0", b":1", b"$-1", b"$", b"", b"-", b"-WRONGTYPE", b"-LOADING", b"-\xff", b"_"]


def any_redirect(rng):
    kind, slot = rng.choice([b"MOVED", b"ASK"]), rng.choice([rng.randrange(20000), *_NUMBERS[:4]])
    return b"-%b %d %b:%d\r\n" % (kind, slot, rng.choice(_HOSTS), rng.randrange(80000))


def any_reply(rng):
    if rng.random() < 0.02:
        return b"x" * 70_000
    line, length = rng.choice(_LINES), b"%c%d" % (rng.choice(b"$$*:"), rng.choice(_NUMBERS))
    noise = rng.randbytes(rng.randrange(20))
    return rng.choice([line + b"\r\n", length + b"\r\n", any_redirect(rng), noise])


def any_nesting(rng, depth=3):
    if depth and rng.random() < 0.6:
        return [any_nesting(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([None, *_NUMBERS, *_HOSTS])


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        line_starts = [0, *(match.end() for match in re.finditer(b"\r\n", data))]
        at = rng.choice([rng.randrange(len(data) + 1), rng.choice(line_starts)])
        if at < len(data) and rng.random() < 0.5:
            data[at] ^= 1 << rng.randrange(8)
        else:
            data[at : at + rng.choice([0, 1, 5, 6, 100, 1000])] = any_reply(rng)
    return bytes(data)


def stored_values(writer=b"w" * 16):
    names = value.value_names(_NAMESPACE.id, _KEYS, 2)
    payloads = [part for block in _BLOCKS for part in value.cuts_of(96)[0].split(memoryview(block))]
    return [
        value.make_header(name, at % 2, writer, payload) + payload
        for at, (name, payload) in enumerate(zip(names, payloads, strict=True))
    ]


class Script:
    """In place of a socket: it gives some bytes, a piece at a time, and then hangs up."""

    def __init__(self, rng, data):
        piece = rng.choice([1, 7, 1 << 20])
        self._data, self._piece, self._hung_up = memoryview(data), piece, False

    def recv(self, size):
        assert not self._hung_up, "read again after the end, which could go on for ever"
        size = min(size, max(self._piece, len(self._data) // 200))
        data, self._data = bytes(self._data[:size]), self._data[size:]
        self._hung_up = not data
        return data

    def recv_into(self, target, *_):
        data = self.recv(len(target))
        target[: len(data)] = data
        return len(data)

    def sendmsg(self, buffers):
        return sum(map(len, buffers))

    def settimeout(self, *_):
        pass

    setsockopt = settimeout


@contextmanager
def scripted_cluster(rng, streams):
    """Each connection gets the next stream. No socket is opened, wherever a redirect points."""
    streams = iter(streams)

    @contextmanager
    def wire(server):
        host, port = server.place
        assert host.encode("idna") and "\0" not in host and 0 < port < 65536, "not an address"
        yield (opened := Wire(Script(rng, next(streams, b"")), timeout=60))
        opened.finish()

    topology = Topology(_URL)
    server = topology._server(_URL.seeds[0])
    topology._adopt([server], [server] * 16384)
    with (
        mock.patch.object(Server, "wire", wire),
        suppress(UnavailableError),
        server.guard("read"),
    ):
        yield RedisBlocks(topology, "kvstore", 0), server


def read(rng, streams):
    """The positions that were reported sound, once their bytes have been checked."""
    targets, sound = [memoryview(bytearray(96)) for _ in _KEYS], []

    def report(position, is_sound):
        if is_sound:
            assert targets[position] == _BLOCKS[position], "a damaged block was accepted"
            sound.append(position)

    with scripted_cluster(rng, streams) as (blocks, server):
        blocks.read(server, _NAMESPACE, _KEYS, targets, report, 1 << 20)
    return sound


def a_damaged_value_fails_its_check(rng):
    name, original = value.value_names(_NAMESPACE.id, _KEYS, 2)[0], stored_values()[0]
    data = damaged(rng, original)
    header, payload = data[: value.HEADER_BYTES], memoryview(data)[value.HEADER_BYTES :]
    assert (value.check_header(header, name, 0, payload) is None) == (data != original)


def a_damaged_or_misplaced_value_costs_only_its_own_block(rng):
    values, at = stored_values(), rng.randrange(6)
    original, misplaced = values[at], rng.choice(values + stored_values(b"x" * 16))
    values[at] = rng.choice([misplaced, damaged(rng, original)])
    expected = [block for block in range(3) if block != at // 2 or values[at] == original]
    assert read(rng, [b"".join(map(bulk, values))]) == expected


def a_damaged_stream_gives_no_wrong_block(rng):
    read(rng, [damaged(rng, b"".join(map(bulk, stored_values())))])


def redirects_end(rng):
    values, at = list(map(bulk, stored_values())), rng.randrange(6)
    hops = [rng.choice([any_redirect, any_redirect, any_reply])(rng) for _ in range(at + 1)]
    hops, values[at] = [*hops[1:], values[at]], hops[0]
    read(rng, [b"".join(values), *(b"+OK\r\n" + hop for hop in hops)])


def lookups_and_writes_take_any_replies(rng):
    streams = [damaged(rng, b":1\r\n" * count) for count in (6, 2, 2)]
    with scripted_cluster(rng, streams) as (blocks, server):
        assert 0 <= blocks.count_leading(server, _NAMESPACE, _KEYS) <= len(_KEYS)
    with scripted_cluster(rng, [b":0\r\n" * 6 + streams[0], *streams]) as (blocks, server):
        blocks.write(server, _NAMESPACE, _KEYS, list(map(memoryview, _BLOCKS)))
    with scripted_cluster(rng, [damaged(rng, b":1\r\n" * 6 + b":2\r\n" * 70)]) as (blocks, server):
        assert 0 <= blocks.count_leading(server, _NAMESPACE, _KEYS[:1] * 70) <= 70
    with scripted_cluster(rng, [any_reply(rng)]) as (blocks, server):
        blocks.probe(server)


def counts_and_errors_keep_their_places(rng):
    sent = rng.choices([b":0", b":1", b":9", b":128", b"-", b"-1", b"-ERR 0"], k=rng.randrange(9))
    wire = Wire(Script(rng, b"".join(line + b"\r\n" for line in sent)), timeout=60)
    counts, errors = wire.counts(len(sent))
    wire.finish()
    assert counts == [int(line[1:]) if line[:1] == b":" else 0 for line in sent]
    assert list(errors) == [at for at, line in enumerate(sent) if line.startswith(b"-")]


def any_list_of_slots_gives_a_topology_or_an_outage(rng):
    ranges = [
        [*rng.choices(_NUMBERS, k=2), [rng.choice(_HOSTS), rng.choice(_NUMBERS), b"id"]]
        for _ in range(rng.randrange(3))
    ]
    reply, topology = rng.choice([ranges, any_nesting(rng)]), Topology(_URL)
    topology._server(_URL.seeds[0]).client.execute_command = lambda *_: reply
    with suppress(UnavailableError):
        topology.discover()
        assert sum(map(len, topology.share_out(_KEYS).values())) == len(_KEYS)


_FUZZERS = [
    a_damaged_value_fails_its_check,
    a_damaged_or_misplaced_value_costs_only_its_own_block,
    a_damaged_stream_gives_no_wrong_block,
    redirects_end,
    lookups_and_writes_take_any_replies,
    counts_and_errors_keep_their_places,
    any_list_of_slots_gives_a_topology_or_an_outage,
]


def main(seed=0, rounds=400):
    logging.disable()
    value.PART_BYTES = _PART_BYTES
    socket.getaddrinfo = None  # Nothing here may connect.
    assert read(random.Random(0), [b"".join(map(bulk, stored_values()))]) == [0, 1, 2]
    if sys.platform == "linux":  # Elsewhere the limit is not enforced.
        cap = psutil.Process().memory_info().vms + _HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for number in range(rounds):
        for fuzzer in _FUZZERS:
            try:
                fuzzer(random.Random(f"{seed} {number}"))
            except Exception as error:
                error.add_note(f"in round {number} of seed {seed}")
                raise


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
