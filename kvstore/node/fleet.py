"""Polls what other nodes record in Redis, and so decides when salted blocks may be written."""

import asyncio
import logging
import time
from contextlib import suppress

from kvstore.core.errors import AccessError, UnavailableError
from kvstore.core.tenants import NO_TENANT
from kvstore.core.tiers import SharedTier
from kvstore.node.erasure_log import ErasureLog
from kvstore.node.fleet_pins import FleetPins
from kvstore.node.node import Node
from kvstore.node.records import ERASURES, NODES, PINS
from kvstore.node.roster import Roster

log = logging.getLogger(__name__)

# A node that has not read the erasures for this long starts no write of a salted block.
FRESH_SECONDS = 2.5
_POLL_SECONDS = 0.5


class Fleet:
    def __init__(self, node: Node, remote: SharedTier) -> None:
        self._node, self.remote, self._erased = node, remote, node.erased
        self.roster, self.pins = Roster(remote.board, node), FleetPins(node, remote.board)
        self.log = ErasureLog(node, remote, self.roster)
        self._syncing = asyncio.Lock()
        self._wants_to_write, self._may_sign = False, True
        # When the last sync began after which a write was safe.
        self._fresh_at = -FRESH_SECONDS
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
                # In this order, either we see a new erasure or its leader sees us.
                may_sign = await self._sign()
                may_read = await self._read(began)
            except UnavailableError:
                return
            finally:
                # A node that cannot reach Redis goes on serving, as in any outage.
                self._erased.has_slept &= not had_slept
            self._erased.has_heard = True
            # A Redis user from before there were erasures must still be able to save.
            if self.roster.is_member or not (may_sign and may_read):
                self._fresh_at = began

    @property
    def _is_fresh(self) -> bool:
        return time.monotonic() - self._fresh_at < FRESH_SECONDS

    async def _may_write(self) -> bool:
        self._wants_to_write = True
        if not self._is_fresh:
            self.roster.note_change()
            await self.sync(unless_fresh=True)
        return self._is_fresh

    async def _sign(self) -> bool:
        """False if our Redis user may not."""
        roster, disk = self.roster, self._node.lower.disk
        held = (self._node.host.index.size_of_tenant, disk.bytes_by_tenant() if disk else ())
        has_tenants = any(tenant != NO_TENANT for each in held for tenant in each)
        has_removed = any(x.host_blocks or x.device_blocks for x in roster.own.reports.values())
        if roster.is_due and (
            has_tenants or has_removed or roster.is_member or self._wants_to_write
        ):
            try:
                with suppress(UnavailableError):  # A full Redis can still be read.
                    await roster.sign()
                self._may_sign = True
            except AccessError:
                self._may_sign = False
        return self._may_sign

    async def _read(self, began: float) -> bool:
        """False if our Redis user may not."""
        board, roster = self.remote.board, self.roster
        try:
            stale, is_listed = await board.poll([ERASURES, PINS], NODES, roster.boot_id)
            if ERASURES in stale:
                changed, gone, _ = await board.changes(ERASURES)
                self.log.follow(changed, gone)
            if PINS in stale:
                self.pins.follow(await board.changes(PINS))
            if not self._erased.has_heard:
                with suppress(UnavailableError, AccessError):
                    await roster.remove_earlier_runs()
        except AccessError as error:
            if roster.own.follows:
                log.warning("this node follows no erasures and no fleet's pins: %s", error)
                roster.own.follows = False
                roster.note_change()
            return False
        if (roster.is_member and not is_listed) or not roster.own.follows:
            roster.is_member, roster.own.follows = is_listed, True
            roster.note_change()
        self._node.heard_of_erasures_at = began
        return True

    async def _keep_syncing(self) -> None:
        while True:
            self.log.report_as_leader()
            await self.sync()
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
