"""No party takes all of something that the service shares out."""

import asyncio
import dataclasses
import threading
from contextlib import asynccontextmanager, closing

import pytest

import kvstore
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.turns import Place, Seats, Turns
from kvstore.node.engines import Target
from kvstore.node.fetch import Fetch, Query
from kvstore.node.node import Node
from kvstore.tiers.lower import open_lower_tier
from kvstore.tiers.redis.lane import Lane
from kvstore_workers import prefetch
from support.blocks import BLOCK_BYTES, SPEC, fetch, leave_in_redis, outcome, save, tokens, wipe
from support.disks import outgoing
from support.servers import Engine, wait_until

FIELDS = {"block_bytes": "4096", "block_size": "1", "hash_algo": "xxhash", "hash_seed": ""}
RANKS = [Namespace(FIELDS | {"model": "m", "rank": rank}) for rank in "01"]


def chain(length, prompt=0):
    return Span([(prompt << 32 | number).to_bytes(16) for number in range(length)])


@asynccontextmanager
async def node_on(url, **settings):
    config = kvstore.CacheConfig(redis_url=url, host_memory="4MiB", redis_timeout=60, **settings)
    with closing(Node(config, open_lower_tier)) as node:
        yield node


async def put_in_redis(node, namespace, span):
    blocks = [memoryview(key * 256) for key in span.keys]
    assert await node.lower.remote.write(namespace, outgoing(span.keys, blocks)) == {}


def start(node, span, priority=0, namespaces=RANKS[:1], on_progress=lambda _: None, party="router"):
    query = Query(Target(namespaces, []), span, Place.of(priority, party), 60)
    fetch = Fetch(node.fetcher, query)
    fetch.start(lambda: on_progress(fetch))
    return fetch


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def as_vllm(arrival):
    """The priority of a lease, as every release's connector sends it."""
    return arrival - (1 << 60)


def test_parties_take_turns_within_a_priority_and_keep_their_own_order():
    turns = Turns(lambda item: item != "gone")
    for priority, party, item in [
        (1, "a", "last"),
        *[(0, "a", "gone")] * 3000,
        (0, "a", "a1"),
        (0, "a", "a2"),
        (0, "b", "b1"),
        (0, "b", "b2"),
        (as_vllm(9001), "old", "old2"),
        (as_vllm(9000), "old", "old1"),
        (as_vllm(1), "new", "new1"),
        (as_vllm(2), "new", "new2"),
    ]:
        turns.push(Place.of(priority, party), item)
    assert " ".join(iter(turns.pop, None)) == "old1 new1 old2 new2 a1 b1 a2 b2 last"


def test_a_seat_goes_to_the_more_urgent_or_to_the_party_with_fewer():
    def displaced_by(place, held=("a1", "a2", "a3", "b1")):
        seats = Seats(len(held))
        for item in held:
            seats.take(item, Place(0, item[0]))
        return seats.take("new", place)

    asked = [Place(-1, "a"), Place(0, "b"), Place(0, "a"), Place(1, "c")]
    assert list(map(displaced_by, asked)) == [["a3"], ["a3"], None, None]
    assert displaced_by(Place(0, "b"), ("a1", "a2", "b1")) is None


def test_a_fetch_tells_of_nothing_before_its_start_has_returned(redis):
    async def run():
        async with node_on(redis.url) as node:
            (await node.reserve(RANKS[0], chain(4))).commit()
            heard = []
            whole, partial = (start(node, chain(n), on_progress=heard.append) for n in (4, 8))
            assert (whole.reason, partial.num_blocks, heard) == ("complete", 4, [])
            await until(lambda: partial.reason)
            assert heard == [partial]

    asyncio.run(run())


def test_a_fetch_does_not_join_a_read_that_was_discarded(redis, proxy):
    async def run():
        async with node_on(proxy.url) as node:
            await put_in_redis(node, RANKS[0], chain(16))
            proxy.hold_after = 0
            first = start(node, chain(16))
            await until(proxy.holding.is_set)
            node.fetcher.abandon(lambda _: True)
            second = start(node, chain(16))
            await until(lambda: second.chains[0].cursor)
            proxy.resume.set()
            await until(lambda: second.reason)
            assert (first.reason, second.num_blocks) == ("cancelled", 16)

    asyncio.run(run())


