"""The benchmark's limit for Redis: a socket that moves values and does nothing else."""

import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvstore.tiers.redis.resp import bulk, command
from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.topology import Topology


class BareSockets:
    """One to each shard, each on a thread of its own with an equal share of the values."""

    def __init__(self, topology: Topology, prefix: str, memory: memoryview, size: int) -> None:
        values = [memory[start : start + size] for start in range(0, len(memory), size)]
        servers = topology.servers[: len(values)]
        self._sockets = [
            _BareSocket(
                server,
                topology.tagged_for(server, f"{prefix}:bare:{size}:".encode()),
                values[number :: len(servers)],
            )
            for number, server in enumerate(servers)
        ]

    def write(self, in_flight: int) -> float:
        """Seconds to SET every value, none of which exists."""
        for each in self._sockets:
            each.delete()
        return self._time(lambda each: each.write(in_flight))

    def read(self, in_flight: int) -> float:
        """Seconds to GET every value into its place."""
        return self._time(lambda each: each.read(in_flight))

    def close(self) -> None:
        for each in self._sockets:
            each.close()

    def _time(self, work: Callable[["_BareSocket"], None]) -> float:
        first, *others = self._sockets
        with ThreadPoolExecutor(len(self._sockets)) as threads:
            started = time.perf_counter()
            running = threads.map(work, others)
            work(first)
            list(running)
            return time.perf_counter() - started


class _BareSocket:
    def __init__(self, server: Server, key_start: bytes, values: list[memoryview]) -> None:
        self._client = server.client
        self._connection: Any = self._client.connection_pool.get_connection()
        self._socket: socket.socket = self._connection._sock
        self._socket.settimeout(None)
        self._whole = 0 if isinstance(self._socket, ssl.SSLSocket) else socket.MSG_WAITALL
        self._values = values
        self._keys = [key_start + b"%d" % number for number in range(len(values))]

    def write(self, in_flight: int) -> None:
        reply = memoryview(bytearray(5))
        for number, (key, value) in enumerate(zip(self._keys, self._values, strict=True)):
            self._socket.sendall(b"*5\r\n" + bulk(b"SET") + bulk(key) + b"$%d\r\n" % len(value))
            self._socket.sendall(value)
            self._socket.sendall(b"\r\n" + bulk(b"EX") + bulk(b"3600"))
            if number >= in_flight - 1:
                self._expect(reply, b"+OK\r\n")
        for _ in range(min(in_flight - 1, len(self._keys))):
            self._expect(reply, b"+OK\r\n")

    def read(self, in_flight: int) -> None:
        requests, line = [command(b"GET", key) for key in self._keys], memoryview(bytearray(32))
        self._socket.sendall(b"".join(requests[:in_flight]))
        for number, value in enumerate(self._values):
            self._expect(line, b"$%d\r\n" % len(value))
            self._receive(value)
            self._expect(line, b"\r\n")
            if number + in_flight < len(requests):
                self._socket.sendall(requests[number + in_flight])

    def delete(self) -> None:
        self._client.delete(*self._keys)

    def close(self) -> None:
        self._connection.disconnect()
        self.delete()

    def _expect(self, scratch: memoryview, expected: bytes) -> None:
        # The first bytes alone show a miss, whose reply may be shorter than the expected one.
        for part in (expected[:5], expected[5:]):
            self._receive(scratch[: len(part)])
            if scratch[: len(part)] != part:
                raise ValueError("Redis refused or lost the benchmark's values: lower --size")

    def _receive(self, target: memoryview) -> None:
        while target:
            if not (received := self._socket.recv_into(target, 0, self._whole)):
                raise ConnectionError("Redis closed the connection")
            target = target[received:]
