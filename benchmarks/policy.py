"""The default policy beside others, its worst case against LRU, and a real service beside it.

usage: policy.py [TRACE=BLOCKS,BLOCKS,...]... [--top-level]

A trace is a file or a folder. Without one, it runs on made-up agents.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from other_policies import OTHERS, count_hits

import kvstore
from kvstore.core.advice import MAX_SECONDS, NEVER, Advice, read_advice
from kvstore.tools.plan.load import times_of
from kvstore.tools.plan.records import read_records
from kvstore.tools.plan.replay import replay
from kvstore.tools.plan.runs import as_runs
from kvstore.tools.plan.trace import Trace, read_trace
from support.traffic import as_keys, timed_agents

# Hints are off by a lognormal factor with this sigma.
HINT_ERROR = 0.7
SERVED_REQUESTS = 3000


def compare(trace: Trace, capacities: Sequence[int]) -> None:
    seconds, hints = times_of(trace), noisy_hints(trace)
    for capacity in capacities:
        hits = {
            "default": sum(replay("default", trace.runs, capacity, seconds)),
            "with hints": sum(replay("default", trace.runs, capacity, seconds, hints)),
            "LRU": sum(replay("lru", trace.runs, capacity)),
            **{name: count_hits(make(capacity), trace.chains) for name, make in OTHERS.items()},
            "optimal": sum(replay("optimal", trace.runs, capacity)),
        }
        rates = (f"{name} {count / trace.num_blocks:.1%}" for name, count in hits.items())
        print(f"  {capacity} blocks: {', '.join(rates)}")


def noisy_hints(trace: Trace) -> list[Advice]:
    """A request returns when a later one has nine tenths of it, and more than its first block."""
    draw, next_use, hints = random.Random(0), dict[bytes, float](), []
    seconds = times_of(trace) or range(len(trace.chains))
    for chain, now in zip(reversed(trace.chains), reversed(seconds), strict=True):
        later = next_use.get(chain[len(chain) * 9 // 10 - 1]) if len(chain) > 2 else None
        error = draw.lognormvariate(0, HINT_ERROR)
        hints.append(
            read_advice(NEVER if later is None else min((later - now) * error, MAX_SECONDS))
        )
        next_use.update(dict.fromkeys(chain, now))
    return hints[::-1]


def worst_against_lru(trace: Trace, capacities: Sequence[int]) -> None:
    """The whole trace, its thirds and its eighths, each from a cold start."""
    seconds, count = times_of(trace) or range(len(trace.chains)), len(trace.chains)
    sizes = {
        min(capacities) // 10 or 1,
        min(capacities) // 3 or 1,
        *capacities,
        3 * max(capacities),
    }
    slices = [slice(count * at // n, count * (at + 1) // n) for n in (1, 3, 8) for at in range(n)]
    ratios = []
    for part, capacity in product(slices, sizes):
        if lru := sum(replay("lru", trace.runs[part], capacity)):
            ratios.append(sum(replay("default", trace.runs[part], capacity, seconds[part])) / lru)
    print(f"  worst of {len(ratios)} slices and sizes: {min(ratios):.3f}x LRU")


def serve(chains: Sequence[Sequence[bytes]], capacity: int) -> None:
    """An engine's own pool holds the start of many prompts. Only host memory's hits count."""
    spec = kvstore.KVSpec(
        model="bench", revision="0", num_layers=1, num_kv_heads=1, head_dim=2, dtype="int8"
    )
    pool = max(capacity // 2, *map(len, chains))
    config = kvstore.CacheConfig(host_memory=64 * capacity, num_gpu_blocks_override=pool)
    hits, hidden, seconds = 0, 0, []
    with kvstore.Store(spec, config) as store, kvstore.Client(store.address) as router:
        for keys in ([key.rjust(32) for key in chain] for chain in chains):
            hits += router.lookup(keys=keys, namespace=store.namespace).host_blocks
            seconds.append(time.monotonic())
            job = store.prefetch(keys)
            with job.result() as lease:
                hidden += job.state().from_device
                lease.extend(len(keys) - len(lease.block_ids))
                store.commit(keys, lease)
            store.flush()
    planned = sum(replay("default", as_runs(chains), capacity, seconds))
    print(
        f"  {len(chains)} requests, {capacity} blocks: the service has {hits / planned:.3f}x the"
        f" {planned} hits planned for the same times. The engine's pool served {hidden}."
    )


def read(path: str, top_level: bool) -> Trace:
    if not top_level or not Path(path).is_dir():
        return read_trace(path)
    with tempfile.NamedTemporaryFile("w") as file:
        for each in sorted(Path(path).glob("*.json*")):
            for _, agent in read_records(str(each), []):
                own = [request for request in agent["requests"] if "requests" not in request]
                print(json.dumps({**agent, "requests": own}), file=file, flush=True)
        return read_trace(file.name)


def traces(arguments: Sequence[str], top_level: bool) -> Iterator[tuple[str, Trace, list[int]]]:
    for each in arguments:
        if not (match := re.fullmatch(r"(.+)=([1-9]\d*(?:,[1-9]\d*)*)", each)):
            raise ValueError(f"{each!r} is not like trace.jsonl=2000,5000")
        path, sizes = match.groups()
        yield path, read(path, top_level), list(map(int, sizes.split(",")))
    if not arguments:
        seconds, requests = zip(*timed_agents(2500), strict=True)
        trace = Trace(as_keys(requests), list(seconds), [], [], 16, [])
        yield "made-up agents", trace, [1500, 3000, 6000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="TRACE=BLOCKS,...")
    parser.add_argument(
        "--top-level", action="store_true", help="leave out agents' nested requests"
    )
    options = parser.parse_args()
    for name, trace, capacities in traces(options.traces, options.top_level):
        print(name)
        compare(trace, capacities)
        worst_against_lru(trace, capacities)
        serve(list(filter(None, trace.chains[:SERVED_REQUESTS])), capacities[0])


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"error: {error}")
