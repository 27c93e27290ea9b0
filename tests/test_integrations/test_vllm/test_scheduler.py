"""The connector under vLLM's real scheduler. This needs no engine to start."""

import random
import time

import pytest
from vllm.config import KVEventsConfig, PoolerConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvstore import ConfigError
from kvstore.client.link import Link
from kvstore.engine import arenas
from kvstore_kernels.mover import Mover
from support.servers import wait_until, within
from support.vllm_layers import PAGE
from support.vllm_scheduler import BLOCK_BYTES, Engine, make_config, prompt
from support.vllm_server import transfer_config


@pytest.mark.parametrize("is_async", [False, True])
def test_a_prefill_over_many_steps_and_its_answer_hit_on_another_node(
    patient, service, start_service, redis, is_async
):
    first = patient(service, options={"is_async": is_async})
    request = first.add(prompt(500), new_tokens=45)
    first.run()
    far = start_service(redis_url=redis.url)
    second = patient(far, options={"is_async": is_async}, name="second")
    assert second.hit([*request.all_token_ids, 1, 2]) == 544
    assert far.status()["remote"]["hit_blocks"] == 34
    assert far.admin.lookup(prompt(500), engine="second").num_blocks == 31
    far.wait_for_no_pins()


def test_a_hit_always_leaves_a_token_to_compute(patient, service):
    engine = patient(service)
    engine.hit(prompt(64))
    lengths = (1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE)
    assert [engine.hit(prompt(length)) for length in lengths] == [0, 0, 0, PAGE, PAGE]


def test_roles(patient, service):
    producer, consumer = patient(service, "kv_producer"), patient(service, "kv_consumer")
    assert [producer.hit(prompt(50)), producer.hit(prompt(50)), consumer.hit(prompt(50))] == [
        0,
        0,
        48,
    ]
    assert [consumer.hit(prompt(50, 1)), consumer.hit(prompt(50, 1))] == [0, 0]


def test_one_ranks_hole_shortens_every_ranks_hit_and_is_refilled(patient, service, redis):
    engine = patient(service, ranks=2, name="big")
    engine.hit(prompt(100))
    service.admin.clear(None, ["host"])
    request = engine.add(prompt(100))
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    engine.run()
    service.wait_for_no_pins()
    service.admin.clear(None, ["host"])
    namespace = service.admin.engines()[0].namespace_ids[1]
    redis.lose(namespace, request.block_hashes[2])
    assert [engine.hit(prompt(100)), engine.hit(prompt(100))] == [32, 96]


@pytest.mark.parametrize("options", [{}, {"is_async": True}, {"policy": "priority"}], ids=str)
def test_aborts_and_preemptions_in_a_small_pool_leave_no_pins(
    patient, start_service, redis, options
):
    service = start_service(redis_url=redis.url, host_memory=40 * BLOCK_BYTES)
    engine, rng, requests = patient(service, options=options, num_blocks=24), random.Random(1), []
    for _ in range(900):
        if rng.random() < 0.15:
            tokens = prompt(rng.randint(1, 170), rng.randrange(8))
            requests.append(engine.add(tokens, rng.randint(1, 40), priority=rng.randrange(3)))
        if requests and rng.random() < 0.06:
            victim = rng.choice(requests[-6:])
            engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        engine.step()
    engine.run()
    endings = {request.status for request in requests}
    assert endings == {RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_LENGTH_CAPPED}
    assert sum(request.num_preemptions for request in requests) > 3
    assert service.status()["remote"]["hit_blocks"] > 20
    assert engine.free_blocks == 23
    service.wait_for_no_pins()
    assert all(engine.hit(prompt(100, number)) for number in range(8))


def test_a_slow_save_never_reads_blocks_that_have_been_reused(patient, service, monkeypatch):
    engine, copy = patient(service, num_blocks=9), Mover.copy
    with monkeypatch.context() as slow:
        slow.setattr(Mover, "copy", lambda *a, **k: time.sleep(0.2) or copy(*a, **k))
        for number in range(3):
            engine.add(prompt(99, number))
        engine.run()
    assert [engine.hit(prompt(99, number)) for number in range(3)] == [96] * 3


def test_two_long_hits_that_fit_singly_but_not_together_both_finish(patient, service):
    engine = patient(service, num_blocks=24)
    for number in (1, 2):
        engine.hit(prompt(300, number))
    engine.scheduler.reset_prefix_cache()
    requests = [engine.add(prompt(300, number), 5) for number in (1, 2)]
    engine.run()
    assert [engine.computed[request.request_id] for request in requests] == [16, 16]


