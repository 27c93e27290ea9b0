"""Model shapes under vLLM's real scheduler. The stand-in fails a step that reads a wrong byte."""

import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVEventsConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler import (
    NixlBaseConnectorScheduler,
)
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.platforms import current_platform
from vllm.v1.request import RequestStatus

from kvstore import ConfigError
from kvstore.integrations.vllm import describe
from kvstore_kernels.mover import Mover
from support.servers import wait_until
from support.vllm_layers import PACKED, SHAPES, attention, latent, mamba, window
from support.vllm_scheduler import BLOCK_BYTES, Engine, make_config, prompt
from support.vllm_server import transfer_config


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_comes_back_through_redis_for_a_replay_and_a_next_turn(
    shaped, service, start_service, redis, shape
):
    first = shaped(service, shape, {"is_async": True}, ranks=2)
    request = first.add(prompt(230), new_tokens=70)
    first.run()
    far = start_service(redis_url=redis.url)
    second = shaped(far, shape, ranks=2)
    assert second.hit([*request.all_token_ids, 1]) == 288
    assert far.status()["remote"]["read_bytes"] > 0
    assert second.hit(prompt(230)) == 224
    far.wait_for_no_pins()


@pytest.mark.parametrize("shape", ["fp8_ds_mla and an index", "windows", "hybrid"])
def test_the_stand_in_notices_any_group_that_is_not_loaded(shaped, service, monkeypatch, shape):
    copy = Mover.copy
    shaped(service, shape).hit(prompt(100))
    engine = shaped(service, shape)
    lazy = engine.workers[0]._worker.store.core.groups[-1].mover
    monkeypatch.setattr(Mover, "copy", lambda mover, *a, **k: mover is lazy or copy(mover, *a, **k))
    with pytest.raises(AssertionError, match=r"read (a )?wrong"):
        engine.hit(prompt(100))


@pytest.mark.parametrize(
    ("shape", "legacy", "hits"),
    [
        ("fp8 with a scale for each token", False, [0, 96, 0, 0]),
        ("fp8 with a scale for each token", True, [0, 96, 96, 96]),
        ("latent", False, [0, 96, 96, 96]),
    ],
)
def test_a_quantized_cache_is_shared_only_by_gpus_of_one_kind(
    shaped, service, monkeypatch, shape, legacy, hits
):
    def hit(gpu, fp8):
        monkeypatch.setattr(describe, "describe_gpu", lambda _: gpu)
        monkeypatch.setattr(type(current_platform), "fp8_dtype", lambda _: fp8)
        return shaped(service, shape, legacy_names=legacy).hit(prompt(100))

    usual, other = torch.float8_e4m3fn, torch.float8_e4m3fnuz
    kinds = [("cuda 9.0", usual), ("cuda 9.0", usual), ("cuda 10.0", usual), ("cuda 9.0", other)]
    assert [hit(*kind) for kind in kinds] == hits


def test_ranks_store_one_copy_of_a_latent_cache_and_each_its_own_state(patient, service, redis):
    engine = patient(service, ranks=4, layers=[latent(head_size=16), mamba(padded=1024)])
    assert [engine.hit(prompt(100)), engine.hit(prompt(100))] == [0, 96]
    assert len(redis.first_parts()) == 6 + 4
    # No padding is stored.
    service.admin.clear(None, ["host"])
    assert engine.hit(prompt(100)) == 96
    assert service.status()["remote"]["read_bytes"] == 6 * 1024 + 4 * 448


def test_only_the_window_is_fetched_and_any_prefix_hits(patient, service):
    engine = patient(service, layers=[window(40), attention()])
    engine.hit(prompt(500))
    service.admin.clear(None, ["host"])
    assert engine.hit(prompt(500)[:330]) == 320
    assert service.status()["remote"]["read_bytes"] == (20 + 3) * BLOCK_BYTES // 2


def test_a_window_may_lie_partly_on_the_device(patient, service):
    engine = patient(service, layers=[window(70), attention()])
    engine.hit(prompt(200))
    engine.hit(prompt(200)[:161])
    service.admin.clear(None, ["host"])
    request = engine.add(prompt(200))
    engine.run()
    assert engine.began_at[request.request_id] == 192
    assert service.status()["remote"]["read_bytes"] == 2 * BLOCK_BYTES


@pytest.mark.parametrize(("interval", "hits"), [(0, [0, 224]), (96, [192, 224])])
def test_a_hit_ends_only_where_a_state_was_kept(patient, service, interval, hits):
    options = {"cache": {"prefix_cache_retention_interval": interval}}
    engine = patient(service, options=options, layers=SHAPES["hybrid"]["layers"])
    engine.hit(prompt(230))
    assert [engine.hit(prompt(shared) + prompt(60, 1)) for shared in (220, 230)] == hits


