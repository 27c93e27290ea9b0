"""Turns `redis_url` and the password files into redis-py's connection options."""

import ipaddress
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from kvstore.config import CacheConfig
from kvstore.core.errors import ConfigError
from kvstore.core.text import read_password, redact_url
from kvstore.tiers.redis.tls import TlsConnection

# A host and a port, or a Unix socket's path and 0.
Place = tuple[str, int]


class _Login(redis.CredentialProvider):
    """A file is read for each new connection, so a password can change without a restart."""

    def __init__(self, user: str | None, password: str | None, file: Path | None) -> None:
        if password and file:
            raise ConfigError(f"redis_url has a password, and so does {file}: keep one")
        self._user, self._file = user, file
        try:
            self.password = read_password(file) if file else password or ""
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        try:
            self.password = read_password(self._file) if self._file else self.password
        except ValueError as error:
            raise redis.AuthenticationError(str(error)) from None
        return (self._user, self.password) if self._user else (self.password,)

    def options(self) -> dict[str, Any]:
        return {"credential_provider": self} if self._user or self.password else {}


class RedisUrl:
    """`seeds` are the Sentinels if there is a `primary_name`, and else servers."""

    def __init__(self, config: CacheConfig) -> None:
        assert config.redis_url
        self.shown, self.timeout = redact_url(config.redis_url), config.redis_timeout
        self.width = config.redis_connections
        try:
            self.seeds, self.primary_name, options = _parse(config.redis_url)
        except ValueError:
            raise self._malformed() from None
        self._logins = [
            _Login(options.pop(f"{who}username", None), options.pop(f"{who}password", None), file)
            for who, file in (
                ("", config.redis_password_file),
                ("sentinel_", config.redis_sentinel_password_file),
            )
        ]
        if options.get("connection_class") is redis.SSLConnection:
            options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
            options["connection_class"] = TlsConnection
        # These defaults differ between releases of redis-py. Wire needs RESP2, which has no pushes.
        self._options: dict[str, Any] = options | {
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": self.timeout,
            "socket_connect_timeout": self.timeout,
            "health_check_interval": 0,
            "decode_responses": False,
            "max_connections": 1 << 20,  # Our threads bound them, and a refusal is no outage.
        }
        try:
            self.pool(self.seeds[0]).make_connection()
        except (ValueError, TypeError, redis.RedisError):
            raise self._malformed() from None

    def pool(
        self, place: Place, sentinel: bool = False, replica: bool = False
    ) -> redis.ConnectionPool:
        where: dict[str, Any] = {"host": place[0], "port": place[1]} if place[1] else {}
        if sentinel:
            where["db"] = 0
        if replica:
            where["redis_connect_func"] = _log_in_to_replica
        if self._options.get("connection_class") is TlsConnection:
            where["names"] = self._certificate_names(place[0])
        return redis.ConnectionPool(**self._options | where | self._logins[sentinel].options())

    def describe(self, error: Exception) -> str:
        if isinstance(error, BlockingIOError | TimeoutError | redis.TimeoutError):
            return f"no answer within {self.timeout:g} s"
        text = str(error) or type(error).__name__
        for password in filter(None, (login.password for login in self._logins)):
            text = text.replace(password, "***")
        return text

    def _certificate_names(self, host: str) -> list[str]:
        """Managed Redis announces IP addresses, and has a certificate for its endpoint's name."""
        given = list(dict.fromkeys(name for name, _ in self.seeds))
        return [host, *given] if host not in given and _is_ip_address(host) else [host]

    def _malformed(self) -> ConfigError:
        # The parsers' own messages may quote part of the password.
        form = "redis://user:password@host:port/db"
        if "+sentinel" in self.shown:
            form = "redis+sentinel://user:password@host:port,host:port/primary/db"
        return ConfigError(
            f"redis_url: {self.shown} is malformed or has an unknown option. Write {form}, and"
            " percent-encode the password"
        )


def _log_in_to_replica(connection: Any) -> None:
    """A Cluster's replica redirects every read of a connection that has not sent READONLY."""
    connection.on_connect()
    connection.send_command("READONLY")
    connection.read_response()


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _parse(url: str) -> tuple[list[Place], str | None, dict[str, Any]]:
    if url.startswith("unix://"):
        options = dict(parse_url(url))
        if "path" not in options:
            raise ValueError
        return [(options["path"], 0)], None, options
    parts = urlsplit(url.replace("[", "%5B").replace("]", "%5D"))  # It knows of one host only.
    scheme, _, sentinel = parts.scheme.partition("+")
    login, at, hosts = parts.netloc.rpartition("@")
    path, name = parts.path.strip("/"), None
    if sentinel:
        name, _, path = path.partition("/")
    if name == "" or parts.fragment or not re.fullmatch(r"[0-9]*", path):
        raise ValueError
    if "@" in parts.query and not re.search(r"(password|username)=[^&]*@", parts.query):
        raise ValueError
    seeds = []
    for text in unquote(hosts).split(","):
        host = urlsplit(f"//{text.strip()}")
        seeds.append((host.hostname or "localhost", host.port or (26379 if sentinel else 6379)))
    options = dict(parse_url(f"{scheme}://{login}{at}localhost/{path}?{parts.query}"))
    return seeds, name and unquote(name), options
