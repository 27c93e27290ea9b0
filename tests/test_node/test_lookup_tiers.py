"""A lookup says where the blocks are."""

import asyncio
from contextlib import closing

import kvstore
from kvstore.core.keys import DEFAULT_SEED
from kvstore.core.namespace import Namespace
from kvstore.core.prompt import Prompt
from kvstore.core.prompt_keys import PromptKeys
from kvstore.node.engines import Target
from kvstore.node.lookup import look_up
from kvstore.node.node import Node
from kvstore.tiers.lower import open_lower_tier
from support.blocks import leave_in_redis, save, tokens, wipe
from support.servers import Engine, wait_until

RECIPE = {"block_size": "16", "hash_algo": "sha256_cbor", "hash_seed": DEFAULT_SEED}
TINY = RECIPE | {"model": "m", "block_bytes": "8"}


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


def test_a_long_prompt_gives_the_counts_of_its_keys_wherever_each_tier_ends(
    start_service, redis, scratch
):
    settings = {"disk_path": scratch / "disk", "disk_size": "64MiB", "max_remembered_keys": 640}
    service, writer = (start_service(redis_url=redis.url, **each) for each in (settings, {}))
    ends = (0, 0, 900), (63, 64, 65), (64, 128, 640), (65, 641, 899), (128, 129, 129), (900,) * 3
    for prompt, (in_host, on_disk, in_all) in enumerate(ends):
        chain = {"token_ids": tokens(900, prompt), "namespace": TINY, "salt": "s" * (prompt % 2)}
        keys = {"keys": kvstore.block_keys(chain["token_ids"], salt=chain["salt"])}
        if on_disk:
            service.admin.put([bytes(8)] * on_disk, **chain)
        service.admin.clear(None, ["host"])
        writer.admin.put([bytes(8)] * in_all, **chain)
        if in_host:
            service.admin.prefetch(keys=keys["keys"][:in_host], namespace=TINY).result()
        expected = service.admin.lookup(**keys, namespace=TINY, timeout=30)
        assert (expected.host_blocks, expected.num_blocks) == (in_host, in_all)
        assert expected.disk_blocks == on_disk
        for _ in range(2):
            assert service.admin.lookup(**chain, timeout=30) == expected


def test_a_long_prompt_that_only_the_device_has_is_counted_to_its_end(start_service, open_store):
    service = start_service(host_memory="16MiB")
    store = open_store(service, blocks=500)
    save(store, store.keys(tokens(500)))
    service.admin.clear(None, ["host"])
    wait_until(lambda: tiers(service.admin.lookup(tokens(900), engine=store.name)) == (500, 0, 0))


def test_a_miss_hashes_one_stretch(monkeypatch):
    stretches, add = [], PromptKeys.add_stretch
    monkeypatch.setattr(PromptKeys, "add_stretch", lambda keys: stretches.append(1) or add(keys))

    async def run():
        with closing(Node(kvstore.CacheConfig(host_memory="1MiB"), open_lower_tier)) as node:
            return await look_up(node, Target([Namespace(TINY)], []), Prompt(tokens(8192)), 30)

    assert (asyncio.run(run()), len(stretches)) == (((0, 0, 0), 0, 8192), 1)


def test_keys_that_are_not_one_chain_are_counted_one_by_one(start_service):
    admin, keys = start_service().admin, list(map(bytes, kvstore.block_keys(tokens(600))))
    admin.put([bytes(8)] * 600, tokens(600), namespace=TINY)
    for _ in range(2):
        assert admin.lookup(tokens(600), namespace=TINY).num_blocks == 600
    keys[300] = bytes(32)
    assert admin.lookup(keys=keys, namespace=TINY).num_blocks == 300
