"""A snapshot of the service as plain data, in the shape of StatusResponse."""

import heapq
import time
from typing import Any

from kvstore.config.tiers import quotas_of
from kvstore.core.results import Reason
from kvstore.core.stats import DISK_DROP_CAUSES, DROP_CAUSES, SOURCES, TIER_COUNTS, TIER_GAUGES
from kvstore.core.tenants import tenant_name
from kvstore.core.version import __version__
from kvstore.node.engines import Engine
from kvstore.node.holds import PinTerms
from kvstore.node.node import Node

_TENANTS_LISTED = 100


def snapshot(node: Node) -> dict[str, Any]:
    stats, host, writer = node.stats, node.host, node.writer
    ranks = node.engines.all_ranks()
    device_use = {name: sum(rank.gauges.get(name, 0) for rank in ranks) for name in TIER_GAUGES}
    host_use = {
        "capacity_bytes": host.size,
        "used_bytes": host.used_bytes,
        "pinned_bytes": host.index.pinned_size,
        "blocks": sum(len(table.blocks) for table in host.tables.values()),
    }
    pins = {name: pin.terms for name, pin in node.holds.pins.items()} | node.holds.fleet_pins
    return {
        "version": __version__,
        "boot_id": node.boot_id,
        "uptime_seconds": time.monotonic() - node.started,
        "mode": node.mode,
        "device": {name: stats.device[name] for name in TIER_COUNTS} | device_use,
        "host": {name: stats.host[name] for name in TIER_COUNTS} | host_use,
        "remote": {name: stats.remote[name] for name in TIER_COUNTS},
        "redis": (node.lower.remote.status() if node.lower.remote else {})
        | {"errors": stats.lower_errors, "checksum_failures": stats.checksum_failures},
        **_describe_disk(node),
        "prefetches": {
            "running": len(node.seats.seated),
            "outcomes": {reason.value: stats.outcomes[reason] for reason in Reason},
            "wasted": stats.wasted_prefetches,
            "used": stats.used_prefetches,
        },
        "writes": {
            "queued_bytes": writer.lowest.queued_bytes if writer else 0,
            "max_queued_bytes": writer.cap if writer else 0,
            "dropped_blocks": _dropped_blocks(node),
            "declined_blocks": stats.declined_blocks,
        },
        "advice": {
            "active": len(node.returns.given),
            "host_bytes": host.policy.advised_size,
            "accepted": stats.advice["accepted"],
            "ignored": stats.advice["ignored"],
        },
        "engines": describe_engines(node),
        "pins": [describe_pin(node, name, terms) for name, terms in pins.items()],
        "savings": {
            "prompt_tokens": {source: stats.savings.tokens[source] for source in SOURCES},
            "saved_seconds": dict(stats.savings.seconds),
        },
        "node_name": node.name,
        **_describe_tenants(node),
    }


def describe_engines(node: Node) -> list[dict[str, Any]]:
    return [_describe_engine(node, engine) for _, engine in sorted(node.engines.by_name.items())]


def describe_pin(node: Node, name: str, terms: PinTerms) -> dict[str, Any]:
    held = node.holds.pins.get(name)
    return {
        "id": name,
        "num_blocks": held.num_blocks if held else 0,
        "size_bytes": held.size if held else 0,
        "seconds_left": max(terms.until - time.time(), 0),
        "label": terms.label,
        "fleet": terms.fleet,
        "total_blocks": terms.total_blocks,
    }


def _describe_tenants(node: Node) -> dict[str, Any]:
    in_host, tokens = node.host.index.size_of_tenant, node.stats.savings.by_tenant
    on_disk = node.lower.disk.bytes_by_tenant() if node.lower.disk else {}
    every, quotas = {*in_host, *on_disk, *tokens}, quotas_of(node.config)

    def weight(tenant: bytes) -> tuple[int, int]:
        size = in_host.get(tenant, 0) + on_disk.get(tenant, 0)
        return size, tokens[tenant].total() if tenant in tokens else 0

    listed = [
        {
            "id": tenant_name(tenant),
            "host_bytes": in_host.get(tenant, 0),
            "disk_bytes": on_disk.get(tenant, 0),
            "share": quotas.share_of(tenant) if quotas else 0,
            "prompt_tokens": dict(tokens.get(tenant, {})),
        }
        for tenant in heapq.nlargest(_TENANTS_LISTED, every, key=weight)
    ]
    heard = node.heard_of_erasures_at
    erasures = {
        "unfinished": sorted(map(tenant_name, node.erased.unfinished))[:_TENANTS_LISTED],
        "behind_seconds": 0 if heard is None else time.monotonic() - heard,
    }
    return {"tenants": listed, "num_tenants": len(every), "erasures": erasures}


def _describe_disk(node: Node) -> dict[str, Any]:
    if not (disk := node.lower.disk):
        return {}
    counts, health = node.stats.disk, disk.status()
    sizes = ("capacity_bytes", "used_bytes")
    use = {name: sum(drive[name] for drive in health["drives"]) for name in sizes}
    health |= {name: counts[name] for name in ("errors", "checksum_failures")}
    health["dropped_blocks"] = {each: node.stats.dropped_by_disk[each] for each in DISK_DROP_CAUSES}
    return {
        "disk": {name: counts[name] for name in TIER_COUNTS}
        | use
        | {"blocks": disk.count_blocks()},
        "disk_health": health,
    }


def _dropped_blocks(node: Node) -> dict[str, int]:
    """Those that the lowest tier lacks."""
    stats = node.stats
    dropped = {cause: stats.dropped[cause] for cause in DROP_CAUSES}
    if node.lower.disk and not node.lower.remote:
        dropped |= {cause: stats.dropped_by_disk[cause] for cause in DISK_DROP_CAUSES}
    return dropped


def _describe_engine(node: Node, engine: Engine) -> dict[str, Any]:
    first = engine.namespaces[0]
    # Only the scheduler connects the machines.
    remote = engine.ranks_elsewhere if engine.name in node.engines.schedulers else 0
    return {
        "name": engine.name,
        "model": engine.model_names[0],
        "model_names": engine.model_names,
        "tokenizer": engine.identity.tokenizer,
        "num_ranks": engine.num_ranks,
        "attached_ranks": len(engine.ranks) + remote,
        "ranks_elsewhere": remote,
        "has_device_pool": node.engines.takes_device_hints(engine),
        "block_size": first.recipe.block_size,
        "hash_algo": first.recipe.algo,
        "hash_seed": first.recipe.seed,
        "namespace_ids": [
            each.id for number in sorted(engine.ranks) for each in engine.ranks[number].namespaces
        ],
    }
