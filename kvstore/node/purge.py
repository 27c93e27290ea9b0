"""Takes erased tenants' blocks off this node."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping

from kvstore.core.errors import UnavailableError
from kvstore.core.results import Reason
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, is_among
from kvstore.node.erased import Erasure
from kvstore.node.forgetting import Answers, gather_answers
from kvstore.node.node import Node
from kvstore.node.records import Removed
from kvstore.node.sweep import sweep

log = logging.getLogger(__name__)

# Together with the time to hear of an erasure, this is within the 5 s that its leader waits.
_REPORT_SECONDS = 3.0
# For the disk and the engines, when host memory has taken most of that.
_LEAST_REPORT_SECONDS = 0.5


def purge(node: Node, erasures: Mapping[bytes, Erasure]) -> "asyncio.Task[None]":
    """Nothing of theirs is served once this returns. The task ends with the erasures' reports."""
    for tenant, erasure in erasures.items():
        node.erased.note(tenant, erasure)
    node.void_saves(lambda reservation: is_among(reservation.tenant, erasures))
    for fetch in list(node.seats.seated):
        if is_among(fetch.span.tenant, erasures):
            fetch.stop(Reason.CANCELLED)
    node.returns.erase(erasures)
    held = {tenant for tenant in node.host.index.size_of_tenant if is_among(tenant, erasures)}
    held.discard(NO_TENANT)
    node.host.hide(held)
    for tenant in erasures:
        node.stats.savings.by_tenant.pop(tenant, None)
    answers = node.forgetting.tell_of_erasures()
    return node.tasks.start(_report(node, erasures, held, answers))


async def _report(
    node: Node, erasures: Mapping[bytes, Erasure], held: set[bytes], answers: Answers
) -> None:
    deadline, in_host = time.monotonic() + _REPORT_SECONDS, Counter[bytes]()
    if held:
        in_host = await sweep(node.host, node.holds, lambda block: block.tenant in held)
        node.host.show(held)
    below = node.tasks.start(_purge_below(node, erasures, bool(held)))
    seconds = max(deadline - time.monotonic(), _LEAST_REPORT_SECONDS)
    waits = gather_answers(answers, seconds), asyncio.wait([below], timeout=seconds)
    (device_blocks, refusals), _ = await asyncio.gather(*waits)
    unreached = [f"engine {name!r} {refusal}" for name, refusal in refusals.items()]
    late = 0, "its disk, or its last writes, need more time. It goes on"
    disk_blocks, problem = below.result() if below.done() else late
    unreached += [problem] if problem else []
    nothing = Removed(unreached=tuple(unreached), is_quiet=below.done() or not held)
    # Erasures that come together share one pass, and the first reports what has no other owner.
    shared = {"device_blocks": device_blocks, "disk_blocks": disk_blocks}
    in_host[next(iter(erasures))] += in_host.pop(UNKNOWN_TENANT, 0)
    for tenant, erasure in erasures.items():
        counts, shared = shared | {"host_blocks": in_host[tenant]}, {}
        erasure.report = nothing.model_copy(update=counts) if any(counts.values()) else nothing


async def _purge_below(
    node: Node, erasures: Mapping[bytes, Erasure], had_host_blocks: bool
) -> tuple[int, str]:
    """The blocks that were on disk, and what kept some from going."""
    if node.writer and had_host_blocks:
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
