"""A lookup says where the blocks are."""

from support.blocks import leave_in_redis, save, tokens, wipe
from support.servers import Engine, wait_until


def tiers(found):
    return found.device_blocks, found.host_blocks, found.num_blocks


def test_each_tier_is_counted(service, open_store):
    store = open_store(service)
    leave_in_redis(store, service, keys := store.keys(tokens(8)))
    service.admin.prefetch(keys=keys[:5], engine=store.name, tier="host").result()
    store.prefetch(keys[:2]).result().release()
    assert tiers(service.admin.lookup(tokens(9), engine=store.name)) == (2, 5, 8)
    assert tiers(store.lookup(keys)) == (2, 5, 8)


def test_engines_on_one_service_differ_only_in_the_device(service, open_store):
    a, b = open_store(service, name="a"), open_store(service, name="b")
    save(a, a.keys(tokens(4)))
    found = [service.admin.lookup(tokens(4), engine=store.name) for store in (a, b)]
    assert list(map(tiers, found)) == [(4, 4, 4), (0, 4, 4)]
    assert tiers(service.admin.lookup(tokens(4), model=a.spec.model)) == (4, 4, 4)
    wipe(a)
    assert tiers(service.admin.lookup(tokens(4), model=a.spec.model)) == (0, 4, 4)


def test_a_frozen_engine_counts_as_empty_until_it_answers_again(service, cleanup):
    engine = cleanup.enter_context(Engine("a", {"service": service.address}))
    engine("save(store, store.keys(tokens(4))).dropped")
    engine.freeze()
    for length in (4, 3, 2):
        assert tiers(service.admin.lookup(tokens(length), engine="a")) == (0, length, length)
    engine.thaw()
    # A late answer must not be taken for a later question's.
    assert wait_until(lambda: service.admin.lookup(tokens(1), engine="a").device_blocks) == 1
