"""The doctor's judgement of a server's settings. docs/redis.md has the figures behind it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import redis

from kvstore.core.checks import Check, result
from kvstore.core.text import format_size
from kvstore.tiers.redis.server import Server

_SETTINGS = ("maxmemory", "maxmemory-policy", "maxmemory-samples", "client-output-buffer-limit")
# By maxmemory-samples: the percentage of a full Redis's keys that lie before a gap in their chain.
_REACHABLE = {3: 62, 5: 74, 10: 86, 64: 96}
_LEAST_SAMPLES, _BEST_SAMPLES = 10, 64
# One long prompt is 256 MiB, which is also Redis's default hard limit. This leaves room for a few.
_LEAST_REPLICA_HARD, _LEAST_REPLICA_SOFT = 1 << 30, 512 << 20


def check_settings(server: Server, has_ttl: bool, in_flight: int) -> Iterator[Check]:
    """Managed Redis often forbids CONFIG, and a user may lack INFO. Each tells what it can."""
    info: dict[str, Any] = {}
    settings: dict[str, str] = {}
    with suppress(redis.ResponseError):
        info = server.client.info()
    with suppress(redis.ResponseError):
        for name in _SETTINGS:  # One at a time, for servers that take no more.
            settings |= server.client.config_get(name)
    yield _check_version(info)
    if info.get("role") == "slave":
        yield result("redis role", "a replica", "Point redis_url at the primary.", "error")
    if policy := info.get("maxmemory_policy") or settings.get("maxmemory-policy"):
        limit = int(info.get("maxmemory") or settings.get("maxmemory") or 0)
        yield _check_eviction(server.name, policy, limit, has_ttl)
        if policy.endswith(("-lru", "-ttl")):
            yield _check_samples(server.name, settings.get("maxmemory-samples"))
    else:
        advice = "Check by hand that maxmemory is set, and that maxmemory-policy is allkeys-lru."
        yield result("redis eviction", f"{server.name} does not tell its policy", advice)
    buffers = settings.get("client-output-buffer-limit", "")
    # The trial is too short to reach a soft limit, which must be exceeded for some seconds.
    least = min(filter(None, _buffer_limits(buffers, "normal") or ()), default=0)
    if 0 < least < 2 * in_flight:
        finding = f"{server.name} drops a client that falls {format_size(least)} behind"
        advice = 'Set client-output-buffer-limit to "normal 0 0 0", or to 64mb or more.'
        yield result("redis client buffers", finding, advice)
    if info.get("connected_slaves"):
        yield _check_replicas(server.name, _buffer_limits(buffers, "slave|replica"))


def _check_version(info: dict[str, Any]) -> Check:
    if not info:
        return result("redis version", "INFO is refused", "Allow INFO for this user.")
    version = str(info.get("valkey_version") or info.get("redis_version"))
    product = "Valkey" if "valkey_version" in info else "Redis"
    old = "Upgrade to Redis 7 or Valkey." if version.split(".")[0] in "23456" else ""
    return result("redis version", f"{product} {version}", old)


def _check_eviction(name: str, policy: str, limit: int, has_ttl: bool) -> Check:
    keys, _, order = policy.partition("-")
    level, advice = "warning", ""
    if order in ("lfu", "random"):
        level = "error"
        advice = (
            "Set maxmemory-policy to allkeys-lru. This one evicts in mid-chain, so lookups reach"
            " only 2-10% of a full Redis's blocks."
        )
    elif keys != "allkeys" and not (keys == "volatile" and has_ttl):
        advice = "Set maxmemory-policy to allkeys-lru, or a full Redis refuses saves."
    elif order not in ("lru", "ttl"):  # A use renews the lifetime, so the two orders are alike.
        advice = "Set maxmemory-policy to allkeys-lru, which keeps the blocks that are in use."
    if not limit:
        advice = f"Set maxmemory, or Redis grows until it is killed. {advice}".strip()
    finding = f"{policy}, with maxmemory {format_size(limit) if limit else 'unset'}, at {name}"
    return result("redis eviction", finding, advice, level)


def _check_samples(name: str, setting: str | None) -> Check:
    gain = f"At {_BEST_SAMPLES}, lookups reach {_REACHABLE[_BEST_SAMPLES]}% of a full Redis"
    if setting is None:
        advice = f"Check by hand that it is {_LEAST_SAMPLES} or more. {gain}."
        return result("redis samples", f"{name} does not tell its maxmemory-samples", advice)
    samples, advice = int(setting), ""
    if samples < _LEAST_SAMPLES:
        measured = min(_REACHABLE, key=lambda each: abs(each - samples))
        advice = (
            f"Set it to {_LEAST_SAMPLES} or more. {gain}, against {_REACHABLE[measured]}% at"
            f" {measured}."
        )
    return result("redis samples", f"maxmemory-samples is {samples} at {name}", advice)


def _check_replicas(name: str, limits: tuple[int, int] | None) -> Check:
    wanted = (
        f'client-output-buffer-limit to "replica {_LEAST_REPLICA_HARD >> 30}gb'
        f' {_LEAST_REPLICA_SOFT >> 20}mb 60" or more, or saving a long prompt can force a full'
        " resync."
    )
    if limits is None:
        finding = f"{name} has replicas, and does not tell their output buffer limit"
        return result("redis replicas", finding, f"Check by hand. Set {wanted}")
    hard, soft = limits
    shown = [format_size(limit) if limit else "none" for limit in limits]
    finding = f"the replicas' output buffer limit is {shown[0]} hard, {shown[1]} soft, at {name}"
    is_small = 0 < hard < _LEAST_REPLICA_HARD or 0 < soft < _LEAST_REPLICA_SOFT
    return result("redis replicas", finding, f"Set {wanted}" if is_small else "")


def _buffer_limits(setting: str, kind: str) -> tuple[int, int] | None:
    """The hard and the soft limit for one kind of client. 0 is none."""
    match = re.search(rf"(?:{kind}) (\d+) (\d+)", setting)
    return (int(match[1]), int(match[2])) if match else None