def test_hints_become_leases_in_queue_order_within_the_budget(
    patient, start_service, redis, scratch
):
    service = start_service(redis_url=redis.url, hint_ttl=0.2, trace_file=scratch / "trace")
    engine = patient(service, max_promised=9 * BLOCK_BYTES)
    for number in range(6):
        engine.hit(prompt(65, number))
    engine.scheduler.reset_prefix_cache()
    service.admin.clear(None, ["host"])
    requests = [engine.add(prompt(65, number)) for number in range(6)]
    # The four hints expire, which does not count as waste. The two leases stay.
    settled = {"blocks": 24, "pinned_bytes": 8 * BLOCK_BYTES}
    wait_until(lambda: settled.items() <= service.status()["host"].items())
    assert service.status()["prefetches"]["wasted"] == 0
    finished = []
    while engine.scheduler.has_requests():
        engine.step()
        finished += [each for each in requests if each.is_finished() and each not in finished]
    assert finished == requests
    assert [engine.computed[request.request_id] for request in requests] == [1] * 6
    # A hint and its lease are one request.
    assert (scratch / "trace").read_text().count("\n") == 12


def test_a_promised_hit_outlives_the_service_and_then_its_arena_goes(patient, service, monkeypatch):
    def mapped_arenas():
        with open("/proc/self/maps") as maps:
            return sum("kvstore-arena" in line for line in maps)

    monkeypatch.setattr(arenas, "_IDLE_SECONDS", 2)
    engine = patient(service)
    engine.hit(prompt(100))
    engine.scheduler.reset_prefix_cache()
    request, mapped = engine.add(prompt(100)), mapped_arenas()
    while not (plan := engine.scheduler.schedule()).kv_connector_metadata.loads:
        engine.scheduler.update_from_output(plan, engine.execute(plan))
    service.kill()
    time.sleep(0.5)
    engine.scheduler.update_from_output(plan, engine.execute(plan))
    engine.run()
    assert (request.status, engine.computed[request.request_id]) == (
        RequestStatus.FINISHED_LENGTH_CAPPED,
        4,
    )
    assert engine.hit(prompt(100)) == 0
    wait_until(lambda: mapped_arenas() == mapped - 1)
    service.start()
    wait_until(lambda: engine.hit(prompt(100)) == 96)


def test_with_200_requests_on_a_frozen_redis_no_step_waits(start, start_service, redis):
    engine = start(
        start_service(redis_url=redis.url, redis_timeout=60), "kv_consumer", prefetch_timeout=3
    )
    redis.freeze()
    with within(2):
        requests = [engine.add(prompt(40, number)) for number in range(200)]
        for _ in range(20):
            engine.step()
        time.sleep(0.15)
        for _ in range(5):
            engine.step()
    assert not any(engine.computed[request.request_id] for request in requests[:32])
    assert engine.computed[requests[32].request_id]
    engine.run()
    assert all(request.num_output_tokens == 1 for request in requests)


def test_a_load_gives_way_when_it_is_slower_than_recomputing(start, start_service, proxy):
    service = start_service(redis_url=proxy.url, redis_timeout=60)
    engine = start(service)
    engine.seconds_a_token = 0.002
    for number in range(3):
        engine.hit(prompt(400, number))
    service.admin.clear(None, ["host"])
    assert engine.hit(prompt(400, 0)) == 384
    # At this rate the prefix would take 5 s, and computing it takes 0.8 s.
    proxy.bytes_a_second = 10_000
    for number, most in ((1, 200), (2, 0)):
        request = engine.add(prompt(400, number))
        with within(4):
            while not request.is_finished():
                engine.step()
        assert 400 - engine.computed[request.request_id] <= most
    proxy.bytes_a_second = None


@pytest.mark.parametrize("fixed", [False, True])
def test_a_reset_moves_the_engine_to_a_private_namespace(patient, service, redis, fixed):
    engine, replica = patient(service, fixed_weights=fixed), patient(service)
    engine.hit(prompt(50))
    running = engine.add(prompt(50, 1), new_tokens=40)
    while not running.num_output_tokens:
        engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.model.weights = 0 if fixed else 7
    engine.run()
    assert engine.hit(prompt(50)) == (48 if fixed else 0)
    assert (engine.hit(prompt(50, 2)), engine.hit(prompt(50, 2))) == (0, 48)
    assert (replica.hit(prompt(50)), replica.hit(prompt(50, 2))) == (48, 48 if fixed else 0)


def test_a_failed_copy_is_reported_to_vllm(patient, service, monkeypatch):
    engine = patient(service)
    engine.hit(prompt(50))
    engine.scheduler.reset_prefix_cache()
    monkeypatch.setattr(Mover, "copy", lambda *_, **__: 1 / 0)
    request = engine.add(prompt(50))
    engine.run()
    assert request.status == RequestStatus.FINISHED_ERROR
    service.wait_for_no_pins()


def test_events_follow_the_host_tier(model, start_service, cleanup, monkeypatch):
    service = start_service(host_memory=4 * BLOCK_BYTES)
    vllm_config = make_config(model, transfer_config(service=service.address))
    vllm_config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine, held = Engine(vllm_config), set()
    cleanup.callback(engine.close)

    def publish(batch):
        for event in batch.events:
            if getattr(event, "medium", None) == "CPU":
                stored = type(event).__name__ == "BlockStored"
                (held.update if stored else held.difference_update)(event.block_hashes)
                assert not stored or all(type(token) is int for token in event.token_ids)

    monkeypatch.setattr(engine.scheduler.kv_event_publisher, "publish", publish)
    for number in range(3):
        request = engine.add(prompt(65, number))
        engine.run()
        assert held == {int.from_bytes(key[-8:]) for key in request.block_hashes}
    service.kill()
    engine.hit(prompt(5))
    assert not held


