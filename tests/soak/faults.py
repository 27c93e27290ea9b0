"""The faults. Each breaks something for about `seconds`, and returns once it is mended."""

import time
from contextlib import contextmanager

from soak.corruption import corrupt
from soak.tiers import MAX_MEMORY, some_keys
from support.servers import RedisServer


def kill_redis(rig, rng, seconds):
    (server,) = rig.tier.primaries()
    server.kill()
    time.sleep(seconds)
    server.start()


def freeze_redis(rig, rng, seconds):
    server = rng.choice(rig.tier.primaries())
    server.freeze()
    time.sleep(seconds)
    server.thaw()


def throttle_redis(rig, rng, seconds):
    """As a CPU limit does: it runs for a few milliseconds in each period."""
    server, period = rng.choice(rig.tier.primaries()), rng.choice((0.05, 0.1, 0.25))
    for _ in range(max(round(seconds / period), 1)):
        server.freeze()
        time.sleep(period)
        server.thaw()
        time.sleep(0.003)


def slow_link(rig, rng, seconds):
    rate = rng.choice((50e3, 1e6, 10e6))
    for relay in rig.relays:
        relay.ask("limit", rate)
    time.sleep(seconds)
    for relay in rig.relays:
        relay.ask("limit", None)


def drop_connections(rig, rng, seconds):
    for _ in range(round(seconds / 0.1)):
        rng.choice(rig.tier.primaries()).client.client_kill_filter(_type="normal", skipme=True)
        time.sleep(0.1)


def fill_allkeys_lru(rig, rng, seconds):
    with _counting(rig, "stats", evicted_keys="keys evicted"):
        _fill(rig, "allkeys-lru", seconds)


def fill_noeviction(rig, rng, seconds):
    with _counting(rig, "errorstats", errorstat_OOM="OOM replies"):
        _fill(rig, "noeviction", seconds)


def corrupt_values(rig, rng, seconds):
    primaries, found = rig.tier.primaries(), rig.checksum_failures()
    for server in primaries:
        rig.journal.effects["values damaged"] += corrupt(server.client, rng, 150 // len(primaries))
    time.sleep(seconds)
    rig.journal.effects["corrupt blocks found"] += rig.checksum_failures() - found


def hand_over(rig, rng, seconds):
    """A failover that an operator asks for. The old primary stays up."""
    rig.tier.wait_until_whole()
    rig.tier.hand_over(rng.choice(rig.tier.primaries()))


def kill_primary(rig, rng, seconds):
    _lose_primary(rig, rng, RedisServer.kill, RedisServer.start)


def freeze_primary(rig, rng, seconds):
    """It wakes up after the failover, and takes itself for a primary still."""
    _lose_primary(rig, rng, RedisServer.freeze, RedisServer.thaw)


def reshard(rig, rng, seconds):
    rig.tier.wait_until_whole()
    fleet, (source, target) = rig.tier.fleet, rng.sample(rig.tier.primaries(), 2)
    slots = sorted({fleet.slot_of(key) for key in some_keys(source.client, rng, 40)})
    with _counting(rig, "errorstats", errorstat_ASK="ASK replies", errorstat_MOVED="MOVED replies"):
        for slot in slots:
            # One key only, so that a split block has a part on either side.
            fleet.begin_move(slot, source, target, most_keys=1)
        time.sleep(seconds / 2)
        for slot in slots:
            fleet.end_move(slot, source, target)
        time.sleep(seconds / 2)


def kill_engine(rig, rng, seconds):
    engine = rng.choice(rig.mortal_engines)
    engine.kill()
    time.sleep(seconds / 2)
    engine.start()
    engine.ask("run")


def kill_service(rig, rng, seconds):
    service, started = rig.mortal_service, time.monotonic()
    service.kill()
    rig.journal.kills.append((service.name, started, time.monotonic()))
    time.sleep(seconds / 2)
    service.start()


def pause_engine(rig, rng, seconds):
    _pause(rig, rng.choice(rig.engines), seconds)


def pause_rank(rig, rng, seconds):
    _pause(rig, rng.choice(rig.ranks), seconds)


def pause_service(rig, rng, seconds):
    _pause(rig, rng.choice(rig.services), seconds)


def _pause(rig, process, seconds):
    started = time.monotonic()
    process.freeze()
    time.sleep(seconds)
    process.thaw()
    rig.journal.pauses.append((process.name, started, time.monotonic()))


def _fill(rig, policy, seconds):
    clients = [server.client for server in rig.tier.primaries()]
    for client in clients:
        used = client.info("memory")["used_memory_dataset"]
        client.config_set("maxmemory-policy", policy, "maxmemory", max(used // 2, 1 << 20))
    time.sleep(seconds)
    for client in clients:
        client.config_set("maxmemory", MAX_MEMORY, "maxmemory-policy", "allkeys-lru")


def _lose_primary(rig, rng, lose, bring_back):
    rig.tier.wait_until_whole()
    server = rng.choice(rig.tier.primaries())
    with rig.tier.quick_to_fail_over(server):
        lose(server)
    rig.expect_hits(without=server)
    bring_back(server)


@contextmanager
def _counting(rig, section, **labels):
    """Redis's own counters show that a fault has bitten."""
    primaries = rig.tier.primaries()

    def total(name):
        counts = [server.client.info(section).get(name, 0) for server in primaries]
        return sum(count["count"] if isinstance(count, dict) else count for count in counts)

    before = {name: total(name) for name in labels}
    yield
    for name, label in labels.items():
        rig.journal.effects[label] += total(name) - before[name]
