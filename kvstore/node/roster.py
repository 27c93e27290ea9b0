"""The nodes that an erasure must wait for: those that have had any tenant's blocks."""

import asyncio
import time
from collections.abc import Collection

from kvstore.core.tiers import Board
from kvstore.node.node import Node
from kvstore.node.records import NODES, NodeRecord, Removed, read_records

# A node that has been silent for this long is taken to be gone. If it returns, it catches up.
_GONE_SECONDS, _GONE_WITH_DISK_SECONDS = 3600.0, 86400.0
_RENEW_SECONDS = 30.0
# After a refusal, as from a Redis that is full.
_RETRY_SECONDS = 5.0
_POLL_SECONDS = 0.25
# Longer than a leader waits for it.
_REPORT_SECONDS = 15.0


class Roster:
    def __init__(self, board: Board, node: Node) -> None:
        self._board, self.boot_id = board, node.boot_id
        place, has_disk = " ".join([node.name, *node.config.listen[:1]]), bool(node.lower.disk)
        self.own = NodeRecord(name=node.name, place=place, has_disk=has_disk, seen=0)
        self.is_member = False
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def note_change(self) -> None:
        self._due_at = 0.0

    def add_report(self, erasure_id: str, report: Removed) -> None:
        if erasure_id not in self.own.reports:
            self.own.reports[erasure_id] = report
            asyncio.get_running_loop().call_later(_REPORT_SECONDS, self.own.reports.pop, erasure_id)
            self.note_change()

    async def sign(self) -> None:
        self.own.seen, began = time.time(), time.monotonic()
        self._due_at = began + _RETRY_SECONDS
        await self._board.post(NODES, {self.boot_id: self.own.model_dump()})
        self.is_member = True
        if self._due_at:  # Otherwise there has been a change meanwhile.
            self._due_at = began + _RENEW_SECONDS

    async def remove_earlier_runs(self) -> None:
        """Should two live nodes have one name and address, the other signs again."""
        others = await self._read_others()
        if earlier := [x for x, other in others.items() if other.place == self.own.place]:
            await self._board.post(NODES, dict.fromkeys(earlier))

    async def leave(self) -> None:
        if self.is_member:
            await self._board.post(NODES, {self.boot_id: None})

    async def wait_for_reports(
        self, erasure_ids: Collection[str], at_least: float, at_most: float
    ) -> dict[str, NodeRecord]:
        """The other nodes, once all have reported or the time is up."""
        deadline = time.monotonic() + at_most
        await asyncio.sleep(at_least)
        while True:
            others = await self._read_others()
            if gone := [boot_id for boot_id, other in others.items() if _is_gone(other)]:
                await self._board.post(NODES, dict.fromkeys(gone))
                continue
            awaited = (x for x in others.values() if x.follows and not x.report_on(erasure_ids))
            if not any(awaited) or time.monotonic() > deadline:
                return others
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_others(self) -> dict[str, NodeRecord]:
        records = read_records(NodeRecord, await self._board.read(NODES))
        return {boot_id: each for boot_id, each in records.items() if boot_id != self.boot_id}


def _is_gone(node: NodeRecord) -> bool:
    return time.time() - node.seen > (_GONE_WITH_DISK_SECONDS if node.has_disk else _GONE_SECONDS)
