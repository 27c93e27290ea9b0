"""Erasures and clears in a Store and a TensorStore, and their reports of requests."""

import dataclasses
import threading
from queue import SimpleQueue

import pytest
import torch

import kvstore
from kvstore.core.session import Forget, Forgotten
from kvstore.core.tenants import tenant_of
from kvstore_kernels.mover import Mover
from support.blocks import SPEC, check, fetch, fill, leave_in_redis, save, tokens, wipe
from support.servers import wait_until

ERASE_A = Forget(erasures={"first": tenant_of("a")})


def tell(store, what):
    """As a service would, but the lower tiers keep their blocks and take any save."""
    store._core.attachment.listener.forget(what, (answers := SimpleQueue()).put)
    return answers


@pytest.fixture
def held_copies(monkeypatch):
    """While `go` is clear, copies set `began` and wait."""
    began, go, copy = threading.Event(), threading.Event(), Mover.copy

    def held(*arguments, **options):
        if not go.is_set():
            began.set()
            go.wait(60)
        copy(*arguments, **options)

    monkeypatch.setattr(Mover, "copy", held)
    go.set()
    yield began, go
    go.set()


@pytest.fixture
def register(cleanup, service):
    def register(**options):
        config = kvstore.CacheConfig(service=service.address)
        layers = [torch.zeros(8, 2, 16, 2, 32, dtype=torch.float16) for _ in range(2)]
        store = kvstore.TensorStore(SPEC, config, layers=layers, layout="test", **options)
        return cleanup.enter_context(store)

    return register


def test_an_erasure_takes_one_tenant_from_the_pool_and_holds(open_store, service):
    store = open_store(service)
    ours, theirs, later = (store.keys(tokens(4, n), salt=s) for n, s in enumerate("aba"))
    save(store, ours)
    hit, empty = store.prefetch(ours).result(), store.prefetch(later).result()
    other = store.allocate(4)
    assert service.admin.erase("a")["unreached"] == []
    check(store, ours, hit.block_ids)
    fill(store, later, empty.extend(4))
    fill(store, theirs, other.block_ids)
    for keys, lease in ((ours, hit), (later, empty), (theirs, other)):
        store.commit(keys, lease)
        lease.release()
    store.flush()
    assert [store.lookup(keys).num_blocks for keys in (ours, later, theirs)] == [0, 0, 4]
    save(store, ours)
    assert tell(store, ERASE_A).get_nowait() == Forgotten(4)
    assert fetch(store, ours).from_host == 4
    assert tell(store, ERASE_A).get_nowait() == Forgotten(0)
    assert [store.lookup(keys).device_blocks for keys in (ours, theirs)] == [4, 4]
    store._core.attachment.listener.on_clear()  # All that an earlier release's service says.
    assert store.lookup(theirs).device_blocks == 0


def test_copies_under_way_end_and_hints_let_go(open_store, service, held_copies):
    store, (began, go) = open_store(service), held_copies
    hinted, loading, saving, queued = (store.keys(tokens(3, n), salt="a") for n in range(4))
    theirs = store.keys(tokens(3), salt="b")
    save(store, hinted)
    save(store, loading)
    wipe(store)
    assert service.admin.prefetch(keys=hinted, engine=store.name, tier="device").result().num_blocks
    go.clear()
    job = store.prefetch(loading, timeout=60)
    assert began.wait(60)
    began.clear()
    for keys in (saving, queued, theirs):
        save(store, keys, flush=False)
        assert began.wait(60)
    answers = tell(store, ERASE_A)
    assert (answers.empty(), job.reason, job.result().num_blocks) == (True, "cancelled", 0)
    go.set()
    assert answers.get(timeout=60) == Forgotten(9)
    store.flush()
    wait_until(lambda: not store._pool.num_pinned)
    assert store._pool.num_used == 3
    assert [store.lookup(keys).host_blocks for keys in (queued, theirs)] == [0, 3]


def test_an_engine_with_its_own_cache_is_told_once_and_saves_nothing_meanwhile(register):
    asked, go = SimpleQueue(), threading.Event()

    def on_forget(is_erased):
        asked.put([is_erased(salt) for salt in ("a", "b", None)])
        assert go.wait(60)
        return 7

    store = register(on_forget=on_forget)
    keys = [store.keys(tokens(2), salt=salt) for salt in "ab"]

    def saved():
        assert all(store.save(each, [0, 1]).wait() for each in keys)
        store.flush()
        return [store.lookup(each).num_blocks for each in keys]

    first = tell(store, ERASE_A)
    assert asked.get(timeout=60) == [True, False, False]
    again = tell(store, ERASE_A)
    assert (saved(), first.empty(), again.empty()) == ([0, 2], True, True)
    go.set()
    assert (first.get(timeout=60), again.get(timeout=60)) == (Forgotten(7), Forgotten(0))
    assert saved() == [2, 2]
    assert tell(store, Forget(everything=True)).get(timeout=60) == Forgotten(7)
    assert asked.get_nowait() == [True] * 3


def test_an_engine_that_cannot_forget_is_named(register, service, caplog):
    salt = "s3cret"
    register(name="deaf")
    register(name="faulty", on_forget=lambda _: {}[salt])
    deaf, faulty = sorted(service.admin.erase(salt)["unreached"])
    assert "'deaf' keeps a cache of its own" in deaf
    assert "'faulty' raised KeyError" in faulty
    assert "on_forget raised" in caplog.text and salt not in caplog.text
    with pytest.raises(TypeError, match="on_forget"):
        register(on_forget=3)


def test_a_prefetch_that_is_taken_counts_once_for_all_ranks(open_store, service):
    specs = [dataclasses.replace(SPEC, tp_rank=rank, tp_size=2) for rank in range(2)]
    stores = [open_store(service, spec, "both") for spec in specs]
    keys = stores[0].keys(tokens(6), salt="a")
    for store in stores:
        leave_in_redis(store, service, keys[:4])
    for wanted, is_taken in ((keys[:1], False), (keys, True)):
        jobs = [store.prefetch(wanted, timeout=30) for store in stores]
        wait_until(lambda jobs=jobs: all(job.done() for job in jobs))
        for job in jobs * 2 * is_taken:
            job.result().release()

    def reported():
        tenants = {each["id"]: each for each in service.status()["tenants"]}
        counts = tenants.get(kvstore.tenant_id("a"), {}).get("prompt_tokens", {})
        return {source: count for source, count in counts.items() if count}

    assert wait_until(reported) == {"device": 16, "remote": 48, "computed": 32}
    assert not stores[1]._core.attachment.usage.take()["prompt_tokens"]
