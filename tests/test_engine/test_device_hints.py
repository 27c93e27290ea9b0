"""What routers' hints may cost a Store's pool."""

import pytest

from support.blocks import BLOCK_BYTES, fetch, save, tokens, wipe
from support.servers import wait_until


@pytest.fixture
def hint(service):
    def hint(store, num_blocks, prompt):
        chain = tokens(num_blocks, prompt)
        return service.admin.prefetch(chain, engine=store.name, tier="device").result()

    return hint


def stocked(open_store, service, sizes, **settings):
    """An empty pool of 64 blocks, above a host tier that has a prompt of each size."""
    store = open_store(service, blocks=64, **settings)
    chains = [store.keys(tokens(size, prompt)) for prompt, size in enumerate(sizes)]
    for keys in chains:
        save(store, keys)
    wipe(store)
    return store, chains


@pytest.mark.parametrize(("share", "hits"), [(0.25, 256), (1, 0)])
def test_unused_hints_take_only_their_share(open_store, service, hint, share, hits):
    store, chains = stocked(open_store, service, [8] * 46, device_hint_share=share)
    hot, served = chains[:6], []
    for keys in hot:
        fetch(store, keys)
    for turn in range(40):
        assert hint(store, 8, 6 + turn).num_blocks == 8
        served.append(fetch(store, hot[turn % 6]).from_device)
    assert sum(served[8:]) == hits


def test_hints_that_are_used_leave_their_share_to_the_next(open_store, service, hint):
    store, chains = stocked(open_store, service, [16] * 8)
    for prompt, keys in enumerate(chains):
        assert hint(store, 16, prompt).reason == "complete"
        assert fetch(store, keys).from_device == 16
    assert [fetch(store, keys).from_device for keys in chains[4:]] == [16] * 4


def test_a_large_hint_fills_empty_blocks_but_is_evicted_first(open_store, service, hint):
    store, (hot, large, new) = stocked(open_store, service, [24, 40, 24])
    fetch(store, hot)
    assert hint(store, 40, 1).num_blocks == 40
    fetch(store, new)
    assert fetch(store, hot).from_device == 24
    done = hint(store, 40, 1)
    assert (done.tier, done.num_blocks, done.reason) == ("device", 16, "capacity")
    assert fetch(store, large).from_device == 16


def test_the_oldest_hint_makes_room_from_its_tail(open_store, service, hint):
    store, (full, *chains) = stocked(open_store, service, [64, 8, 8, 4])
    fetch(store, full)
    assert [hint(store, len(keys), 1 + n).reason for n, keys in enumerate(chains)] == [
        "complete"
    ] * 3
    service.kill()
    held = [fetch(store, keys).num_blocks for keys in (full, *chains)]
    assert held == [48, 4, 8, 4]


def test_a_frozen_engine_gets_its_hint_into_host_memory(service, open_store):
    store, _ = stocked(open_store, service, [8])
    service.admin.clear(None, ["host"])
    with store._core.lock:
        job = service.admin.prefetch(tokens(8), engine=store.name, tier="device", timeout=1)
        done = job.result()
    assert (done.tier, done.from_remote, done.reason) == ("host", 8, "timeout")
    assert "busy" in done.detail


def test_an_engine_too_far_behind_for_orders_gets_its_hint_into_host_memory(service, open_store):
    store, _ = stocked(open_store, service, [8])
    service.admin.clear(None, ["host"])
    long_prompt = store.keys(tokens(8192, 1))
    with store._core.lock:
        for _ in range(80):
            service.admin.prefetch(keys=long_prompt, engine=store.name, tier="device", timeout=0.01)
        done = service.admin.prefetch(tokens(8), engine=store.name, tier="device").result()
    assert (done.tier, done.from_remote, done.reason) == ("host", 8, "complete")
    assert "not responding" in done.detail


def test_a_hint_that_is_taken_up_late_still_streams_through_a_small_arena(
    open_store, service, start_service, redis
):
    first = open_store(service, blocks=100)
    save(first, first.keys(tokens(100)))
    small = start_service(redis_url=redis.url, host_memory=20 * BLOCK_BYTES)
    store = open_store(small, blocks=100)
    with store._core.lock:
        job = small.admin.prefetch(tokens(100), engine=store.name, tier="device", timeout=30)
        wait_until(lambda: small.status()["host"]["blocks"] == 20)
    done = job.result()
    assert (done.tier, done.from_remote, done.reason) == ("device", 100, "complete")
