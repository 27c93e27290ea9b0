"""One engine's Store: the pool, leases, commits and prefetches."""

import asyncio
import dataclasses
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import kvstore
from kvstore_kernels.mover import Mover
from support.blocks import BLOCK_BYTES, SPEC, check, fetch, fill, outcome, save, tokens, wipe
from support.servers import wait_until, within


@pytest.fixture
def store(open_store, service):
    return open_store(service, blocks=8)


def test_blocks_come_back_from_each_tier(store, service):
    keys = store.keys(tokens(6))
    assert (store.lookup(keys).num_blocks, outcome(store, keys)) == (0, (0, "miss"))
    assert dataclasses.astuple(save(store, keys[:5])) == (0, 0)
    assert fetch(store, keys).from_device == 5
    wipe(store)
    assert fetch(store, keys).from_host == 5
    wipe(store)
    service.admin.clear(None, ["host"])
    assert store.lookup(keys).num_tokens == 80
    assert fetch(store, keys[:1]).from_remote == 1
    state = fetch(store, keys)
    assert (state.from_device, state.from_host, state.from_remote, state.reason) == (
        1,
        0,
        4,
        "miss",
    )
    assert outcome(store, keys[:5]) == (5, "complete")
    assert outcome(store, []) == (0, "complete")
    service.wait_for_no_pins()


def test_a_private_service_runs_two_tiers_and_leaves_nothing_behind():
    def footprint():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), psutil.Process().children()

    before = footprint()
    config = kvstore.CacheConfig(device="cpu", kv_cache_memory_bytes="64KiB", host_memory_ratio=3)
    with kvstore.Store(SPEC, config) as store:
        assert (store.config.num_gpu_blocks, store.config.num_cpu_blocks) == (8, 24)
        assert store.layers[0].shape == (8, 2, 16, 2, 32)
        keys = store.keys(tokens(8))
        save(store, keys)
        wipe(store)
        assert fetch(store, keys).from_host == 8
    with pytest.raises(ValueError, match="closed"):
        store.prefetch(keys)
    threads, descriptors, children = footprint()
    assert threads <= before[0] and descriptors <= before[1] and children == before[2]


def test_a_shared_prefix_is_held_once_and_until_its_last_lease_ends(store):
    keys = store.keys(tokens(5))
    save(store, keys)
    first, second = store.prefetch(keys).result(), store.prefetch(keys[:3]).result()
    assert second.block_ids == first.block_ids[:3]
    assert store.available_blocks == 3
    first.release()
    first.release()
    assert (store.available_blocks, first.block_ids) == (5, [])
    wipe(store)
    check(store, keys, second.block_ids)


def test_a_full_pool_raises_with_the_figures_and_changes_nothing(store):
    keys = store.keys(tokens(4))
    save(store, keys)
    lease = store.allocate(4)
    with pytest.raises(kvstore.CapacityError, match=r"5 device blocks .* 4 of 8") as caught:
        lease.extend(5)
    assert (caught.value.requested, caught.value.available, caught.value.total) == (5, 4, 8)
    assert len(lease.block_ids) == 4
    assert fetch(store, keys).from_device == 4


def test_freed_chains_are_reused_tail_first(store):
    keys = store.keys(tokens(8))
    save(store, keys)
    store.allocate(3).release()
    assert fetch(store, keys).from_device == 5


def test_a_prefix_longer_than_the_pool_is_a_shorter_hit(store, open_store, service):
    keys = store.keys(tokens(8))
    save(store, keys)
    small = open_store(service, blocks=4)
    assert outcome(small, keys) == (4, "capacity")
    with small.allocate(4), within(3):
        assert outcome(small, keys, timeout=30) == (0, "capacity")
    service.wait_for_no_pins()


def test_two_prompts_that_fit_singly_but_not_together_both_finish(store):
    prompts = [store.keys(tokens(6, prompt)) for prompt in (1, 2)]
    for keys in prompts:
        save(store, keys)
    wipe(store)
    jobs = [store.prefetch(keys) for keys in prompts]
    for job, keys in zip(jobs, prompts, strict=True):
        with job.result() as lease:
            assert job.reason in ("complete", "capacity")
            check(store, keys, lease.block_ids)
            lease.extend(6 - lease.num_blocks)
    assert store.available_blocks == 8


