"""The remote tier, sound and failing."""

import asyncio
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

import kvstore
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.turns import Place
from kvstore.tiers.redis.tier import RedisTier
from kvstore.tiers.redis.value import value_names
from kvstore.tools.local_redis import free_port
from support.blocks import (
    BLOCK_BYTES,
    LARGE,
    content,
    fetch,
    leave_in_redis,
    outcome,
    save,
    tokens,
    wipe,
)
from support.servers import ROOT, run_cli, wait_until, within


def calls(redis, command):
    return redis.client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


def test_a_value_is_what_the_manual_says(open_store, service, redis):
    store = open_store(service)
    (key,) = keys = store.keys(tokens(1))
    save(store, keys)
    value = redis.client.get(redis.key(store, key))
    assert struct.unpack_from("<4sHHII", value) == (b"KVSB", 1, 0, 0, BLOCK_BYTES)
    assert value[48:] == content(key)
    name = f"{store.namespace}:{{{key.hex()}}}:0".encode()
    assert value[32:48] == xxhash.xxh3_128_digest(value[:32] + name + value[48:])
    assert 86000 < redis.client.ttl(redis.key(store, key)) <= 86400


def test_values_stored_in_version_1_are_still_read(open_store, service, redis):
    """The sample is what users have in Redis. If this fails, mend the code and not the sample."""
    sample = json.loads((ROOT / "tests/data/redis_v1.json").read_text())
    redis.client.mset({name: bytes.fromhex(text) for name, text in sample["values"].items()})
    redis.client.hset("kvstore:v1:namespaces", mapping=sample["namespaces"])
    assert [each["id"] for each in service.admin.namespaces()["namespaces"]] == [
        *sample["namespaces"]
    ]
    store = open_store(service, kvstore.KVSpec(**sample["spec"]))
    assert fetch(store, store.keys(sample["token_ids"], sample["salt"])).from_remote == 2


def flip(client, name, offset):
    client.setrange(name, offset, bytes([client.get(name)[offset] ^ 1]))


DAMAGE = {
    "payload bit": lambda client, name, _: flip(client, name, 5000),
    "writer bit": lambda client, name, _: flip(client, name, 20),
    "cut short": lambda client, name, _: client.set(name, client.get(name)[:-1]),
    "empty": lambda client, name, _: client.set(name, b""),
    "too long": lambda client, name, _: client.append(name, bytes(3 << 20)),
    "swapped": lambda client, name, other: client.set(name, client.get(other)),
    "wrong type": lambda client, name, _: (client.delete(name), client.lpush(name, "x")),
    "absurd length": lambda client, name, _: client.setrange(name, 12, b"\xff" * 4),
}


def test_a_corrupt_value_is_a_counted_miss_and_can_be_stored_again(open_store, service, redis):
    store = open_store(service)
    for count, (kind, damage) in enumerate(DAMAGE.items(), 1):
        keys = store.keys(tokens(5, count))
        leave_in_redis(store, service, keys)
        damage(redis.client, redis.key(store, keys[2]), redis.key(store, keys[3]))
        assert outcome(store, keys) == (2, "miss"), kind
        wait_until(lambda n=count: service.status()["redis"]["checksum_failures"] == n)
        leave_in_redis(store, service, keys)
        assert fetch(store, keys).from_remote == 5, kind
    assert service.status()["redis"]["errors"] == 0


def test_a_block_that_vanishes_shortens_the_hit_and_the_next_save_refills_it(
    open_store, service, redis
):
    store = open_store(service)
    keys = store.keys(tokens(5))
    leave_in_redis(store, service, keys)
    assert store.lookup(keys).num_blocks == 5
    redis.client.delete(redis.key(store, keys[2]))
    assert outcome(store, keys) == (2, "miss")
    writes = calls(redis, "set")
    save(store, keys)
    assert calls(redis, "set") == writes + 1
    redis.client.delete(redis.key(store, keys[1]))
    leave_in_redis(store, service, keys)
    assert fetch(store, keys).from_remote == 5


