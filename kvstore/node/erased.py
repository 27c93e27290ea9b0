"""Which tenants have been erased, and so what may be served, read and written now."""

import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, Ruling
from kvstore.node.records import ErasureRecord, Removed

# A process that has not run for this long may have missed an erasure.
_STALL_SECONDS = 3.0


@dataclass(eq=False)
class Erasure:
    record: ErasureRecord
    # In `Erased.moment`: when we heard of it, and when it last changed.
    began: int = 0
    changed: int = 0
    # Whether this node's host memory and disk are rid of the tenant.
    is_applied: bool = False
    report: Removed | None = None


async def _always() -> bool:
    return True


class Erased:
    def __init__(self) -> None:
        # Each tenant's latest.
        self.erasures: dict[bytes, Erasure] = {}
        self.unfinished: set[bytes] = set()
        self._moments, self.moment = itertools.count(1), 0
        # The next four are kept by the node's Fleet, if it has a Redis.
        self.has_heard = True
        self.awake_at: float | None = None
        self.has_slept = False
        # Whether we know of every erasure whose sweep of Redis could pass a write that starts now.
        self.may_write: Callable[[], Awaitable[bool]] = _always

    def note(self, tenant: bytes, erasure: Erasure) -> None:
        """It is new, or has changed."""
        erasure.changed = self.moment = next(self._moments)
        erasure.began = erasure.began or self.moment
        self.erasures[tenant] = erasure
        if erasure.is_applied and erasure.record.done:
            self.unfinished.discard(tenant)
        else:
            self.unfinished.add(tenant)

    @property
    def is_stalled(self) -> bool:
        return self.awake_at is not None and time.monotonic() - self.awake_at > _STALL_SECONDS

    def is_blocked(self, tenant: bytes) -> bool:
        """Whether all of the tenant's requests must miss, and save nothing."""
        if tenant == NO_TENANT:
            return False
        is_erasing = (
            bool(self.unfinished) if tenant == UNKNOWN_TENANT else tenant in self.unfinished
        )
        return is_erasing or self.has_slept or self.is_stalled

    def is_void(self, tenant: bytes, since: int) -> bool:
        """Whether a read that began at the moment `since` may have got an erased block."""
        if tenant == UNKNOWN_TENANT:
            return self.moment > since or self.is_blocked(tenant)
        erasure = self.erasures.get(tenant)
        return bool(erasure and erasure.changed > since) or self.is_blocked(tenant)

    def judge(self, level: str, asker: bytes, stored: bytes) -> Ruling:
        """For a block that a lower tier has found. It runs on that tier's threads."""
        # Before blocks had tenants, this one may have been the asker's.
        if stored == NO_TENANT and asker in self.erasures:
            return Ruling.DELETE
        may_be_erased = level == "disk" and not self.has_heard and bool(stored or asker)
        return Ruling.MISS if may_be_erased else Ruling.SERVE
