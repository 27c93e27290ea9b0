"""Routers' hints in vLLM's own prefix cache. The stand-in fails a step that reads a wrong byte."""

import random
import threading
import time

import pytest
from vllm.config import SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

import kvstore
from kvstore.integrations.vllm import prefix_cache, scheduler
from kvstore_kernels.mover import Mover
from support.servers import wait_until
from support.vllm_layers import HAS_MANAGERS, PAGE, SHAPES, attention, mamba
from support.vllm_scheduler import BLOCK_BYTES, prompt


def own_hit(engine, tokens, **options):
    """Runs a request, and returns the tokens that vLLM's cache served with no load."""
    request = engine.add(tokens, 2, **options)
    engine.run()
    assert request.request_id not in engine.loaded
    return engine.began_at[request.request_id]


def store(engine, *prompts, **options):
    """Leaves the prompts in the lower tiers alone."""
    for tokens in prompts:
        engine.hit(tokens, **options)
    engine.forget_device()


def hint(service, engine, tokens=None, **options):
    return service.admin.prefetch(tokens, engine=engine.name, tier="device", **options)


@pytest.fixture(autouse=True)
def stepped_by_hand(monkeypatch):
    """On a busy machine, a test's own steps may come later than a hint waits for one."""
    monkeypatch.setattr(prefix_cache, "_STEP_SECONDS", 3600)


@pytest.fixture
def held_loads(monkeypatch):
    """Copies to the device set `began`, and then wait for `go`."""
    began, go, copy = threading.Event(), threading.Event(), Mover.copy

    def held(*arguments, to_device, **options):
        if to_device:
            began.set()
            go.wait(60)
        copy(*arguments, to_device=to_device, **options)

    monkeypatch.setattr(Mover, "copy", held)
    yield began, go
    go.set()


def events_of(engine, kind, medium):
    return [e for e in engine.events if type(e).__name__ == kind and e.medium == medium]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_hint_from_redis_makes_the_request_hit_vllms_own_cache(
    shaped, service, start_service, redis, looping, shape, is_async
):
    shaped(service, shape, ranks=2).hit(prompt(230))
    far = start_service(redis_url=redis.url)
    loop, engine = looping(lambda: shaped(far, shape, {"is_async": is_async}, ranks=2))
    engine.model.poison()
    done = hint(far, engine, prompt(230)).result()
    assert (done.tier, done.num_tokens, done.reason, done.detail) == ("device", 224, "complete", "")
    assert done.from_remote == done.num_blocks
    assert loop.call(lambda: engine.free_blocks) == 63
    assert loop.call(own_hit, engine, prompt(230)) == 224
    far.wait_for_no_pins()


@pytest.mark.parametrize("shape", ["latent", "windows", "hybrid"])
def test_a_prompt_that_ends_with_a_block_is_hinted_up_to_where_it_can_hit(shaped, service, shape):
    engine = shaped(service, shape)
    store(engine, prompt(128))
    expected = engine.hit(prompt(128))
    engine.forget_device()
    assert engine.hint(service, prompt(128)).tier == "device"
    assert own_hit(engine, prompt(128)) == expected > 0


@pytest.mark.parametrize("shape", ["latent", "windows", "hybrid with partial hits"])
def test_a_hint_loads_only_what_follows_the_devices_own_hit(shaped, service, shape):
    engine = shaped(service, shape)
    store(engine, prompt(105), prompt(230))
    engine.hit(prompt(105))
    done = engine.hint(service, prompt(230))
    assert (done.num_tokens, done.from_device * done.block_size) == (224, 96)
    copies = engine.hint_copies
    again = engine.hint(service, prompt(230))
    assert (again.from_device, engine.hint_copies) == (done.num_blocks, copies)
    assert own_hit(engine, prompt(230)) == 224


def test_a_hint_under_speculation_with_recurrent_state(patient, service):
    layers = [mamba(padded=1024, num_speculative_blocks=3), attention()]
    engine = patient(service, options={"drafts": 3}, layers=layers, num_blocks=80)
    store(engine, prompt(300))
    assert engine.hint(service, prompt(300)).num_tokens == 288
    assert (own_hit(engine, prompt(300)), engine.free_blocks) == (288, 79)


def test_a_long_hint_goes_up_in_batches_and_ends_where_the_chain_does(
    patient, service, monkeypatch
):
    monkeypatch.setattr(prefix_cache, "_LOAN_BYTES_A_RANK", 4 * BLOCK_BYTES)
    engine = patient(service)
    store(engine, prompt(200))
    done = engine.hint(service, prompt(10_000))
    assert (done.tier, done.num_blocks, done.reason) == ("device", 12, "miss")
    assert (engine.hint_copies, own_hit(engine, prompt(300))) == (3, 192)


