"""The copy path on a GPU. `make test-gpu` runs these, and they need no Redis.

Most also run on a stand-in, so that a machine without a GPU checks the tests themselves.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import kvstore
from kvstore.tools.bench.rig import Rig
from kvstore_kernels import residency, streams
from kvstore_kernels.cpu_codec import CpuCodecKernel
from kvstore_kernels.gpu import gpu_of
from kvstore_kernels.reference import ReferenceKernel
from support import late_gpu
from support.blocks import SPEC, check, fetch, fill, save, tokens, wipe
from support.codecs import VARIANTS, check_codec
from support.layouts import LAYOUTS, check_round_trip
from support.movers import through_mover
from support.servers import Engine, wait_until

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class RealGpu:
    device, gib = "cuda", 1 << 30

    def later(self, work):
        """Queue work on the current stream, behind a quarter of a second of other work."""
        torch.cuda._sleep(500_000_000)
        work()

    def another_stream(self):
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())

    def synchronize(self):
        torch.cuda.synchronize()

    @contextmanager
    def capture(self):
        """Gives a function that replays the work. Like vLLM's, the capture is in global mode."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="global"):
            yield graph.replay


class StandIn:
    """It has no graphs, but notes every call that could break a capture. Its GiB is scaled down."""

    device, gib = "cpu", 8 << 20

    def __init__(self, runtime):
        self._runtime = runtime

    def later(self, work):
        self._runtime.current_stream().queued.append(work)

    def another_stream(self):
        return self._runtime.on_stream(late_gpu.Stream())

    def synchronize(self):
        self._runtime.compute.synchronize()

    @contextmanager
    def capture(self):
        with self.another_stream():
            yield self._runtime.current_stream().synchronize


@pytest.fixture(params=[pytest.param("cuda", marks=needs_a_gpu), "stand-in"])
def gpu(request, monkeypatch, caplog):
    """It goes first among a test's fixtures, so that it outlasts the stores."""
    if request.param == "cuda":
        yield RealGpu()
    else:
        monkeypatch.setattr(residency, "PIECE_BYTES", 1 << 20)
        monkeypatch.setattr(streams, "STAGING_BYTES", 1 << 20)
        runtime = late_gpu.install(monkeypatch)
        yield StandIn(runtime)
        assert runtime.faults == []
    # Each fallback gives the right bytes too, so only its warning shows that it was needed.
    records = caplog.get_records("call")
    assert [each.getMessage() for each in records if each.name.startswith("kvstore_kernels")] == []


def wait_until_locked(store):
    arena = wait_until(lambda: store._core.attachment.link).arena
    wait_until(lambda: arena.locked_bytes == len(arena.bytes), 60)


def mapped_arenas():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "kvstore-arena" in line}


