"""Who may call what."""

import hashlib
import logging
from enum import IntEnum
from pathlib import Path
from typing import Any

import grpc

from kvstore.config import CacheConfig
from kvstore.core.address import Address
from kvstore.core.errors import ConfigError
from kvstore.core.text import read_text, read_tokens
from kvstore.core.watch import Watch

log = logging.getLogger(__name__)


class Right(IntEnum):
    """Each includes those before it."""

    NONE = 0
    HINT = 1
    DATA = 2
    ADMIN = 3


class Access:
    def __init__(self, config: CacheConfig, addresses: list[Address]) -> None:
        self._tokens: dict[Right, _TokenFile] = {}
        for right in (Right.ADMIN, Right.DATA, Right.HINT):
            setting = f"{right.name.lower()}_token_file"
            if path := getattr(config, setting):
                self._tokens[right] = _TokenFile(setting, path)
        self._allow_unauthenticated = config.allow_unauthenticated
        self._exposed = [address for address in addresses if not address.is_local]
        if self._exposed and not (self._tokens or self._allow_unauthenticated):
            raise ConfigError(
                f"{self._exposed[0]} is open to other machines and no token is set: give a token"
                " file, or --allow-unauthenticated"
            )

    def check(self, context: Any, needed: Right) -> tuple[grpc.StatusCode, str] | None:
        """The status to refuse the call with, if it must be refused."""
        if self._without_token(context.peer()) >= needed:
            return None
        header = dict(context.invocation_metadata() or ()).get("authorization", "")
        scheme, _, token = header.partition(" ")
        right = self._right_of(token.strip()) if scheme.lower() == "bearer" else None
        problem = f"this call needs a token with the {needed.name.lower()} right"
        if right is None:
            given = "the one given is unknown" if header else "none was given"
            return grpc.StatusCode.UNAUTHENTICATED, f"{problem}, and {given}"
        if right < needed:
            return grpc.StatusCode.PERMISSION_DENIED, f"{problem}, not {right.name.lower()}"
        return None

    def _right_of(self, token: str) -> Right | None:
        return next((right for right, tokens in self._tokens.items() if token in tokens), None)

    def _without_token(self, peer: str) -> Right:
        if peer.startswith("unix:"):
            # Whoever may open this socket can read the arena anyway.
            return Right.DATA if Right.ADMIN in self._tokens else Right.ADMIN
        if self._tokens:
            return Right.HINT if self._allow_unauthenticated else Right.NONE
        return Right.DATA if self._exposed else Right.ADMIN


class _TokenFile:
    def __init__(self, setting: str, path: Path) -> None:
        self._setting, self._path, self._watch = setting, path, Watch(path)
        self._digests = self._load()

    def __contains__(self, token: str) -> bool:
        if self._watch.changed():
            try:
                self._digests = self._load()
                log.info("%s has changed, and was read again", self._setting)
            except ConfigError as error:
                # Whoever empties or deletes the file means to revoke its tokens.
                self._digests = set()
                log.warning("%s, so it admits nobody", error)
        return _digest(token) in self._digests

    def _load(self) -> set[bytes]:
        """Digests, so that the time a comparison takes says nothing about a token."""
        try:
            return set(map(_digest, read_tokens(self._path)))
        except ValueError as error:
            raise ConfigError(f"{self._setting}: {error}") from None


def server_credentials(config: CacheConfig) -> grpc.ServerCredentials | None:
    """Each new connection gets the files as they are then, or else the last usable ones."""
    key, chain, authority = config.tls_key_file, config.tls_cert_file, config.tls_client_ca_file
    if not (key and chain):
        return None
    watch = Watch(key, chain, authority)

    def load() -> grpc.ServerCertificateConfiguration:
        pair = _read("tls_key_file", key).encode(), _read("tls_cert_file", chain).encode()
        roots = _read("tls_client_ca_file", authority).encode() if authority else None
        return grpc.ssl_server_certificate_configuration([pair], roots)

    def load_if_changed() -> Any:
        try:
            return load() if watch.changed() else None
        except ConfigError as error:
            log.warning("%s, so the last certificate stays in use", error)
            return None

    return grpc.dynamic_ssl_server_credentials(load(), load_if_changed, bool(authority))


def _read(setting: str, path: Path) -> str:
    try:
        text = read_text(path)
    except ValueError as error:
        raise ConfigError(f"{setting}: {error}") from None
    if not text.strip():
        raise ConfigError(f"{setting}: {path} is empty")
    if "-----BEGIN" not in text:
        raise ConfigError(f"{setting}: {path} is not in PEM format")
    return text


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
