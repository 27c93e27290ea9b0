"""Blocks that miss their turn reach Redis later, for as long as host memory has them."""

import pytest

import kvstore
from kvstore.client import calls
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.tiers.host.tier import HostTier
from kvstore.v1 import blocks_pb2
from kvstore_workers.backlog import Backlog, Delay
from support.blocks import BLOCK_BYTES, LARGE, fetch, leave_in_redis, save, tokens, wipe
from support.fleets import ClusterFleet
from support.servers import wait_until


def in_redis(redis, store, keys):
    return redis.client.exists(*(redis.key(store, key) for key in keys))


def lost(service):
    return sum(service.status()["writes"]["dropped_blocks"].values())


def test_a_save_that_outlasts_a_pause_of_redis_loses_nothing(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, max_write_queue=8 * BLOCK_BYTES, redis_timeout=60)
    store = open_store(service, blocks=100)
    keys = store.keys(tokens(100))
    redis.freeze()
    save(store, keys, flush=False)
    wait_until(lambda: service.status()["host"]["blocks"] == 100)
    assert service.status()["host"]["pinned_bytes"] == 8 * BLOCK_BYTES
    assert store.flush(0).pending == 100
    redis.thaw()
    flushed = store.flush(30)
    assert (flushed.dropped, flushed.pending, lost(service)) == (0, 0, 0)
    assert in_redis(redis, store, keys) == 100


@pytest.mark.parametrize("fault", ["killed", "full"])
def test_what_was_saved_in_an_outage_is_written_after_it(
    open_store, service, start_service, redis, fault
):
    store = open_store(service, blocks=300)
    keys = store.keys(tokens(300))
    redis.kill() if fault == "killed" else redis.client.config_set("maxmemory", 1)
    assert save(store, keys).dropped == 300
    service.wait_for_no_pins()
    redis.start() if fault == "killed" else redis.client.config_set("maxmemory", 0)
    wait_until(lambda: in_redis(redis, store, keys) == 300)
    assert lost(service) == 0
    far = open_store(start_service(redis_url=redis.url), blocks=300)
    assert fetch(far, keys).from_remote == 300


def test_only_blocks_that_leave_host_memory_unwritten_are_lost(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, host_memory=16 * BLOCK_BYTES)
    store = open_store(service)
    redis.client.config_set("maxmemory", 1)
    prompts = [store.keys(tokens(8, prompt)) for prompt in range(3)]
    for keys in prompts:
        save(store, keys)
    assert (service.status()["host"]["blocks"], lost(service)) == (16, 8)
    redis.client.config_set("maxmemory", 0)
    wait_until(lambda: sum(in_redis(redis, store, keys) for keys in prompts) == 16)


def test_a_chain_longer_than_the_arena_keeps_its_unwritten_head(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, host_memory=16 * BLOCK_BYTES)
    store = open_store(service)
    redis.kill()
    service.wait_for_redis(healthy=False)
    save(store, keys := store.keys(tokens(32)))
    redis.start()
    wait_until(lambda: in_redis(redis, store, keys[:16]) == 16)


def test_a_shard_that_refused_its_blocks_gets_them_later(
    cleanup, scratch, open_store, start_service
):
    fleet = cleanup.enter_context(ClusterFleet(scratch, shards=2))
    store = open_store(start_service(redis_url=fleet.url))
    full, other = fleet.servers
    full.client.config_set("maxmemory", 1)
    dropped = save(store, store.keys(tokens(32))).dropped
    assert 0 < dropped == 32 - len(other.client.keys("*:0")) < 32
    full.client.config_set("maxmemory", 0)
    wait_until(lambda: len(full.client.keys("*:0")) == dropped)


@pytest.mark.parametrize("use", ["hit", "extended"])
def test_a_prefix_in_use_returns_to_a_redis_that_restarted_empty(open_store, service, redis, use):
    store = open_store(service)
    keys = store.keys(tokens(12))
    save(store, keys[:8])
    wipe(store)
    redis.kill()
    redis.start()

    def use_prefix():
        if use == "hit":
            assert service.admin.get(keys=keys[:8], engine=store.name)
        else:
            save(store, keys[8:])
            wipe(store)
        return in_redis(redis, store, keys[:8]) == 8

    wait_until(use_prefix)


