"""What one rank's jobs share: its pages, its namespace, its threads and its one lock."""

import hashlib
import itertools
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvstore.config import CacheConfig, private_host_memory
from kvstore.core.address import Address
from kvstore.core.arena import map_arena
from kvstore.core.errors import AccessError, ConfigError, UnavailableError
from kvstore.core.fingerprint import fingerprint_files
from kvstore.core.keys import Lora, Span
from kvstore.core.namespace import Namespace
from kvstore.core.reach import Reach
from kvstore.core.results import FlushResult
from kvstore.core.session import Identity, Shard
from kvstore.core.spec import KVSpec
from kvstore.core.text import check_name
from kvstore.engine.attachment import Attachment
from kvstore.engine.erasures import Erasures
from kvstore.engine.forks import watch_forks
from kvstore.engine.groups import Group
from kvstore.engine.private_service import PrivateService
from kvstore_kernels.gpu import pci_addresses
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_workers.device_copy import CopyLoop
from kvstore_workers.interrupts import SafeCondition, uninterrupted
from kvstore_workers.timers import Timers

log = logging.getLogger(__name__)

_MAX_TOPICS = 1 << 16
_unnamed = itertools.count()


def make_identity(
    spec: KVSpec, name: str | None, groups: Sequence[Group], has_device_pool: bool
) -> Identity:
    if name is None and spec.num_ranks > 1:
        raise ValueError("ranks form one engine by its name: give them all the same name")
    name = f"{socket.gethostname()}-{os.getpid()}-{next(_unnamed)}" if name is None else name
    namespaces = tuple(Namespace(group.fields) for group in groups)
    formers = {
        namespace.id: Namespace(group.former)
        for namespace, group in zip(namespaces, groups, strict=True)
        if group.former
    }
    ours = spec.num_ranks, spec.rank, namespaces, has_device_pool
    return Identity(check_name(name), *ours, formers, tuple(spec.model_names), spec.tokenizer)


def choose_service(
    config: CacheConfig, groups: Sequence[Group], num_ranks: int
) -> Address | PrivateService:
    if config.service:
        return Address.parse(config.service)
    if num_ranks > 1:
        raise ConfigError("an engine's ranks share one service: run `kvstore serve`, set service")
    size = private_host_memory(config, sum(group.pool_bytes for group in groups))
    device = groups[0].mover.pages.device
    return PrivateService(
        config, size, pci_addresses([device.index] if device.type == "cuda" else [])
    )


