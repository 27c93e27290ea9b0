"""What a replay's hits and misses ask of the disks and of Redis.

Each sequence has an item for each request. A load is None if the trace lacks timestamps.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence

from kvstore.tiers.disk.budget import RESERVED_SHARE
from kvstore.tools.plan.fleet import Fleet
from kvstore.tools.plan.trace import Trace

# What one Redis process moves, on one core: about its rates on loopback.
_SHARD_READS, _SHARD_WRITES = 3e9, 1.5e9
# Queues grow quickly past this share of a link or a core.
_MOST_USE = 0.7
# Past this share of its write budget, the service picks which blocks to write.
_UNRATIONED = 1 - RESERVED_SHARE
_PEAK_SECONDS, _DAY_SECONDS = 60, 86400


def disk_load(
    trace: Trace, in_host: Sequence[int], on_disk: Sequence[int], fleet: Fleet
) -> dict[str, float] | None:
    """Each figure is that of the node where it is highest, with no write budget in the way."""
    if not (times := times_of(trace)):
        return None
    reads = _beyond(on_disk, in_host)
    writes = _beyond([min(len(chain), fleet.disk_blocks) for chain in trace.chains], on_disk)
    daily = _busiest_day(times, writes, fleet.nodes) * fleet.block_bytes_on_disk
    read, write = (_peak_rate(times, each, fleet.nodes) for each in (reads, writes))
    return {
        "read_bytes_per_second": read * fleet.block_bytes_on_disk,
        "write_bytes_per_second": write * fleet.block_bytes_on_disk,
        "written_bytes_per_day": daily,
        "drive_writes_per_day": daily / fleet.disk_bytes,
        "tight_write_budget": daily > _UNRATIONED * fleet.disk_write_budget,
        "over_write_budget": daily > fleet.disk_write_budget,
    }


def redis_load(
    trace: Trace, on_node: Sequence[int], in_redis: Sequence[int], fleet: Fleet
) -> dict[str, float] | None:
    """The load in each direction's busiest minute."""
    if not (times := times_of(trace)):
        return None
    reads, writes = _beyond(in_redis, on_node), _beyond(list(map(len, trace.chains)), in_redis)
    read, write = (_peak_rate(times, each) * fleet.block_bytes for each in (reads, writes))
    cores = read / _SHARD_READS + write / _SHARD_WRITES
    links = max(read, write) / fleet.redis_link if fleet.redis_link else 0
    load = {
        "read_bytes_per_second": read,
        "write_bytes_per_second": write,
        "shards": max(math.ceil(max(cores, links) / _MOST_USE), 1),
    }
    if fleet.node_link:
        load["node_link_use"] = max(read, write) / fleet.nodes / fleet.node_link
    return load


def times_of(trace: Trace) -> list[float] | None:
    """Seconds since the earliest request."""
    times = [each for each in trace.seconds if each is not None]
    if len(times) < len(trace.chains) or (began := min(times)) == max(times):
        return None
    return [each - began for each in times]


def _beyond(longer: Sequence[int], shorter: Sequence[int]) -> list[int]:
    return [max(one - other, 0) for one, other in zip(longer, shorter, strict=True)]


def _peak_rate(times: Sequence[float], blocks: Sequence[int], nodes: int = 1) -> float:
    """Blocks a second, in the busiest minute of any node."""
    period = min(_PEAK_SECONDS, max(times))
    last = math.ceil(max(times) / period) - 1
    totals = Counter[tuple[int, int]]()
    for at, time in enumerate(times):
        totals[at % nodes, min(int(time / period), last)] += blocks[at]
    return max(totals.values()) / period


def _busiest_day(times: Sequence[float], blocks: Sequence[int], nodes: int) -> float:
    """The most blocks in any 24 hours of any node. A shorter trace is scaled up to a day."""
    most = 0
    for node in range(min(nodes, len(times))):
        window, total = deque[tuple[float, int]](), 0
        for time, count in sorted(zip(times[node::nodes], blocks[node::nodes], strict=True)):
            window.append((time, count))
            total += count
            while time - window[0][0] > _DAY_SECONDS:
                total -= window.popleft()[1]
            most = max(most, total)
    return most * max(_DAY_SECONDS / max(times), 1)