def test_blocks_are_saved_before_they_are_reused(store, service):
    prompts = [store.keys(tokens(8, prompt)) for prompt in range(20)]
    for keys in prompts:
        save(store, keys, flush=False)
    assert store.flush().dropped == 0
    assert [fetch(store, keys).num_blocks for keys in prompts] == [8] * 20


def test_a_prefill_over_many_steps_leaves_no_holes(store):
    request, lease = store.request_keys(), store.allocate(0)
    for start in range(0, 128, 10):
        request.extend(tokens(8)[start : start + 10])
        fill(
            store,
            request.keys[lease.num_blocks :],
            lease.extend(len(request.keys) - lease.num_blocks),
        )
        store.commit(request.keys, lease)
    lease.release()
    store.flush()
    wipe(store)
    assert fetch(store, request.keys).from_host == 8


def test_odd_uses_leave_no_pins(store, service):
    keys = store.keys(tokens(4))
    save(store, keys[:0])
    for _ in range(2):
        save(store, keys, flush=False)
    store.flush()
    for attempt in range(50):
        wipe(store)
        store.lookup(keys)
        job = store.prefetch(keys)
        if attempt % 3 == 1:
            wait_until(job.done)
        if attempt % 3:
            job.cancel()
            job.cancel()
        if attempt % 2:
            assert job.result() is job.result()
            check(store, keys, job.result().block_ids)
            job.result().release()
    del job
    service.wait_for_no_pins()
    wait_until(lambda: service.status()["device"]["pinned_bytes"] == 0)
    assert store.available_blocks == 8


def test_a_result_that_is_not_taken_gives_way(store):
    keys = store.keys(tokens(8))
    save(store, keys)
    job = store.prefetch(keys)
    wait_until(job.done)
    with store.allocate(3), job.result() as lease:
        assert (lease.num_blocks, job.reason) == (5, "capacity")
        check(store, keys, lease.block_ids)


def test_a_job_can_be_awaited(store):
    keys = store.keys(tokens(4))
    save(store, keys)
    wipe(store)

    async def both():
        return await asyncio.gather(store.prefetch(keys), store.prefetch(keys[:2]))

    assert [lease.num_blocks for lease in asyncio.run(both())] == [4, 2]


def test_threads_share_a_store(open_store, service):
    store = open_store(service, blocks=24)
    for prompt in range(9):
        save(store, store.keys(tokens(6, prompt)))

    def serve(number):
        keys = store.keys(tokens(6, number % 9))
        job = store.prefetch(keys, timeout=60)
        with job.result() as lease:
            check(store, keys, lease.block_ids)
            hit = lease.num_blocks
            # The host holds every prompt, so only giving way to a running request cuts a hit.
            assert job.reason == ("complete" if hit == 6 else "capacity")
            fill(store, keys[hit:], lease.extend(6 - hit))
            store.commit(keys, lease)
        return job.state().from_host

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(serve, range(400))) >= 9 * 6 - 24
    assert (store.flush().pending, store.available_blocks) == (0, 24)
    service.wait_for_no_pins()


def test_misuse_is_refused(store, open_store, service):
    keys, other = store.keys(tokens(2)), store.keys(tokens(2, 1))
    for foreign in ({"block_size": 32}, {"algo": "sha256"}, {"seed": "x"}):
        with pytest.raises(ValueError, match="were made for"):
            store.lookup(kvstore.block_keys(tokens(4), **foreign)[:2])
    with pytest.raises(TypeError, match="token ids"):
        store.prefetch(tokens(2))
    with pytest.raises(ValueError, match="timeout"):
        store.prefetch(keys, timeout=-1)
    with pytest.raises(ValueError, match="from 0 up"):
        store.allocate(-1)
    lease = store.allocate(1)
    with pytest.raises(ValueError, match="2 keys, but the lease has 1"):
        store.commit(keys, lease)
    store.commit(keys[:1], lease)
    with pytest.raises(ValueError, match="another key"):
        store.commit(other[:1], lease)
    with pytest.raises(ValueError, match="from this store"):
        open_store(service).commit(keys[:1], lease)
    lease.release()
    with pytest.raises(ValueError, match="released"):
        store.commit(keys[:1], lease)


