"""A client's token and TLS files, which are read again when they change."""

import logging
import ssl
import threading
from os import PathLike
from pathlib import Path

import grpc

from kvstore.core.text import read_text, read_tokens
from kvstore.core.watch import Watch

log = logging.getLogger(__name__)

File = str | PathLike[str] | None


class TokenFile:
    """Thread-safe. It gives the file's first token, or the last usable one."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path, self._lock = Path(path).absolute(), threading.Lock()
        self._watch = Watch(self._path)
        self._token = read_tokens(self._path)[0]

    def current(self) -> str:
        with self._lock:
            if self._watch.changed():
                try:
                    self._token = read_tokens(self._path)[0]
                except ValueError as error:
                    log.warning("%s, so the last token stays in use", error)
            return self._token


class TlsFiles:
    def __init__(self, ca: File, key: File, cert: File) -> None:
        self._paths = [Path(file).absolute() if file else None for file in (ca, key, cert)]
        # All are read again together, which a pipe among them would not allow.
        has_pipe = any(path and not path.is_file() for path in self._paths)
        self._watch = Watch() if has_pipe else Watch(*self._paths)

    def load(self) -> grpc.ChannelCredentials:
        ca, key, cert = (_read(path) if path else None for path in self._paths)
        return grpc.ssl_channel_credentials(ca, key, cert)

    def load_if_renewed(self) -> grpc.ChannelCredentials | None:
        """None too while the files are unusable, as when only one of a pair has been replaced."""
        if not self._watch.changed():
            return None
        ca, key, cert = self._paths
        try:
            credentials = self.load()
            # gRPC accepts anything here, and then fails every handshake.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(ca)
            if cert:
                context.load_cert_chain(cert, key, password="")
        except (ValueError, OSError) as error:
            log.warning("the changed TLS files are unusable, so the last stay in use: %s", error)
            return None
        return credentials


def _read(path: Path) -> bytes:
    if not (text := read_text(path)).strip():
        raise ValueError(f"{path} is empty")
    return text.encode()
