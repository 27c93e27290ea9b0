"""RESP2 on a socket that redis-py has connected, with payloads moved in place.

redis-py cannot read a reply into a buffer, and its extra copies halve the rate.
"""

import socket
import ssl
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

Buffer = bytes | memoryview

_MAX_LINE = 64 << 10
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_VALUE = 512 << 20
# In place of a length, for a key that holds a list or the like.
NOT_A_VALUE = -1
_DIGITS_TO_ZERO = bytes.maketrans(b"0123456789", b"0" * 10)
_DIGITS_TO_NUMBERS = bytes.maketrans(b"0123456789", bytes(range(10)))


class ProtocolError(ConnectionError):
    """The stream is not what we expect. The connection must not be used again."""


class ReplyError(Exception):
    """Redis answered with an error. The stream is still in step."""


def command(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join(map(bulk, words))


def bulk(word: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(word), word)


class Wire:
    """No single send or reply takes much longer than `timeout`, however slowly it trickles.

    `on_progress` is called as each begins.
    """

    def __init__(
        self, sock: socket.socket, timeout: float, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._socket = sock
        self._timeout = timeout
        self._on_progress = on_progress
        self._unread = bytearray()
        self._tls = isinstance(sock, ssl.SSLSocket)
        self._whole = 0 if self._tls else socket.MSG_WAITALL
        if not self._tls:
            # With the timeout in the kernel, a whole value takes one call and one turn of the GIL.
            sock.settimeout(None)
            limit = struct.pack("@ll", *divmod(max(int(timeout * 1e6), 1000), 1_000_000))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def finish(self) -> None:
        """Hand the socket back, with every reply read."""
        if self._unread:
            raise ProtocolError("Redis sent more than was asked for")
        self._socket.settimeout(self._timeout)

    def hang_up(self) -> None:
        """From any thread. The thread that is waiting for a reply gets an error."""
        with suppress(OSError):
            # Beneath TLS, whose state belongs to that other thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def send(self, buffers: Sequence[Buffer]) -> None:
        if self._tls:
            for buffer in buffers:
                self._on_progress()
                self._socket.sendall(buffer)
            return
        pending = list(buffers)
        deadline = self._new_deadline()
        while pending:
            sent, whole = self._socket.sendmsg(pending[:_MAX_BUFFERS]), 0
            while whole < len(pending) and sent >= len(pending[whole]):
                sent -= len(pending[whole])
                whole += 1
            del pending[:whole]
            if sent:
                pending[0] = memoryview(pending[0])[sent:]
            if whole:
                deadline = self._new_deadline()
            _check(deadline)

    def status(self) -> bytes:
        """A one-line reply, such as b"+OK" or b":1"."""
        deadline = self._new_deadline()
        while (end := self._unread.find(b"\r\n")) < 0:
            if len(self._unread) > _MAX_LINE:
                raise ProtocolError("Redis sent a line without end")
            self._fill(4096, deadline)
        line = bytes(self._unread[:end])
        del self._unread[: end + 2]
        if line.startswith(b"-"):
            raise ReplyError(line[1:400].decode(errors="replace"))
        return line

    def count(self) -> int:
        """A reply that is a whole number."""
        return _number(self.status(), b":", "a count")

    def counts(self, replies: int) -> tuple[list[int], dict[int, ReplyError]]:
        """So many such replies, and the errors among them by position. An error's count is 0."""
        deadline = self._new_deadline()
        while len(self._unread) < 4 * replies and b"-" not in self._unread:
            self._fill(max(4 * replies, 4096), deadline)
        lines = bytes(self._unread[: 4 * replies])
        if lines.translate(_DIGITS_TO_ZERO) == b":0\r\n" * replies:
            del self._unread[: 4 * replies]
            return list(lines[1::4].translate(_DIGITS_TO_NUMBERS)), {}
        counts, errors = [0] * replies, {}
        for position in range(replies):
            try:
                counts[position] = self.count()
            except ReplyError as error:
                errors[position] = error.with_traceback(None)
        return counts, errors

    def value_length(self) -> int | None:
        """The start of a GET's reply. None if there is no such key."""
        try:
            line = self.status()
        except ReplyError as error:
            if str(error).startswith("WRONGTYPE"):
                return NOT_A_VALUE
            raise
        return None if line == b"$-1" else _number(line, b"$", "a value")

    def value_into(self, *targets: memoryview) -> None:
        """The rest of a GET's reply, which must be as long as the targets together."""
        deadline = self._new_deadline()
        for target in targets:
            self._read_into(target, deadline)
        while len(self._unread) < 2:
            self._fill(4096, deadline)
        if self._unread[:2] != b"\r\n":
            raise ProtocolError("a value from Redis did not end where it should")
        del self._unread[:2]

    def skip_value(self, length: int) -> None:
        if length == NOT_A_VALUE:
            return
        if length > _MAX_VALUE:
            raise ProtocolError(f"Redis announced a value of {length} bytes")
        scratch = memoryview(bytearray(1 << 16))
        whole, rest = divmod(length, len(scratch))
        self.value_into(*[scratch] * whole, scratch[:rest])

    def _new_deadline(self) -> float:
        self._on_progress()
        return time.monotonic() + self._timeout

    def _read_into(self, target: memoryview, deadline: float) -> None:
        done = min(len(self._unread), len(target))
        target[:done] = self._unread[:done]
        del self._unread[:done]
        while done < len(target):
            _check(deadline)
            received = self._socket.recv_into(target[done:], 0, self._whole)
            if not received:
                raise ConnectionError("Redis closed the connection")
            done += received

    def _fill(self, size: int, deadline: float) -> None:
        _check(deadline)
        data = self._socket.recv(size)
        if not data:
            raise ConnectionError("Redis closed the connection")
        self._unread += data


def _number(line: bytes, mark: bytes, expected: str) -> int:
    if not (line[:1] == mark and line[1:].isdigit() and len(line) <= 12):
        raise ProtocolError(f"Redis sent something other than {expected}")
    return int(line[1:])


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError
