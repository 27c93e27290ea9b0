"""The service's Unix sockets: private from the first moment, and never taken from another."""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvstore.core.address import Address, default_address
from kvstore.core.errors import ConfigError


@contextmanager
def claiming(address: Address, mode: int) -> Iterator[None]:
    """Bind the address's two sockets within this. Those of a dead service are removed first."""
    directory = Path(address.path).parent
    with ExitStack() as stack:
        try:
            directory.mkdir(0o700 if mode == 0o600 else 0o755, parents=True, exist_ok=True)
            # Locked, so that of two services that start together one sees the other.
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if str(address) == default_address() and os.fstat(descriptor).st_uid != os.getuid():
                raise ConfigError(f"{directory} belongs to another user: choose another --listen")
            for path in (address.path, address.engine_socket):
                _remove_if_dead(path)
            stack.callback(os.umask, os.umask(0o777 & ~mode))
            yield
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error.strerror}") from None


class SocketFiles:
    """The files of an address that has just been bound, as distinct from a successor's."""

    def __init__(self, address: Address) -> None:
        self._bound = {path: _identity(path) for path in (address.path, address.engine_socket)}

    def lost(self) -> list[str]:
        """Those that have been deleted or replaced, so that nobody new can connect."""
        return [path for path, ours in self._bound.items() if _identity(path) != ours]

    def remove(self) -> None:
        for path in self._bound.keys() - self.lost():
            with suppress(OSError):
                os.unlink(path)


def _identity(path: str) -> tuple[int, int] | None:
    """A bound socket keeps its inode from being reused, and a `chmod` does not change that."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _remove_if_dead(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ConfigError(f"{path} exists and is not a socket: choose another --listen")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            os.unlink(path)
            return
        except BlockingIOError:
            pass
    raise ConfigError(
        f"another service is listening on {path}: stop it, or choose another --listen"
    )
