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
from kvstore.tiers.redis.server import FAILURES, Server
from kvstore.tiers.redis.settings_checks import check_settings
from kvstore.tiers.redis.shard_checks import check_shard
from kvstore.tiers.redis.tls import STRICT_ADVICE
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.trial import Trial, bytes_in_flight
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
            found = list(threads.map(partial(_check_server, config, topology), topology.servers))
        if topology.problem:
            found.append([result("redis", topology.problem, "Repair the Cluster.", "error")])
    # For each kind of check, report only the worst result among the shards.
    checks = sorted(chain(*found), key=lambda check: _LEVELS.index(check["level"]))
    worst = {check["name"]: check for check in checks}
    return [worst[name] for name in dict.fromkeys(check["name"] for check in chain(*found))]


def _unreachable(finding: str) -> Check:
    advice = "Check that Redis runs at that address, and the password."
    if STRICT_ADVICE in finding:
        finding, advice = finding.replace(f". {STRICT_ADVICE}", ""), STRICT_ADVICE
    elif "certificate verify failed" in finding:
        advice = "In redis_url, give a name that the certificate has, and its CA as ssl_ca_certs."
    return result("redis", finding, advice, "error")


def _check_server(config: CacheConfig, topology: Topology, server: Server) -> list[Check]:
    try:
        round_trip = min(_time_ping(server) for _ in range(5))
        in_flight = bytes_in_flight(round_trip)
        settings = list(check_settings(server, bool(config.redis_ttl), in_flight))
        settings += check_shard(topology, server)
    except FAILURES as error:
        return [_unreachable(f"Redis at {server.name}: {topology.url.describe(error)}")]
    slow = "Move Redis closer, or raise redis_connections." if round_trip > _SLOW_ROUND_TRIP else ""
    return [
        result("redis round trip", f"{round_trip * 1000:.2f} ms to {server.name}", slow),
        *settings,
        *Trial(config, topology, server).run(in_flight),
    ]


def _time_ping(server: Server) -> float:
    started = time.monotonic()
    with suppress(redis.ResponseError):  # A refusal takes a round trip too.
        server.client.ping()
    return time.monotonic() - started