def test_a_lane_runs_the_most_urgent_call_next(cleanup):
    lane, go, ran = Lane("test", 1), threading.Event(), []
    cleanup.callback(lane.close, run_queued=False)
    lane.submit(Place(-9), go.wait)
    calls = [lane.submit(Place(n), lambda n=n: ran.append(n)) for n in (3, 2, 1, 0)]
    calls[2].cancel()
    go.set()
    calls[0].result(30)
    assert ran == [0, 2, 3]


@pytest.mark.parametrize("flood_priority", [5, 0])
def test_a_flood_of_hints_does_not_keep_an_engine_from_redis(redis, flood_priority):
    async def run():
        async with node_on(redis.url) as node:
            await put_in_redis(node, RANKS[0], wanted := chain(16))
            asked, count = [], (blocks := node.lower.remote.blocks).count_leading
            blocks.count_leading = lambda *call: asked.append(call[2]) or count(*call)
            redis.freeze()
            flood = [start(node, chain(4, n), flood_priority) for n in range(1, 201)]
            urgent = start(node, wanted, party="engine")
            await until(lambda: len(asked) == 4)
            redis.thaw()
            await until(lambda: urgent.reason and all(each.reason for each in flood))
            assert urgent.num_blocks == 16
            assert asked.index(wanted.keys) < 50

    asyncio.run(run())


def test_an_old_vllm_engine_and_a_new_one_share_the_reads(redis, proxy):
    async def run():
        async with node_on(proxy.url, redis_connections=1) as node:
            for prompt in range(21):
                await put_in_redis(node, RANKS[0], chain(2, prompt))
            proxy.hold_after, ended = 0, []
            start(node, chain(2, 20))
            await until(proxy.holding.is_set)
            fetches = [
                start(
                    node,
                    chain(2, prompt),
                    as_vllm(prompt + (party == "old") * 9000),
                    on_progress=lambda fetch, party=party: fetch.reason and ended.append(party),
                    party=party,
                )
                for prompt, party in enumerate(["new", "old"] * 10)
            ]
            await until(lambda: not any(each._asking for each in fetches))
            proxy.resume.set()
            await until(lambda: len(ended) == 20)
            assert ended[:10].count("old") == 5

    asyncio.run(run())


def test_a_full_backlog_of_hints_keeps_out_only_its_equals(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, redis_timeout=60, max_prefetches=4)
    store, router = open_store(service), service.admin
    below, near = store.keys(tokens(8, 10)), store.keys(tokens(8, 11))
    leave_in_redis(store, service, below)
    save(store, near)
    wipe(store)
    redis.freeze()

    def hint(prompt, priority):
        options = {"engine": store.name, "tier": "host", "timeout": 60, "priority": priority}
        return router.prefetch(tokens(8, prompt), **options)

    flood = [hint(prompt, 5) for prompt in range(4)]
    with pytest.raises(kvstore.LimitError, match="max_prefetches"):
        hint(4, 5)
    assert hint(11, 9).result().num_blocks == 8
    assert len(router.get(keys=near, engine=store.name)) == 8
    assert fetch(store, near, priority=9).from_host == 8
    wipe(store)
    assert outcome(store, store.keys(tokens(12, 11)), priority=9) == (8, "capacity")
    urgent = hint(10, 0), store.prefetch(below, timeout=60)
    wait_until(lambda: flood[2].done() and flood[3].done())
    assert service.status()["prefetches"]["running"] == 4
    redis.thaw()
    assert [job.result().num_blocks for job in urgent] == [8, 8]


