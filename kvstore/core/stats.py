"""What the service counts. Status reports and Prometheus both read it."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from prometheus_client import Histogram

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

TIERS = ("device", "host", "disk", "remote")
# Where a request's prompt tokens can come from.
CACHE_SOURCES = TIERS
SOURCES = (*CACHE_SOURCES, "computed")
TIER_COUNTS = ("queried_blocks", "hit_blocks", "read_bytes", "written_bytes", "evicted_blocks")
TIER_GAUGES = ("capacity_bytes", "used_bytes", "pinned_bytes", "blocks")
# Why a lower tier did not take a block. After a refusal, it is offered again only if it is hit.
REDIS_FAILED, DISK_FAILED = "redis_error", "disk_error"
OVER_BUDGET, NO_ROOM = REFUSALS = "write_budget", "no_room"
# "engine" covers saves that an engine gave up before they reached us.
DROP_CAUSES = ("engine", "queue_full", REDIS_FAILED)
DISK_DROP_CAUSES = ("queue_full", DISK_FAILED, *REFUSALS)


def _latency() -> Histogram:
    return Histogram(
        "kvstore_operation_seconds",
        "How long lookups, prefetches and batches of disk and Redis traffic take.",
        ["operation", "tier"],
        buckets=_BUCKETS,
        registry=None,
    )


class Savings:
    """What engines have reported of their requests."""

    # Those that have been quiet the longest are forgotten.
    _MOST_TENANTS = 10_000

    def __init__(self) -> None:
        self.tokens: Counter[str] = Counter()
        self.seconds = dict.fromkeys(CACHE_SOURCES, 0.0)
        self.by_tenant: OrderedDict[bytes, Counter[str]] = OrderedDict()

    def add(
        self, by_tenant: Iterable[tuple[bytes, Mapping[str, int]]], seconds: Mapping[str, float]
    ) -> None:
        for tenant, reported in by_tenant:
            tokens = {source: reported.get(source, 0) for source in SOURCES}
            self.tokens.update(tokens)
            self.by_tenant.setdefault(tenant, Counter()).update(tokens)
            self.by_tenant.move_to_end(tenant)
            if len(self.by_tenant) > self._MOST_TENANTS:
                self.by_tenant.popitem(last=False)
        for source in CACHE_SOURCES:
            if 0 < (saved := seconds.get(source, 0)) < math.inf:
                self.seconds[source] += saved


@dataclass
class Stats:
    device: Counter[str] = field(default_factory=Counter)
    host: Counter[str] = field(default_factory=Counter)
    # Beside the tier's counts, it has "errors" and "checksum_failures".
    disk: Counter[str] = field(default_factory=Counter)
    remote: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_by_disk: Counter[str] = field(default_factory=Counter)
    advice: Counter[str] = field(default_factory=Counter)
    savings: Savings = field(default_factory=Savings)
    used_prefetches: int = 0
    wasted_prefetches: int = 0
    # Blocks of saves that the host tier turned away.
    declined_blocks: int = 0
    lower_errors: int = 0
    checksum_failures: int = 0
    latency: Histogram = field(default_factory=_latency)

    def observe(self, operation: str, tier: str, seconds: float) -> None:
        self.latency.labels(operation, tier).observe(seconds)
