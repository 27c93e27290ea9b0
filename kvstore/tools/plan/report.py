"""Replays a trace at each capacity, and sums up the hits and the load on disks and Redis."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvstore.tools.plan.fleet import Fleet
from kvstore.tools.plan.load import disk_load, redis_load, times_of
from kvstore.tools.plan.replay import NAMES, replay
from kvstore.tools.plan.trace import Trace

# The fields of a result that count hits below host memory too.
LOWER_TIERS = {
    "hit_rate_with_disk": "disk",
    "hit_rate_with_redis": "Redis",
    "hit_rate_with_disk_and_redis": "disk and Redis",
}


def default_capacities(trace: Trace) -> list[int]:
    """Round numbers, from about a hundredth of the trace's distinct blocks to all of them."""
    steps = [digit * 10**power for power in range(12) for digit in (1, 2, 5)]
    return [step for step in steps if step <= trace.distinct_blocks][-6:]


def make_plan(
    trace: Trace, capacities: Sequence[int], fleet: Fleet, update: Callable[[int, int], None]
) -> dict[str, Any]:
    replays = len(NAMES) * len(capacities) + bool(fleet.disk_bytes) + bool(fleet.redis_blocks)
    done, total = 0, len(trace.chains) * replays

    def hits_of(policy: str, capacity: int, nodes: int) -> list[int]:
        nonlocal done
        hits = [0] * len(trace.chains)
        for node in range(min(nodes, len(hits))):
            its = slice(node, None, nodes)
            for turn, hit in enumerate(_replay_node(trace, policy, capacity, fleet, its)):
                hits[node + turn * nodes], done = hit, done + 1
                if done % 500 == 0 or done == total:
                    update(done, total)
        return hits

    # Every save goes down to Redis and every hit renews it there, so it sees all the traffic.
    in_redis = hits_of("lru", fleet.redis_blocks, 1) if fleet.redis_blocks else None
    # So does a disk, of its own node's traffic: it also keeps what the node reads from Redis.
    on_disk = hits_of("lru", fleet.disk_blocks, fleet.nodes) if fleet.disk_bytes else None
    results = []
    for capacity in capacities:
        for policy in NAMES:
            hits = in_host = hits_of(policy, capacity, fleet.nodes)
            result = {"policy": policy, "blocks": capacity, "hit_rate": _rate(trace, hits)}
            if on_disk:
                result["disk_load"] = disk_load(trace, in_host, on_disk, fleet)
                hits = list(map(max, hits, on_disk))
                result["hit_rate_with_disk"] = _rate(trace, hits)
            if in_redis:
                result["redis_load"] = redis_load(trace, hits, in_redis, fleet)
                hits = list(map(max, hits, in_redis))
                result["hit_rate_with_redis"] = _rate(trace, list(map(max, in_host, in_redis)))
                if on_disk:
                    result["hit_rate_with_disk_and_redis"] = _rate(trace, hits)
            if fleet.token_bytes:
                result["host_bytes"] = capacity * fleet.block_bytes
                result["tokens_saved"] = _tokens(trace, hits, fleet.block_size)
            results.append(result)
    disk = {
        "bytes": fleet.disk_bytes,
        "blocks": fleet.disk_blocks,
        "write_budget_bytes": fleet.disk_write_budget,
    }
    redis = {"bytes": fleet.redis_bytes, "blocks": fleet.redis_blocks}
    return {
        "layouts": trace.layouts,
        "notes": trace.notes,
        "requests": len(trace.chains),
        "hinted_requests": len(list(filter(None, trace.advice))),
        "seconds": max(times_of(trace) or [0]) or None,
        "total_blocks": trace.num_blocks,
        "distinct_blocks": trace.distinct_blocks,
        "block_size": fleet.block_size,
        "token_bytes": fleet.token_bytes,
        **({"disk": disk} if on_disk else {}),
        **({"redis": redis} if in_redis else {}),
        "results": results,
    }


def _replay_node(
    trace: Trace, policy: str, capacity: int, fleet: Fleet, its: slice
) -> Iterator[int]:
    """Only the default policy is given hints, so that LRU stays a plain baseline."""
    advice = trace.advice[its] if policy == "default" else ()
    has_lower_tier = bool(fleet.disk_bytes or fleet.redis_blocks)
    seconds = times_of(trace) or range(len(trace.runs))
    return replay(policy, trace.runs[its], capacity, seconds[its], advice, has_lower_tier)


def _rate(trace: Trace, hits: Sequence[int]) -> float:
    return sum(hits) / trace.num_blocks


def _tokens(trace: Trace, hits: Sequence[int], block_size: int) -> int:
    pairs = zip(hits, trace.tokens, strict=True)
    return int(sum(min(hit * block_size, tokens or math.inf) for hit, tokens in pairs))