def churn(engine, steps):
    """Prompts that share prefixes, next turns, aborts, and the preemptions of a small pool."""
    rng, requests, taken = random.Random(1), [], []
    pool = engine.scheduler.kv_cache_manager.block_pool
    for step in range(10 * steps):
        if step >= steps and any(request.num_preemptions for request in requests):
            break
        # Whether a request is preempted depends on how fast the copies are, so at last we force it.
        if step >= steps and engine.scheduler.running:
            taken += pool.get_new_blocks(pool.get_num_free_blocks())
        elif taken:
            pool.free_blocks(taken)
            taken = []
        if rng.random() < 0.15 and engine.scheduler.get_request_counts()[1] < 6:
            tokens = prompt(rng.choice([40, 70, 96, 131, 170]), rng.randrange(5))
            if requests and rng.random() < 0.3:
                tokens = [*rng.choice(requests).all_token_ids[:190], 1, 2]
            requests.append(engine.add(tokens, rng.randint(1, 70), priority=rng.randrange(3)))
        if requests and rng.random() < 0.03:
            victim = rng.choice(requests[-6:])
            engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        engine.step()
    pool.free_blocks(taken)
    engine.run()
    return requests


@pytest.mark.parametrize(
    ("shape", "num_blocks", "options"),
    [
        ("windows", 64, {}),
        ("windows", 64, {"is_async": True}),
        ("fp8 window with blocks of its own size", 30, {"policy": "priority"}),
        ("chunks", 40, {"is_async": True}),
        ("mamba", 5, {"is_async": True}),
        ("hybrid", 18, {}),
        ("hybrid with checkpoints", 16, {"is_async": True}),
        ("hybrid with partial hits", 16, {}),
        ("hybrid with partial hits", 16, {"is_async": True}),
    ],
    ids=str,
)
def test_each_shape_reads_right_bytes_under_churn_with_slow_saves(
    shaped, service, monkeypatch, shape, num_blocks, options
):
    engine, copy = shaped(service, shape, options, num_blocks=num_blocks), Mover.copy
    monkeypatch.setattr(Mover, "copy", lambda *a, **k: time.sleep(0.003) or copy(*a, **k))
    requests = churn(engine, 700)
    endings = {request.status for request in requests}
    assert endings == {RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_LENGTH_CAPPED}
    assert any(request.num_preemptions for request in requests)
    assert engine.free_blocks == num_blocks - 1
    service.wait_for_no_pins()
    assert sum(bool(engine.hit([*request.all_token_ids, 1])) for request in requests[:12]) > 6


@pytest.mark.parametrize(
    ("layers", "next_turn"),
    [
        ([attention()], 384),
        ([window(40), attention()], 384),
        ([mamba(padded=1024, num_speculative_blocks=3), attention()], 288),
    ],
    ids=["full", "window", "hybrid"],
)
def test_speculation_leaves_no_holes_and_no_rejected_drafts(patient, service, layers, next_turn):
    engine = patient(service, options={"drafts": 3}, layers=layers, num_blocks=80)
    request = engine.add(prompt(300), new_tokens=90)
    engine.run()
    assert engine.computed[request.request_id] > 389, "no draft was rejected"
    assert engine.hit(request.all_token_ids) == next_turn
    for request in churn(engine, 300)[:8]:
        engine.hit([*request.all_token_ids, 1])


def test_a_state_from_before_a_reset_is_not_saved_after_it(shaped, service):
    engine = shaped(service, "hybrid")
    request = engine.add(prompt(50), new_tokens=40)
    while request.num_tokens < 70:
        engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.model.weights = 7
    engine.run()
    assert engine.hit(request.all_token_ids) == 64


def test_a_reset_does_not_wait_for_saves_or_free_their_blocks(shaped, service, monkeypatch):
    engine, copy, go = shaped(service, "mamba", num_blocks=5), Mover.copy, threading.Event()
    monkeypatch.setattr(Mover, "copy", lambda *a, **k: go.wait(60) and copy(*a, **k))
    for number in range(2):
        request = engine.add(prompt(20, number))
        while not request.is_finished():
            engine.step()
        assert engine.scheduler.reset_prefix_cache()
        assert engine.free_blocks == 3 - number
    go.set()
    engine.run()
    assert [engine.hit(prompt(20, number)) for number in range(2)] == [16, 16]