def test_large_blocks_are_split_and_never_mixed_between_writers(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, host_memory="32MiB")
    store = open_store(service, LARGE, blocks=2)
    keys = store.keys(tokens(2))
    leave_in_redis(store, service, keys)
    parts = [redis.key(store, keys[1], part) for part in ("00", "01", "02")]
    assert [redis.client.strlen(part) - 48 for part in parts] == [4_194_048, 1_048_320, 512]
    assert fetch(store, keys).from_remote == 2
    first_writers = redis.client.getdel(parts[1])
    wipe(store)
    service.admin.clear(None, ["host"])
    assert store.lookup(keys).num_blocks == 1
    leave_in_redis(store, service, keys)
    redis.client.set(parts[1], first_writers)
    assert outcome(store, keys) == (1, "miss")
    # Two nodes can save one block at once, and that is no reason for an alert.
    wait_until(lambda: not redis.client.exists(*parts))
    assert service.status()["redis"]["checksum_failures"] == 0


def test_overlapping_prefetches_fetch_a_block_once(open_store, start_service, redis, proxy):
    service = start_service(redis_url=proxy.url)
    stores = [open_store(service) for _ in range(3)]
    keys = stores[0].keys(tokens(20))
    leave_in_redis(stores[0], service, keys)
    proxy.bytes_a_second = 500_000
    jobs = [store.prefetch(keys[:length]) for store in stores for length in (10, 20)]
    assert [job.result().num_blocks for job in jobs] == [10, 20] * 3
    assert calls(redis, "get") == 20
    assert stores[0].available_blocks == 12


def test_an_urgent_prefetch_overtakes_those_that_wait(open_store, start_service, proxy):
    service = start_service(redis_url=proxy.url, redis_connections=1, redis_timeout=20)
    store = open_store(service)
    running, early, urgent = (store.keys(tokens(6, prompt)) for prompt in range(3))
    for keys in (running, early, urgent):
        leave_in_redis(store, service, keys)
    proxy.hold_after, proxy.bytes_a_second = 0, 100_000
    store.prefetch(running, timeout=20)
    proxy.holding.wait(10)
    jobs = store.prefetch(early, timeout=20), store.prefetch(urgent, timeout=20, priority=-1)
    store.lookup(urgent)
    proxy.resume.set()
    assert jobs[1].result().num_blocks == 6
    assert not jobs[0].done()


@pytest.mark.parametrize("ending", ["timeout", "cancelled"])
def test_a_slow_redis_gives_the_prefix_that_was_ready(open_store, start_service, proxy, ending):
    service = start_service(redis_url=proxy.url)
    store = open_store(service)
    keys = store.keys(tokens(32))
    leave_in_redis(store, service, keys)
    proxy.bytes_a_second = 80_000
    with within(1.5):
        if ending == "timeout":
            hit, reason = outcome(store, keys, timeout=0.7)
        else:
            job = store.prefetch(keys, timeout=30)
            wait_until(lambda: job.state().num_blocks)
            job.cancel()
            hit, reason = job.result().num_blocks, job.reason
    assert 0 < hit < 32
    assert reason == ending
    proxy.bytes_a_second = None
    service.wait_for_no_pins()


@pytest.mark.parametrize("fault", ["cut_after", "hold_after"])
def test_a_reply_left_half_read_is_never_taken_for_the_next(
    open_store, start_service, proxy, fault
):
    service = start_service(redis_url=proxy.url, redis_timeout=0.3, redis_connections=1)
    store = open_store(service)
    first, second = store.keys(tokens(8, 1)), store.keys(tokens(8, 2))
    for keys in (first, second):
        leave_in_redis(store, service, keys)
    setattr(proxy, fault, int(2.5 * BLOCK_BYTES))
    assert outcome(store, first) == (2, "miss")
    proxy.resume.set()
    wait_until(lambda: fetch(store, second).num_blocks == 8)
    assert outcome(store, first) == (8, "complete")
    assert service.status()["redis"]["checksum_failures"] == 0


def test_a_frozen_redis_costs_one_timeout_and_hits_resume(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, redis_timeout=1)
    store = open_store(service)
    keys = store.keys(tokens(6))
    leave_in_redis(store, service, keys)
    fetch(store, keys[:2])
    wipe(store)
    redis.freeze()
    with within(0.9):
        assert store.lookup(keys, timeout=0.2).num_blocks == 2
        assert outcome(store, keys, timeout=0.2) == (2, "timeout")
    service.wait_for_redis(healthy=False)
    assert "no answer within 1 s" in service.status()["redis"]["problem"]
    with within(0.9):
        assert outcome(store, keys, timeout=30) == (2, "miss")
        assert save(store, store.keys(tokens(3, 1))).dropped == 3
    redis.thaw()
    service.wait_for_redis()
    assert outcome(store, keys) == (6, "complete")


