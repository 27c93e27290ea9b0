"""The doctor's judgement of what a Cluster does when it loses a shard's primary."""

from collections.abc import Iterator
from contextlib import suppress

import redis

from kvstore.core.checks import Check, result
from kvstore.tiers.redis.server import FAILURES, Server
from kvstore.tiers.redis.topology import Topology


def check_shard(topology: Topology, primary: Server) -> Iterator[Check]:
    if len(topology.servers) < 2:
        return
    if _setting(primary, "cluster-require-full-coverage") == "yes":
        finding = f"{primary.name} stops serving while any shard has no primary"
        yield result("redis coverage", finding, "Set cluster-require-full-coverage to no.")
    # A cache may well do without replicas, so this is no warning.
    if bare := sum(not each.replicas for each in topology.servers):
        finding = f"{bare} of {len(topology.servers)} shards have no replica in sync"
        yield result("redis shards", f"{finding}. Losing one of them ends nearly every long hit")
    for replica in primary.replicas:
        yield result("redis replica reads", *_try_replica(topology, primary, replica))


def _try_replica(topology: Topology, primary: Server, replica: Server) -> tuple[str, str]:
    """A finding and its advice."""
    subject = f"{replica.name}, the replica of {primary.name},"
    try:
        with replica.wire():  # It logs in, and sends READONLY.
            serves_stale = _setting(replica, "replica-serve-stale-data")
    except FAILURES as error:
        is_denied = isinstance(error, redis.exceptions.NoPermissionError)
        advice = "Give this user +readonly." if is_denied else "Check its address and its users."
        return f"{subject} cannot be read: {topology.url.describe(error)}", advice
    if serves_stale == "no":
        return f"{subject} refuses reads without it", "Set replica-serve-stale-data to yes."
    return f"{subject} can be read while that is down", ""


def _setting(server: Server, name: str) -> str | None:
    """None where CONFIG is forbidden."""
    with suppress(redis.ResponseError):
        return str(server.client.config_get(name).get(name))
    return None
