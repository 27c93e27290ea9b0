"""The nodes that an erasure must wait for: those that have had any tenant's blocks."""

import asyncio
import time
from typing import Any

from kvstore.core.tiers import Board
from kvstore.node.node import Node

NODES = "nodes"
# A node that has been silent for this long is taken to be gone. If it returns, it catches up.
_GONE_SECONDS, _GONE_WITH_DISK_SECONDS = 3600.0, 86400.0
_RENEW_SECONDS = 30.0
_REPORTS_KEPT = 32
_POLL_SECONDS = 0.1


class Roster:
    """Entries are by boot id, since several services may have one host's name."""

    def __init__(self, board: Board, node: Node) -> None:
        self._board, self._boot_id = board, node.boot_id
        # What stays the same through a restart.
        self.place = " ".join([node.name, *node.config.listen[:1]])
        self._entry = {"name": node.name, "place": self.place, "has_disk": bool(node.lower.disk)}
        # Our reports on the latest erasures, by their ids.
        self._reports: dict[str, Any] = {}
        self._signed_at: float | None = None
        self.is_member = False

    @property
    def is_due(self) -> bool:
        return self._signed_at is None or time.monotonic() - self._signed_at > _RENEW_SECONDS

    def add_report(self, erasure_id: str, report: Any) -> None:
        self._reports[erasure_id], self._signed_at = report, None
        for old in list(self._reports)[:-_REPORTS_KEPT]:
            del self._reports[old]

    async def sign(self) -> None:
        reports = dict(self._reports)
        entry = self._entry | {"seen": time.time(), "reports": reports}
        await self._board.post(NODES, {self._boot_id: entry})
        self._signed_at = time.monotonic() if reports == self._reports else None
        self.is_member = True

    async def remove_earlier_runs(self) -> None:
        """Should two live nodes have one name and address, the other soon signs again."""
        entries = (await self._board.read(NODES))[1]
        ours = [x for x, entry in entries.items() if entry.get("place") == self.place]
        if earlier := [boot_id for boot_id in ours if boot_id != self._boot_id]:
            await self._board.post(NODES, dict.fromkeys(earlier))

    async def leave(self) -> None:
        if self.is_member:
            await self._board.post(NODES, {self._boot_id: None})

    async def wait_for_reports(self, erasure_id: str, seconds: float) -> dict[str, Any]:
        """Each other node's entry, with `report` set if it has made one in time."""
        deadline = time.monotonic() + seconds
        while True:
            entries = (await self._board.read(NODES))[1]
            gone = [name for name, entry in entries.items() if _is_gone(entry)]
            if gone:
                await self._board.post(NODES, dict.fromkeys(gone))
            others = {
                name: entry | {"report": dict(entry.get("reports", {})).get(erasure_id)}
                for name, entry in entries.items()
                if name not in (self._boot_id, *gone)
            }
            if all(each["report"] for each in others.values()) or time.monotonic() > deadline:
                return others
            await asyncio.sleep(_POLL_SECONDS)


def _is_gone(entry: dict[str, Any]) -> bool:
    return silent_for(entry) > (_GONE_WITH_DISK_SECONDS if entry.get("has_disk") else _GONE_SECONDS)


def silent_for(entry: dict[str, Any]) -> float:
    seen = entry.get("seen")
    return max(time.time() - (seen if isinstance(seen, int | float) else 0), 0)
