"""A hint's pins end when its request comes, in whatever order the two arrive."""

import pytest

from support.blocks import BLOCK_BYTES, fetch, leave_in_redis, save, tokens, wipe
from support.servers import wait_until


@pytest.fixture
def service(start_service, redis):
    return start_service(redis_url=redis.url, redis_timeout=60, hint_ttl=3600)


@pytest.fixture
def store(open_store, service):
    return open_store(service)


def wait_for_no_pins(service, store):
    service.wait_for_no_pins()
    wait_until(lambda: store._pool.num_pinned == 0)
    assert service.status()["prefetches"]["wasted"] == 0


@pytest.mark.parametrize("stored", [8, 6])
@pytest.mark.parametrize("tier", ["host", "device"])
def test_a_request_that_overtakes_its_hint_uses_it(store, service, redis, tier, stored):
    keys = store.keys(tokens(8))
    leave_in_redis(store, service, keys[:stored])
    redis.freeze()
    hint = service.admin.prefetch(keys=keys, engine=store.name, tier=tier, timeout=60)
    wait_until(lambda: service.status()["prefetches"]["running"] == 1)
    request = store.prefetch(keys, timeout=60)
    wait_until(lambda: service.status()["prefetches"]["running"] == 2)
    redis.thaw()
    with request.result() as lease:
        assert len(lease.block_ids) == hint.result().num_blocks == stored
    wait_for_no_pins(service, store)


@pytest.mark.parametrize("tier", ["host", "device"])
def test_one_request_uses_all_the_hints_for_its_prompt(store, service, tier):
    save(store, keys := store.keys(tokens(8)))
    wipe(store)
    hints = [service.admin.prefetch(keys=keys, engine=store.name, tier=tier) for _ in range(3)]
    assert [hint.result().num_blocks for hint in hints] == [8] * 3
    hints[-1].release()
    assert fetch(store, keys).num_blocks == 8
    wait_for_no_pins(service, store)


def test_a_get_uses_its_hint_and_no_other(store, service):
    for prompt in range(2):
        save(store, store.keys(tokens(8, prompt)))
        assert service.admin.prefetch(tokens(8, prompt), engine=store.name).result().num_blocks == 8
    assert len(service.admin.get(tokens(8), engine=store.name)) == 8
    wait_until(lambda: service.status()["host"]["pinned_bytes"] == 8 * BLOCK_BYTES)
