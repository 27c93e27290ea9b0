"""Follows what other nodes record in Redis: erasures, and pins for the whole fleet."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kvstore.core.errors import AccessError, UnavailableError
from kvstore.core.tenants import NO_TENANT, parse_tenant, tenant_name
from kvstore.core.tiers import Board
from kvstore.node.erased import Erasure
from kvstore.node.fleet_pins import PINS, FleetPins
from kvstore.node.node import Node
from kvstore.node.purge import purge
from kvstore.node.roster import Roster

log = logging.getLogger(__name__)

ERASURES = "erasures"
# An erasure's leader waits this long for a node. One that has not read the erasures for a
# shorter time starts no write of a tenant's block, so none can land behind the leader's sweep.
PATIENCE = 5.0
_FRESH_SECONDS = 2.5
_POLL_SECONDS = 0.5


class Fleet:
    def __init__(self, node: Node, board: Board) -> None:
        self._node, self.board, self._erased = node, board, node.erased
        self.roster, self.pins = Roster(board, node), FleetPins(node, board)
        # Tenants whose erasure this node leads. For those, we know better than the record.
        self.leading: set[bytes] = set()
        # Told of an erasure that an earlier run of this node led, and left unfinished.
        self.resume: Callable[[bytes], object] = lambda _: None
        self._versions: dict[str, str] = {}
        self._syncing = asyncio.Lock()
        self._wants_to_write = self._is_forbidden = False
        # When the last sync began after which a write was safe.
        self._fresh_at = -PATIENCE
        self._erased.has_heard, self._erased.may_write = False, self._may_write
        node.heard_of_erasures_at = node.started
        node.tasks.start(self._keep_syncing())
        node.tasks.start(self._keep_awake())
        node.before_exit.append(self._leave)

    async def sync(self, unless_fresh: bool = False) -> None:
        async with self._syncing:
            if unless_fresh and self._is_fresh:
                return
            began, had_slept = time.monotonic(), self._erased.has_slept
            try:
                is_listed = await self._sign()
                await self._read()
                if not self._erased.has_heard:
                    with suppress(UnavailableError):
                        await self.roster.remove_earlier_runs()
                self._node.heard_of_erasures_at = began
            except AccessError as error:
                is_listed = True
                if not self._is_forbidden:
                    log.warning("this node follows no erasures and no fleet's pins: %s", error)
                self._is_forbidden = True
            except UnavailableError:
                return
            finally:
                # A node that cannot reach Redis goes on serving, as in any outage.
                self._erased.has_slept &= not had_slept
            self._erased.has_heard = True
            self._fresh_at = began if is_listed else self._fresh_at

    @property
    def _is_fresh(self) -> bool:
        return time.monotonic() - self._fresh_at < _FRESH_SECONDS

    async def _may_write(self) -> bool:
        self._wants_to_write = True
        if not self._is_fresh:
            await self.sync(unless_fresh=True)
        return self._is_fresh

    async def _sign(self) -> bool:
        """Before we read the erasures: then either we see a new one, or its leader sees us."""
        node, disk = self._node, self._node.lower.disk
        held = (node.host.index.size_of_tenant, disk.bytes_by_tenant() if disk else ())
        has_tenants = any(tenant != NO_TENANT for each in held for tenant in each)
        if self.roster.is_due and (self._wants_to_write or has_tenants or self.roster.is_member):
            with suppress(UnavailableError):  # A full Redis can still be read.
                await self.roster.sign()
        return self.roster.is_member

    async def _read(self) -> None:
        names = ERASURES, PINS
        for name, version in zip(names, await self.board.versions(names), strict=True):
            if version != self._versions.get(name, ""):
                version, records = await self.board.read(name)
                if name == PINS:
                    self.pins.follow(records)
                else:
                    await self._follow_erasures(records)
                self._versions[name] = version

    async def _follow_erasures(self, records: dict[str, Any]) -> None:
        new: dict[bytes, Erasure] = {}
        for name, record in records.items():
            with suppress(ValueError):
                if (tenant := parse_tenant(name)) and tenant not in self.leading:
                    known = self._erased.erasures.get(tenant)
                    if not known or known.id != str(record.get("id")):
                        new[tenant] = Erasure(str(record.get("id")), record)
                    elif known.record != record:
                        known.record = record
                        self._erased.note(tenant, known)
                        self._node.tasks.start(self._sweep_if_missed(tenant, known))
        if new:
            is_first = not self._erased.has_heard
            self._node.tasks.start(self._report(new, purge(self._node, new), is_first))
        # Redis may have been emptied, and a node that is down has yet to hear of these.
        lost = {
            name: erasure.record
            for tenant, erasure in self._erased.erasures.items()
            if (name := tenant_name(tenant)) not in records and tenant not in self.leading
        }
        if lost:
            with suppress(UnavailableError):
                await self.board.post(ERASURES, lost)

    async def _report(
        self, new: dict[bytes, Erasure], purged: "asyncio.Task[None]", is_first: bool
    ) -> None:
        await purged
        for tenant, erasure in new.items():
            if erasure.record.get("done"):
                await self._sweep_if_missed(tenant, erasure)
            elif is_first and erasure.record.get("leader") == self.roster.place:
                self.resume(tenant)
            else:
                self.roster.add_report(erasure.id, erasure.report)
        await self.sync()

    async def _sweep_if_missed(self, tenant: bytes, erasure: Erasure) -> None:
        """The leader did not wait for us, so a write of ours may have landed behind its sweep."""
        node = self._node
        assert node.writer and node.lower.remote
        was_missed = node.boot_id in erasure.record.get("missed", ())
        if was_missed and erasure.report.get("host_blocks"):
            await node.writer.wait_for_running_writes()
            while True:
                with suppress(UnavailableError):
                    await node.lower.remote.erase_tenants({tenant})
                    return
                await asyncio.sleep(PATIENCE)

    async def _keep_syncing(self) -> None:
        while True:
            await self.sync()
            self._node.forgetting.tell_of_erasures()
            self.pins.tend()
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep_awake(self) -> None:
        while True:
            self._erased.has_slept |= self._erased.is_stalled
            self._erased.awake_at = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)

    async def _leave(self) -> None:
        if not self._node.lower.disk:
            with suppress(UnavailableError, AccessError, TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._syncing.acquire()  # For good, so that we do not sign again.
                    await self.roster.leave()