@pytest.mark.parametrize("lock", [True, False], ids=["locked", "not-locked"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_the_reference(gpu, layout, lock, monkeypatch):
    monkeypatch.setattr(residency, "PIECE_BYTES", 4096)
    check_round_trip(partial(through_mover, lock=lock), layout, torch.device(gpu.device))


def test_the_fallback_makes_the_round_trip(gpu):
    check_round_trip(ReferenceKernel, "fused", torch.device(gpu.device))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_gpu_quantizes_as_the_reference_and_the_cpu_do(gpu, variant):
    on_cpu = check_codec(CpuCodecKernel, variant, "cpu")
    assert torch.equal(check_codec(through_mover, variant, gpu.device), on_cpu)


@pytest.mark.parametrize("layers_at_once", [1, 2])
@pytest.mark.parametrize("page_bytes", [8 << 10, 512 << 10, 20 << 20])
@pytest.mark.parametrize("one_run", [False, True])
def test_pages_of_any_size_make_the_round_trip(gpu, cleanup, one_run, page_bytes, layers_at_once):
    page_bytes = min(page_bytes, gpu.gib // 4)  # The largest is more than the staging buffer.
    memory = torch.randint(256, (6, 2, page_bytes), dtype=torch.uint8, device=gpu.device)
    if not one_run:
        memory = memory.transpose(0, 1).contiguous().transpose(0, 1)
    config = kvstore.CacheConfig(host_memory=max(8 * page_bytes, 4 << 20))
    store = kvstore.TensorStore(SPEC, config, layers=memory.unbind(1), layout="test")
    keys = cleanup.enter_context(store).keys(tokens(3))
    wait_until_locked(store)
    store.save(keys, [0, 1, 2])
    store.flush()
    with store.prefetch(keys).result() as hit:
        store.load(hit, [4, 5, 3], layers_at_once=layers_at_once).wait()
    assert torch.equal(memory[[4, 5, 3]], memory[:3])


def test_a_save_waits_for_a_stream_that_runs_late(gpu, open_store):
    store = open_store(device=gpu.device)
    keys = store.keys(tokens(8))
    with store.allocate(8) as draft, store.allocate(8) as lease:
        fill(store, keys, draft.block_ids)
        source, target = (torch.tensor(it.block_ids, device=gpu.device) for it in (draft, lease))
        with gpu.another_stream():
            gpu.later(lambda: [each.index_copy_(0, target, each[source]) for each in store.layers])
            store.commit(keys, lease)
    assert store.flush().dropped == 0
    wipe(store)
    assert fetch(store, keys).from_host == 8


def test_a_load_waits_for_work_queued_on_freed_blocks(gpu, open_store):
    store = open_store(device=gpu.device, blocks=8)
    keys = store.keys(tokens(8))
    save(store, keys)
    with store.allocate(8):
        gpu.later(lambda: [layer.zero_() for layer in store.layers])
    job = store.prefetch(keys)
    with job.result() as lease:
        gpu.synchronize()
        check(store, keys, lease.block_ids)
        assert job.state().from_host == 8


@needs_a_gpu
def test_our_streams_are_none_of_torchs():
    ours = gpu_of(torch.device("cuda")).streams
    handles = {stream.cuda_stream for pair in ours.values() for stream in pair}
    pooled = {torch.cuda.Stream(priority=-(n // 64)).cuda_stream for n in range(256)}
    assert len(handles) == 4
    assert not handles & {0, *pooled}


def test_an_arena_over_4_gib(gpu, start_service):
    """The blocks are of a size that straddles the locked pieces' edges."""
    service, size = start_service(host_memory=gpu.gib * 9 // 2), gpu.gib * 17 // 4
    with closing(Rig(size, 768 << 10, gpu.device, service=service.address)) as rig:
        wait_until_locked(rig.store)
        rig.save()
        assert service.status()["host"]["used_bytes"] > 4 * gpu.gib
        rig.load(from_remote=False)


def test_two_processes_on_one_arena(gpu, open_store, start_service, cleanup):
    service = start_service()
    other = cleanup.enter_context(
        Engine("other", {"service": service.address, "device": gpu.device})
    )
    store = open_store(service, device=gpu.device)
    wait_until_locked(store)
    assert other("store._core.attachment.link.arena.prepare().wait(60)")
    other.send("save(store, keys(16, 1)).dropped")
    assert (save(store, store.keys(tokens(16, 2))).dropped, other.receive()) == (0, 0)
    other.send("fetch(store, keys(16, 2)).from_host")
    assert (fetch(store, store.keys(tokens(16, 1))).from_host, other.receive()) == (16, 16)
    # The other's page-locks end with it, and ours must not.
    other.kill()
    wipe(store)
    assert fetch(store, store.keys(tokens(16, 2))).from_host == 16


def restart(service, store, old_arenas):
    """Returns once the store has locked the new arena, and has unlocked and unmapped the old."""
    service.kill()
    service.start()
    wait_until(lambda: store.attached and service.admin.engines())
    wait_until_locked(store)
    wait_until(lambda: not old_arenas & mapped_arenas(), 60)


@pytest.fixture
def restartable(gpu, open_store, start_service):
    """A store, and a function that restarts its service."""
    service, others = start_service(host_memory=gpu.gib // 2), mapped_arenas()
    store = open_store(service, device=gpu.device)
    wait_until_locked(store)
    return store, partial(restart, service, store, mapped_arenas() - others)


def test_a_service_restarts_during_compute(gpu, restartable):
    store, restart_service = restartable
    # Small integers, whose products are exact in any order.
    matrix = torch.randint(4, (512, 512), device=gpu.device).float()
    expected, prompt = matrix @ matrix, 0
    with ThreadPoolExecutor(1) as thread:
        restarting = thread.submit(restart_service)
        while not restarting.done():
            products = [matrix @ matrix for _ in range(8)]
            keys = store.keys(tokens(4, prompt := prompt + 1))
            save(store, keys)
            wipe(store)
            fetch(store, keys)  # It may miss, but whatever it finds is checked.
            assert all(torch.equal(product, expected) for product in products)
        restarting.result()
    keys = store.keys(tokens(8))
    assert save(store, keys).dropped == 0
    wipe(store)
    assert fetch(store, keys).from_host == 8


def test_a_service_restarts_and_blocks_move_during_a_graph_capture(gpu, restartable):
    store, restart_service = restartable
    keys, lease = store.keys(tokens(8)), store.allocate(8)
    fill(store, keys, lease.block_ids)
    counter = torch.zeros(1, device=gpu.device).add_(1)

    def restart_save_and_load():
        restart_service()
        store.commit(keys, lease)
        assert store.flush().dropped == 0
        # The pool forgets the keys. The lease stays, so the blocks must land in empty ones.
        store._core.attachment.listener.on_clear()
        job = store.prefetch(keys)
        return job, job.result()

    with gpu.capture() as replay, ThreadPoolExecutor(1) as thread:
        gpu.later(lambda: counter.add_(1))
        job, loaded = thread.submit(restart_save_and_load).result()
        gpu.later(lambda: counter.add_(1))
    assert counter.item() == 1
    replay()
    assert counter.item() == 3
    with lease, loaded:
        assert job.state().from_host == 8
        check(store, keys, loaded.block_ids)
