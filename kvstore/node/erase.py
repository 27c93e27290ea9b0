"""`kvstore erase`, on the node that leads it. docs/architecture.md has the steps."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable
from typing import Any

from kvstore.core.errors import AccessError, UnavailableError
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, tenant_name
from kvstore.core.text import printable
from kvstore.node.erased import Erasure
from kvstore.node.fleet import FRESH_SECONDS, Fleet
from kvstore.node.node import Node
from kvstore.node.purge import purge
from kvstore.node.records import ERASURES, ErasureRecord, NodeRecord, Removed

log = logging.getLogger(__name__)

# How long the other nodes have to report.
_PATIENCE = 5.0
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 30.0
Report = dict[str, Any]


class Eraser:
    """`fleet` is None without a Redis."""

    def __init__(self, node: Node, fleet: Fleet | None) -> None:
        self._node, self._fleet = node, fleet
        # The first attempt of each erasure that is under way.
        self._attempts: dict[bytes, asyncio.Future[Report]] = {}
        self._tasks: dict[bytes, asyncio.Task[None]] = {}
        if fleet:
            fleet.log.resume = self.start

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
        node, fleet = self._node, self._fleet
        leader = fleet.roster.own.place if fleet else ""
        record = ErasureRecord(
            id=secrets.token_hex(8), at=time.time(), leader=leader, done=not fleet
        )
        erasure, pause = Erasure(record), _RETRY_SECONDS
        log.info("erasing tenant %s", tenant_name(tenant))
        purged = asyncio.shield(purge(node, {tenant: erasure}))
        # Another node's record of the same tenant may replace ours before anyone has read it.
        ids = {record.id}
        if fleet:
            fleet.log.leading[tenant] = ids
        while True:
            values, others, problems = 0, dict[str, NodeRecord](), []
            try:
                if fleet:
                    values, others = await self._erase_everywhere(fleet, tenant, erasure, purged)
            except AccessError as error:
                problems.append(f"Redis and the other nodes: {error}")
                erasure.record = record.model_copy(update={"done": True})
            except UnavailableError as error:
                problems.append(
                    f"Redis and the other nodes: {str(error).rstrip('.')}."
                    " This node keeps trying until it stops"
                )
            await purged
            if not attempt.done():
                attempt.set_result(self._report(tenant, ids, values, others.values(), problems))
            if erasure.record.done:
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        node.erased.note(tenant, erasure)
        if fleet and fleet.log.leading.pop(tenant, set()) - {record.id}:
            # Another node has led one too, and its record may be the latest.
            fleet.remote.board.expect(ERASURES, tenant_name(tenant))
        del self._attempts[tenant], self._tasks[tenant]

    async def _erase_everywhere(
        self, fleet: Fleet, tenant: bytes, erasure: Erasure, purged: "asyncio.Future[None]"
    ) -> tuple[int, dict[str, NodeRecord]]:
        """The values that were deleted from Redis, and the other nodes."""
        remote, name, record = fleet.remote, tenant_name(tenant), erasure.record
        ids = fleet.log.leading[tenant]
        await remote.check_rights_to_erase()  # Or the other nodes would wait for us for good.
        values = 0
        try:
            await remote.board.post(ERASURES, {name: record.model_dump()})
        except UnavailableError:  # If Redis is full, this makes room for the record.
            values = await remote.erase_tenants({tenant})
            await remote.board.post(ERASURES, {name: record.model_dump()})
        await fleet.sync()
        await fleet.pins.remove_tenant(tenant)
        # Redis may have lost the roster. By then, a node that is missing has stopped writing.
        others = await fleet.roster.wait_for_reports(ids, FRESH_SECONDS, _PATIENCE)
        await purged
        if self._node.writer and not (erasure.report and erasure.report.is_quiet):
            await self._node.writer.wait_for_running_writes()
        values += await remote.erase_tenants({tenant})
        reports = {boot_id: each.report_on(ids) for boot_id, each in others.items()}
        missed = tuple(x for x, report in reports.items() if not (report and report.is_quiet))
        done = record.model_copy(update={"done": True, "missed": missed})
        await remote.board.post(ERASURES, {name: done.model_dump()})
        await fleet.sync()  # So that we never again read our own record as unfinished.
        erasure.record = done
        return values, others

    def _report(
        self,
        tenant: bytes,
        erasure_ids: set[str],
        values: int,
        others: Iterable[NodeRecord],
        problems: list[str],
    ) -> Report:
        reports = [(self._node.name, self._node.erased.erasures[tenant].report or Removed())]
        for other in others:
            if report := other.report_on(erasure_ids):
                reports.append((other.name, report))
            elif other.follows:
                problems.append(
                    f"node {other.name!r} has not answered, and was last seen"
                    f" {max(time.time() - other.seen, 0):.0f} s ago. It erases them when it is back"
                )
            else:
                problems.append(
                    f"node {other.name!r} may not read the erasures, and may write them back to"
                    " Redis: give its Redis user the rights that `kvstore doctor` names, and repeat"
                )
        problems += [f"node {name!r}: {x}" for name, report in reports for x in report.unreached]
        counts = {"device_blocks", "host_blocks", "disk_blocks"}
        return {
            "tenant_id": tenant_name(tenant),
            "remote_values": values,
            "nodes": [
                {"node_name": name} | each.model_dump(include=counts) for name, each in reports
            ],
            "unreached": list(map(printable, problems)),
        }
