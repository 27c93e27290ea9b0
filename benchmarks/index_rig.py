"""A real service of tiny blocks, an engine that copies nothing, and a process that pings."""

import multiprocessing
import os
import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from typing import Any
from urllib.request import urlopen

import psutil

from kvstore.client.admin_client import AdminClient
from kvstore.client.link import HostLease, Link, Listener
from kvstore.config import CacheConfig
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.session import Identity, Shard
from kvstore.core.tenants import tenant_of
from kvstore.engine.private_service import PrivateService
from kvstore.tools.local_redis import free_port
from kvstore.v1 import session_pb2
from kvstore.wire import framing

BLOCK_BYTES, TIMEOUT = 64, 300
_KEYS_A_REQUEST = 4096


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads. This is the clock that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def dead_redis(stack: ExitStack) -> str:
    """The URL of a port that is ours, and refuses connections."""
    holder = stack.enter_context(socket.socket())
    holder.bind(("127.0.0.1", 0))
    return f"redis://127.0.0.1:{holder.getsockname()[1]}"


def new_chain(length: int, salt: str | None = None) -> Span:
    data = os.urandom(32 * length)
    return Span([data[at : at + 32] for at in range(0, len(data), 32)], None, tenant_of(salt))


class Service:
    def __init__(self, stack: ExitStack, blocks: int, **settings: Any) -> None:
        others, self._metrics = set(psutil.Process().children()), f"127.0.0.1:{free_port()}"
        config = CacheConfig(metrics_listen=self._metrics, drain_timeout=0.1, **settings)
        service = stack.enter_context(closing(PrivateService(config, blocks * BLOCK_BYTES)))
        service.ensure_running()
        (self.process,) = set(psutil.Process().children()) - others
        self.admin = stack.enter_context(AdminClient(str(service.address)))
        self.engine_socket = service.address.engine_socket

    def monitor(self) -> None:
        self.admin.status()
        with urlopen(f"http://{self._metrics}/metrics", timeout=TIMEOUT) as reply:
            reply.read()


class Engine:
    def __init__(self, service: Service, name: str = "bench", **fields: str) -> None:
        fields |= {"model": name, "block_size": "16", "hash_algo": "sha256", "hash_seed": ""}
        namespace = Namespace(fields | {"block_bytes": str(BLOCK_BYTES)})
        identity = Identity(name, 1, 0, (namespace,))
        self._link = Link(service.engine_socket, identity, TIMEOUT, lambda *_: None, Listener())
        self.name, self._shard, self.close = name, Shard(0, namespace.id), self._link.close

    def save(self, chain: Span) -> int:
        """Waits for the lower tiers, and returns how many blocks they did not take."""
        dropped: queue.SimpleQueue[int] = queue.SimpleQueue()
        start = batches = 0
        while start < len(chain):
            asked = chain.cut(start, start + _KEYS_A_REQUEST)
            room = self._link.ask_for_room(self._shard, asked).wait()
            assert room.num_keys, "host memory has no room"
            self._link.commit(room, dropped.put)
            start, batches = start + room.num_keys, batches + 1
        return sum(dropped.get(timeout=TIMEOUT) for _ in range(batches))

    def lease(self, chain: Span) -> HostLease:
        """As for a request, which the policy hears of."""
        ended = threading.Event()
        lease: HostLease = HostLease(self._link, lambda: ended.set() if lease.reason else None)
        self._link.fetch(lease, [self._shard], chain, TIMEOUT, 0)
        ended.wait(TIMEOUT)
        return lease

    def track(self, chain: Span) -> None:
        """As an engine with KV events does after each save."""
        self._link.track([self._shard], chain, b"", False, lambda _: None)


class Pinger:
    """A heartbeat on a session takes one turn of the event loop, so its wait is a pause."""

    def __init__(self, stack: ExitStack, service: Service) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        arguments = theirs, service.engine_socket, service.process.pid
        (process := spawn.Process(target=_ping, args=arguments)).start()
        stack.enter_context(self._pipe)
        stack.callback(process.join)
        stack.callback(process.kill)
        self._waits()

    @contextmanager
    def during(self, what: str) -> Iterator[None]:
        self._waits()
        started = time.monotonic()
        yield
        waits = sorted(self._waits())
        (longest, _), usual = waits[-1], waits[len(waits) * 99 // 100][0]
        print(
            f"  {what}, {time.monotonic() - started:.1f} s: the longest of {len(waits)} pings"
            f" {longest * 1000:.1f} ms, the 99th percentile {usual * 1000:.1f},"
            f" the most CPU time in one {max(cpu for _, cpu in waits) * 1000:.1f}",
            flush=True,
        )

    def _waits(self) -> list[tuple[float, float]]:
        """Since the last call: each ping's seconds, and the service's CPU seconds meanwhile."""
        self._pipe.send(None)
        return list(self._pipe.recv())


def _ping(pipe: Connection, path: str, pid: int) -> None:
    ping = framing.frame(session_pb2.EngineMessage(id=1, heartbeat=session_pb2.Heartbeat()))
    waits = []
    with socket.socket(socket.AF_UNIX) as session:
        session.connect(path)
        session.recv(4096)
        while True:
            started, cpu = time.perf_counter(), cpu_seconds(pid)
            session.sendall(ping)
            session.recv(4096)
            waits.append((time.perf_counter() - started, cpu_seconds(pid) - cpu))
            if pipe.poll():
                pipe.recv()
                pipe.send(waits)
                waits = []
            time.sleep(0.0005)
