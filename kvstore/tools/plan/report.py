"""Replays a trace at each capacity, and sums up the hits and the load on Redis."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.tools.plan.replay import NAMES, replay
from kvstore.tools.plan.trace import Trace

# What one Redis process moves, on one core: about its rates on loopback.
_SHARD_READS, _SHARD_WRITES = 3e9, 1.5e9
# Queues grow quickly past this share of a link or a core.
_MOST_USE = 0.7
_PEAK_SECONDS = 60


@dataclass(frozen=True)
class Fleet:
    """Requests go to the nodes in turn. Links are in bytes a second."""

    block_size: int
    token_bytes: int | None = None
    redis_blocks: int = 0
    nodes: int = 1
    node_link: float | None = None
    redis_link: float | None = None

    @property
    def block_bytes(self) -> int:
        return self.block_size * (self.token_bytes or 0)


def default_capacities(trace: Trace) -> list[int]:
    """Round numbers, from about a hundredth of the trace's distinct blocks to all of them."""
    steps = [digit * 10**power for power in range(12) for digit in (1, 2, 5)]
    return [step for step in steps if step <= trace.distinct_blocks][-6:]


def make_plan(
    trace: Trace, capacities: Sequence[int], fleet: Fleet, update: Callable[[int, int], None]
) -> dict[str, Any]:
    done, total = 0, len(trace.chains) * (len(NAMES) * len(capacities) + bool(fleet.redis_blocks))

    def hits_of(policy: str, capacity: int, nodes: int) -> list[int]:
        nonlocal done
        hits = [0] * len(trace.chains)
        for node in range(min(nodes, len(hits))):
            for turn, hit in enumerate(replay(policy, trace.chains[node::nodes], capacity)):
                hits[node + turn * nodes], done = hit, done + 1
                if done % 500 == 0 or done == total:
                    update(done, total)
        return hits

    # Every save goes down to Redis and every hit renews it there, so it sees all the traffic.
    in_redis = hits_of("lru", fleet.redis_blocks, 1) if fleet.redis_blocks else None
    results = []
    for capacity in capacities:
        for policy in NAMES:
            hits = hits_of(policy, capacity, fleet.nodes)
            result = {"policy": policy, "blocks": capacity, "hit_rate": _rate(trace, hits)}
            if in_redis:
                result["redis_load"] = _redis_load(trace, hits, in_redis, fleet)
                hits = list(map(max, hits, in_redis))
                result["hit_rate_with_redis"] = _rate(trace, hits)
            if fleet.token_bytes:
                result["host_bytes"] = capacity * fleet.block_bytes
                result["tokens_saved"] = _tokens(trace, hits, fleet.block_size)
            results.append(result)
    return {
        "requests": len(trace.chains),
        "total_blocks": trace.num_blocks,
        "distinct_blocks": trace.distinct_blocks,
        "block_size": fleet.block_size,
        "token_bytes": fleet.token_bytes,
        "results": results,
    }


def _rate(trace: Trace, hits: Sequence[int]) -> float:
    return sum(hits) / trace.num_blocks


def _tokens(trace: Trace, hits: Sequence[int], block_size: int) -> int:
    pairs = zip(hits, trace.tokens, strict=True)
    return int(sum(min(hit * block_size, tokens or math.inf) for hit, tokens in pairs))


def _redis_load(
    trace: Trace, in_host: Sequence[int], in_redis: Sequence[int], fleet: Fleet
) -> dict[str, float] | None:
    """The load in each direction's busiest minute. None if the trace lacks timestamps."""
    times = [each for each in trace.seconds if each is not None]
    if len(times) < len(trace.chains) or (began := min(times)) == max(times):
        return None
    period = min(_PEAK_SECONDS, max(times) - began)
    last = math.ceil((max(times) - began) / period) - 1
    reads, writes = Counter[int](), Counter[int]()
    for at, chain in enumerate(trace.chains):
        minute = min(int((times[at] - began) / period), last)
        reads[minute] += max(in_redis[at] - in_host[at], 0)
        writes[minute] += len(chain) - in_redis[at]
    read, write = (max(each.values()) * fleet.block_bytes / period for each in (reads, writes))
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