def test_settings_that_change_the_kv_miss(patient, service, model):
    def other(**options):
        return patient(service, options=options).hit(prompt(50))

    assert [other(), other(max_model_len=1000)] == [0, 48]
    assert other(hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}) == 0
    assert other(algo="sha256_cbor") == 0
    (model / "pytorch_model.bin").write_bytes(b"fine-tuned")
    assert other() == 0


def test_a_random_seed_is_warned_of_and_kept_out_of_redis(
    patient, service, redis, caplog, monkeypatch
):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    engine = patient(service, options={"algo": "xxhash"})
    assert "set PYTHONHASHSEED" in caplog.text
    assert [engine.hit(prompt(50)), engine.hit(prompt(50)), redis.client.dbsize()] == [0, 48, 0]


def test_settings_that_are_not_ours_are_refused_at_start(start, service):
    with pytest.raises(ConfigError, match="--block-size"):
        start(service, block_size=32)
    with pytest.raises(ConfigError, match="did you mean 'fixed_weights'"):
        start(service, fixed_weigths=True)


def test_a_service_that_is_slow_to_answer_keeps_its_arena(patient, service, monkeypatch):
    patient(service).hit(prompt(50))
    monkeypatch.setattr(arenas, "_IDLE_SECONDS", 0.1)
    attach = Link._attach
    monkeypatch.setattr(Link, "_attach", lambda *each: time.sleep(1) or attach(*each))
    assert patient(service).hit(prompt(50)) == 48


def test_a_save_that_was_ordered_before_a_sleep_does_not_read_what_the_sleep_left(patient, service):
    engine = patient(service, options={"is_async": True}, fixed_weights=True)
    request = engine.add(prompt(30), new_tokens=3)
    while not request.is_finished():
        engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.workers[0].unregister_kv_caches()
    engine.model.poison()
    engine.run()
    assert engine.hit(request.all_token_ids) <= 16


def test_a_frozen_service_does_not_keep_the_device_pool(patient, service):
    engine = patient(service, "kv_producer", num_blocks=9, service_timeout=3600)
    service.freeze()
    requests = [engine.add(prompt(99, number)) for number in range(3)]
    while not all(request.is_finished() for request in requests):
        engine.step()
    service.thaw()
    engine.run()
    assert engine.free_blocks == 8


@pytest.mark.parametrize("shared_tokens", [0, 48])
def test_blocks_that_vllm_kept_from_an_adapters_old_weights_are_not_saved_as_the_new(
    patient, service, scratch, caplog, shared_tokens
):
    (scratch / "a").mkdir()
    engine, weights = patient(service), scratch / "a/adapter_model.bin"
    old, new = (LoRARequest("a", number, str(scratch / "a")) for number in (1, 2))
    weights.write_bytes(b"old")
    engine.hit(prompt(50), lora_request=old)
    weights.write_bytes(b"retrained")
    # The stand-in keeps the old weights, so whatever follows a stale hit is the old adapter's KV.
    engine.model.weights = 0 if shared_tokens else 7
    tokens = prompt(shared_tokens) + prompt(100 - shared_tokens, 1)
    request = engine.add(tokens, lora_request=new)
    engine.run()
    assert engine.began_at[request.request_id] == shared_tokens
    assert ("reloaded with other weights" in caplog.text) == bool(shared_tokens)
    fresh = patient(service)
    fresh.model.weights = engine.model.weights = 7
    assert fresh.hit(tokens, lora_request=new) == (0 if shared_tokens else 96)

    # A reset empties vLLM's cache, and its hits can be trusted again.
    engine.hit(prompt(50, 2), lora_request=new)
    engine.add(prompt(100, 2), lora_request=new)
    engine.run()
    assert fresh.hit(prompt(100, 2), lora_request=new) == 96


@pytest.mark.parametrize(("pooling", "hit"), [("MEAN", 0), ("CLS", 0), ("LAST", 48)])
def test_pooling_that_needs_every_token_skips_the_cache(patient, service, caplog, pooling, hit):
    pooler = PoolerConfig(seq_pooling_type=pooling)
    engine = patient(service, options={"runner": "pooling", "pooler_config": pooler})
    assert [engine.hit(prompt(50)), engine.hit(prompt(50))] == [0, hit]
    assert ("its pooling needs every token" in caplog.text) == (not hit)


def test_a_request_without_the_required_salt_is_served_with_one_warning(
    patient, start_service, caplog
):
    service = start_service(require_salt=True)
    engine = patient(service)
    assert [engine.hit(prompt(50)) for _ in range(2)] == [0, 0]
    assert [engine.hit(prompt(50), cache_salt="a") for _ in range(2)] == [0, 48]
    assert caplog.text.count("require_salt") == 1