@pytest.mark.parametrize("order", ["clear", "read-only"])
def test_unwritten_blocks_obey_the_operator(open_store, service, redis, order):
    store = open_store(service)
    old, new = store.keys(tokens(8, 1)), store.keys(tokens(8, 2))
    redis.client.execute_command("ACL", "SETUSER", "default", "-set")
    assert save(store, old).dropped == 8
    if order == "clear":
        service.admin.clear(None, ["remote"])
    else:
        service.admin.set_mode("read-only")
        service.wait_for_no_pins()
    redis.client.execute_command("ACL", "SETUSER", "default", "+set")
    if order == "clear":
        assert save(store, new).dropped == 0
    service.process.terminate()  # It writes all that it may before it exits.
    assert service.process.wait(30) == 0
    assert in_redis(redis, store, old) == 0


def test_a_clear_that_fails_gives_up_no_waiting_block(open_store, service, redis):
    store = open_store(service)
    redis.kill()
    service.wait_for_redis(healthy=False)
    save(store, keys := store.keys(tokens(8)))
    with pytest.raises(kvstore.UnavailableError, match="Redis is down"):
        service.admin.clear(None, ["remote"])
    redis.start()
    wait_until(lambda: in_redis(redis, store, keys) == 8)


def test_a_service_that_stops_writes_its_backlog(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, max_write_queue=8 * BLOCK_BYTES, redis_timeout=60)
    store = open_store(service)
    redis.freeze()
    save(store, keys := store.keys(tokens(32)), flush=False)
    wait_until(lambda: service.status()["host"]["blocks"] == 32)
    service.process.terminate()
    wait_until(lambda: "stopping" in service.log)
    redis.thaw()
    assert service.process.wait(30) == 0
    assert in_redis(redis, store, keys) == 32


def test_a_block_that_breaks_every_write_does_not_take_reads_down(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, host_memory="16MiB")
    store, large = open_store(service), open_store(service, LARGE, blocks=1)
    leave_in_redis(store, service, keys := store.keys(tokens(4)))
    redis.client.config_set("proto-max-bulk-len", "1mb")
    assert save(large, large.keys(tokens(1))).dropped == 1
    wait_until(lambda: service.status()["redis"]["errors"] >= 4)
    assert service.log.count("is down") <= 1
    assert fetch(store, keys).from_remote == 4


def test_a_head_that_keeps_failing_holds_up_no_other_chain(open_store, service, redis):
    store = open_store(service)
    stuck, other = store.keys(tokens(2, 1)), store.keys(tokens(2, 2))
    redis.client.execute_command("ACL", "SETUSER", "default", "-set")
    for keys in (stuck, other):
        assert save(store, keys).dropped == 2
    allowed = [f"~{redis.key(store, key)}" for key in other]
    redis.client.execute_command("ACL", "SETUSER", "default", f"(+set {' '.join(allowed)})")
    wait_until(lambda: in_redis(redis, store, other) == 2, 60)


def test_a_put_of_small_blocks_reaches_redis_in_a_few_batches(service, redis):
    fields = {"block_bytes": "1024", "block_size": "16", "hash_algo": "xxhash", "hash_seed": ""}
    chain = calls.chain_fields(tokens(500), namespace=fields | {"model": "m"})
    one_by_one = [blocks_pb2.PutRequest(**chain), *[blocks_pb2.PutRequest(data=bytes(1024))] * 500]
    assert service.admin._blocks.Put(iter(one_by_one), timeout=60).dropped_blocks == 0
    assert redis.client.info("stats")["total_reads_processed"] < 250
    assert len(list(calls.put_requests(chain, [bytes(1024)] * 500))) == 2


def test_a_backlog_gives_heads_first_and_namespaces_in_turn(cleanup):
    host = HostTier(1 << 16, Stats())
    cleanup.callback(host.close)
    backlog = Backlog(host, on_lost=pytest.fail)
    fields = {"block_bytes": "64", "block_size": "1", "hash_algo": "xxhash", "hash_seed": ""}

    def add(model, parents):
        namespace = Namespace(fields | {"model": model})
        blocks = [host.publish(host.reserve(namespace), namespace, *pair) for pair in parents]
        backlog.add(blocks, Delay(namespace, None))

    add("tail first", [(b"c", b"b"), (b"d", b"c"), (b"a", None), (b"b", b"a")])
    add("circle", [(b"x", b"y"), (b"y", b"x")])
    taken = [backlog.take(backlog.next_namespace, 2) for _ in range(3)]
    assert [b"".join(block.key for block in batch) for batch in taken] == [b"ab", b"yx", b"cd"]
    assert not backlog