def test_prefetches_that_pile_up_on_a_frozen_redis_never_block_their_caller(
    open_store, start_service, redis
):
    store = open_store(start_service(redis_url=redis.url, redis_timeout=30))
    redis.freeze()
    jobs = [store.prefetch(store.keys(tokens(4, n)), timeout=2) for n in range(200)]
    assert not any(job.done() for job in jobs)
    with within(3):
        assert {(job.result().num_blocks, job.reason) for job in jobs} == {(0, "timeout")}


def test_redis_may_be_absent_at_start_and_killed_later(open_store, start_service, redis):
    redis.kill()
    service = start_service(redis_url=redis.url)
    store = open_store(service)
    for prompt in range(2):
        keys = store.keys(tokens(4, prompt))
        assert save(store, keys).dropped == 4
        wipe(store)
        assert fetch(store, keys).from_host == 4
        service.wait_for_redis(healthy=False)
        redis.start()
        service.wait_for_redis()
        leave_in_redis(store, service, keys)
        assert fetch(store, keys).from_remote == 4
        redis.kill()


@pytest.mark.parametrize(
    ("setting", "bad", "good", "word"),
    [("maxmemory", 1, 0, "OOM"), ("min-replicas-to-write", 1, 0, "NOREPLICAS")],
)
def test_a_redis_that_refuses_writes_still_serves(
    open_store, service, redis, setting, bad, good, word
):
    store = open_store(service)
    old, new = store.keys(tokens(4, 1)), store.keys(tokens(4, 2))
    leave_in_redis(store, service, old)
    redis.client.config_set(setting, bad)
    assert save(store, new).dropped == 4
    assert word in service.status()["redis"]["problem"]
    assert fetch(store, old).from_remote == 4
    redis.client.config_set(setting, good)
    assert save(store, new).dropped == 0
    assert service.status()["redis"]["problem"] == ""


def test_a_primary_that_has_become_a_replica_still_serves(open_store, service, redis):
    store = open_store(service)
    old, new = store.keys(tokens(4, 1)), store.keys(tokens(4, 2))
    leave_in_redis(store, service, old)
    redis.client.execute_command("REPLICAOF", "127.0.0.1", free_port())
    assert save(store, new).dropped == 4
    assert "READONLY" in service.status()["redis"]["problem"]
    assert fetch(store, old).from_remote == 4
    redis.client.execute_command("REPLICAOF", "NO", "ONE")
    assert save(store, new).dropped == 0
    assert service.status()["redis"]["problem"] == ""


def test_a_redis_that_is_loading_is_a_miss_until_it_has_loaded(
    open_store, start_service, start_redis
):
    redis = start_redis("key-load-delay 500000", "loading-process-events-interval-bytes 1024")
    service = start_service(redis_url=redis.url)
    store = open_store(service)
    keys = store.keys(tokens(30))
    leave_in_redis(store, service, keys)
    redis.client.save()
    redis.kill()
    redis.start()
    wait_until(lambda: "loading" in service.status()["redis"]["problem"])
    with within(0.9):
        assert outcome(store, keys, timeout=30) == (0, "miss")
    redis.client.config_set("key-load-delay", 0)
    wait_until(lambda: fetch(store, keys).num_blocks == 30)


def test_connections_that_are_dropped_while_idle_cost_no_hit(open_store, service, redis):
    store = open_store(service)
    for prompt in range(3):
        leave_in_redis(store, service, keys := store.keys(tokens(4, prompt)))
        assert redis.client.client_kill_filter(_type="normal", skipme=True)
        service.wait_for_redis()
        assert fetch(store, keys).from_remote == 4


def test_a_prefix_that_is_hot_in_host_memory_outlasts_cold_ones_under_allkeys_lru(
    open_store, start_service, start_redis
):
    redis = start_redis("maxmemory-policy allkeys-lru", "maxmemory-samples 64")
    store = open_store(start_service(redis_url=redis.url), blocks=100)
    hot, cold = store.keys(tokens(8, 1)), store.keys(tokens(100, 2))
    for keys in (hot, cold):
        save(store, keys)
    names = {keys[0]: [redis.key(store, key) for key in keys] for keys in (hot, cold)}
    wait_until(lambda: redis.client.object("idletime", names[cold[0]][-1]) >= 1)
    wipe(store)
    renewals = calls(redis, "pexpire")
    assert fetch(store, hot).from_host == 8
    wait_until(lambda: calls(redis, "pexpire") == renewals + 8)
    redis.client.config_set("maxmemory", redis.client.info()["used_memory"] - 30 * BLOCK_BYTES)
    wait_until(lambda: redis.client.exists(*names[cold[0]]) < 85)
    assert redis.client.exists(*names[hot[0]]) == 8


