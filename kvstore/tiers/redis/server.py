"""One Redis server: its connections, and the breaker in front of them."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import redis

from kvstore.core.errors import UnavailableError
from kvstore.tiers.redis.resp import ReplyError, Wire
from kvstore.tiers.redis.url import Place, RedisUrl

log = logging.getLogger(__name__)

Purpose = Literal["lookup", "read", "write", "admin", "probe"]
FAILURES = (OSError, redis.RedisError, ReplyError)


class Server:
    """After one failure every call fails at once, until a probe gets through again."""

    def __init__(
        self,
        url: RedisUrl,
        place: Place,
        on_failure: Callable[[str], None],
        on_progress: Callable[[], None],
        primary: "Server | None" = None,
    ) -> None:
        self.place = place
        # In a Cluster, a replica has a `primary`, and a primary may have `replicas`.
        self.primary = primary
        self.replicas: list[Server] = []
        # Whether it has replaced a primary, or its seal says so, and is still to be checked.
        self.was_promoted = False
        # Whether it had the Cluster's seal when last asked. None if it never was.
        self.is_current: bool | None = None
        self.name = f"{place[0]}:{place[1]}" if place[1] else place[0]
        self.outage = self.write_refusal = ""
        self.round_trips: deque[float] = deque(maxlen=60)
        self.retired = False
        # Whether a write has broken its connection, and none has got through since.
        self._writes_break = False
        # How many calls of each purpose run at once.
        self.lanes: dict[Purpose, int]
        self.lanes = {"lookup": 4, "read": url.width, "write": url.width, "admin": 1, "probe": 1}
        self._url, self._on_failure, self._on_progress = url, on_failure, on_progress
        self._pool = url.pool(place, replica=primary is not None)
        self._in_use, self._lock = 0, threading.Lock()
        # For commands with small replies.
        self.client: Any = redis.Redis(connection_pool=self._pool)

    @property
    def was_asked(self) -> bool:
        """Of a replica: whether we have tried to read its seal."""
        return bool(self.outage) or self.is_current is not None

    @contextmanager
    def guard(self, purpose: Purpose) -> Iterator[None]:
        """Raises UnavailableError for whatever goes wrong with this server."""
        if purpose != "probe":
            self.require_up()
        try:
            yield
        except FAILURES as error:
            problem = self._url.describe(error)
            self._record(purpose, problem, isinstance(error, ReplyError | redis.ResponseError))
            raise UnavailableError(f"Redis at {self.name}: {problem}") from None
        finally:
            if self.retired:
                self.close()
        if purpose == "probe" and self.outage:
            log.info("Redis at %s is back", self.name)
            self.outage = ""

    def note_write(self) -> None:
        """It has taken blocks."""
        self.write_refusal, self._writes_break = "", False

    def require_up(self) -> None:
        if outage := self.outage:
            raise UnavailableError(f"Redis at {self.name}: {outage}")

    @contextmanager
    def wire(self) -> Iterator[Wire]:
        # Counted before it connects, which on a busy machine can outlast the other calls.
        with self._lock:
            self._in_use += 1
        connection: Any = None
        try:
            connection = self._pool.get_connection()
            wire = Wire(connection._sock, self._url.timeout, self._on_progress)
            yield wire
            wire.finish()
        except BaseException:
            # A reply that is half read must never be taken for the start of the next.
            if connection:
                connection.disconnect()
            raise
        finally:
            self._give_back(connection)

    def close(self) -> None:
        """Connections that are in use close when their calls end."""
        self.retired = True
        self._pool.disconnect(inuse_connections=False)
        for replica in self.replicas:
            replica.close()

    def _give_back(self, connection: Any) -> None:
        with self._lock:
            self._in_use -= 1
            if connection:
                # Redirects bring other servers' threads here too. Their connections are not kept.
                if self._in_use >= sum(self.lanes.values()):
                    connection.disconnect()
                self._pool.release(connection)

    def _record(self, purpose: Purpose, problem: str, refused: bool) -> None:
        self._on_failure(problem)
        # If it is full or read-only, it still serves what it has. So it does if only writes break,
        # as on a value that is too large: the probe notices a server that is really down.
        if purpose == "write" and (refused or self._writes_break):
            if not self.write_refusal:
                log.warning("Redis at %s refuses writes: %s", self.name, problem)
            self.write_refusal = f"writes are refused: {problem}"
        elif not (refused and purpose == "admin"):
            if not self.outage:
                log.warning("Redis at %s is down: %s", self.name, problem)
            self.outage = problem
            self._writes_break |= purpose == "write"
        if not refused or problem.startswith("READONLY"):
            # After a failover, a new connection to the same name may reach the new primary.
            self._pool.disconnect(inuse_connections=False)
