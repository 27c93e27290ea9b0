"""A scheduler's session with the service on another machine, through one of its workers there.

A service ends a session's leases when its socket closes. A broken network must not do that, since
the workers may still be copying. So the `Relay` keeps that socket open until the scheduler says so.
"""

import asyncio
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Sized
from contextlib import closing, suppress
from dataclasses import dataclass, field

from kvstore.core.errors import KVStoreError

# The secret, this session's number, and the oldest that is still needed.
_HELLO = struct.Struct("<32sQQ")
_HELLO_SECONDS = 5.0
_PIECE_BYTES = 1 << 18
# A connection that the network has lost for 10 s is given up, so that another is made.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": 10_000}


@dataclass(frozen=True)
class RelayAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)


class Tunnel:
    """The scheduler's end."""

    def __init__(self, relay: RelayAddress) -> None:
        self._relay, self._newest = relay, 0
        # Each session's number, and its leases that have not been released.
        self._leases: dict[int, Sized] = {}

    def __str__(self) -> str:
        return f"the worker on {self._relay.host} port {self._relay.port}"

    @property
    def oldest_needed(self) -> int:
        newest = self._newest
        return min([newest, *(number for number, leases in self._leases.items() if leases)])

    def open(self, timeout: float, leases: Sized) -> socket.socket:
        """Only once the session before it has closed."""
        number = self._newest + 1
        self._leases = {old: held for old, held in self._leases.items() if held} | {number: leases}
        self._newest = number
        connection = socket.create_connection((self._relay.host, self._relay.port), timeout)
        with suppress(OSError):  # The caller's read then fails too.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option, value in _TCP_OPTIONS.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            connection.sendall(_HELLO.pack(self._relay.secret, number, self.oldest_needed))
        return connection


class Relay:
    """The worker's end. It passes bytes between the scheduler and the socket that `path` names."""

    def __init__(self, host: str, path: Callable[[], str]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self.address = RelayAddress(host, listener.getsockname()[1], secrets.token_bytes(32))
        self._path, self._oldest_needed = path, 0
        self._sessions: dict[int, asyncio.Event] = {}
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=(listener,), name="kvstore-relay", daemon=True
        )
        self._thread.start()

    def end_sessions_before(self, number: int) -> None:
        if number > self._oldest_needed:
            self._loop.call_soon_threadsafe(self._end_before, number)

    def close(self) -> None:
        """Ends every lease, so no copy may be running."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            with closing(await asyncio.start_server(self._serve, sock=listener)):
                await self._closing.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    def _end_before(self, number: int) -> None:
        self._oldest_needed = max(number, self._oldest_needed)
        for old in [each for each in self._sessions if each < self._oldest_needed]:
            self._sessions.pop(old).set()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, KVStoreError, asyncio.CancelledError):
            hello = await asyncio.wait_for(reader.readexactly(_HELLO.size), _HELLO_SECONDS)
            secret, number, oldest_needed = _HELLO.unpack(hello)
            if not secrets.compare_digest(secret, self.address.secret):
                return
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            ended = self._sessions[number] = asyncio.Event()
            self._end_before(oldest_needed)
            from_service, to_service = await asyncio.open_unix_connection(self._path())
            with closing(to_service):
                requests = asyncio.create_task(_pass_on(reader, to_service))
                replies = asyncio.create_task(_pass_on(from_service, writer))
                replies.add_done_callback(lambda _: ended.set())
                await ended.wait()
                requests.cancel()
                replies.cancel()


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Until the reader ends. What the writer can no longer take is thrown away."""
    with suppress(OSError):
        while data := await reader.read(_PIECE_BYTES):
            if not writer.is_closing():
                writer.write(data)
                with suppress(OSError):
                    await writer.drain()
