"""A Cluster's replicas stand in for a lost primary, but never with erased or cleared blocks."""

import asyncio
import os
from contextlib import closing

import pytest

import kvstore
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tenants import tenant_of
from kvstore.core.tiers import Interrupt, Outgoing
from kvstore.core.turns import Place
from kvstore.tiers.redis.doctor import check_redis
from kvstore.tiers.redis.tier import RedisTier
from support.blocks import fetch, leave_in_redis, save, tokens, wipe
from support.fleets import ClusterFleet
from support.servers import wait_until

SIZE = 16 << 10
FIELDS = {"block_bytes": str(SIZE), "block_size": "1", "hash_algo": "xxhash", "hash_seed": ""}
NAMESPACE, TENANT = Namespace(FIELDS | {"model": "m"}), tenant_of("salt")
KEYS = [bytes([number]) * 16 for number in range(60)]
RIGHTS = "~kvstore:* +get +set +exists +pexpire +touch +cluster|slots +asking +readonly +config|get"


@pytest.fixture
def cluster(cleanup, scratch):
    settings = "cluster-replica-no-failover yes", f"user cache on >x1 {RIGHTS}"
    cluster = cleanup.enter_context(ClusterFleet(scratch, *settings, replicas=True))
    cluster.wait_until_replicas_are_listed()
    cluster.set_node_timeout(60_000)  # A busy machine must not look like a failure.
    return cluster


def open_tier(url, **settings):
    return closing(RedisTier(kvstore.CacheConfig(redis_url=url, **settings), Stats()))


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 30)


async def fill(tier, cluster):
    """Returns the blocks, and the positions of each primary's."""
    blocks = [memoryview(os.urandom(SIZE)) for _ in KEYS]
    outgoing = Outgoing(KEYS, blocks, [None] * len(KEYS), bool, [TENANT] * len(KEYS))
    assert await tier.write(NAMESPACE, outgoing) == {}
    await asyncio.to_thread(cluster.wait_until_sealed)
    shares = {server.place[1]: at for server, at in tier.topology.share_out(KEYS).items()}
    return blocks, [shares[each.port] for each in cluster.servers]


async def read(tier, on_block=lambda _: None):
    """The sound blocks, in the order of their positions. One that is reported twice is so too."""
    into, sound = [memoryview(bytearray(SIZE)) for _ in KEYS], []

    def report(position, is_sound):
        sound.extend([position] * is_sound)
        on_block(position)

    await tier.read(NAMESPACE, KEYS, into, report, Interrupt())
    return [into[position].obj for position in sorted(sound)]


def test_long_hits_outlive_a_primary_and_saves_wait_for_it(open_store, start_service, cluster):
    url = cluster.url.replace("//", "//cache:x1@")
    service = start_service(redis_url=url, redis_timeout=1)
    store = open_store(service)
    keys = store.keys(tokens(30))
    leave_in_redis(store, service, keys)
    cluster.wait_until_sealed()
    lost, replica = cluster.servers[1], cluster.replicas[1]
    held = len(lost.client.keys("*}:0"))

    def is_connected():
        return any(each["user"] == "cache" for each in replica.client.client_list())

    assert not is_connected()

    # The way round a frozen primary takes longer than this deadline, which still holds.
    lost.freeze()
    assert fetch(store, keys, timeout=0.2).reason == "timeout"
    assert fetch(store, keys, timeout=30).num_blocks == 30
    status = service.status()["redis"]
    assert is_connected()
    assert not status["healthy"]
    assert status["problem"].endswith(f"Its replica 127.0.0.1:{replica.port} is read instead")
    wipe(store)
    assert save(store, keys).dropped == held  # Although the replica has them.
    lost.thaw()
    wait_until(lambda: not is_connected())
    lost.freeze()

    # Once the Cluster knows of the failure, and on a node that has never seen that primary.
    cluster.set_node_timeout(1000, but=lost)
    wait_until(lambda: int(replica.client.cluster("INFO")["cluster_slots_fail"]))
    cluster.set_node_timeout(60_000, but=lost)
    lost.kill()
    newcomer = open_store(start_service(redis_url=url))
    wait_until(lambda: newcomer.lookup(keys).num_blocks == 30)
    assert fetch(newcomer, keys).from_remote == 30


def test_an_erasure_that_waits_for_a_primary_holds_on_its_replica(
    open_store, start_service, cluster
):
    leader, other = (start_service(redis_url=cluster.url) for _ in range(2))
    store = open_store(other)
    erased, kept = (store.keys(tokens(30), salt=salt) for salt in ("erased", "kept"))
    for keys in (erased, kept):
        leave_in_redis(store, other, keys)
    cluster.wait_until_sealed()
    records = cluster.owner(cluster.slot_of("{fleet}"))
    next(each for each in cluster.servers if each is not records).kill()
    assert leader.admin.erase("erased")["unreached"]
    assert fetch(store, kept).from_remote == 30
    assert fetch(store, erased).num_blocks == 0


def test_a_read_goes_on_at_the_replica_when_its_primary_breaks_off(cluster, monkeypatch):
    # Two blocks at a time, so that most are still to be asked for.
    monkeypatch.setattr("kvstore.tiers.redis.tier.LEAST_IN_FLIGHT", 2 * SIZE)
    monkeypatch.setattr("kvstore.tiers.redis.tier.BYTES_A_SECOND", 0)

    async def run():
        with open_tier(cluster.url, redis_timeout=1) as tier:
            blocks, shares = await fill(tier, cluster)
            frozen, killed = cluster.servers[1:]
            assert await read(tier, lambda at: at == shares[1][0] and frozen.freeze()) == blocks
            assert await read(tier, lambda at: at == shares[2][0] and killed.kill()) == blocks
            for replica, share in zip(cluster.replicas[1:], shares[1:], strict=True):
                sent = replica.client.info("stats")["total_net_output_bytes"]
                assert sent > len(share) * SIZE / 2
            assert await tier.has(NAMESPACE, KEYS, Place()) == [True] * len(KEYS)
            renewed = await tier.renew(NAMESPACE, KEYS)
            assert [at for at, is_held in enumerate(renewed) if is_held] == shares[0]

    asyncio.run(run())