def test_prefix_caching_can_be_turned_off(store, open_store, service):
    keys = store.keys(tokens(4))
    save(store, keys[:2])
    off = open_store(service, enable_prefix_caching=False)
    save(off, keys)
    assert (off.lookup(keys).num_blocks, outcome(off, keys)) == (0, (0, "miss"))
    assert store.lookup(keys).num_blocks == 2


def test_a_small_arena_keeps_a_chains_head_and_reports_the_rest(open_store, start_service):
    store = open_store(start_service(host_memory=4 * BLOCK_BYTES))
    keys = store.keys(tokens(10))
    assert save(store, keys).dropped == 6
    wipe(store)
    assert outcome(store, keys) == (4, "miss")


def test_a_chain_longer_than_the_arena_passes_through_it(open_store, start_service, redis):
    service = start_service(host_memory=4 * BLOCK_BYTES, redis_url=redis.url)
    store = open_store(service)
    keys = store.keys(tokens(30))
    assert save(store, keys).dropped == 0
    wipe(store)
    assert outcome(store, keys) == (30, "complete")
    service.wait_for_no_pins()


def test_change_one_thing_and_it_misses(store, open_store, service):
    save(store, store.keys(tokens(4)))
    specs = [
        {"revision": "r2"},
        {"model": "org/other"},
        {"dtype": "bfloat16"},
        {"extra": {"scales": "a"}},
        {"num_kv_heads": 4, "head_dim": 16},
        {"tp_size": 2},
        {"tp_size": 2, "tp_rank": 1},
        {"pp_size": 2, "pp_rank": 1},
    ]
    settings = [
        {"block_size": 32},
        {"generation": 1},
        {"cache_dtype": "fp8"},
        {"cache_dtype": "fp8_e5m2"},
    ]
    others = [
        open_store(service, dataclasses.replace(SPEC, **c), f"e{n}") for n, c in enumerate(specs)
    ]
    for other in [*others, *(open_store(service, **change) for change in settings)]:
        assert service.admin.lookup(tokens(4), namespace=other.namespace).num_blocks == 0
        save(other, other.keys(tokens(4)))
        assert service.admin.lookup(tokens(4), namespace=other.namespace).num_tokens == 64
    assert fetch(open_store(service, cache_dtype="fp16"), store.keys(tokens(4))).num_blocks == 4


def test_only_the_same_salt_hits_in_every_tier(store, service):
    save(store, store.keys(tokens(3), salt="a"))
    for tier in ("device", "host", "remote"):
        for salt in ("b", None):
            assert store.lookup(store.keys(tokens(3), salt=salt)).num_blocks == 0
            assert fetch(store, store.keys(tokens(3), salt=salt)).num_blocks == 0
            job = service.admin.prefetch(tokens(3), engine=store.name, salt=salt, tier="device")
            assert job.result().num_blocks == 0
        assert getattr(fetch(store, store.keys(tokens(3), salt="a")), f"from_{tier}") == 3
        wipe(store)
        service.admin.clear(None, ["device" if tier == "device" else "host"])


def test_an_adapter_retrained_under_its_old_name_misses(store, open_store, service, tmp_path):
    lora, weights = ("a", str(tmp_path)), tmp_path / "adapter_model.safetensors"
    weights.write_bytes(b"first")
    save(store, store.keys(tokens(3), lora=lora))
    other = open_store(service)
    assert fetch(other, other.keys(tokens(3), lora=lora)).num_blocks == 3
    assert fetch(other, other.keys(tokens(3))).num_blocks == 0
    weights.write_bytes(b"second")
    assert fetch(store, store.keys(tokens(3), lora=lora)).num_blocks == 0


def test_an_adapter_of_unknown_revision_is_not_shared(store, open_store, service):
    for lora, shared in ((("a", "/nowhere"), 0), (("a", "/nowhere", "v1"), 3)):
        keys = store.keys(tokens(3), lora=lora)
        save(store, keys)
        assert (fetch(store, keys).num_blocks, fetch(open_store(service), keys).num_blocks) == (
            3,
            shared,
        )


def test_two_chains_take_turns_through_a_small_arena(open_store, start_service, redis):
    service = start_service(host_memory=8 * BLOCK_BYTES, redis_url=redis.url)
    store = open_store(service, blocks=60)
    prompts = [store.keys(tokens(30, prompt)) for prompt in range(2)]
    for keys in prompts:
        assert save(store, keys).dropped == 0
    wipe(store)
    jobs = [store.prefetch(keys) for keys in prompts]
    assert [job.result().num_blocks for job in jobs] == [30, 30]


