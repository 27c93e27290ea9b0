"""Prometheus metrics. Labels come from fixed sets, or are digests of the largest tenants' salts."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.config import settings_of
from kvstore.core.address import Address
from kvstore.core.errors import UnavailableError
from kvstore.core.mode import Mode
from kvstore.core.stats import TIER_COUNTS, TIERS
from kvstore.node.node import Node
from kvstore.node.status import snapshot
from kvstore.server.http_server import serve_http

T = TypeVar("T")

# Under the timeout of the chart's probes, so that they get the reason.
_LOOP_PATIENCE = 4
# Where every user has a salt, more would flood Prometheus with series.
_TENANTS_WITH_SERIES = 20
_TIER_HELP = {
    "queried_blocks": "Blocks that prefetches asked a tier for.",
    "hit_blocks": "Blocks that a tier supplied.",
    "read_bytes": "Bytes read from a tier.",
    "written_bytes": "Bytes written to a tier.",
    "evicted_blocks": "Blocks that a tier evicted to make room.",
    "capacity_bytes": "A tier's size.",
    "used_bytes": "Bytes that a tier's blocks take.",
    "pinned_bytes": "Bytes that a tier cannot evict now.",
    "blocks": "Blocks that a tier holds.",
}


def serve_metrics(node: Node, address: Address, problem: Callable[[], str]) -> None:
    """Serves /healthz too. `problem` is asked on this event loop, so a blocked one fails it."""
    loop, registry = asyncio.get_running_loop(), CollectorRegistry()
    registry.register(_NodeCollector(node, loop))
    registry.register(node.stats.latency)
    serve_http(address, registry, lambda: _ask(loop, problem))


def _ask(loop: asyncio.AbstractEventLoop, question: Callable[[], T]) -> T:
    answer: Future[T] = Future()
    try:
        loop.call_soon_threadsafe(lambda: answer.set_result(question()))
        return answer.result(_LOOP_PATIENCE)
    except (TimeoutError, RuntimeError):  # A closed loop raises the second.
        raise UnavailableError("the event loop does not answer") from None


class _NodeCollector(Collector):
    def __init__(self, node: Node, loop: asyncio.AbstractEventLoop) -> None:
        self._node = node
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        status = _ask(self._loop, lambda: snapshot(self._node))
        redis, prefetches, writes = status["redis"], status["prefetches"], status["writes"]
        for name, text in _TIER_HELP.items():
            values = {tier: status[tier][name] for tier in TIERS if name in status.get(tier, ())}
            yield _family(name, text, values, "tier", counter=name in TIER_COUNTS)
        yield _family("prefetches", "Finished prefetches.", prefetches["outcomes"], "reason", True)
        yield _family("dropped_blocks", "Saves lost.", writes["dropped_blocks"], "cause", True)
        advice = {outcome: status["advice"][outcome] for outcome in ("accepted", "ignored")}
        yield _family("advice", "Advice on when prompts return.", advice, "outcome", True)
        modes = {mode.value: float(status["mode"] is mode) for mode in Mode}
        yield _family("mode", "1 for the present mode.", modes, "mode", counter=False)
        for name, text, count in (
            ("wasted_prefetches", "Hints that no engine used.", prefetches["wasted"]),
            ("declined_blocks", "Saves that the policy declined.", writes["declined_blocks"]),
            ("checksum_failures", "Corrupt blocks found in Redis.", redis["checksum_failures"]),
            ("redis_errors", "Failed calls to Redis.", redis["errors"]),
        ):
            yield CounterMetricFamily(f"kvstore_{name}", text, count)
        gauges = [
            ("running_prefetches", "Prefetches running or waiting.", prefetches["running"]),
            ("write_queue_bytes", "Bytes waiting for the lowest tier.", writes["queued_bytes"]),
            ("engines", "Attached engines.", len(status["engines"])),
        ]
        if "url" in redis:
            gauges.append(("redis_up", "1 if Redis answers.", redis["healthy"]))
            gauges.append(("redis_round_trip_seconds", "The last.", redis["round_trip_seconds"]))
            behind = status["erasures"]["behind_seconds"]
            gauges.append(("erasures_behind_seconds", "Since they were last read.", behind))
        for name, text, level in gauges:
            yield GaugeMetricFamily(f"kvstore_{name}", text, level)
        yield from _saving_metrics(status)
        if "disk" in status:
            yield from _disk_metrics(status["disk_health"])
        labels = self._node.config.metrics_info() | {"host_memory": str(self._node.host.size)}
        settings = {name: labels[name] for name in settings_of("service", "both")}
        yield InfoMetricFamily(
            "kvstore_config", "Settings.", settings | {"version": status["version"]}
        )


def _saving_metrics(status: dict[str, Any]) -> Iterator[Metric]:
    savings, text = status["savings"], "Requests' prompt tokens, by where they came from."
    yield _family("prompt_tokens", text, savings["prompt_tokens"], "source", True)
    text = "Prefill time saved, at the engines' measured rates."
    yield _family("prefill_saved_seconds", text, savings["saved_seconds"], "source", True)
    hints = {outcome: status["prefetches"][outcome] for outcome in ("used", "wasted")}
    yield _family("hints", "Routers' hints, by whether their request came.", hints, "outcome", True)
    text = "Bytes that the largest tenants take."
    used = GaugeMetricFamily("kvstore_tenant_used_bytes", text, labels=["tenant", "tier"])
    text = "The largest tenants' prompt tokens, by where they came from."
    tokens = CounterMetricFamily("kvstore_tenant_prompt_tokens", text, labels=["tenant", "source"])
    for tenant in status["tenants"][:_TENANTS_WITH_SERIES]:
        for tier in ("host", "disk") if "disk" in status else ("host",):
            used.add_metric([tenant["id"], tier], tenant[f"{tier}_bytes"])
        for source, count in tenant["prompt_tokens"].items():
            tokens.add_metric([tenant["id"], source], count)
    yield from (used, tokens)


def _disk_metrics(disk: dict[str, Any]) -> Iterator[Metric]:
    yield GaugeMetricFamily("kvstore_disk_up", "1 if every drive works.", disk["healthy"])
    for kind, name, text in (
        (CounterMetricFamily, "errors", "Failed calls to a drive."),
        (CounterMetricFamily, "checksum_failures", "Corrupt records found on disk."),
        (GaugeMetricFamily, "write_budget_bytes", "What may be written in 24 hours."),
        (GaugeMetricFamily, "write_budget_left_bytes", "What is left of that."),
    ):
        yield kind(f"kvstore_disk_{name}", text, disk[name])
    text = "Saves that the disk lacks."
    yield _family("disk_dropped_blocks", text, disk["dropped_blocks"], "cause", True)


def _family(name: str, text: str, values: dict[str, float], label: str, counter: bool) -> Metric:
    kind = CounterMetricFamily if counter else GaugeMetricFamily
    family = kind(f"kvstore_{name}", text, labels=[label])
    for value_of_label, value in values.items():
        family.add_metric([value_of_label], value)
    return family
