"""Erasures and clears in vLLM's own cache. The stand-in fails a step that reads a wrong byte."""

import threading
from queue import SimpleQueue

import pytest

import kvstore
from kvstore.core.session import Forget, Forgotten
from kvstore.core.tenants import tenant_of
from kvstore.integrations.vllm import prefix_cache
from kvstore_kernels.mover import Mover
from support.servers import wait_until
from support.vllm_scheduler import prompt

ERASE_A, CLEAR = Forget(erasures={"first": tenant_of("a")}), Forget(everything=True)
ALL_TIERS = ["device", "host", "remote"]


def tell(engine, what, worker=None):
    """As a service would, but the lower tiers keep their blocks and take any save."""
    attachment = engine.scheduler.connector._scheduler._attachment._each[0]
    if worker is not None:
        attachment = engine.workers[worker]._worker.store.core.attachment
    attachment.listener.forget(what, (answers := SimpleQueue()).put)
    return answers


def began_at(engine, tokens, salt):
    request = engine.add(tokens, 2, cache_salt=salt)
    engine.run()
    return engine.began_at[request.request_id]


def held(service, engine, tokens, salt):
    found = service.admin.lookup(tokens, engine=engine.name, salt=salt)
    return found.device_blocks, found.num_blocks


def hashed_blocks(engine):
    return sum(bool(x.block_hash) for x in engine.scheduler.kv_cache_manager.block_pool.blocks)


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
    monkeypatch.setattr(prefix_cache, "_STEP_SECONDS", 3600)
    go.set()
    yield began, go
    go.set()


def test_an_erasure_takes_one_tenant_once_and_routers_hear_of_it(with_events, service):
    engine = with_events(service)
    for salt in ("b", None, "a"):
        engine.events.clear()
        began_at(engine, prompt(70), salt)
    (stored,) = [e for e in engine.events if e.medium == "GPU"]
    engine.events.clear()
    assert tell(engine, ERASE_A).get_nowait() == Forgotten(4)
    assert held(service, engine, prompt(70), "a")[0] == 0
    engine.run()
    removed = [
        x for e in engine.events if type(e).__name__ == "BlockRemoved" for x in e.block_hashes
    ]
    assert sorted(removed) == sorted(stored.block_hashes)
    service.admin.clear(None, ["host", "remote"])
    assert [began_at(engine, prompt(70), salt) for salt in ("a", "b", None)] == [0, 64, 64]
    assert tell(engine, ERASE_A).get_nowait() == Forgotten(0)
    assert held(service, engine, prompt(70), "a") == (4, 4)


@pytest.mark.parametrize("shape", ["latent", "windows", "hybrid with partial hits"])
def test_requests_under_way_finish_and_leave_nothing(shaped, service, held_copies, shape):
    engine, (began, go) = shaped(service, shape, {"is_async": True}, num_blocks=200), held_copies
    for number in (1, 2):
        engine.hit(prompt(100, number), cache_salt="a")
    engine.forget_device()
    go.clear()
    running, loading = (engine.add(prompt(100, n), 60, cache_salt="a") for n in (0, 1))
    wait_until(lambda: engine.step() or (running.num_output_tokens and engine.loaded))
    assert began.wait(60)
    queued = engine.add(prompt(100, 2), 40, {"kvstore": {"return_in": 5}}, cache_salt="a")
    answers = tell(engine, ERASE_A)
    for _ in range(3):
        engine.step()
    assert answers.empty(), "a save is still being copied"
    go.set()
    wait_until(lambda: engine.step() or not answers.empty())
    service.admin.clear(None, ["host", "remote"])
    # As a preemption for lack of blocks does.
    engine.scheduler.running.remove(running)
    engine.scheduler._preempt_request(running, 0, drop_stale_output=False)
    engine.run()
    assert [each.num_output_tokens for each in (running, loading, queued)] == [60, 60, 40]
    assert (hashed_blocks(engine), service.status()["host"]["blocks"]) == (0, 0)
    # Only what came with the request's arrival is left, which a real erasure ends in the service.
    assert service.status()["advice"] == {"active": 1, "host_bytes": 0, "accepted": 0, "ignored": 0}
    assert engine.free_blocks == 199
    assert began_at(engine, prompt(100), "a") == 0
    assert engine.hit(prompt(100), cache_salt="a") == 96


def test_hinted_blocks_go_and_a_hints_copy_does_not_land(patient, service, held_copies):
    engine, (began, go) = patient(service), held_copies
    for number in range(2):
        engine.hit(prompt(70, number), cache_salt="a")
    engine.forget_device()
    keys = kvstore.block_keys(prompt(70), algo="sha256", salt="a")
    assert engine.hint(service, keys=keys, timeout=60).tier == "device"
    go.clear()
    job = service.admin.prefetch(
        prompt(70, 1), engine=engine.name, tier="device", salt="a", timeout=60
    )
    wait_until(lambda: engine.step() or began.is_set())
    assert tell(engine, ERASE_A).get_nowait() == Forgotten(4)
    engine.step()
    go.set()
    engine.run()
    assert "erased" in job.result().detail
    assert (hashed_blocks(engine), engine.free_blocks) == (0, 63)


@pytest.mark.parametrize("what", [ERASE_A, CLEAR])
def test_workers_stand_in_for_a_scheduler_that_was_not_told(patient, service, what):
    engine = patient(service, ranks=2)
    began_at(engine, prompt(70), "a")
    service.admin.clear(None, ["host", "remote"])
    for worker in range(2):
        assert tell(engine, what, worker).get_nowait() == Forgotten()
    began_at(engine, prompt(100), "a")
    assert (hashed_blocks(engine), service.status()["host"]["blocks"]) == (0, 0)
    began_at(engine, prompt(70), "a")
    assert service.status()["host"]["blocks"] == 2 * 4

    # Where all three are told, the very next request is saved.
    for worker in (0, None, 1):
        tell(engine, Forget(what.everything, {"second": tenant_of("a")}), worker)
    began_at(engine, prompt(70, 1), "a")
    assert held(service, engine, prompt(70, 1), "a") == (4, 4)
    assert service.status()["host"]["blocks"] == 2 * 8


def test_a_paused_engine_on_two_machines_answers_their_services(
    patient, service, start_service, redis, looping
):
    nodes = [service, start_service(redis_url=redis.url)]
    loop, engine = looping(lambda: patient(nodes))

    def ask(salt):
        request = loop.call(engine.add, prompt(70), cache_salt=salt)
        wait_until(lambda: request.is_finished() and not loop.call(loop.has_work))
        return engine.began_at[request.request_id]

    assert [ask("a"), ask("b")] == [0, 0]
    loop._finish_pause = lambda *_: None  # It keeps its cache.
    loop.call(loop.pause_scheduler, "keep", False)
    assert not service.admin.erase("a")["unreached"]
    wait_until(lambda: hashed_blocks(engine) == 4)
    loop.call(engine.scheduler.set_pause_state, type(engine.scheduler.pause_state).UNPAUSED)
    assert [ask("a"), ask("b")] == [0, 64]
    cleared = [node.admin.clear(None, ALL_TIERS) for node in nodes]
    assert (cleared[0]["device_blocks"], cleared[0]["unreached"]) == (8, [])
    assert ask("b") == 0
