"""The copy path for a GPU, where a stand-in can show more than a real one: faults and routes."""

import dataclasses
import mmap
import threading

import numpy as np
import pytest
import torch

import kvstore
from kvstore_kernels import residency, staged, streams
from kvstore_kernels.host_buffer import HostBuffer
from kvstore_kernels.mover import Mover
from kvstore_kernels.pages import Pages
from support import late_gpu
from support.blocks import SPEC, fetch, save, tokens, wipe
from support.servers import wait_until

CPU = torch.device("cpu")
PAGE, LAYERS, BLOCKS = 12 << 10, 4, 40
BLOCK = LAYERS * PAGE
PIECE = 128 << 10


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    monkeypatch.setattr(residency, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(streams, "STAGING_BYTES", 3 * BLOCK)
    runtime = late_gpu.install(monkeypatch)
    yield runtime
    assert runtime.faults == []


def locked_host():
    host = HostBuffer(mmap.mmap(-1, BLOCKS * BLOCK), CPU)
    assert host.prepare().wait(20)
    return host


class Pool:
    """`memory` is `[block, layer, byte]`, whichever of the first two is outermost."""

    def __init__(self, runtime, one_run=False):
        self.memory = torch.randint(256, (BLOCKS, LAYERS, PAGE), dtype=torch.uint8)
        if not one_run:
            self.memory = self.memory.transpose(0, 1).contiguous().transpose(0, 1)
        self.mover, self._runtime = Mover(Pages(self.memory.unbind(1))), runtime

    def copy(self, host, slots, block_ids, to_device, layers=range(LAYERS)):
        """Checks every byte on both sides, and returns how often CUDA was called."""
        host.bytes.random_()
        arena = host.bytes.view(BLOCKS, LAYERS, PAGE)
        expected_arena, expected_pool = arena.clone(), self.memory.clone()
        some = slice(layers.start, layers.stop)
        if to_device:
            expected_pool[block_ids, some] = arena[slots, some]
        else:
            expected_arena[slots, some] = self.memory[block_ids, some]
        self._runtime.calls.clear()
        offsets = [slot * BLOCK for slot in slots]
        self.mover.copy(host, offsets, block_ids, to_device=to_device, after=[], layers=layers)
        assert torch.equal(arena, expected_arena)
        assert torch.equal(self.memory, expected_pool)
        return self._runtime.calls

    def copy_every_way(self, host):
        random = np.random.default_rng(0)
        for layers in (range(LAYERS), range(1, 4), range(2, 3)):
            for to_device in (False, True):
                slots, block_ids = (random.permutation(BLOCKS)[:29].tolist() for _ in range(2))
                self.copy(host, slots, block_ids, to_device, layers)


@pytest.mark.parametrize("one_run", [False, True])
@pytest.mark.parametrize("locked_pieces", [0, 7, 15])
def test_copies_are_right_however_much_could_be_locked(runtime, locked_pieces, one_run, caplog):
    runtime.lockable_bytes = locked_pieces * PIECE
    host = locked_host()
    assert host.locked_bytes == locked_pieces * PIECE
    assert ("copies will be slow" in caplog.text) == (locked_pieces < 15)
    Pool(runtime, one_run).copy_every_way(host)


def test_copies_do_not_wait_for_page_locking(runtime, cleanup):
    permits = threading.Semaphore(5)
    cleanup.callback(permits.release, 100)
    runtime.before_lock = permits.acquire
    host = HostBuffer(mmap.mmap(-1, BLOCKS * BLOCK), CPU)
    host.prepare()
    wait_until(lambda: host.locked_bytes == 5 * PIECE)
    Pool(runtime).copy_every_way(host)


@pytest.mark.parametrize("lockable_bytes", [0, BLOCKS * BLOCK])
def test_more_than_the_staging_buffer_and_the_tables_hold(runtime, monkeypatch, lockable_bytes):
    runtime.lockable_bytes, pool = lockable_bytes, Pool(runtime)
    pool.mover.streams.staging_bytes = PAGE
    for lane in (lane for lanes in pool.mover.streams.lanes.values() for lane in lanes):
        lane.staging[PAGE:] = 0xEE
    monkeypatch.setattr(staged, "MAX_BLOCKS", 8)
    pool.copy_every_way(locked_host())
    assert (pool.mover.streams.lanes[False][0].staging[PAGE:] == 0xEE).all()


def test_a_layer_larger_than_the_usual_staging_buffer_gets_a_larger_one():
    layers = [torch.zeros(2, size, dtype=torch.uint8) for size in (BLOCK, 5 * BLOCK)]
    assert Mover(Pages(layers)).streams.staging_bytes == 5 * BLOCK


@pytest.mark.parametrize("to_device", [False, True])
def test_batches_are_queued_on_both_lanes_before_any_is_waited_for(runtime, to_device):
    pool, queued = Pool(runtime), []
    lanes = pool.mover.streams.lanes[to_device]
    for lane in lanes:
        lane.stream.queued.append(lambda lane=lane: queued.append(len(lane.stream.queued)))
    pool.copy(locked_host(), list(range(12)), list(range(12)), to_device)
    # Each has its tables to upload, and a kernel and at least one DMA for two batches.
    assert len(queued) == 2 and min(queued) >= 5


def test_each_kind_of_copy_takes_its_shortest_way(runtime):
    host, apart, whole = locked_host(), Pool(runtime), Pool(runtime, one_run=True)
    # Where a kernel runs, one of the copies uploads its tables.
    assert apart.copy(host, [1, 0], [7, 3], False) == {"kernel": 1, "copy": 2}
    assert apart.copy(host, [9, 0, 4], [7, 3, 5], True) == {"kernel": 1, "copy": 1, "batch": 1}
    small = {"slots": [9, 0], "block_ids": [7, 3], "layers": range(1, 2)}
    assert apart.copy(host, to_device=True, **small) == {"kernel on host memory": 1, "copy": 1}
    assert apart.copy(host, to_device=False, **small) == {"kernel": 1, "copy": 1, "batch": 1}
    assert whole.copy(host, [0, 1], [3, 4], False) == {"copy": 1}


def test_a_gpu_that_maps_host_memory_elsewhere_gets_plain_copies(runtime):
    runtime.address_shift = 4096
    Pool(runtime).copy_every_way(locked_host())


def test_a_driver_that_refuses_batches_gets_plain_copies(runtime, caplog):
    runtime.batch_error = late_gpu.NOT_SUPPORTED
    Pool(runtime).copy_every_way(locked_host())
    assert caplog.text.count("one by one") == 1


def test_nothing_stays_queued_after_a_copy_fails(runtime):
    pool, host = Pool(runtime), locked_host()
    runtime.batch_error, copy = late_gpu.NOT_SUPPORTED, runtime.cudaMemcpyAsync
    runtime.cudaMemcpyAsync = lambda *each: runtime.calls["copy"] > 5 or copy(*each)
    with pytest.raises(RuntimeError, match="cudaMemcpyAsync failed"):
        pool.copy(host, list(range(20)), list(range(20)), to_device=False)
    assert not any(stream.queued for stream in runtime.streams.values())


def test_layer_groups_share_four_streams_and_one_set_of_buffers(runtime, cleanup):
    groups = [kvstore.LayerGroup(layers=[number]) for number in range(5)]
    spec = dataclasses.replace(SPEC, num_layers=5, groups=groups)
    layers = [torch.zeros(4, 64) for _ in groups]
    cleanup.enter_context(
        kvstore.TensorStore(spec, kvstore.CacheConfig(), layers=layers, layout="test")
    )
    assert (len(runtime.streams), len(runtime.pinned)) == (4, 8)


def test_an_arena_is_locked_only_once_the_service_has_accepted(runtime, open_store, start_service):
    service = start_service(host_memory="4KiB")
    runtime.before_lock = lambda: runtime.faults.append("a refused engine locked the arena")
    with pytest.raises(kvstore.KVStoreError, match="one block takes 8 KiB"):
        open_store(service)


def test_a_restart_does_not_wait_for_the_old_arena_to_be_unlocked(runtime, open_store, service):
    store, threads, go_on = open_store(service), set(), threading.Event()
    old = store._core.attachment.link.arena
    assert old.prepare().wait(20)
    old_pieces = set(runtime.locked)
    runtime.before_unlock = lambda: (threads.add(threading.current_thread().name), go_on.wait(20))
    service.kill()
    service.start()
    del old  # The last reference goes on the engine's thread.
    wait_until(lambda: store.attached and threads)
    keys = store.keys(tokens(4))
    save(store, keys)
    wipe(store)
    assert fetch(store, keys).from_host == 4
    assert old_pieces <= runtime.locked.keys()
    go_on.set()
    wait_until(lambda: not old_pieces & runtime.locked.keys())
    assert threads == {"kvstore-arena"}


def test_memory_is_unmapped_on_its_own_thread_after_it_is_unlocked(runtime):
    ends = []

    class Memory(mmap.mmap):
        def __del__(self):
            ends.append((threading.current_thread().name, len(runtime.locked)))

    host = HostBuffer(Memory(-1, 8 * PIECE), CPU)
    assert host.prepare().wait(20)
    del host
    assert wait_until(lambda: ends) == [("kvstore-arena", 0)]


def test_page_locking_rests_for_longer_than_it_works(runtime, monkeypatch):
    class Clock:
        now, rests = 0.0, ()

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.rests += (seconds,) if seconds else ()

    monkeypatch.setattr(residency, "time", clock := Clock())
    runtime.before_lock = lambda: setattr(clock, "now", clock.now + 1)
    assert locked_host().locked_bytes
    assert clock.rests == (2.0,) * 15