@pytest.mark.parametrize("sweep", ["erase", "clear"])
def test_a_replica_that_missed_a_sweep_is_never_read_even_once_promoted(cluster, sweep):
    lost, replica = cluster.servers[1], cluster.replicas[1]

    async def finds_nothing(tier):
        return await read(tier) == [] and not any(await tier.has(NAMESPACE, KEYS, Place()))

    async def run():
        with open_tier(cluster.url) as tier:
            _, shares = await fill(tier, cluster)
            replica.client.config_set("masteruser", "nobody", "masterauth", "wrong")
            replica.client.client_kill_filter(_type="master")
            with open_tier(cluster.url) as other:
                await (other.erase(None) if sweep == "clear" else other.erase_tenants({TENANT}))
            lost.kill()
            assert await finds_nothing(tier)
            assert "is not read: no other shard confirms" in tier.status()["problem"]
            with open_tier(cluster.url) as newcomer:
                assert await finds_nothing(newcomer)
            assert len(replica.client.keys("*}:0")) == len(shares[1])

            replica.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
            async with asyncio.timeout(30):
                while replica.client.keys("*}:0") or not tier.status()["healthy"]:
                    assert await finds_nothing(tier)

    asyncio.run(run())


def test_a_replica_that_refuses_is_named_and_a_promoted_one_keeps_its_blocks(cluster):
    url = cluster.url.replace("//", "//cache:x1@")
    lost, replica = cluster.servers[1], cluster.replicas[1]

    def advice():
        checks = check_redis(kvstore.CacheConfig(redis_url=url))
        ours = ("redis replica reads", "redis coverage")
        return [each["advice"] for each in checks if each["name"] in ours]

    assert advice() == [""]
    replica.client.config_set("replica-serve-stale-data", "no")
    lost.client.config_set("cluster-require-full-coverage", "yes")
    assert sorted(advice()) == [
        "Set cluster-require-full-coverage to no.",
        "Set replica-serve-stale-data to yes.",
    ]
    lost.client.config_set("cluster-require-full-coverage", "no")
    replica.client.execute_command("ACL", "SETUSER", "cache", "-readonly")
    assert advice() == ["Give this user +readonly."]

    async def run():
        with open_tier(url) as tier:
            blocks, shares = await fill(tier, cluster)
            lost.kill()
            assert await tier.count_leading(NAMESPACE, KEYS, Place()) == shares[1][0]
            assert "readonly" in tier.status()["problem"]
            replica.client.execute_command("ACL", "SETUSER", "cache", "+readonly")
            await until(lambda: "replica-serve-stale-data" in tier.status()["problem"])
            replica.client.config_set("replica-serve-stale-data", "yes")
            await until(lambda: "is read instead" in tier.status()["problem"])

            replica.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
            await until(lambda: tier.status()["healthy"])
            await until(lambda: not any(each.was_promoted for each in tier.topology.servers))
            assert await read(tier) == blocks

    asyncio.run(run())


def test_a_hand_over_that_an_idle_node_has_not_heard_of_costs_no_block(cluster):
    old, new = cluster.servers[1], cluster.replicas[1]

    async def run():
        with open_tier(cluster.url) as tier:
            blocks, _ = await fill(tier, cluster)
            new.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
            await until(lambda: old.client.role()[0] == b"slave")
            await until(lambda: new.port in [each.place[1] for each in tier.topology.servers])
            await until(lambda: not any(each.was_promoted for each in tier.topology.servers))
            assert await read(tier) == blocks

    asyncio.run(run())


def test_a_node_that_saw_no_failover_empties_the_stale_shard_and_no_other(cluster):
    stale, current = cluster.replicas[1:]

    async def run():
        with open_tier(cluster.url) as tier:
            await fill(tier, cluster)
            stale.client.config_set("masteruser", "nobody", "masterauth", "wrong")
            stale.client.client_kill_filter(_type="master")
            await tier.erase_tenants({TENANT})
        cluster.servers[2].client.set(kept := name_on(cluster, cluster.servers[2]), 1)
        await until(lambda: current.client.keys("*}:0") == [kept.encode()])
        for lost in cluster.servers[1:]:
            lost.kill()
        stale.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        await until(lambda: cluster.owner(cluster.slot_of(stale.client.keys("*}:0")[0])) is stale)
        with open_tier(cluster.url) as newcomer:
            assert await read(newcomer) == []
            assert stale.client.keys("*}:0")
            current.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
            async with asyncio.timeout(30):
                while stale.client.keys("*}:0") or not newcomer.status()["healthy"]:
                    assert await read(newcomer) == []
            await until(lambda: not any(each.was_promoted for each in newcomer.topology.servers))
            assert current.client.keys("*}:0") == [kept.encode()]

    asyncio.run(run())


def name_on(cluster, server):
    names = (f"kvstore:v1:{NAMESPACE.id}:{{{number:032x}}}:0" for number in range(1, 1000))
    return next(name for name in names if cluster.owner(cluster.slot_of(name)) is server)
