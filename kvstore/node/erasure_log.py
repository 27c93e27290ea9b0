"""Carries out the erasures that other nodes record, and mends the record if Redis loses it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from kvstore.core.errors import AccessError, UnavailableError
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, parse_tenant, tenant_name
from kvstore.core.tiers import SharedTier
from kvstore.node.erased import Erasure
from kvstore.node.node import Node
from kvstore.node.purge import purge
from kvstore.node.records import ERASURES, ErasureRecord, read_records
from kvstore.node.roster import Roster

_RETRY_SECONDS = 5.0


class ErasureLog:
    def __init__(self, node: Node, remote: SharedTier, roster: Roster) -> None:
        self._node, self._remote, self._roster, self._erased = node, remote, roster, node.erased
        # Tenants whose erasure this node leads or mends, each with the ids seen meanwhile.
        self.leading: dict[bytes, set[str]] = {}
        # Told of an erasure that an earlier run of this node led, and left unfinished.
        self.resume: Callable[[bytes], object] = lambda _: None

    def follow(self, changed: Mapping[str, Any], removed: Collection[str]) -> None:
        known, new = self._erased.erasures, {}
        lost = [tenant for tenant in map(_tenant, removed) if tenant in known]
        for name, record in read_records(ErasureRecord, changed).items():
            if not (tenant := _tenant(name)):
                continue
            ours = known.get(tenant)
            if tenant in self.leading:
                self.leading[tenant].add(record.id)
            elif ours and ours.record.done and _is_behind(record, ours.record):
                lost.append(tenant)
            elif not ours or ours.record.id != record.id:
                new[tenant] = Erasure(record)
            elif ours.record != record:
                ours.record = record
                self._erased.note(tenant, ours)
                self._node.tasks.start(self._sweep_if_missed({tenant: ours}))
        if new:
            is_first = not self._erased.has_heard
            self._node.tasks.start(self._report(new, purge(self._node, new), is_first))
        if lost := [x for x in lost if known[x].record.done and x not in self.leading]:
            self._mend({tenant: known[tenant].record for tenant in lost})

    def report_as_leader(self) -> None:
        """Two nodes may lead an erasure of one tenant, and each waits for the other."""
        for tenant, erasure_ids in self.leading.items():
            if report := self._erased.erasures[tenant].report:
                for erasure_id in erasure_ids:
                    self._roster.add_report(erasure_id, report)

    async def _report(
        self, new: dict[bytes, Erasure], purged: Awaitable[None], is_first: bool
    ) -> None:
        await purged
        for tenant, erasure in new.items():
            record = erasure.record
            if is_first and not record.done and record.leader == self._roster.own.place:
                self.resume(tenant)
            elif not record.done and erasure.report:
                self._roster.add_report(record.id, erasure.report)
        await self._sweep_if_missed(new)

    async def _sweep_if_missed(self, erasures: dict[bytes, Erasure]) -> None:
        """The leader did not wait for us, so a write of ours may have landed behind its sweep."""
        tenants = [
            tenant
            for tenant, each in erasures.items()
            if self._node.boot_id in each.record.missed and each.report and each.report.host_blocks
        ]
        if tenants and self._node.writer:
            await self._node.writer.wait_for_running_writes()
            await _until_done(lambda: self._remote.erase_tenants(set(tenants)))

    def _mend(self, records: dict[bytes, ErasureRecord]) -> None:
        """Redis was emptied or has gone back in time, so it may have their blocks again."""
        again = {x: Erasure(each.model_copy(update={"done": False})) for x, each in records.items()}
        self.leading |= {tenant: set() for tenant in records}
        purged = purge(self._node, again)

        async def sweep_and_record() -> None:
            await purged
            await _until_done(lambda: self._remote.erase_tenants(records.keys()))
            # An operator may have erased one of them anew meanwhile.
            ours = [x for x, each in again.items() if self._erased.erasures[x] is each]
            posts = {tenant_name(x): records[x].model_dump() for x in ours if not self.leading[x]}
            for tenant in ours:
                again[tenant].record = records[tenant]
                self._erased.note(tenant, again[tenant])
                del self.leading[tenant]
            await _until_done(lambda: self._remote.board.post(ERASURES, posts))
            for tenant in ours:  # Another node may have written its record meanwhile.
                self._remote.board.expect(ERASURES, tenant_name(tenant))

        self._node.tasks.start(sweep_and_record())


def _tenant(name: str) -> bytes:
    with suppress(ValueError):
        if (tenant := parse_tenant(name)) != UNKNOWN_TENANT:
            return tenant
    return NO_TENANT


def _is_behind(record: ErasureRecord, finished: ErasureRecord) -> bool:
    if record.id == finished.id:
        return not record.done
    return record.done and record.at < finished.at


async def _until_done(attempt: Callable[[], Awaitable[object]]) -> None:
    while True:
        with suppress(UnavailableError, AccessError):
            await attempt()
            return
        await asyncio.sleep(_RETRY_SECONDS)
