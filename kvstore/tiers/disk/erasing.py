"""Removes tenants' blocks for good: those listed, those being written, and those a drive hides."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakSet

from kvstore.core.errors import UnavailableError
from kvstore.tiers.disk.contents import Contents
from kvstore.tiers.disk.drive import Drive


@dataclass(eq=False)
class Erasure:
    tenants: set[int]
    removed: int = 0
    failures: list[UnavailableError] = field(default_factory=list)


@dataclass(eq=False)
class _Watch:
    """The erasures that one write has overlapped."""

    erasures: list[Erasure]

    def is_erased(self, tenant: int) -> bool:
        return bool(self.erasures) and any(tenant in each.tenants for each in self.erasures)


class Eraser:
    """Tenants are numbers here, as in an entry."""

    def __init__(self, contents: Contents, wait_for_indexes: Callable[[], Awaitable[None]]) -> None:
        self._contents, self._wait_for_indexes = contents, wait_for_indexes
        self._running: list[Erasure] = []
        # Weak, since a write's job that hangs outlives the write.
        self._watches: WeakSet[_Watch] = WeakSet()
        # Erased tenants whose blocks each drive's index file may still list.
        self._owed: dict[Drive, set[int]] = {drive: set() for drive in contents.drives}

    def watch(self) -> Callable[[int], bool]:
        """For a write that begins now: whether it must discard a tenant's blocks."""
        self._watches.add(watch := _Watch(self._running.copy()))
        return watch.is_erased

    def begin(self, tenants: set[int]) -> Erasure:
        """Then `finish` it."""
        self._running.append(erasure := Erasure(tenants))
        for watch in self._watches:
            watch.erasures.append(erasure)
        self._owed = {drive: owed | tenants for drive, owed in self._owed.items()}
        return erasure

    async def finish(self, erasure: Erasure) -> None:
        try:
            await self._wait_for_indexes()
            await asyncio.gather(*(self._finish_on(drive, erasure) for drive in self._owed))
        finally:
            self._running.remove(erasure)

    async def catch_up(self, drive: Drive) -> None:
        """Between listing a drive's blocks and opening it, so that no erased block is served."""
        swept: set[int] = set()
        while tenants := self._owed[drive] - swept:
            await self._sweep(drive, tenants)
            swept |= tenants

    async def settle(self, drive: Drive) -> None:
        """Finish what a fault has cut short, or the next load would drop newer blocks too."""
        owed = self._owed[drive]
        if owed and not self._running and drive.writable and await drive.make_durable():
            owed.clear()  # An erasure that began meanwhile has made a new set.

    async def _finish_on(self, drive: Drive, erasure: Erasure) -> None:
        times_opened = drive.times_opened
        if drive.is_open:
            await self._sweep(drive, erasure.tenants)
            # The pages that they fill with these tenants' bytes are then wiped too.
            if writes := list(drive.writers.jobs):
                await asyncio.wait(writes, timeout=drive.timeout)
        # One that has been opened again has not synced what it dropped while loading.
        if await drive.make_durable() and drive.is_open and drive.times_opened == times_opened:
            self._owed[drive] -= erasure.tenants
            await drive.wipe()
        else:
            erasure.failures.append(drive.unavailable())

    async def _sweep(self, drive: Drive, tenants: set[int]) -> None:
        contents = self._contents
        async for refs in contents.refs_of_tenants(drive, tenants):
            for ref in refs:
                tenant = contents.tenant_of(ref)
                contents.remove(ref, evicted_at=0, wipe=True)
                for erasure in self._running:
                    if tenant in erasure.tenants:
                        erasure.removed += 1
                        break
