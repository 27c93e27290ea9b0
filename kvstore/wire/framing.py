"""The engine session's framing and versions. See session.proto."""

from collections.abc import Iterator

from google.protobuf.message import Message

from kvstore.core.errors import ConflictError
from kvstore.core.version import __version__

# Raise PROTOCOL for a change that an older side cannot just ignore, and OLDEST_PROTOCOL when the
# old way stops working.
PROTOCOL = 1
OLDEST_PROTOCOL = 1

_MAX_FRAME = 256 << 20


def check_protocol(oldest: int, newest: int, version: str, peer: str) -> None:
    if newest < OLDEST_PROTOCOL or oldest > PROTOCOL:
        older = peer if newest < OLDEST_PROTOCOL else "this side"
        raise ConflictError(
            f"{peer} runs kvstore {version} (session protocols {oldest} to {newest}), and this side"
            f" runs {__version__} ({OLDEST_PROTOCOL} to {PROTOCOL}): upgrade {older}"
        )


def frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(4, "little") + data


class Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The messages that are whole now."""
        self._buffer += data
        while len(self._buffer) >= 4:
            end = 4 + int.from_bytes(self._buffer[:4], "little")
            if end > _MAX_FRAME:
                raise ConnectionError("the peer does not speak kvstore's session protocol")
            if len(self._buffer) < end:
                return
            message = bytes(self._buffer[4:end])
            del self._buffer[:end]
            yield message
