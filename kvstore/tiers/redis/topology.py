"""Which server holds which key: a single one, a Sentinel's primary, or a Cluster's shards."""

import re
import threading
import time
from binascii import crc_hqx, hexlify
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import redis
from redis.cluster import parse_cluster_slots
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from kvstore.core.errors import UnavailableError
from kvstore.tiers.redis.resp import Buffer, ReplyError, Wire, command
from kvstore.tiers.redis.server import FAILURES, Purpose, Server
from kvstore.tiers.redis.url import Place, RedisUrl

T = TypeVar("T")

# A Cluster redirects us after a change. A primary that Sentinel has replaced goes on answering.
_CLUSTER_REFRESH_SECONDS, _SENTINEL_REFRESH_SECONDS = 10.0, 0.5
_MOST_HOPS = 4
_REDIRECT = re.compile(r"(MOVED|ASK) ([0-9]{1,5}) (\S*):([1-9][0-9]{0,4})")
_SIGNS_OF_CHANGE = ("MOVED", "CROSSSLOT", "READONLY", "CLUSTERDOWN")


class _SentinelClient(redis.Redis):
    def __repr__(self) -> str:
        # redis-py puts this in its errors, and its own lists every option, even ssl_password.
        return "{host}:{port}".format_map(self.connection_pool.connection_kwargs)