def test_salts_do_not_cross_and_keys_will_do_for_tokens(patient, service):
    engine = patient(service)
    store(engine, prompt(100), cache_salt="a")
    assert engine.hint(service, prompt(100), salt="b").num_blocks == 0
    keys = kvstore.block_keys(prompt(100), PAGE, "sha256", salt="a")
    assert engine.hint(service, keys=keys).num_blocks == 6
    assert [own_hit(engine, prompt(100), cache_salt=salt) for salt in (None, "a")] == [0, 96]


def test_an_adapter_is_hinted_once_vllm_has_loaded_it_and_only_in_that_revision(
    patient, service, start_service, redis, looping, scratch
):
    (scratch / "a").mkdir()
    weights, path = scratch / "a/adapter_model.bin", str(scratch / "a")
    old, new = LoRARequest("a", 1, path), LoRARequest("a", 2, path)
    first = patient(service)
    weights.write_bytes(b"old")
    old_revision = kvstore.weights_revision(path)
    first.hit(prompt(100), lora_request=old)
    weights.write_bytes(b"retrained")
    first.model.weights = 7
    first.hit(prompt(100), lora_request=new)

    far = start_service(redis_url=redis.url)
    loop, engine = looping(lambda: patient(far))
    engine.model.weights = 7

    def hint_of(*revision):
        try:
            done = hint(far, engine, prompt(100), lora=("a", path, *revision)).result()
        except (kvstore.NotFoundError, kvstore.UnavailableError):
            return None
        return done.tier, done.num_blocks, "adapter" in done.detail

    assert hint_of(old_revision) == ("host", 6, True)
    loop.call(lambda: loop.add_lora(new))
    assert hint_of(old_revision) == ("host", 6, True)
    assert wait_until(hint_of) == ("device", 6, False)
    assert loop.call(own_hit, engine, prompt(100), lora_request=new) == 96
    # The scheduler tells a new service of its adapters before the rank has attached to that.
    attachment = engine.workers[0]._worker.store.core.attachment
    open_arena = attachment._open_arena
    attachment._open_arena = lambda *arguments: time.sleep(1) or open_arena(*arguments)
    far.kill()
    far.start()
    wait_until(lambda: hint_of() == ("device", 6, False))


@pytest.mark.parametrize("shape", ["latent", "hybrid"])
def test_a_request_joins_a_hint_that_is_still_reading_redis(shaped, start_service, proxy, shape):
    service = start_service(redis_url=proxy.url, redis_timeout=60)
    engine = shaped(service, shape)
    store(engine, prompt(230))
    service.admin.clear(None, ["host"])
    proxy.hold_after = 3000
    job = hint(service, engine, prompt(230), timeout=30)
    while not proxy.holding.is_set():
        engine.step()
    request = engine.add(prompt(230))
    for _ in range(20):
        engine.step()
    proxy.resume.set()
    engine.run()
    assert (job.result().tier, job.result().num_tokens) == ("device", 224)
    assert (engine.began_at[request.request_id], engine.loaded) == (224, set())
    assert service.status()["remote"]["read_bytes"] == service.status()["host"]["used_bytes"]


def test_a_request_and_a_second_hint_wait_for_a_copy_that_is_running(patient, service, held_loads):
    engine, (began, go) = patient(service), held_loads
    store(engine, prompt(100))
    jobs = [hint(service, engine, prompt(100), timeout=30)]
    while not began.is_set():
        engine.step()
    jobs.append(hint(service, engine, prompt(100), timeout=30))
    request, other = engine.add(prompt(100)), engine.add(prompt(40, 1), new_tokens=100)
    while not other.is_finished():
        engine.step()
    go.set()
    engine.run()
    assert [job.result().num_blocks for job in jobs] == [6, 6]
    assert (engine.began_at[request.request_id], engine.loaded) == (96, set())
    assert engine.hint_copies == 1


def test_a_hint_that_comes_after_its_request_copies_nothing_again(patient, service, held_loads):
    engine, (began, go) = patient(service), held_loads
    store(engine, prompt(100))
    engine.add(prompt(100))
    while not began.is_set():
        engine.step()
    job = hint(service, engine, prompt(100), timeout=30)
    for _ in range(100):
        engine.step()
    go.set()
    engine.run()
    assert (job.result().tier, job.result().num_blocks, engine.hint_copies) == ("device", 6, 0)


