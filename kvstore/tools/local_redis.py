"""A throwaway Redis on loopback."""

import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvstore.config import CacheConfig
from kvstore.core.errors import UnavailableError
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.url import RedisUrl


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def start_redis(program: str, port: int, directory: str, *settings: str) -> subprocess.Popen[bytes]:
    """Returns once it accepts connections. Settings go on stdin, where others cannot see them."""
    lines = ["bind 127.0.0.1", f"port {port}", 'save ""', "appendonly no", *settings]
    process = subprocess.Popen(
        [program, "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=directory
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write("\n".join([*lines, ""]).encode())
    deadline = time.monotonic() + 10
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return process
        time.sleep(0.01)
    process.kill()
    process.wait()
    raise UnavailableError(f"{program} did not start on port {port}")


@contextmanager
def redis_or_own(url: str | None) -> Iterator[str | None]:
    """The given URL, else that of a Redis which ends with the block, else None."""
    program = find_redis()
    if url or not program:
        yield url
        return
    port, password = free_port(), secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="kvstore-redis-") as directory:
        process = start_redis(program, port, directory, f"requirepass {password}")
        try:
            yield f"redis://:{password}@127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def connect(url: str) -> Topology:
    """The servers behind a URL, or UnavailableError if one does not answer."""
    topology = Topology(RedisUrl(CacheConfig(redis_url=url, redis_timeout=5)))
    try:
        topology.discover()
        for server in topology.servers:
            with server.guard("probe"):
                server.client.ping()
    except UnavailableError:
        topology.close()
        raise
    return topology