class Topology:
    """Safe on any thread. It has no servers until `discover` has succeeded."""

    def __init__(
        self,
        url: RedisUrl,
        on_error: Callable[[], None] = lambda: None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.url = url
        self.servers: list[Server] = []
        self.problem = "not connected yet"
        self._on_error, self._on_progress = on_error, on_progress
        # Each slot's owner, in a Cluster.
        self._owners: list[Server | None] = []
        self._known: dict[Place, Server] = {}
        self._lock = threading.Lock()
        self._stale, self._discovered_at = True, 0.0
        self._sentinel: Any = None
        if url.primary_name:
            self._sentinel = redis.Sentinel([])
            self._sentinel.sentinels = [
                _SentinelClient(connection_pool=url.pool(seed, sentinel=True)) for seed in url.seeds
            ]

    @property
    def is_cluster(self) -> bool:
        return bool(self._owners)

    @property
    def layout(self) -> object:
        return [each and each.place for each in self._owners or self.servers]

    @property
    def may_have_changed(self) -> bool:
        if self._stale or not (self.is_cluster or self._sentinel):
            return self._stale
        refresh = _SENTINEL_REFRESH_SECONDS if self._sentinel else _CLUSTER_REFRESH_SECONDS
        if self.problem or time.monotonic() - self._discovered_at > refresh:
            return True
        # A server known only from a redirect is not probed. Discovery forgets it, and its outage.
        with self._lock:
            return any(server.outage for server in self._known.values())

    def note_change(self) -> None:
        """Makes `may_have_changed` true."""
        self._stale = True

    def discover(self) -> None:
        """If no server or Sentinel answers, raises UnavailableError and keeps the old topology."""
        self._stale, self._discovered_at = False, time.monotonic()
        try:
            if self._sentinel:
                with _well_formed("Sentinel named no primary"):
                    primary = self._server(self._sentinel.discover_master(self.url.primary_name))
                self._adopt([primary], [])
            else:
                self._ask_servers()
        except FAILURES as error:
            self._stale, problem = True, self.url.describe(error)
            self._on_error()
            if not self.servers:
                self.problem = problem
            raise UnavailableError(f"Redis at {self.url.shown}: {problem}") from None

    def owner(self, redis_key: bytes) -> Server | None:
        owners = self._owners
        return owners[key_slot(redis_key)] if owners else next(iter(self.servers), None)

    def tagged_for(self, server: Server, prefix: bytes) -> bytes:
        """The prefix with a hash tag that puts keys on this server, if it owns any slot."""
        tags = (b"{%d}" % number for number in range(SLOTS))
        return prefix + next((tag for tag in tags if self.owner(tag) is server), b"")

    def share_out(self, keys: Sequence[bytes]) -> dict[Server | None, Sequence[int]]:
        """The positions of the blocks that each server holds. Those under None have no server."""
        if not (owners := self._owners):
            return {next(iter(self.servers), None): range(len(keys))}
        shares = defaultdict(list)
        for position, key in enumerate(keys):
            # The key in hex is the hash tag of its values.
            shares[owners[crc_hqx(hexlify(key), 0) % SLOTS]].append(position)
        return dict(shares)

    def follow(
        self,
        source: Server,
        error: ReplyError,
        purpose: Purpose,
        request: Sequence[Buffer],
        read_reply: Callable[[Wire], T],
    ) -> T:
        """Repeat one command where a redirect points. Any other error is raised again."""
        for _ in range(_MOST_HOPS):
            if not (redirect := _REDIRECT.fullmatch(str(error))):
                raise error
            kind, slot, host, port = redirect.groups()
            if not (owners := self._owners):
                raise ReplyError(f"{error}: to use a Cluster, allow this user CLUSTER SLOTS")
            source = self._server((host or source.place[0], int(port)))
            if kind == "MOVED":
                owners[int(slot) % SLOTS], self._stale = source, True
            with source.guard(purpose), source.wire() as wire:
                wire.send([command(b"ASKING"), *request])
                wire.status()
                try:
                    return read_reply(wire)
                except ReplyError as again:
                    if not is_redirect(error := again):
                        raise
        raise UnavailableError(f"Redis at {self.url.shown}: its nodes disagree on a slot's owner")

    def close(self) -> None:
        self._adopt([], [])
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            sentinel.connection_pool.disconnect()

    def _ask_servers(self) -> None:
        seeds = map(self._server, self.url.seeds)
        *others, last = sorted(dict.fromkeys([*self.servers, *seeds]), key=lambda s: bool(s.outage))
        for server in others:
            with suppress(*FAILURES):
                return self._ask(server)
        self._ask(last)

    def _ask(self, server: Server) -> None:
        try:
            with _well_formed("CLUSTER SLOTS gave no list of slots"):
                reply = server.client.execute_command("CLUSTER", "SLOTS")
        except redis.ResponseError as error:
            if self.is_cluster or len(self.url.seeds) > 1:
                raise redis.ResponseError(f"a Cluster was expected: {error}") from None
            return self._adopt([server], [])
        owners: list[Server | None] = [None] * SLOTS
        replicas: dict[Server, list[Place]] = {}
        with _well_formed("CLUSTER SLOTS gave no list of slots"):
            ranges = parse_cluster_slots(reply, current_host=server.place[0])
            for (low, high), nodes in ranges.items():
                host, port = nodes["primary"]
                owner = self._server((str(host), int(port)))
                owners[low : high + 1] = [owner] * len(owners[low : high + 1])
                replicas[owner] = [(str(host), int(port)) for host, port in nodes["replicas"]]
        if not (servers := [each for each in dict.fromkeys(owners) if each]):
            raise redis.ResponseError("the Cluster has no slots assigned")
        for primary in servers:
            self._adopt_replicas(primary, replicas[primary])
        if len(servers) > 1 and set(self.servers) - set(servers):
            for successor in set(servers) - set(self.servers):
                successor.was_promoted = True
        self._adopt(servers, owners)

    def _adopt_replicas(self, primary: Server, places: list[Place]) -> None:
        """One that has stood in is made anew once its primary is back, to free its connections."""
        before = primary.replicas
        known = {each.place: each for each in before if primary.outage or not each.was_asked}
        primary.replicas = [
            known.get(place)
            or Server(self.url, place, self._on_failure, self._on_progress, primary)
            for place in places
            if _is_address(*place)
        ]
        for replica in set(before) - set(primary.replicas):
            replica.close()

    def _adopt(self, servers: list[Server], owners: list[Server | None]) -> None:
        unserved = owners.count(None)
        with self._lock:
            self.servers, self._owners = servers, owners
            self.problem = f"{unserved} of the Cluster's slots have no server" if unserved else ""
            known, self._known = self._known, {server.place: server for server in servers}
        for server in set(known.values()) - set(servers):
            server.close()

    def _server(self, place: Place) -> Server:
        with self._lock:
            if place not in self._known:
                if place not in self.url.seeds and not _is_address(*place):
                    raise redis.InvalidResponse(f"Redis names {place!r}, which is no address")
                self._known[place] = Server(self.url, place, self._on_failure, self._on_progress)
            return self._known[place]

    def _on_failure(self, problem: str) -> None:
        self._on_error()
        if problem.startswith(_SIGNS_OF_CHANGE):
            self._stale = True


def is_redirect(error: ReplyError) -> bool:
    return bool(_REDIRECT.fullmatch(str(error)))


def _is_address(host: str, port: int) -> bool:
    """Connecting to anything else raises errors that are no OSError."""
    try:
        return host.isprintable() and bool(host.encode("idna")) and 0 < port < 1 << 16
    except UnicodeError:
        return False


@contextmanager
def _well_formed(problem: str) -> Iterator[None]:
    """redis-py's parsers take a reply's shape on trust."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError):
        raise redis.InvalidResponse(problem) from None