class Core:
    def __init__(
        self,
        config: CacheConfig,
        groups: Sequence[Group],
        identity: Identity,
        service: Address | PrivateService,
    ) -> None:
        self.config = config
        self.identity = identity
        self.lock = SafeCondition()
        self.closed = self.forked = False
        # Told of each arena that is mapped, with its service's boot id.
        self.on_arena: Callable[[str, HostBuffer], None] = lambda *_: None
        self.attachment = Attachment(config, identity, service, self.lock, self._open_arena)
        self.counts = self.attachment.counts
        self.erasures = Erasures()
        self.groups = groups
        self.streams = groups[0].mover.streams
        self.timers = Timers("kvstore-timers")
        self.loader, self.saver = CopyLoop("kvstore-load"), CopyLoop("kvstore-save")
        # How to stop each prefetch, load and save that has not ended.
        self.running: dict[object, Callable[[], None]] = {}
        self.pending_blocks = self.dropped_blocks = 0
        # The garbage collector may run in the middle of anything, so it only queues work here.
        self.abandoned: deque[Callable[[], None]] = deque()
        self._times_asked: dict[bytes, int] = {}
        self._last_replacement: tuple[str, int] | None = None
        self._private_revision = secrets.token_hex(16)
        self._unknown_adapters: set[str] = set()
        watch_forks(self)

    @property
    def namespace(self) -> Namespace:
        """The first layer group's. All of them make keys the same way."""
        return self.identity.namespaces[0]

    @property
    def shards(self) -> list[Shard]:
        return [Shard(self.identity.rank or 0, each.id) for each in self.identity.namespaces]

    def shards_of(self, group: int) -> list[int]:
        """A layer group's places in `groups` and `shards`."""
        count = self.groups[-1].number + 1
        if type(group) is not int or not 0 <= group < count:
            raise ValueError(f"there is no layer group {group!r} among {count}")
        return [place for place, each in enumerate(self.groups) if each.number == group]

    def reach_of(self, group: int) -> Reach:
        return self.identity.namespaces[self.shards_of(group)[0]].reach

    def span(self, keys: Sequence[bytes]) -> Span:
        """Check a caller's keys, and turn them into those that blocks are stored under."""
        self.require_open()
        span, lora = self.namespace.recipe.check(keys)
        if lora:
            span = span.for_adapter(self._revision(lora))
        link = self.attachment.last_link
        if link and link.require_salt and not span.salted:
            raise AccessError("the service has require_salt set: make the keys with a salt")
        return span

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("the store is closed")

    def collect_abandoned(self) -> None:
        if self.abandoned:
            self._run_abandoned()

    def topic(self, span: Span) -> bytes:
        """Names a prefetch the same on every rank: its keys, and how often they were asked for."""
        link = self.attachment.last_link
        replaced = (link.boot_id, link.ranks_replaced) if link and link.ranks_replaced else None
        if replaced and replaced != self._last_replacement:
            self._last_replacement = replaced
            self._times_asked.clear()
        chain = hashlib.sha256(b"".join(span.keys[:1] + span.keys[-1:])).digest()[:16]
        times = self._times_asked[chain] = self._times_asked.pop(chain, 0) + 1
        if len(self._times_asked) > _MAX_TOPICS:
            del self._times_asked[next(iter(self._times_asked))]
        return chain + times.to_bytes(8)

    def move_to(self, namespaces: Sequence[Namespace]) -> None:
        """Leave every block behind. What is under way belongs with them, so it stops."""
        with self.lock:
            self.stop_all()
            self.identity = replace(self.identity, namespaces=tuple(namespaces), formers={})
            self.attachment.become(self.identity)

    def flush(self, timeout: float) -> FlushResult:
        deadline = time.monotonic() + timeout
        with self.lock:
            while self.pending_blocks and (left := deadline - time.monotonic()) > 0:
                if not self.lock.wait(min(left, 0.1)) and not self.attachment.link:
                    break
            dropped, self.dropped_blocks = self.dropped_blocks, 0
            return FlushResult(dropped=dropped, pending=self.pending_blocks)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.stop_all()
        patience = self.config.service_timeout + 10
        idle = all([self.loader.close(patience), self.saver.close(patience)])
        self.attachment.close(hang_up=idle)
        self.timers.close()

    def detach_in_child(self, whole: bool) -> None:
        """A forked child has no session, arena or threads, so what was under way ends here."""
        self.forked, self.closed = True, self.closed or not whole
        error = UnavailableError("a forked child cannot copy its parent's blocks")
        with self.lock:
            self.loader.fail_all(error)
            self.saver.fail_all(error)
            self.stop_all()

    def stop_all(self) -> None:
        for stop in list(self.running.values()):
            stop()

    @uninterrupted
    def _run_abandoned(self) -> None:
        with self.lock:
            while self.abandoned:
                self.abandoned.popleft()()

    def _open_arena(self, descriptor: int, size: int, boot_id: str) -> HostBuffer:
        memory = map_arena(descriptor, size, populate=False)
        arena = HostBuffer(memory, self.groups[0].mover.pages.device)
        self.on_arena(boot_id, arena)
        return arena

    def _revision(self, lora: Lora) -> str:
        name, path, *given = lora
        revision = next(iter(given), None) or fingerprint_files(path, self.config.legacy_names)
        if revision is None and name not in self._unknown_adapters:
            self._unknown_adapters.add(name)
            log.warning(
                "adapter %r has no revision and no weights directly in %r, so no other engine"
                " shares its blocks: pass lora=(name, path, revision)",
                name,
                path,
            )
        revision = revision or self._private_revision
        with self.lock:
            self.attachment.adapters.add((name, path, revision))
        return revision