def test_a_request_that_was_running_does_not_undo_a_clear(store, service):
    keys = store.keys(tokens(5))
    save(store, keys[:4])
    with store.prefetch(keys).result() as lease:
        service.admin.clear(None, ["device", "host", "remote"])
        wait_until(lambda: store.lookup(keys).num_blocks == 0)
        check(store, keys, lease.block_ids)
        fill(store, keys[4:], lease.extend(1))
        store.commit(keys, lease)
    store.flush()
    assert store.lookup(keys).num_blocks == 0
    save(store, keys)
    assert service.admin.lookup(keys=keys, engine=store.name).num_blocks == 5


@pytest.mark.parametrize("stopped", [False, True])
def test_a_save_reserves_its_next_batch_during_a_copy(
    open_store, start_service, redis, monkeypatch, stopped
):
    service = start_service(redis_url=redis.url, max_write_queue=8 * BLOCK_BYTES)
    store, copy, go = open_store(service), Mover.copy, threading.Event()
    monkeypatch.setattr(Mover, "copy", lambda *a, **k: go.wait(60) and copy(*a, **k))
    keys = store.keys(tokens(20))
    save(store, keys, flush=False)
    wait_until(lambda: service.status()["host"]["used_bytes"] == 8 * BLOCK_BYTES)
    if stopped:
        with store._core.lock:
            store._core.stop_all()
    go.set()
    assert store.flush(20).dropped == (16 if stopped else 0)
    service.wait_for_no_pins()
    assert service.status()["writes"]["queued_bytes"] == 0
    wipe(store)
    assert fetch(store, keys).num_blocks == (4 if stopped else 20)


def test_reserving_ahead_leaves_no_hole_in_a_chain_that_outgrows_the_arena(cleanup, start_service):
    spec = kvstore.KVSpec(model="m", revision="r", num_layers=1, dtype="float16")
    service = start_service(host_memory=10_000 * 64)
    config = kvstore.CacheConfig(service=service.address, block_size=1)
    layers = [torch.zeros(20_000, 64, dtype=torch.uint8)]
    store = cleanup.enter_context(kvstore.TensorStore(spec, config, layers=layers, layout="bytes"))
    keys = store.keys(range(20_000))
    store.save(keys, range(20_000))
    store.flush(30)
    assert store.lookup(keys, timeout=30).num_blocks == service.status()["host"]["blocks"] == 10_000


def test_past_max_request_keys_comes_a_shorter_hit_and_a_warning(open_store, start_service, caplog):
    store = open_store(start_service(max_request_keys=4))
    keys = store.keys(tokens(6))
    assert save(store, keys).dropped == 0
    wipe(store)
    assert outcome(store, keys[:4]) == (4, "complete")
    wipe(store)
    assert "max_request_keys" not in caplog.text
    assert store.lookup(keys).num_blocks == 4
    assert outcome(store, keys) == (4, "capacity")
    assert caplog.text.count("6 blocks, and max_request_keys is 4") == 1
    assert outcome(store, store.keys(tokens(6, 1))) == (0, "miss")


def test_a_refusal_for_a_limit_does_not_look_like_a_miss(open_store, start_service, caplog):
    store = open_store(start_service(max_request_keys=4))
    # As with a service of an earlier release, which does not announce its limit.
    link = store._core.attachment.link
    link._within_limit = lambda span: span
    assert outcome(store, store.keys(tokens(6))) == (0, "capacity")
    assert "6 blocks, and max_request_keys is 4" in caplog.text


def test_a_lookup_counts_each_tier_apart_and_joins_them_for_the_hit(start_service, open_store):
    service = start_service()
    store = open_store(service)
    save(store, (keys := store.keys(tokens(6)))[:4])
    service.admin.clear(None, ["host"])
    service.admin.put([bytes(BLOCK_BYTES)] * 2, keys=keys[4:], namespace=store.namespace)
    found = store.lookup(keys)
    assert (found.device_blocks, found.host_blocks, found.disk_blocks) == (4, 0, 0)
    assert found.num_blocks == 6
