"""`kvstore erase`, on the node that leads it. docs/architecture.md has the steps."""

import asyncio
import logging
import secrets
from typing import Any

from kvstore.core.errors import AccessError, UnavailableError
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, tenant_name
from kvstore.core.text import printable
from kvstore.node.erased import Erasure
from kvstore.node.fleet import ERASURES, PATIENCE, Fleet
from kvstore.node.node import Node
from kvstore.node.purge import purge
from kvstore.node.roster import silent_for

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_COUNTS = "device_blocks", "host_blocks", "disk_blocks"
Report = dict[str, Any]


class Eraser:
    """`fleet` is None without a Redis."""

    def __init__(self, node: Node, fleet: Fleet | None) -> None:
        self._node, self._fleet = node, fleet
        # The first attempt of each erasure that is under way.
        self._attempts: dict[bytes, asyncio.Future[Report]] = {}
        self._tasks: dict[bytes, asyncio.Task[None]] = {}
        if fleet:
            fleet.resume = self.start

    def start(self, tenant: bytes) -> "asyncio.Future[Report]":
        """The future gives an EraseResponse's fields. What it leaves undone is tried again."""
        if tenant in (NO_TENANT, UNKNOWN_TENANT):
            raise ValueError(f"{tenant_name(tenant)!r} is not one tenant: use `kvstore clear`")
        if tenant not in self._attempts or self._attempts[tenant].done():
            if earlier := self._tasks.get(tenant):
                earlier.cancel()
            self._attempts[tenant] = attempt = asyncio.get_running_loop().create_future()
            self._tasks[tenant] = self._node.tasks.start(self._run(tenant, attempt))
        return asyncio.shield(self._attempts[tenant])

    async def _run(self, tenant: bytes, attempt: "asyncio.Future[Report]") -> None:
        node, fleet, name = self._node, self._fleet, tenant_name(tenant)
        erasure_id = secrets.token_hex(8)
        leader = fleet and fleet.roster.place
        erasure = Erasure(erasure_id, {"id": erasure_id, "leader": leader, "done": not fleet})
        log.info("erasing tenant %s", name)
        if fleet:
            fleet.leading.add(tenant)
        purged = purge(node, {tenant: erasure})
        if not fleet:
            await purged
            attempt.set_result(self._report(tenant, erasure, {}, 0, []))
        while fleet and not erasure.record["done"]:
            try:
                report = await self._erase_everywhere(fleet, tenant, erasure, purged)
                fleet.leading.discard(tenant)
            except (UnavailableError, AccessError) as error:
                await asyncio.shield(purged)
                problem = (
                    f"Redis and the other nodes: {error}. This node keeps trying while it runs"
                )
                report = self._report(tenant, erasure, {}, 0, [problem])
            if not attempt.done():
                attempt.set_result(report)
            if not erasure.record["done"]:
                await asyncio.sleep(_RETRY_SECONDS)
        log.info("erased tenant %s", name)
        del self._attempts[tenant], self._tasks[tenant]

    async def _erase_everywhere(
        self, fleet: Fleet, tenant: bytes, erasure: Erasure, purged: "asyncio.Task[None]"
    ) -> Report:
        node, name = self._node, tenant_name(tenant)
        assert node.lower.remote and node.writer
        try:
            await fleet.board.post(ERASURES, {name: erasure.record})
        except UnavailableError:  # If Redis is full, this makes room for the record.
            await node.lower.remote.erase_tenants({tenant})
            await fleet.board.post(ERASURES, {name: erasure.record})
        await fleet.sync()
        await fleet.pins.remove_tenant(tenant)
        others = await fleet.roster.wait_for_reports(erasure.id, PATIENCE)
        await asyncio.shield(purged)
        if not erasure.report["is_quiet"]:
            await node.writer.wait_for_running_writes()
        values = await node.lower.remote.erase_tenants({tenant})
        missed = [x for x, entry in others.items() if not (entry["report"] or {}).get("is_quiet")]
        record = erasure.record | {"done": True, "missed": missed}
        await fleet.board.post(ERASURES, {name: record})
        erasure.record = record
        node.erased.note(tenant, erasure)
        return self._report(tenant, erasure, others, values, [])

    def _report(
        self, tenant: bytes, own: Erasure, others: dict[str, Any], values: int, problems: list[str]
    ) -> Report:
        nodes = []
        ours: dict[str, Any] = {"name": self._node.name, "report": own.report}
        for entry in (ours, *others.values()):
            name = str(entry.get("name"))
            if report := entry["report"]:
                nodes.append({"node": name} | {count: report.get(count, 0) for count in _COUNTS})
                problems += [f"node {name!r}: {each}" for each in report.get("unreached", ())]
            else:
                problems.append(
                    f"node {name!r} has not answered, and was last seen {silent_for(entry):.0f} s"
                    " ago. It erases them when it is back"
                )
        return {
            "tenant_id": tenant_name(tenant),
            "remote_values": values,
            "nodes": nodes,
            "unreached": list(map(printable, problems)),
        }