@pytest.mark.parametrize("parts", [1, 2])
def test_a_lookup_ends_at_the_first_gap_wherever_it_is(redis, parts):
    namespace = Namespace(
        {"model": "m", "block_size": "16", "hash_algo": "xxhash", "hash_seed": ""}
        | {"block_bytes": str(parts * 3_000_000)}
    )
    keys = [number.to_bytes(16) for number in range(4500)]
    names = [b"kvstore:v1:" + name for name in value_names(namespace.id, keys, parts)]
    redis.client.mset(dict.fromkeys(names, 1))

    async def look_up():
        remote = RedisTier(kvstore.CacheConfig(redis_url=redis.url), Stats())
        for length in (1, 256, 257, 288, 4096, 4500):
            assert await remote.count_leading(namespace, keys[:length], Place()) == length
        for gap in (4499, 4096, 4095, 161, 160, 159, 32, 31, 0):
            redis.client.delete(names[(gap + 1) * parts - 1])
            assert await remote.count_leading(namespace, keys, Place()) == gap
        remote.close()

    asyncio.run(look_up())


def test_on_a_slow_link_the_write_queue_stays_under_its_cap(open_store, start_service, proxy):
    service = start_service(redis_url=proxy.url, max_write_queue=8 * BLOCK_BYTES, redis_timeout=20)
    store = open_store(service, blocks=100)
    proxy.bytes_a_second = 20_000
    keys = store.keys(tokens(100))
    save(store, keys, flush=False)
    queued = []

    def all_in_host():
        status = service.status()
        queued.append(status["writes"]["queued_bytes"])
        return status["host"]["blocks"] == 100

    wait_until(all_in_host, 5)
    assert 0 < max(queued) <= 8 * BLOCK_BYTES
    proxy.bytes_a_second = None
    assert store.flush(10).dropped == 0


def test_a_hit_in_host_memory_renews_the_block_in_redis(open_store, service, redis):
    store = open_store(service)
    keys = store.keys(tokens(2))
    save(store, keys)
    redis.client.expire(redis.key(store, keys[0]), 100)
    wipe(store)
    assert fetch(store, keys).from_host == 2
    wait_until(lambda: redis.client.ttl(redis.key(store, keys[0])) > 100)


def test_a_password_shows_nowhere(open_store, start_service, start_redis):
    redis = start_redis("requirepass hunter2")
    good = start_service(redis_url=f"redis://:hunter2@127.0.0.1:{redis.port}")
    store = open_store(good)
    assert save(store, store.keys(tokens(2))).dropped == 0
    bad = start_service(redis_url=f"redis://user:hunter2x@127.0.0.1:{redis.port}")
    bad.wait_for_redis(healthy=False)
    malformed = run_cli(
        "serve", "--listen", f"{good.address}2", "--redis-url", "redis://:a/hunter2@db"
    )
    assert "percent-encode" in malformed.stderr
    shown = [malformed.stderr]
    for service in (good, bad):
        shown += [service.log, service.status(), service.admin.diagnose()]
    assert "hunter2" not in str(shown)
    with pytest.raises(kvstore.ConfigError, match="malformed"):
        open_store(redis_url="redis://localhost:port")


def test_traffic_neither_holds_up_a_clear_nor_writes_old_blocks_behind_it(
    open_store, service, redis
):
    store = open_store(service)
    keys = store.keys(tokens(24))
    save(store, keys)
    redis.client.eval("for n = 1, 200000 do redis.call('set', n, 1) end", 0)
    with store.prefetch(keys).result(), ThreadPoolExecutor(1) as thread:
        clearing = thread.submit(service.admin.clear, None, ["remote"])
        wait_until(lambda: calls(redis, "scan"))
        writes = calls(redis, "set")
        while not clearing.done() and calls(redis, "scan") < 60:
            service.admin.put(map(content, keys), keys=keys, engine=store.name)
            service.admin.get(keys=keys, engine=store.name)
        assert clearing.result()["remote_values"] == 24
    assert calls(redis, "set") == writes