@pytest.mark.parametrize("shape", ["latent", "windows", "hybrid"])
def test_a_request_does_not_wait_for_a_hint_that_shares_only_its_start(
    shaped, service, held_loads, monkeypatch, shape
):
    monkeypatch.setattr(scheduler, "_JOIN_SECONDS", 3600)
    engine, (began, go) = shaped(service, shape, num_blocks=200), held_loads
    hinted, asked = (prompt(32, 9) + prompt(200, number) for number in range(2))
    go.set()
    store(engine, hinted, asked)
    go.clear()
    began.clear()
    hint(service, engine, hinted, timeout=60)
    while not began.is_set():
        engine.step()
    request = engine.add(asked)
    wait_until(lambda: engine.step() or request.request_id in engine.loaded)
    go.set()
    engine.run()


def test_a_request_that_waits_for_tokens_and_not_for_blocks_leaves_hints_room(shaped, service):
    engine = shaped(service, "hybrid", num_blocks=2000)
    store(engine, prompt(230))
    waiting = [engine.add(prompt(2500, number)) for number in (1, 2)]
    while not waiting[0].num_computed_tokens:
        engine.step()
    done = engine.hint(service, prompt(230), timeout=60)
    assert (done.tier, done.num_tokens) == ("device", 224)


@pytest.mark.skipif(HAS_MANAGERS, reason="this release uses lookahead hashes instead")
@pytest.mark.parametrize(
    ("shape", "tier", "tokens"), [("latent", "device", 208), ("windows", "host", 224)]
)
def test_a_draft_model_that_drops_the_last_block_of_a_hit(
    shaped, service, monkeypatch, shape, tier, tokens
):
    monkeypatch.setattr(SpeculativeConfig, "use_eagle_block_drop", lambda _: True)
    engine = shaped(service, shape, {"drafts": 1}, num_blocks=120)
    store(engine, prompt(230))
    done = engine.hint(service, prompt(230))
    assert (done.tier, done.num_tokens, "draft" in done.detail) == (tier, tokens, tier == "host")


def test_token_ids_that_vllm_cannot_hold_do_not_reach_it(patient, with_events, service):
    plain, publishing, tokens = patient(service), with_events(service), prompt(96) + [2**32 - 1] * 4
    store(plain, prompt(100))
    assert plain.hint(service, tokens).num_blocks == 6
    done = publishing.hint(service, tokens)
    assert (done.tier, done.num_blocks, "token id" in done.detail) == ("host", 6, True)


