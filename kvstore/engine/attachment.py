"""Keeps an engine attached to its service, through restarts and freezes."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from kvstore.client.link import Link, Listener
from kvstore.client.tunnel import Tunnel
from kvstore.config import CacheConfig, settings_of
from kvstore.core.address import Address
from kvstore.core.errors import KVStoreError, UnavailableError
from kvstore.core.mode import Mode
from kvstore.core.session import Identity
from kvstore.engine.private_service import PrivateService
from kvstore.engine.usage import Usage

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.25
# A refusal is unlikely to change soon.
_REFUSED_SECONDS = 2.0


def engine_socket(service: Address, timeout: float) -> str:
    if service.path:
        return service.engine_socket
    from kvstore.client.sync_client import Client

    with Client(str(service), grace=timeout) as client:
        return str(client.status()["engine_socket"])


class Attachment:
    """`lock` guards `counts` and `adapters`, which go to the service with the next heartbeat."""

    def __init__(
        self,
        config: CacheConfig,
        identity: Identity,
        service: Address | PrivateService | Tunnel,
        lock: threading.Condition,
        open_arena: Callable[[int, int, str], Any] = lambda *_: None,
    ) -> None:
        self._config, self._identity, self._lock = config, identity, lock
        self._private = service if isinstance(service, PrivateService) else None
        self.address = service.address if isinstance(service, PrivateService) else service
        self._open_arena = open_arena
        self.counts: Counter[str] = Counter()
        self.adapters: set[tuple[str, str, str]] = set()
        self.gauges: Callable[[], Mapping[str, int]] = dict
        self.usage = Usage()
        self.listener = Listener()
        # The last link, even if it has closed since: its mode and its rules still hold.
        self.last_link: Link | None = None
        self._problem = ""
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="kvstore-attachment", daemon=True)
        ignored = sorted(config.model_fields_set.intersection(settings_of("service")))
        if ignored and config.service:
            log.warning(
                "%s apply to `kvstore serve`, not to an engine that attaches to it", ignored
            )

    @property
    def link(self) -> Link | None:
        """None while the service is gone or frozen."""
        link = self.last_link
        return link if link and link.usable else None

    @property
    def mode(self) -> Mode:
        if not self._config.enable_prefix_caching:
            return Mode.OFF
        return self.last_link.mode if self.last_link else Mode.ON

    def start(self) -> None:
        try:
            self._attach()
        except UnavailableError as error:
            if self._private or self._config.require_service:
                raise UnavailableError(
                    f"{error}. Start `kvstore serve`, or set require_service to false"
                ) from None
            self._complain(error)
        self._keeper.start()

    def become(self, identity: Identity) -> None:
        with self._lock:
            self._identity = identity
            if link := self.last_link:
                link.become(identity)

    def close(self, hang_up: bool = True) -> None:
        """Hanging up ends every lease, so it is for when no copy is running."""
        self._closing.set()
        if self._keeper.is_alive():
            self._keeper.join()
        if self.last_link and hang_up:
            self.last_link.close()
        if self._private:
            self._private.close()

    def _attach(self) -> None:
        if self._private:
            self._private.ensure_running()
        identity, timeout = self._identity, self._config.service_timeout
        address = self.address
        way = address if isinstance(address, Tunnel) else engine_socket(address, timeout)
        link = Link(way, identity, timeout, self._open_arena, self.listener)
        if arena := link.arena:  # Only now, since the service might have refused us.
            arena.prepare()
        with self._lock:
            self.last_link = link
            if self._identity is not identity:
                link.become(self._identity)

    def _keep(self) -> None:
        while not self._closing.is_set():
            try:
                if self.last_link is None or self.last_link.closed:
                    self._attach()
                assert self.last_link
                self.last_link.heartbeat(self._collect)
                if not self.last_link.usable:
                    raise UnavailableError("it does not answer")
            except (KVStoreError, OSError, ValueError) as error:
                self._complain(error)
                if not isinstance(error, UnavailableError):
                    self._closing.wait(_REFUSED_SECONDS)
            except Exception:
                # Without this thread, the engine would never notice a restart or a freeze.
                log.exception("attaching to the service, or reporting to it, failed")
                self._closing.wait(_REFUSED_SECONDS)
            else:
                if self._problem:
                    log.warning("now attached to the service at %s", self.address)
                self._problem = ""
            self._closing.wait(_BEAT_SECONDS)

    def _complain(self, error: Exception) -> None:
        if str(error) != self._problem and not self._closing.is_set():
            self._problem = str(error)
            log.warning(
                "going on without the service at %s, so nothing is cached: %r",
                self.address,
                self._problem,
            )

    def _collect(self) -> dict[str, Any]:
        with self._lock:
            adapters = [{"name": n, "path": p, "revision": r} for n, p, r in self.adapters]
            collected = {"gauges": self.gauges(), "counts": dict(self.counts), "adapters": adapters}
            self.counts.clear()
            self.adapters.clear()
        return collected | self.usage.take()
