"""Takes erased tenants' blocks off this node."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping

from kvstore.core.errors import UnavailableError
from kvstore.core.results import Reason
from kvstore.core.tenants import UNKNOWN_TENANT, is_among
from kvstore.node.erased import Erasure
from kvstore.node.forgetting import Answers, gather_answers
from kvstore.node.node import Node
from kvstore.node.records import Removed

log = logging.getLogger(__name__)

# Together with the time to hear of an erasure, this is within the 5 s that its leader waits.
_REPORT_SECONDS = 3.0


def purge(node: Node, erasures: Mapping[bytes, Erasure]) -> "asyncio.Task[None]":
    """Nothing of theirs is served once this returns. The task ends with the erasures' reports."""
    for tenant, erasure in erasures.items():
        node.erased.note(tenant, erasure)
    node.void_saves(lambda reservation: is_among(reservation.tenant, erasures))
    for fetch in list(node.seats.seated):
        if is_among(fetch.span.tenant, erasures):
            fetch.stop(Reason.CANCELLED)
    index, blocks = node.host.index, []
    if any(is_among(tenant, erasures) for tenant in index.size_of_tenant):
        every = (block for table in node.host.tables.values() for block in table.blocks.values())
        blocks = [block for block in every if block.tenant and is_among(block.tenant, erasures)]
    for block in reversed(blocks):
        index.remove(block)
    node.holds.drop_cleared()
    for tenant in erasures:
        node.stats.savings.by_tenant.pop(tenant, None)
    answers = node.forgetting.tell_of_erasures()
    in_host = Counter(block.tenant for block in blocks)
    return node.tasks.start(_report(node, erasures, in_host, answers))


async def _report(
    node: Node, erasures: Mapping[bytes, Erasure], in_host: Counter[bytes], answers: Answers
) -> None:
    below = node.tasks.start(_purge_below(node, erasures, in_host.total()))
    waits = gather_answers(answers, _REPORT_SECONDS), asyncio.wait([below], timeout=_REPORT_SECONDS)
    (device_blocks, refusals), _ = await asyncio.gather(*waits)
    unreached = [f"engine {name!r} {refusal}" for name, refusal in refusals.items()]
    late = 0, "its disk, or its last writes, need more time. It goes on"
    disk_blocks, problem = below.result() if below.done() else late
    unreached += [problem] if problem else []
    nothing = Removed(unreached=tuple(unreached), is_quiet=below.done() or not in_host)
    # Erasures that come together share one pass, and the first reports what has no other owner.
    shared = {"device_blocks": device_blocks, "disk_blocks": disk_blocks}
    in_host[next(iter(erasures))] += in_host.pop(UNKNOWN_TENANT, 0)
    for tenant, erasure in erasures.items():
        counts, shared = shared | {"host_blocks": in_host[tenant]}, {}
        erasure.report = nothing.model_copy(update=counts) if any(counts.values()) else nothing


async def _purge_below(
    node: Node, erasures: Mapping[bytes, Erasure], host_blocks: int
) -> tuple[int, str]:
    """The blocks that were on disk, and what kept some from going."""
    if node.writer and host_blocks:
        await node.writer.wait_for_running_writes()
    blocks, problem = 0, ""
    try:
        blocks = await node.lower.disk.erase_tenants(set(erasures)) if node.lower.disk else 0
    except UnavailableError as error:  # The tier drops them once the drive is back.
        problem = str(error)
        log.warning("an erasure has not reached every drive: %s", problem)
    for tenant, erasure in erasures.items():
        erasure.is_applied = True
        if node.erased.erasures[tenant] is erasure:
            node.erased.note(tenant, erasure)
    return blocks, problem
