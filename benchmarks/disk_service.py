"""A real `kvstore serve`, and an engine's session with it that has no device to copy from."""

import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from kvstore.client.admin_client import AdminClient
from kvstore.client.link import HostLease, Link, Listener, Room
from kvstore.core.arena import map_arena
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.session import Identity, Shard

TIMEOUT = 300


def namespace_of(block_bytes: int) -> Namespace:
    fields = {"model": "bench", "block_size": "16", "hash_algo": "sha256", "hash_seed": ""}
    return Namespace(fields | {"block_bytes": str(block_bytes)})


class Service:
    def __init__(self, path: str, process: subprocess.Popen[bytes]) -> None:
        self._path, self._process = path, process
        # gRPC would back off after a refused connection, and the wait would count as ours.
        while not self._listens():
            time.sleep(0.005)
        self.admin = AdminClient(f"unix://{path}")

    @property
    def memory(self) -> int:
        return int(psutil.Process(self._process.pid).memory_info().rss)

    def is_loading(self) -> bool:
        (drive,) = self.admin.status()["disk_health"]["drives"]
        if drive["state"] not in ("loading", "up") or not drive["direct_io"]:
            raise RuntimeError(f"the disk must be up, with direct I/O: {drive}")
        return bool(drive["state"] == "loading")

    def _listens(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError("kvstore serve did not start")
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self._path) == 0


@contextmanager
def serve(host_memory: int, folder: Path | None = None, disk_size: int = 0) -> Iterator[Service]:
    with tempfile.TemporaryDirectory(prefix="kvstore-") as directory:
        path = f"{directory}/kvstore.sock"
        command = [sys.executable, "-m", "kvstore", "serve", "--log-level", "warning"]
        command += ["--listen", f"unix://{path}", "--host-memory", str(host_memory)]
        if folder:
            command += ["--disk-path", str(folder), "--disk-size", str(disk_size)]
        with subprocess.Popen(command) as process:
            try:
                with closing((service := Service(path, process)).admin):
                    yield service
            finally:
                process.terminate()


class Session:
    """Fills and reads the arena's slots in place, so that a time is that of the disk tier alone."""

    def __init__(self, service: Service, namespace: Namespace) -> None:
        identity = Identity("bench", 1, 0, (namespace,))
        path = service.admin.status()["engine_socket"]
        self._link = Link(
            path, identity, TIMEOUT, lambda fd, size, _: map_arena(fd, size), Listener()
        )
        self._arena, self._block_bytes = memoryview(self._link.arena), namespace.block_bytes
        self._shard = Shard(0, namespace.id)
        self._admin = service.admin
        self._saved_at: list[int] = []
        self.close = self._link.close

    def save(self, keys: list[bytes], fill: Callable[[bytes, memoryview], None]) -> float:
        """Seconds from the commit of a chain in host memory until the disk has it."""
        rooms: list[Room] = []
        rest = Span(keys)
        while rest:
            room = self._link.ask_for_room(self._shard, rest, rooms[-1] if rooms else None).wait()
            if not room.positions:
                raise RuntimeError("host memory has no room for the chain")
            for position, slot in zip(room.positions, self._slots(room.offsets), strict=True):
                fill(rest.keys[position], slot)
            rooms.append(room)
            rest = rest.cut(room.num_keys)
        self._saved_at = [offset for room in rooms for offset in room.offsets]
        dropped: queue.SimpleQueue[int] = queue.SimpleQueue()
        started = time.perf_counter()
        for room in rooms:
            self._link.commit(room, dropped.put)
        if lost := sum(dropped.get(timeout=TIMEOUT) for _ in rooms):
            health = self._admin.status()["disk_health"]
            raise RuntimeError(f"{lost} blocks did not reach the disk: {health}")
        return time.perf_counter() - started

    def wipe_last_save(self) -> None:
        """Once host memory is cleared. A load that read nothing would find its bytes there."""
        zeros = bytes(self._block_bytes)
        for slot in self._slots(self._saved_at):
            slot[:] = zeros

    def load(self, keys: list[bytes], is_right: Callable[[bytes, memoryview], bool]) -> float:
        """Seconds until a chain that only the disk has is pinned in host memory."""
        ended = threading.Event()
        lease: HostLease = HostLease(self._link, lambda: ended.set() if lease.reason else None)
        started = time.perf_counter()
        self._link.fetch(lease, [self._shard], Span(keys), TIMEOUT, 0)
        ended.wait(TIMEOUT)
        seconds = time.perf_counter() - started
        if lease.from_disk != len(keys):
            raise RuntimeError(f"{lease.from_disk} of {len(keys)} blocks came from the disk")
        if not all(map(is_right, keys, self._slots(lease.offsets(0, 0, len(keys))))):
            raise RuntimeError("wrong bytes came back")
        lease.release()
        return seconds

    def _slots(self, offsets: Sequence[int]) -> Iterator[memoryview]:
        return (self._arena[at : at + self._block_bytes] for at in offsets)