@pytest.mark.parametrize("ending", ["timeout", "cancelled"])
def test_a_read_that_nobody_wants_gives_up_its_connection(open_store, start_service, proxy, ending):
    service = start_service(redis_url=proxy.url, redis_connections=1, redis_timeout=600)
    store = open_store(service)
    stale, wanted = store.keys(tokens(8, 1)), store.keys(tokens(8, 2))
    for keys in (stale, wanted):
        leave_in_redis(store, service, keys)
    proxy.hold_after = 0
    job = store.prefetch(stale, timeout=3 if ending == "timeout" else 60)
    assert proxy.holding.wait(30)
    if ending == "cancelled":
        job.cancel()
    assert (job.result().num_blocks, job.reason) == (0, ending)
    for keys in (wanted, stale):
        assert outcome(store, keys, timeout=20) == (8, "complete")
    assert service.status()["redis"]["errors"] == 0
    service.wait_for_no_pins()


@pytest.mark.parametrize("hit", [0, 10])
@pytest.mark.parametrize("short_rank", [0, 1])
def test_a_joint_fetch_reads_no_further_than_its_shortest_part(redis, hit, short_rank):
    async def run():
        async with node_on(redis.url) as node:
            await put_in_redis(node, RANKS[short_rank], chain(hit))
            await put_in_redis(node, RANKS[1 - short_rank], chain(100))
            joint = start(node, chain(100), namespaces=RANKS)
            await until(lambda: joint.reason)
            assert (joint.num_blocks, joint.reason) == (hit, "miss")
            assert node.host.used_bytes == 2 * hit * 4096

    asyncio.run(run())


def test_a_block_that_fails_ends_the_other_parts_too(redis, monkeypatch):
    monkeypatch.setattr(prefetch, "BATCH_BLOCKS", 10)

    async def run():
        async with node_on(redis.url, redis_connections=1) as node:
            for namespace in RANKS:
                await put_in_redis(node, namespace, chain(100))
            redis.client.set(f"kvstore:v1:{RANKS[0].id}:{{{chain(4).keys[3].hex()}}}:0", "junk")
            joint = start(node, chain(100), namespaces=RANKS)
            await until(lambda: joint.reason)
            assert joint.num_blocks == 3
            assert node.host.used_bytes <= 20 * 4096

    asyncio.run(run())


def test_a_window_that_fails_ends_the_other_groups_reads(redis, monkeypatch):
    monkeypatch.setattr(prefetch, "BATCH_BLOCKS", 2)
    window = Namespace(FIELDS | {"model": "m", "window_blocks": "2"})

    async def run():
        async with node_on(redis.url, redis_connections=1) as node:
            for namespace in (window, RANKS[0]):
                await put_in_redis(node, namespace, chain(800))
            redis.client.set(f"kvstore:v1:{window.id}:{{{chain(799).keys[-1].hex()}}}:0", "junk")
            joint = start(node, chain(800), namespaces=[window, RANKS[0]])
            await until(lambda: joint.reason)
            assert (joint.num_blocks, joint.reason) == (0, "miss")
            assert node.host.used_bytes < 800 * 4096

    asyncio.run(run())


@pytest.mark.parametrize("with_redis", [True, False])
def test_engines_stuck_in_mid_save_leave_room_for_others(
    cleanup, open_store, start_service, redis, with_redis
):
    settings = {"redis_url": redis.url} if with_redis else {}
    service = start_service(host_memory=128 * BLOCK_BYTES, **settings)
    engine = cleanup.enter_context(Engine("a", {"service": service.address}))
    engine("setattr(type(store._core.groups[0].mover), 'copy', lambda *_, **__: time.sleep(600))")
    config = {"service": service.address, "device": "cpu", "num_gpu_blocks_override": 64}
    make = f"kvstore.Store(SPEC, kvstore.CacheConfig(**{config}))"
    for prompt in range(1, 5):
        pinned = service.status()["host"]["pinned_bytes"]
        engine(f"save({make}, keys(64, {prompt}), flush=False)")
        wait_until(lambda before=pinned: service.status()["host"]["pinned_bytes"] > before)
    engine.freeze()
    store = open_store(service, dataclasses.replace(SPEC, model="other"))
    assert save(store, keys := store.keys(tokens(32))).dropped == 0
    wipe(store)
    assert fetch(store, keys).from_host == 32
    assert len(redis.client.keys("*:0")) == 32 * with_redis
