"""Checks of Redis's set-up, each with what to do about it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import chain

import redis

from kvstore.config import CacheConfig
from kvstore.core.checks import Check, result
from kvstore.core.errors import UnavailableError
from kvstore.core.text import format_size
from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.url import RedisUrl

_SLOW_ROUND_TRIP = 0.005
_LEVELS = ("ok", "warning", "error")


def check_redis(config: CacheConfig) -> list[Check]:
    if not config.redis_url:
        advice = "Set redis_url to share blocks between machines."
        return [result("redis", "there is no remote tier", advice)]
    with closing(Topology(RedisUrl(config))) as topology:
        try:
            topology.discover()
        except UnavailableError as error:
            return [_unreachable(str(error))]
        with ThreadPoolExecutor(16) as threads:
            found = list(threads.map(partial(_check_server, config), topology.servers))
        if topology.problem:
            found.append([result("redis", topology.problem, "Repair the Cluster.", "error")])
    # For each kind of check, report only the worst result among the shards.
    checks = sorted(chain(*found), key=lambda check: _LEVELS.index(check["level"]))
    worst = {check["name"]: check for check in checks}
    return [worst[name] for name in dict.fromkeys(check["name"] for check in chain(*found))]


def _unreachable(finding: str) -> Check:
    return result("redis", finding, "Check the address and the password.", "error")


def _check_server(config: CacheConfig, server: Server) -> list[Check]:
    info = None
    try:
        with server.guard("probe"):
            round_trip = min(_time_ping(server) for _ in range(5))
            with suppress(redis.ResponseError):
                info = server.client.info()
    except UnavailableError as error:
        return [_unreachable(str(error))]
    slow = "Move Redis closer, or raise redis_connections." if round_trip > _SLOW_ROUND_TRIP else ""
    checks = [result("redis round trip", f"{round_trip * 1000:.2f} ms to {server.name}", slow)]
    if info is None:
        return [*checks, result("redis version", "INFO is refused", "Allow INFO for this user.")]
    version = str(info.get("valkey_version") or info.get("redis_version"))
    product = "Valkey" if "valkey_version" in info else "Redis"
    old = "Upgrade to Redis 7 or Valkey." if version.split(".")[0] in "23456" else ""
    checks.append(result("redis version", f"{product} {version}", old))
    if info.get("role") == "slave":
        checks.append(result("redis role", "a replica", "Point redis_url at the primary.", "error"))
    policy, limit = str(info.get("maxmemory_policy")), int(info.get("maxmemory", 0))
    evicts = policy.startswith("allkeys") or (policy.startswith("volatile") and config.redis_ttl)
    advice = "" if evicts else "Set maxmemory-policy to allkeys-lru, or a full Redis refuses saves."
    if not limit:
        advice = f"Set maxmemory, or Redis grows until it is killed. {advice}".strip()
    finding = (
        f"{policy}, with maxmemory {format_size(limit) if limit else 'unset'}, at {server.name}"
    )
    return [*checks, result("redis eviction", finding, advice)]


def _time_ping(server: Server) -> float:
    started = time.monotonic()
    server.client.ping()
    return time.monotonic() - started
