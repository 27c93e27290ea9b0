"""The engine's end of a session's socket: requests, replies, and never a wait to send."""

import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from google.protobuf.message import DecodeError

from kvstore.client.tunnel import Tunnel
from kvstore.core.errors import LimitError, UnavailableError
from kvstore.v1 import session_pb2 as pb
from kvstore.wire import framing
from kvstore.wire.convert import error_named
from kvstore_workers.interrupts import SafeCondition

log = logging.getLogger(__name__)

# Called with a reply's body, or with an exception in its place. True if more replies will come.
OnReply = Callable[[Any], bool | None]

_MAX_UNSENT_BYTES = 64 << 20
_SECONDS_BETWEEN_WARNINGS = 60.0


class Channel:
    """Thread-safe. Replies are delivered on its own thread, with none of its locks held."""

    def __init__(self, way: str | Tunnel, timeout: float) -> None:
        """`way` is the path of the service's socket, or leads to another machine's."""
        self._timeout = timeout
        self._frames = framing.Frames()
        # Those that have not been released.
        self.leases: WeakSet[object] = WeakSet()
        try:
            self.welcome, self.arena_descriptor = self._connect(way)
        except (OSError, DecodeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "no answer"
            place = str(way).removesuffix(".arena")
            raise UnavailableError(
                f"cannot attach to a service at {place}: {cause}."
                " Is `kvstore serve` listening there?"
            ) from None
        self._lock = SafeCondition()
        self._ids = itertools.count(1)
        self._waiting: dict[int, OnReply] = {}
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._unanswered_since: float | None = None
        self._reader: threading.Thread | None = None
        self._next_warning = 0.0
        self.closed = False
        _channels.add(self)

    def listen(self, on_notice: Callable[[str, Any], None], on_close: Callable[[], None]) -> None:
        """`on_notice` gets the messages that answer no request."""
        self._reader = threading.Thread(
            target=self._read, args=(on_notice, on_close), name="kvstore-session", daemon=True
        )
        self._reader.start()

    @property
    def usable(self) -> bool:
        """False while the service looks frozen, so that only the first caller waits for it."""
        since = self._unanswered_since
        stalled = since is not None and time.monotonic() - since > self._timeout
        return not (self.closed or stalled or self._unsent_bytes > _MAX_UNSENT_BYTES)

    def close_arena_descriptor(self) -> None:
        descriptor, self.arena_descriptor = self.arena_descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def new_id(self) -> int:
        return next(self._ids)

    def request(self, request_id: int, on_reply: OnReply, **body: Any) -> None:
        """If the channel is closed, `on_reply` hears of it before this returns."""
        with self._lock:
            accepted = not self.closed
            if accepted:
                self._waiting[request_id] = on_reply
        if accepted:
            self.send(request_id, **body)
        else:
            on_reply(UnavailableError("the service has gone"))

    def start_call(self, request_id: int, **body: Any) -> Callable[[float], Any]:
        """Send a request. The result waits for its one reply, for up to so many seconds."""
        # Not an Event, whose lock an interrupted caller could keep, and so block the reader.
        arrived: SimpleQueue[Any] = SimpleQueue()

        def wait(timeout: float) -> Any:
            try:
                replies = [arrived.get(timeout=timeout)]
            except Empty:
                self._forget(request_id)
                raise UnavailableError(f"the service did not answer within {timeout:g} s") from None
            if isinstance(replies[0], Exception):
                # Taken out, or a cycle through this frame would keep a dead service's arena mapped.
                raise replies.pop()
            return replies[0]

        self.request(request_id, arrived.put, **body)
        return wait

    def ping(self, on_reply: OnReply, make_heartbeat: Callable[[], pb.Heartbeat]) -> None:
        if self._unanswered_since is None:
            heartbeat = make_heartbeat()
            self._unanswered_since = time.monotonic()
            self.request(self.new_id(), on_reply, heartbeat=heartbeat)

    def warn_of_limit(self, cause: str) -> None:
        """Stores raise nothing for a limit, so without this it would look like a miss."""
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("a limit of the service cuts hits or saves short: %s", cause)

    def drop(self, request_id: int) -> None:
        """Give back whatever the request holds in the service, and hear no more of it."""
        self._forget(request_id)
        self.send(request_id, drop=pb.Drop())

    def _forget(self, request_id: int) -> None:
        with self._lock:
            self._waiting.pop(request_id, None)

    def send(self, request_id: int, **body: Any) -> None:
        data = framing.frame(pb.EngineMessage(id=request_id, **body))
        with self._lock:
            if self.closed:
                return
            if not self._unsent_bytes:
                try:
                    sent = self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                    data = data[sent:]
                except BlockingIOError:
                    pass
                except OSError:
                    return  # The reader sees the same, and closes.
                if not data:
                    return
                threading.Thread(target=self._send_rest, name="kvstore-send", daemon=True).start()
            self._unsent.append(data)
            self._unsent_bytes += len(data)

    def close(self) -> None:
        """Ends every lease, so no copy may be running."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._reader:
            self._reader.join(5)
        else:
            self._socket.close()

    def _connect(self, way: str | Tunnel) -> tuple[pb.Welcome, int]:
        with ExitStack() as on_failure:
            if isinstance(way, Tunnel):
                self._socket = on_failure.enter_context(way.open(self._timeout, self.leases))
                data, descriptor = self._socket.recv(4096), -1
            else:
                self._socket = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                self._socket.settimeout(self._timeout)
                self._socket.connect(way)
                data, (descriptor,), _, _ = socket.recv_fds(self._socket, 4096, 1)
                os.set_inheritable(descriptor, False)
            self._socket.settimeout(None)
            (payload,) = self._frames.feed(data)
            welcome = pb.ServiceMessage.FromString(payload).welcome
            on_failure.pop_all()
        return welcome, descriptor

    def _send_rest(self) -> None:
        data = b""
        with suppress(OSError):
            while True:
                with self._lock:
                    self._unsent_bytes -= len(data)
                    data, self._unsent = b"".join(self._unsent), []
                if not data:
                    return
                self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _read(self, on_notice: Callable[[str, Any], None], on_close: Callable[[], None]) -> None:
        with suppress(OSError):
            while data := self._socket.recv(1 << 18):
                self._unanswered_since = None
                for payload in self._frames.feed(data):
                    try:
                        self._deliver(pb.ServiceMessage.FromString(payload), on_notice)
                    except Exception:
                        log.exception("a message from the service could not be handled")
        with self._lock:
            self.closed = True
            self._socket.close()
            waiting, self._waiting = self._waiting, {}
        for tell in (lambda _: on_close(), *waiting.values()):
            try:
                tell(UnavailableError("the service has gone"))
            except Exception:
                log.exception("the end of the session could not be handled")

    def _deliver(self, message: pb.ServiceMessage, on_notice: Callable[[str, Any], None]) -> None:
        if (kind := message.WhichOneof("body")) is None:
            return
        body = getattr(message, kind)
        if not message.id:
            on_notice(kind, body)
        elif on_reply := self._waiting.get(message.id):
            reply = error_named(body.kind, body.message) if kind == "refusal" else body
            if isinstance(reply, LimitError):
                self.warn_of_limit(str(reply))
            if not on_reply(reply):
                with self._lock:
                    # A later request under the same id may have taken its place meanwhile.
                    if self._waiting.get(message.id) is on_reply:
                        del self._waiting[message.id]


_channels: WeakSet[Channel] = WeakSet()


def _let_go_after_fork() -> None:
    """A child that kept the socket open would keep a dead parent's leases alive."""
    for channel in _channels:
        channel.closed = True
        channel._socket.close()
        channel.close_arena_descriptor()


os.register_at_fork(after_in_child=_let_go_after_fork)
