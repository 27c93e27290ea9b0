"""An engine that owns its tensors."""

import dataclasses
import gc
import threading

import pytest
import torch

import kvstore
from kvstore_kernels.mover import Mover
from support import blocks
from support.blocks import SPEC, tokens
from support.layouts import LAYOUTS, random_layers, tensors_of
from support.servers import wait_until

THREE_LAYERS = dataclasses.replace(SPEC, num_layers=3)


@pytest.fixture
def register(cleanup, service):
    def register(layers, layout="test", spec=THREE_LAYERS, **options):
        config = kvstore.CacheConfig(service=service.address)
        store = kvstore.TensorStore(spec, config, layers=layers, layout=layout, **options)
        return cleanup.enter_context(store)

    return register


@pytest.fixture
def gate(monkeypatch):
    """Each copy waits for a permit, as if the device were slow."""
    permits, copy = threading.Semaphore(0), Mover.copy
    permits.waiting = threading.Event()

    def gated(*arguments, **options):
        permits.waiting.set()
        assert permits.acquire(timeout=20)
        copy(*arguments, **options)

    monkeypatch.setattr(Mover, "copy", gated)
    return permits


def same(source, from_ids, target, to_ids):
    pairs = zip(tensors_of(source), tensors_of(target), strict=True)
    return all(torch.equal(a[from_ids], b[to_ids]) for a, b in pairs)


def test_every_layout_comes_back_from_redis_over_poison(register, service):
    for layout in LAYOUTS:
        source, target, poison = (random_layers(layout, seed) for seed in (1, 2, 2))
        writer, reader = register(source, layout), register(target, layout)
        keys = writer.keys(tokens(3))
        writer.save(keys[:1], [6])
        writer.save(keys[1:], torch.tensor([0, 3]))
        assert writer.flush().dropped == 0
        service.admin.clear(None, ["host"])
        job = reader.prefetch(keys)
        with job.result() as hit:
            assert (hit.num_blocks, job.state().from_remote) == (3, 3)
            reader.load(hit, [5, 1], start=1).wait()
        assert same(source, [0, 3], target, [5, 1]), layout
        assert same(poison, [0, 2, 3, 4, 6], target, [0, 2, 3, 4, 6]), layout
    service.wait_for_no_pins()


def test_another_order_or_name_of_the_same_shape_misses(register):
    writer = register(random_layers("block-first", 0))
    keys = writer.keys(tokens(2))
    writer.save(keys, [0, 1])
    writer.flush()
    assert register(random_layers("kv-first", 0)).lookup(keys).num_blocks == 2
    assert register(random_layers("head-major", 0)).lookup(keys).num_blocks == 0
    assert register(random_layers("block-first", 0), "other").lookup(keys).num_blocks == 0


def test_it_shares_blocks_with_a_store_and_is_warmed_to_the_host(register, open_store, service):
    store = open_store(service)
    keys = store.keys(tokens(2))
    blocks.save(store, keys)
    layers = [torch.zeros(2, 4, 16, 2, 32, dtype=torch.float16) for _ in range(2)]
    own = register(layers, "kv,token,head,dim", SPEC, block_dim=1)
    done = service.admin.prefetch(tokens(2), engine=own.name, tier="device").result()
    assert (done.num_blocks, done.tier, done.reason) == (2, "host", "complete")
    with own.prefetch(keys).result() as hit:
        own.load(hit, [3, 2]).wait()
    assert b"".join(layer[:, 2].numpy().tobytes() for layer in layers) == blocks.content(keys[1])


def test_the_first_layers_are_ready_before_the_last_and_stay_pinned(register, service, gate):
    source, target = random_layers("fused", 1), random_layers("fused", 2)
    writer, reader = register(source), register(target)
    keys = writer.keys(tokens(2))
    writer.save(keys, [0, 1])
    gate.release(2)
    writer.flush()
    with reader.prefetch(keys).result() as hit:
        loading = reader.load(hit, [0, 1], layers_at_once=2)
    loading.wait(layer=1)
    assert same(source[:2], [0, 1], target[:2], [0, 1])
    assert not same(source[2:], [0, 1], target[2:], [0, 1])
    assert not loading.done()
    assert service.status()["host"]["pinned_bytes"] > 0
    gate.release()
    loading.wait()
    assert same(source, [0, 1], target, [0, 1])
    service.wait_for_no_pins()


def test_a_request_preempted_mid_save_resumes_on_new_blocks(register, service, gate):
    layers, before = random_layers("fused", 1), random_layers("fused", 1)
    store = register(layers)
    keys = store.keys(tokens(4))
    copying, waiting = store.save(keys[:2], [0, 1]), store.save(keys[2:], [2, 3])
    gate.waiting.wait(10)
    assert waiting.cancel()
    threading.Timer(0.1, gate.release, [2]).start()
    assert not copying.done()
    assert copying.cancel()
    for layer in layers:
        layer.zero_()
    assert store.flush().dropped == 2
    with store.prefetch(keys).result() as hit:
        assert hit.num_blocks == 2
        store.load(hit, [5, 6]).wait()
    assert same(before, [0, 1], layers, [5, 6])
    service.wait_for_no_pins()


def test_a_failed_copy_is_reported_and_leaves_nothing(register, service, monkeypatch):
    store = register(random_layers("fused", 1))
    keys = store.keys(tokens(2))
    store.save(keys[:1], [0])
    store.flush()

    def broken(*_, **__):
        raise RuntimeError("the device fell off the bus")

    monkeypatch.setattr(Mover, "copy", broken)
    store.save(keys[1:], [1])
    assert store.flush().dropped == 1
    with store.prefetch(keys).result() as hit, pytest.raises(kvstore.UnavailableError):
        assert hit.num_blocks == 1
        store.load(hit, [2]).wait()
    service.wait_for_no_pins()


def test_a_promised_load_outlives_the_service_and_then_the_old_arena_goes(register, service):
    def arenas():
        gc.collect()  # An earlier test's arena may be waiting for it.
        with open("/proc/self/maps") as maps:
            return sum("kvstore-arena" in line for line in maps)

    layers = random_layers("fused", 1)
    store = register(layers)
    keys, attached = store.keys(tokens(2)), arenas()
    store.save(keys, [0, 1])
    store.flush()
    hit = store.prefetch(keys).result()
    service.kill()
    service.start()
    wait_until(lambda: store.attached and service.admin.engines())
    store.save(store.keys(tokens(2, 1)), [2, 3])
    store.flush()
    assert arenas() == attached + 1
    store.load(hit, [4, 5]).wait()
    assert same(layers, [0, 1], layers, [4, 5])
    hit.release()
    wait_until(lambda: arenas() == attached)


def test_misuse_is_refused(register, service):
    store = register(random_layers("fused", 1))
    keys = store.keys(tokens(2))
    for ids, message in (([0], "2 keys for 1"), ([0, 7], "0 to 6"), ([1, 1], "twice")):
        with pytest.raises(ValueError, match=message):
            store.save(keys, ids)
    store.save(keys, [0, 1])
    store.flush()
    with (
        store.prefetch(keys).result() as hit,
        pytest.raises(ValueError, match="has blocks 0 to 2, not 0 to 3"),
    ):
        store.load(hit, [0, 1, 2])
    with pytest.raises(ValueError, match="released"):
        store.load(hit, [0])
    with pytest.raises(ValueError, match="3 layers, but got 2"):
        register(random_layers("fused", 1)[:2])
    store.prefetch(keys)  # Its result is never taken.
    service.wait_for_no_pins()