def test_a_load_that_fails_in_one_group_of_one_rank_is_recomputed_once(
    model, service, cleanup, monkeypatch
):
    transfer = transfer_config(service=service.address, prefetch_timeout=10)
    vllm_config = make_config(model, transfer | {"kv_load_failure_policy": "recompute"})
    engine, copy = Engine(vllm_config, ranks=2, layers=SHAPES["hybrid"]["layers"]), Mover.copy
    cleanup.callback(engine.close)
    engine.hit(prompt(100))
    broken = engine.workers[1]._worker.store.core.groups[0].mover
    monkeypatch.setattr(
        Mover, "copy", lambda mover, *a, **k: 1 / 0 if mover is broken else copy(mover, *a, **k)
    )
    assert engine.hit(prompt(100)) == 0
    service.wait_for_no_pins()


def test_events_name_each_group_as_vllms_own_do(model, service, cleanup, monkeypatch):
    cache = {"prefix_cache_retention_interval": None}
    vllm_config = make_config(model, transfer_config(service=service.address), cache=cache)
    vllm_config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine = Engine(vllm_config, layers=[mamba(32, padded=1024), window(40), attention()])
    cleanup.callback(engine.close)
    held = {"CPU": {}, "GPU": {}}

    def publish(batch):
        for event in batch.events:
            blocks = held[event.medium]
            for name in ((event.group_idx, each) for each in event.block_hashes):
                if type(event).__name__ == "BlockRemoved":
                    del blocks[name]
                else:
                    kind = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
                    blocks[name] = event.block_size, *kind

    monkeypatch.setattr(engine.scheduler.kv_event_publisher, "publish", publish)
    engine.add(prompt(70))
    engine.run()
    assert held["CPU"] == held["GPU"]
    assert len(held["CPU"]) == 1 + 4 + 4
    for number, namespace in enumerate(service.admin.engines()[0].namespace_ids):
        service.admin.clear(namespace, ["host"])
        left = {name: kind for name, kind in held["GPU"].items() if name[0] > number}
        wait_until(lambda left=left: engine.run() or held["CPU"] == left)


def test_other_state_dtypes_and_other_scales_miss(patient, service, model, cleanup):
    swapped = mamba()
    swapped.page["dtypes"] = torch.float16, torch.float32
    engines = [patient(service, layers=[layer]) for layer in (mamba(), mamba(), swapped)]
    assert [engine.hit(prompt(50)) for engine in engines] == [0, 48, 0]

    def with_scale(scale):
        transfer = transfer_config(service=service.address, prefetch_timeout=10)
        vllm_config, backend = make_config(model, transfer), SimpleNamespace(get_name=lambda: "A")
        vllm_config.compilation_config.static_forward_context["model.layers.0.attn"] = (
            SimpleNamespace(_v_scale=torch.tensor(scale), get_attn_backend=lambda: backend)
        )
        engine = Engine(vllm_config, layers=[attention(**PACKED)])
        cleanup.callback(engine.close)
        return engine.hit(prompt(50))

    assert [with_scale(0.5), with_scale(0.5), with_scale(0.25)] == [0, 48, 0]


def test_shapes_that_cannot_be_served_rightly_are_refused_at_start(start, service):
    with pytest.raises(ConfigError, match="Pass --enable-prefix-caching"):
        start(service, layers=[mamba(aligned=False)])
    with pytest.raises(ConfigError, match="layers of RSWA"):
        start(service, layers=[attention("RSWA", {"rswa_window": 32})])
    with pytest.raises(ConfigError, match=r"offload_dtype int8 .* is torch\.float32"):
        start(service, offload_dtype="int8", calculate_kv_scales=True)


def test_a_prompt_that_attends_both_ways_is_refused_at_start(model, service):
    vllm_config = make_config(model, transfer_config(service=service.address))
    layers = vllm_config.compilation_config.static_forward_context
    layers["model.layers.0.attn"] = object.__new__(PrefillPrefixLMAttention)
    with pytest.raises(ConfigError, match="not causal"):
        Engine(vllm_config)


@pytest.mark.parametrize(("shape", "length", "cut"), [("hybrid", 129, 1), ("latent", 130, 3)])
def test_a_prompt_that_nixl_cuts_after_its_arrival_keeps_a_token_to_compute(
    shaped, service, shape, length, cut
):
    engine = shaped(service, shape)
    engine.hit(prompt(length))
    engine.forget_device()
    request = engine.add(prompt(length), kv_transfer_params={"do_remote_decode": True})
    # The two releases name it differently.
    nixl = SimpleNamespace(_prefill_backoff=lambda: cut, _num_prefill_backoff_tokens=lambda _: cut)
    nixl.kv_cache_config, nixl.vllm_config = engine.scheduler.kv_cache_config, engine.config
    NixlBaseConnectorScheduler._truncate_request_for_prefill(nixl, request)
    del engine.model.tokens[request.request_id][-cut:]
    engine.run()
    assert engine.began_at[request.request_id] < request.num_prompt_tokens == length - cut
