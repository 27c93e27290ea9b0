"""The index and the arena's allocator, without a service."""

import random

import pytest

from kvstore.core.index import Index, Table
from kvstore.core.namespace import Namespace
from kvstore.core.policy.lru import LRU
from kvstore.core.stats import Stats
from kvstore.tiers.host.tier import HostTier


def add(index, table, keys, parent=None):
    blocks = []
    for key in keys:
        blocks.append(index.publish(index.create(0, 1), table, key, parent))
        parent = key
    index.touch(blocks)
    index.unpin(blocks)


def eviction_order(index):
    return [block.key for block in iter(lambda: index.evict(ancestors=True), None)]


def test_a_chain_goes_tail_first_even_if_it_came_in_batches():
    index, table = Index(LRU(), lambda _: None), Table()
    add(index, table, [b"a1", b"a2"])
    add(index, table, [b"b1", b"b2"])
    add(index, table, [b"a3", b"a4"], parent=b"a2")
    assert eviction_order(index) == [b"b2", b"b1", b"a4", b"a3", b"a2", b"a1"]
    assert not table.orphans


def test_a_parent_that_arrives_late_still_outlives_its_child():
    index, table = Index(LRU(), lambda _: None), Table()
    add(index, table, [b"child"], parent=b"parent")
    add(index, table, [b"parent"])
    index.touch([table.blocks[b"child"]])
    assert eviction_order(index) == [b"child", b"parent"]


def test_parents_in_a_circle_can_still_be_evicted():
    index, table = Index(LRU(), lambda _: None), Table()
    add(index, table, [b"a", b"b"], parent=b"b")
    assert sorted(eviction_order(index)) == [b"a", b"b"]


def namespace_of(size):
    fields = {"model": "m", "block_size": "16", "hash_algo": "sha256", "hash_seed": ""}
    return Namespace(fields | {"block_bytes": str(size)})


@pytest.mark.parametrize("seed", range(5))
def test_blocks_of_mixed_sizes_never_overlap_or_leak(seed, cleanup):
    rng, host = random.Random(seed), HostTier(1 << 16, Stats())
    cleanup.callback(host.close)
    namespaces = [namespace_of(size) for size in (100, 1024, 9000)]
    held = []
    for _ in range(3000):
        namespace, key = rng.choice(namespaces), bytes([rng.randrange(200)])
        if len(held) > 3:
            host.release([held.pop(rng.randrange(len(held)))[1]], used=rng.random() < 0.5)
        if rng.random() < 0.02:
            host.index.clear(host.table(namespace))
        block = host.reserve(namespace)
        assert block, "three pinned blocks leave room for any other"
        host.view(block, namespace)[:] = key * namespace.block_bytes
        held.append((namespace, host.publish(block, namespace, key, bytes([rng.randrange(200)]))))
        alive = {(ns, b) for ns, table in host.tables.items() for b in table.blocks.values()} | {
            *held
        }
        assert all(bytes(host.view(b, ns)) == b.key * ns.block_bytes for ns, b in alive)
        assert host.used_bytes == sum(block.size for _, block in alive)
        assert host.index.pinned_size == sum(block.size for _, block in set(held))
    host.release([block for _, block in held])
    assert host.reserve(namespace_of(1 << 16))


def test_a_large_block_does_not_flush_the_small_ones_to_find_room(cleanup):
    host, small = HostTier(1 << 20, Stats()), namespace_of(64)
    cleanup.callback(host.close)
    blocks = [host.publish(host.reserve(small), small, b"%d" % n, None) for n in range(1 << 14)]
    random.Random(0).shuffle(blocks)
    host.release(blocks, used=True)
    assert host.reserve(namespace_of(4096))
    assert len(host.table(small).blocks) > 0.95 * len(blocks)


@pytest.mark.parametrize("pins", ["leases", "hints", "with a gap"])
def test_a_large_block_evicts_nothing_unless_it_gets_its_room(cleanup, pins):
    host, small = HostTier(1 << 18, Stats()), namespace_of(64)
    cleanup.callback(host.close)
    blocks = [host.publish(host.reserve(small), small, b"%d" % n, None) for n in range(4096)]
    pinned = blocks[128::256]
    if pins == "with a gap":
        del pinned[3]
    host.index.pin(pinned)
    if pins == "hints":
        host.count_yielding_pins = lambda: dict.fromkeys(pinned, 1)
        host.yield_pins = lambda: bool(pinned) and not host.release([pinned.pop()])
    random.Random(0).shuffle(blocks)
    host.release(blocks, used=True)
    large = host.reserve(namespace_of(320 * 64))
    evicted = 4096 - len(host.table(small).blocks)
    if pins == "leases":
        assert (large, evicted) == (None, 0)
        assert len(eviction_order(host.index)) == 4096 - 16
    else:
        assert large
        assert evicted <= 3 * 320


def test_a_search_for_room_goes_on_where_the_last_gave_up(cleanup, monkeypatch):
    monkeypatch.setattr("kvstore.tiers.host.tier._MAX_SEARCHED", 100)
    host, small = HostTier(1 << 16, Stats()), namespace_of(64)
    cleanup.callback(host.close)
    blocks = [host.publish(host.reserve(small), small, b"%d" % n, None) for n in range(1024)]
    for block in blocks[:2] + blocks[250:]:
        host.release([block], used=True)
    tries = [host.reserve(namespace_of(1024)) for _ in range(3)]
    assert [bool(block) for block in tries] == [False, False, True]


def test_the_last_block_of_a_run_goes_without_another_search(cleanup, monkeypatch):
    """That search could give up, and hand the policy a block that it still had."""
    monkeypatch.setattr("kvstore.tiers.host.tier._MAX_SEARCHED", 100)
    host, small = HostTier(1 << 16, Stats(), "lru"), namespace_of(64)
    cleanup.callback(host.close)
    blocks = [host.publish(host.reserve(small), small, b"%d" % n, None) for n in range(1024)]
    for block in blocks[:80:2] + blocks[80:96]:
        host.release([block], used=True)
    assert host.reserve(namespace_of(1024))
    assert eviction_order(host.index) == [block.key for block in blocks[64:80:2]]


def test_room_that_a_yielding_hint_leaves_is_taken(cleanup):
    host, small = HostTier(20 * 64, Stats(), "lru"), namespace_of(64)
    cleanup.callback(host.close)
    blocks = [host.publish(host.reserve(small), small, b"%d" % n, None) for n in range(20)]
    for block in blocks[:8:2] + blocks[8:9]:
        host.release([block], used=True)
    # The hints' pins are all that keep two cleared blocks, and the end of the run.
    hints = [blocks[12:14], blocks[9:10]]
    for block in hints[0]:
        host.index.remove(block)
    host.count_yielding_pins = lambda: {block: 1 for hint in hints for block in hint}
    host.yield_pins = lambda: bool(hints) and not host.release(hints.pop(0))
    assert host.reserve(namespace_of(128))
