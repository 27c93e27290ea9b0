"""What the service asks of its tiers. A new tier below host memory implements `LowerTier`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from kvstore.core.errors import UnavailableError
from kvstore.core.index import Block, Index, Table
from kvstore.core.namespace import Namespace
from kvstore.core.tenants import Ruling
from kvstore.core.turns import Place


class HostMemory(Protocol):
    """The host tier as the workers use it. `tiers/host/tier.py` explains each member."""

    index: Index
    watchers: set[Callable[[list[Block]], None]]

    def table(self, namespace: Namespace) -> Table: ...
    def reserve(
        self, namespace: Namespace, spare_ancestors: bool, tenant: bytes
    ) -> Block | None: ...
    def views(self, blocks: Sequence[Block], namespace: Namespace) -> list[memoryview]: ...
    def is_promising(self, block: Block) -> bool: ...
    def release(self, blocks: Sequence[Block], used: bool = False) -> None: ...
    def publish(
        self, block: Block, namespace: Namespace, key: bytes, parent: bytes | None, tenant: bytes
    ) -> Block: ...


class Outgoing(NamedTuple):
    """A batch of blocks on its way down."""

    keys: Sequence[bytes]
    data: Sequence[memoryview]
    # The key of the block without which each is of no use, if there is one.
    parents: Sequence[bytes | None]
    # Whether the block at a position is likely to be asked for again.
    is_promising: Callable[[int], bool]
    # Each block's tenant. It is empty if none has one.
    tenants: Sequence[bytes] = ()


# Told, from any thread, a block's position and the tenant that it was stored with.
Judge = Callable[[int, bytes], Ruling]


def serve_all(_position: int, _tenant: bytes) -> Ruling:
    return Ruling.SERVE


class Straggler(NamedTuple):
    """Part of a read that hangs, and may write to these positions' memory until it is `done`."""

    positions: Sequence[int]
    done: "asyncio.Future[Any]"


class LowerTier(Protocol):
    """It is called on the event loop, and blocks only on threads of its own.

    A fault or an outage is a miss or a failed write. Only the admin's calls, from `has_blocks_of`
    on, raise UnavailableError. `place` says how urgent a question is, and who asks it.
    """

    # What messages call it, and which of the `TIERS` it is.
    name: str
    level: str
    # How many reads may run at once.
    width: int

    @property
    def usable(self) -> bool:
        """False while asking would be a waste of time."""

    @property
    def stuck(self) -> bool:
        """Whether only a restart of the service can help."""

    def status(self) -> dict[str, Any]:
        """Whether it is `healthy`, any `problem`, and the rest of its message in status.proto."""

    async def count_leading(self, namespace: Namespace, keys: Sequence[bytes], place: Place) -> int:
        """How many of these blocks it has before the first gap."""

    async def has(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place
    ) -> list[bool | None]:
        """None where it cannot say."""

    async def renew(self, namespace: Namespace, keys: Sequence[bytes]) -> list[bool | None]:
        """As `has`, and counts as a use."""

    async def read(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        into: Sequence[memoryview],
        report: Callable[[int, bool], None],
        interrupt: "Interrupt",
        judge: Judge = serve_all,
    ) -> list[Straggler]:
        """Calls `report(position, is_sound)` from any thread. A block with no report is a miss.

        `judge` is asked before a block is reported as sound. What it refuses is not corrupt.
        Once it has returned, only its stragglers write to `into`.
        """

    async def write(self, namespace: Namespace, blocks: Outgoing) -> dict[int, str]:
        """Returns the positions of the blocks that it may not hold, each with its cause."""

    async def namespaces(self) -> list[Namespace]:
        """Those that it can describe."""

    async def has_blocks_of(self, namespace_id: str) -> bool:
        """It may have lost a namespace's description and kept its blocks."""

    async def erase(self, namespace_id: str | None) -> int:
        """One namespace or all. Returns the number of values deleted."""

    async def erase_tenants(self, tenants: Collection[bytes]) -> int:
        """Theirs and those of UNKNOWN_TENANT, for good. Returns the number of values deleted."""

    def verify(self, namespace_id: str | None, drop: bool) -> AsyncIterator[dict[str, Any]]:
        """Check every value's checksum. Yields each batch's counts, as VerifyResponse's fields."""

    def close(self) -> None: ...


class LocalTier(LowerTier, Protocol):
    """A lower tier that is this node's alone, and so knows what it holds without asking."""

    # Each hears of every block that leaves: its namespace's id as a number, and its key's XXH3-64.
    watchers: set[Callable[[int, int], None]]

    def holds(self, namespace: Namespace, keys: Sequence[bytes]) -> list[bool]: ...
    def bytes_by_tenant(self) -> Mapping[bytes, int]: ...
    def count_blocks(self) -> int: ...
    def blocks_by_namespace(self) -> dict[str, int]: ...

    async def stored_lessons(self) -> list[bytes]:
        """Each drive's copy of what an earlier run gave `store_lessons`. Any may be damaged."""

    def store_lessons(self, packed: bytes) -> None:
        """Keep what the host tier's policy has learned. It is written soon, or at `close`."""


class Changes(NamedTuple):
    """In one of a `Board`'s sets."""

    new_or_changed: dict[str, Any]
    gone: list[str]
    # Whether Redis has lost the whole set, so that nobody meant them to go.
    was_lost: bool


class Board(Protocol):
    """Named sets of small JSON records, which all the nodes of a fleet see.

    Calls raise UnavailableError, or AccessError if trying again will not help.
    """

    async def poll(self, names: Sequence[str], other: str, field: str) -> tuple[list[str], bool]:
        """Which of these sets have `changes`, and whether the `other` has a record of that name."""

    async def changes(self, name: str) -> Changes:
        """Since the last call."""

    def expect(self, name: str, field: str) -> None:
        """Have `changes` tell of this record next, whether it is there or gone."""

    async def read(self, name: str) -> dict[str, Any]: ...

    async def post(self, name: str, records: Mapping[str, Any]) -> None:
        """Add or replace these records. None removes one."""


class SharedTier(LowerTier, Protocol):
    """A lower tier that other nodes use too."""

    board: Board

    async def check_rights_to_erase(self) -> None:
        """Raises AccessError if this node could not finish an erasure."""

    async def census(self) -> tuple[dict[str, dict[str, float]], bool]:
        """NamespaceStatus's `remote_` fields but the bytes, by id, and whether from a sample."""


class Erasures(Protocol):
    """What the workers need of `node/erased.py`, which explains each member."""

    moment: int

    def is_void(self, tenant: bytes, since: int) -> bool: ...
    def judge(self, level: str, asker: bytes, stored: bytes) -> Ruling: ...


class Interrupt:
    """Lets the event loop cut short a read that nobody wants any more."""

    def __init__(self) -> None:
        self.fired = False
        self._aborts: set[Callable[[], None]] = set()
        self._lock = threading.Lock()

    def fire(self) -> None:
        with self._lock:
            self.fired = True
            for abort in self._aborts:
                abort()

    @contextmanager
    def covering(self, abort: Callable[[], None]) -> Iterator[None]:
        """Firing calls `abort`, which must unblock the reader. It then gets UnavailableError."""
        with self._lock:
            self._aborts.add(abort)
            if self.fired:
                abort()
        try:
            yield
        finally:
            with self._lock:
                self._aborts.remove(abort)
            if self.fired:
                raise UnavailableError("the read was given up")