def test_hints_that_outlast_a_steps_budget_go_on_in_the_next(patient, service, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_BUDGET_SECONDS", 0)
    engine, prompts = patient(service), [prompt(40, number) for number in range(6)]
    store(engine, *prompts)
    jobs = [hint(service, engine, tokens, timeout=60) for tokens in prompts]
    while not all(job.done() for job in jobs):
        copies = engine.hint_copies
        engine.step()
        assert engine.hint_copies <= copies + 1
    assert [(job.result().tier, job.result().num_blocks) for job in jobs] == [("device", 2)] * 6


@pytest.mark.parametrize(("share", "hits"), [(0.25, 32 * 128), (1, 0)])
def test_unused_hints_take_only_their_share_from_cached_blocks(patient, service, share, hits):
    engine = patient(service, device_hint_share=share)
    hot, unused = ([prompt(129, n) for n in range(*ends)] for ends in ((5,), (10, 42)))
    store(engine, *unused)
    for tokens in hot:
        own_hit(engine, tokens)
    served = 0
    for turn, tokens in enumerate(unused):
        assert engine.hint(service, tokens).num_blocks == 8
        request = engine.add(hot[turn % len(hot)])
        engine.run()
        if request.request_id not in engine.loaded and (share < 1 or turn > len(hot)):
            served += engine.began_at[request.request_id]
    assert served == hits


def test_a_large_hint_fills_empty_blocks_but_is_evicted_first(patient, service):
    engine = patient(service)
    store(engine, prompt(641, 1))
    own_hit(engine, prompt(321))
    assert engine.hint(service, prompt(641, 1)).num_blocks == 40
    own_hit(engine, prompt(321, 2))
    assert own_hit(engine, prompt(321)) == 320
    # Now no block is empty, and the hint holds more than its share already.
    done = engine.hint(service, prompt(641, 1))
    assert (done.tier, done.reason) == ("device", "capacity")
    assert 16 <= done.num_blocks <= 23


def test_hints_leave_running_requests_their_blocks(patient, service):
    engine = patient(service, num_blocks=24, device_hint_share=1)
    store(engine, prompt(300, 1))
    request = engine.add(prompt(250), new_tokens=110)
    results = []
    while not request.is_finished():
        results.append(engine.hint(service, prompt(300, 1)))
    assert not request.num_preemptions
    assert {done.reason for done in results[:-1]} == {"capacity"}
    assert any(done.tier == "host" and "no room" in done.detail for done in results)
    assert engine.hint(service, prompt(300, 1)).num_blocks == 18


@pytest.mark.parametrize("connector_too", [False, True])
def test_a_reset_in_mid_load_ends_the_hint_in_the_host_tier(
    patient, service, held_loads, connector_too
):
    engine, (began, go) = patient(service), held_loads
    store(engine, prompt(100))
    job = hint(service, engine, prompt(100), timeout=30)
    while not began.is_set():
        engine.step()
    assert engine.scheduler.reset_prefix_cache(True, connector_too)
    done = job.result()
    assert (done.tier, done.num_blocks, "reset" in done.detail) == ("host", 6, True)
    assert engine.free_blocks == 57
    go.set()
    engine.run()
    assert engine.free_blocks == 63
    request = engine.add(prompt(100))
    assert engine.scheduler.kv_cache_manager.get_computed_blocks(request)[1] == 0


def test_a_pause_waits_for_a_copy_and_a_paused_engine_is_never_stepped(
    patient, service, looping, held_loads
):
    (loop, engine), (began, go) = looping(lambda: patient(service)), held_loads
    loop.call(store, engine, prompt(100))
    jobs = [hint(service, engine, prompt(100), timeout=30)]
    assert began.wait(30)
    paused = loop.call(loop.pause_scheduler, "keep")
    jobs[0].result()
    assert not paused.done()
    go.set()
    paused.result(30)
    steps = loop.steps
    jobs.append(hint(service, engine, prompt(100)))
    for done in (job.result() for job in jobs):
        assert (done.tier, done.num_blocks, "paused" in done.detail) == ("host", 6, True)
    assert (loop.steps, engine.free_blocks) == (steps, 63)
    loop.call(engine.scheduler.set_pause_state, type(engine.scheduler.pause_state).UNPAUSED)
    assert hint(service, engine, prompt(100)).result().tier == "device"
    assert loop.call(own_hit, engine, prompt(100)) == 96


def test_an_idle_engine_that_cannot_be_woken_says_so(patient, service, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_STEP_SECONDS", 0.1)
    engine = patient(service)
    store(engine, prompt(100))
    done = hint(service, engine, prompt(100)).result()
    assert (done.tier, done.num_blocks, done.reason) == ("host", 6, "complete")
    assert "wake" in done.detail
    assert not engine.scheduler.has_requests()


def test_redis_is_read_while_the_engine_is_in_a_long_step(patient, service, looping):
    loop, engine = looping(lambda: patient(service))
    loop.call(store, engine, prompt(100))
    service.admin.clear(None, ["host"])
    done = loop.call(lambda: hint(service, engine, prompt(100), timeout=1).result())
    assert (done.tier, done.from_remote, done.reason) == ("host", 6, "timeout")
    assert "busy" in done.detail

    def hint_and_wait_for_the_host():
        service.admin.clear(None, ["host"])
        job = hint(service, engine, prompt(100), timeout=30)
        wait_until(lambda: service.status()["host"]["blocks"] == 6)
        return job

    done = loop.call(hint_and_wait_for_the_host).result()
    assert (done.tier, done.from_remote, done.reason) == ("device", 6, "complete")
    service.wait_for_no_pins()


def test_an_engine_that_loads_nothing_takes_no_hints(patient, service):
    engine = patient(service, "kv_producer")
    store(engine, prompt(100))
    patient(service)
    assert {each.name: each.has_device_pool for each in service.admin.engines()}.pop(
        engine.name
    ) is False
    assert sum(each.has_device_pool for each in service.admin.engines()) == 1
    done = engine.hint(service, prompt(100))
    assert (done.tier, done.num_blocks, "no hints" in done.detail) == ("host", 6, True)


def test_a_copy_that_fails_on_one_rank_caches_nothing(patient, service, monkeypatch):
    engine, copy = patient(service, ranks=2), Mover.copy
    store(engine, prompt(100))
    broken = engine.workers[1]._worker.store.core.groups[0].mover
    with monkeypatch.context() as fault:
        fault.setattr(
            Mover, "copy", lambda it, *a, **k: 1 / 0 if it is broken else copy(it, *a, **k)
        )
        done = engine.hint(service, prompt(100))
    assert (done.tier, "failed" in done.detail, engine.free_blocks) == ("host", True, 63)
    request = engine.add(prompt(100))
    engine.run()
    assert engine.loaded == {request.request_id}


def test_a_hints_copy_outlives_the_service(patient, service, held_loads):
    engine, (began, go) = patient(service), held_loads
    store(engine, prompt(100))
    hint(service, engine, prompt(100), timeout=30)
    while not began.is_set():
        engine.step()
    service.kill()
    go.set()
    engine.run()
    assert (engine.free_blocks, own_hit(engine, prompt(100))) == (63, 96)


def test_a_hints_events_are_those_of_its_request(with_events, service):
    engine = with_events(service)
    image = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(20, 30))
    request = engine.add(prompt(90), cache_salt="s")
    # The scheduler here has no encoder, so only the keys and the events get to see the image.
    request.mm_features, request.block_hashes = [image], []
    request.update_block_hashes()
    engine.scheduler._try_schedule_encoder_inputs = lambda *a, **_: ([], a[2], a[3], [], [])
    engine.scheduler._free_encoder_inputs = lambda *_: None
    engine.run()
    (theirs,) = events_of(engine, "BlockStored", "GPU")
    engine.forget_device()
    engine.events.clear()
    done = engine.hint(service, keys=list(request.block_hashes), salted=True)
    assert (done.tier, "token ids" in done.detail) == ("host", True)
    assert engine.hint(service, prompt(90), salt="s", media=[("cat", 20, 30)]).tier == "device"
    assert events_of(engine, "BlockStored", "GPU") == [theirs]


def test_an_idle_engine_reports_evictions_and_a_lost_service(with_events, service, looping):
    loop, engine = looping(lambda: with_events(service))

    def removed():
        return sum(len(each.block_hashes) for each in events_of(engine, "BlockRemoved", "CPU"))

    loop.call(engine.hit, prompt(100))
    service.admin.clear(None, ["host"])
    wait_until(lambda: removed() == 6)
    loop.call(engine.hit, prompt(50, 1))
    service.kill()
    wait_until(lambda: removed() == 9)


def test_a_hint_that_no_request_uses_counts_as_wasted(patient, start_service):
    service = start_service(hint_ttl=2)
    engine = patient(service)
    store(engine, prompt(100), prompt(100, 1))
    engine.hint(service, prompt(100))
    own_hit(engine, prompt(100))
    engine.hint(service, prompt(100, 1))
    assert wait_until(lambda: service.status()["prefetches"]["wasted"]) == 1
    time.sleep(0.5)
    assert service.status()["prefetches"]["wasted"] == 1


@pytest.mark.parametrize(
    ("shape", "num_blocks", "options"),
    [
        ("latent", 30, {}),
        ("latent", 30, {"is_async": True, "policy": "priority"}),
        ("windows", 80, {"is_async": True}),
        ("chunks", 50, {}),
        ("mamba", 8, {"is_async": True}),
        ("hybrid with checkpoints", 24, {}),
        ("hybrid with partial hits", 24, {"is_async": True}),
    ],
    ids=str,
)
def test_hints_among_aborts_preemptions_cancels_and_resets_leak_nothing(
    shaped, service, monkeypatch, shape, num_blocks, options
):
    engine = shaped(service, shape, options, num_blocks=num_blocks, ranks=2, device_hint_share=0.5)
    copy, rng, requests, jobs = Mover.copy, random.Random(1), [], []
    monkeypatch.setattr(Mover, "copy", lambda *a, **k: time.sleep(0.002) or copy(*a, **k))
    for _ in range(700):
        tokens = prompt(rng.choice([40, 70, 96, 131, 170]), rng.randrange(5))
        if rng.random() < 0.15:
            jobs.append(hint(service, engine, tokens, timeout=rng.choice([0.005, 5])))
        if rng.random() < 0.08 and engine.scheduler.get_request_counts()[1] < 4:
            requests.append(engine.add(tokens, rng.randint(1, 30), priority=rng.randrange(3)))
        if requests and rng.random() < 0.02:
            victim = rng.choice(requests[-6:])
            engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        if jobs and rng.random() < 0.02:
            jobs[-1].release()
        if rng.random() < 0.05:
            engine.scheduler.reset_prefix_cache()
        engine.step()
    engine.run()
    assert engine.hint_copies > 5
    assert all(job.result().reason for job in jobs)
    assert engine.free_blocks == num_blocks - 1
    for job in jobs:
        job.release()
    service.wait_for_no_pins()


def test_a_hint_longer_than_the_model_takes_is_not_called_complete(patient, service):
    engine = patient(service)
    store(engine, prompt(300))
    engine.scheduler.connector._scheduler._hint_blocks.max_tokens = 129
    done = engine.hint(service, prompt(300))
    assert (done.tier, done.num_tokens, done.reason) == ("device", 128, "capacity")
