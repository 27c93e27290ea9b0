"""What the remote tier does when Redis changes under it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing

import pytest

import kvstore
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tiers import Interrupt
from kvstore.tiers.redis import topology as redis_topology
from kvstore.tiers.redis.resp import ReplyError, Wire, command
from kvstore.tiers.redis.tier import RedisTier
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.url import RedisUrl
from kvstore.tools.local_redis import free_port
from support.disks import outgoing
from support.fleets import ClusterFleet, SentinelFleet
from support.servers import wait_until

NAMESPACE = Namespace(
    {"model": "", "block_bytes": "4096", "block_size": "1", "hash_algo": "xxhash", "hash_seed": ""}
)
KEYS = [bytes([number]) * 16 for number in range(64)]
BLOCKS = [memoryview(key * 256) for key in KEYS]


@asynccontextmanager
async def remote_tier(url, **settings):
    with closing(RedisTier(kvstore.CacheConfig(redis_url=url, **settings), Stats())) as remote:
        await remote.all_servers()
        yield remote


@pytest.fixture
def discover(cleanup):
    def discover(url, **settings):
        topology = Topology(RedisUrl(kvstore.CacheConfig(redis_url=url, **settings)))
        cleanup.callback(topology.close)
        topology.discover()
        return topology

    return discover


def test_a_primary_that_sentinel_replaces_is_left_while_it_still_answers(
    cleanup, scratch, monkeypatch
):
    monkeypatch.setattr(redis_topology, "_CLUSTER_REFRESH_SECONDS", 1000)
    fleet = cleanup.enter_context(SentinelFleet(scratch))
    old, new = fleet.servers
    # Sentinel would make the old one a replica in time, and so give the change away.
    fleet.sentinel.client.execute_command("SENTINEL", "DEBUG", "PUBLISH-PERIOD", 1_000_000)
    fleet.sentinel.client.sentinel_set("cache", "down-after-milliseconds", 60_000)

    def lane_threads():
        return {each for each in threading.enumerate() if each.name.startswith("redis-write")}

    async def run():
        others = lane_threads()
        async with remote_tier(fleet.url) as remote:
            assert await remote.write(NAMESPACE, outgoing(KEYS[:1], BLOCKS[:1])) == {}
            (first,), threads = remote.topology.servers, lane_threads() - others
            assert len(threads) == remote.width
            await asyncio.to_thread(fleet.fail_over)
            await asyncio.to_thread(wait_until, lambda: first.retired, 8)
            assert [server.place[1] for server in remote.topology.servers] == [new.port]
            assert old.client.role()[0] == b"master"
            # Though something still refers to the server.
            await asyncio.to_thread(wait_until, lambda: not threads & lane_threads())

    asyncio.run(run())


def test_a_server_known_only_from_a_redirect_does_not_stay_down(
    cleanup, scratch, discover, monkeypatch
):
    monkeypatch.setattr(redis_topology, "_CLUSTER_REFRESH_SECONDS", 1000)
    topology = discover(cleanup.enter_context(ClusterFleet(scratch, shards=1)).url)
    redirect = ReplyError(f"ASK 1 127.0.0.1:{free_port()}")
    with pytest.raises(kvstore.UnavailableError):
        topology.follow(topology.servers[0], redirect, "read", [command(b"PING")], Wire.status)
    assert topology.may_have_changed
    topology.discover()
    assert not topology.may_have_changed


def test_a_burst_gets_its_connections_and_leaves_only_a_pool_behind(redis, discover):
    (server,) = discover(redis.url, redis_timeout=30).servers
    together = threading.Barrier(130, timeout=30)

    def ping(_):
        with server.guard("read"), server.wire() as wire:
            together.wait()
            wire.send([command(b"PING")])
            return wire.status()

    with ThreadPoolExecutor(together.parties) as pool:
        assert set(pool.map(ping, range(together.parties))) == {b"+PONG"}
    wait_until(lambda: len(redis.client.client_list()) == 1 + sum(server.lanes.values()))


def test_connections_that_are_slow_to_open_count_towards_the_pool(redis, discover, monkeypatch):
    (server,) = discover(redis.url, redis_timeout=30).servers
    size, connect = sum(server.lanes.values()), server._pool.get_connection
    opening, others_have_ended = threading.Barrier(6, timeout=30), threading.Event()

    def connect_slowly():
        connection = connect()
        opening.wait()
        others_have_ended.wait(30)
        return connection

    def call():
        with server.wire():
            pass

    with ThreadPoolExecutor(5) as pool:
        with ExitStack() as others:
            for _ in range(size):
                others.enter_context(server.wire())
            monkeypatch.setattr(server._pool, "get_connection", connect_slowly)
            calls = [pool.submit(call) for _ in range(5)]
            opening.wait()
        others_have_ended.set()
    assert not any(each.exception() for each in calls)
    wait_until(lambda: len(redis.client.client_list()) == 1 + size)


def test_a_batch_that_trickles_over_a_slow_link_is_not_a_stuck_worker(proxy):
    async def run():
        async with remote_tier(proxy.url, redis_timeout=30) as remote:
            assert await remote.write(NAMESPACE, outgoing(KEYS, BLOCKS)) == {}
            proxy.bytes_a_second, remote._stuck_after = 128 << 10, 1.2
            targets, verdicts = [memoryview(bytearray(4096)) for _ in KEYS], []
            await remote.read(
                NAMESPACE, KEYS, targets, lambda *_: verdicts.append(remote.stuck), Interrupt()
            )
            assert targets == BLOCKS
            # The batch takes two seconds. A stall of the machine may spoil a verdict or two.
            assert sum(verdicts) < 5

    asyncio.run(run())
