"""Advice inside requests, and lookups of vLLM's own cache."""

import itertools
import json
import math

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from support.servers import wait_until
from support.vllm_layers import SHAPES
from support.vllm_scheduler import prompt


def ours(**advice):
    return {"kv_transfer_params": {"kvstore": advice}}


def theirs(kind, version="1.0", **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "m", [KvHintAction("a", kind, version, payload)])}


def finish(engine, tokens, new_tokens=1, **options):
    """Runs a request, and returns its prompt with its answer."""
    request = engine.add(tokens, new_tokens, **options)
    engine.run()
    assert request.num_output_tokens == new_tokens
    return list(request.all_token_ids)


def finish_and_evict(service, engine, tokens, new_tokens, **options):
    """In one turn of the engine's loop, so that no prefetch comes between the two."""
    history = finish(engine, tokens, new_tokens, **options)
    engine.forget_device()
    service.admin.clear(None, ["host"])
    return history


def device_tokens(service, engine, tokens, **chain):
    found = service.admin.lookup(tokens, engine=engine.name, **chain)
    return found.device_blocks * found.block_size


def wait_for_advice(service, **counts):
    wait_until(lambda: counts.items() <= service.status()["advice"].items())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_lookup_says_what_a_request_would_hit_in_vllms_own_cache(shaped, service, shape):
    engine, tokens = shaped(service, shape, ranks=2), prompt(230)
    finish(engine, tokens)
    said = device_tokens(service, engine, tokens)
    assert device_tokens(service, engine, tokens, salt="other") == 0
    request = engine.add(tokens)
    engine.run()
    assert said == engine.began_at[request.request_id] == 224
    engine.forget_device()
    found = service.admin.lookup(tokens, engine=engine.name)
    assert (found.device_blocks, found.host_blocks * found.block_size) == (0, 224)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_and_its_answer_come_back_from_redis(shaped, service, looping, shape, is_async):
    loop, engine = looping(lambda: shaped(service, shape, {"is_async": is_async}))
    advice = ours(return_in=4)
    history = loop.call(finish_and_evict, service, engine, prompt(150), 80, **advice)
    turn = history + prompt(20, 1)
    wait_until(lambda: device_tokens(service, engine, turn) == 224)
    assert service.status()["advice"]["active"] == 1
    request = loop.call(engine.add, turn)
    wait_until(request.is_finished)
    assert (engine.began_at[request.request_id], engine.loaded) == (224, set())
    service.wait_for_no_pins()


def test_a_salt_and_an_adapter_come_back_with_their_events(with_events, service, looping, scratch):
    (scratch / "a").mkdir()
    (scratch / "a/adapter_model.bin").write_bytes(b"weights")
    lora = "a", str(scratch / "a")
    loop, engine = looping(lambda: with_events(service))
    options = {"cache_salt": "s", "lora_request": LoRARequest("a", 1, lora[1])}
    loop.call(finish, engine, prompt(40, 1), **options)  # Its weights are known from here on.
    loop.call(engine.events.clear)
    loop.call(finish_and_evict, service, engine, prompt(90), 1, **options, **ours(return_in=4))

    def stored():
        on_gpu = [each for each in engine.events if getattr(each, "medium", None) == "GPU"]
        return [each for each in on_gpu if type(each).__name__ == "BlockStored"]

    wait_until(lambda: len(stored()) == 2)
    assert stored()[0] == stored()[1]
    assert device_tokens(service, engine, prompt(90), salt="s", lora=lora) == 80
    assert device_tokens(service, engine, prompt(90), lora=lora) == 0


def kept_on_device(engine, service, advice, newcomers=1, head=()):
    """Chats of 4 blocks fill vLLM's pool, and newcomers follow. Gives what each chat keeps."""
    chats = [[*head, *prompt(65 - len(head), number)] for number in range(len(advice) + newcomers)]
    for chat, return_in in itertools.zip_longest(chats, advice):
        finish(engine, chat, **{} if return_in is None else ours(return_in=return_in))
    return [device_tokens(service, engine, chat) for chat in chats[: len(advice)]]


@pytest.mark.parametrize(
    ("advice", "newcomers", "kept"),
    [
        ([None, None, None], 1, [0, 64, 64]),
        ([100, 3000, 200], 1, [64, 0, 64]),
        ([3000, 100, "never"], 1, [64, 64, 0]),
        ([100, 200, 3000], 2, [64, 0, 0]),
        # A chat without advice goes in its turn: no sooner, and no later.
        ([100, None, 3000], 1, [64, 64, 0]),
        ([100, None, 3000], 2, [64, 0, 0]),
        ([100, None, None], 1, [0, 64, 64]),
    ],
)
def test_vllm_evicts_the_advised_chat_that_returns_last(patient, service, advice, newcomers, kept):
    engine = patient(service, num_blocks=14)
    assert kept_on_device(engine, service, advice, newcomers) == kept
    assert engine.free_blocks == 13


def test_a_chat_keeps_its_rank_when_its_next_turn_leaves_out_the_answer(patient, service):
    engine, other, chat = patient(service, num_blocks=14), prompt(65, 1), prompt(33)
    finish(engine, other, **ours(return_in=100))
    finish(engine, chat, 17, **ours(return_in=100))
    finish(engine, chat + prompt(32, 2), **ours(return_in="never"))
    finish(engine, prompt(129, 3))
    assert [device_tokens(service, engine, each) for each in (other, chat)] == [64, 0]


def test_a_chat_that_is_over_does_not_take_a_shared_system_prompt_with_it(patient, service):
    engine, system = patient(service, num_blocks=12), prompt(32, 9)
    kept_on_device(engine, service, [100, 200, "never"], 0, system)
    finish(engine, prompt(97, 8))
    assert device_tokens(service, engine, system + prompt(33)) == 64


def test_bad_advice_is_counted_and_fails_nothing(patient, service):
    engine = patient(service)
    values = [-1, 3601, math.nan, True, "5", "\x1b[2J\ud800", [5], {}, None, 2**63]
    bad = [ours(return_in=value) for value in values]
    bad += [ours(), ours(returnin=5), ours(return_in=5, retain=5)]
    bad += [{"kv_transfer_params": {"kvstore": value}} for value in (5, "never", [], {1: 2})]
    bad += [theirs("cpu.retain"), theirs("cpu.release", lease_id=[])]
    bad += [theirs("cpu.retain", lease_id="a", ttl_s=value) for value in (-1, "5", math.nan)]
    for_others = [{"kv_transfer_params": {"other": 1}}]
    for_others += [theirs("gpu.retain", lease_id="a"), theirs("cpu.retain", "2.0", lease_id="a")]
    for options in for_others + bad:
        finish(engine, prompt(40), **options)
    wait_for_advice(service, ignored=len(bad), accepted=0)


def test_a_prompt_shorter_than_a_block_and_an_abort_do_no_harm(patient, service):
    engine = patient(service)
    finish(engine, prompt(5), **ours(return_in=0))
    waiting = engine.add(prompt(90), **ours(return_in=0))
    engine.scheduler.finish_requests(waiting.request_id, type(waiting.status).FINISHED_ABORTED)
    finish(engine, prompt(40), **ours(return_in="never"))
    wait_for_advice(service, accepted=1, ignored=0)


def test_vllms_retain_lasts_through_requests_until_its_own_tenant_releases_it(patient, service):
    engine = patient(service)
    finish(engine, prompt(90), cache_salt="a", **theirs("cpu.retain", lease_id="x", ttl_s=10**6))
    finish(engine, prompt(90), cache_salt="a")
    finish(engine, prompt(5), cache_salt="b", **theirs("cpu.release", lease_id="x"))
    finish(engine, prompt(40, 1), **ours(return_in=600))
    wait_for_advice(service, accepted=2, active=2)
    finish(engine, prompt(5), cache_salt="a", **theirs("cpu.release", lease_id="x"))
    wait_for_advice(service, active=1)


def test_never_leaves_a_shared_start_of_a_window_alone(shaped, service):
    engine, held = shaped(service, "windows"), []
    for number, return_in in enumerate([600, "never"]):
        finish(engine, prompt(400, number), **ours(return_in=return_in))
        wait_for_advice(service, accepted=number + 1)
        held.append(service.status()["advice"]["host_bytes"])
    assert held[1] == 2 * held[0] < service.status()["host"]["used_bytes"]


def test_the_service_hears_once_of_a_requests_whole_prompt_and_its_advice(
    patient, start_service, scratch
):
    service = start_service(trace_file=(trace := scratch / "trace.jsonl"))
    engine, tokens = patient(service), prompt(230)
    finish(engine, tokens[:120])
    finish(engine, tokens, **ours(return_in=30))
    finish(engine, tokens)  # vLLM's own cache has all of this one.
    wait_until(lambda: trace.read_text().count("\n") >= 3)
    first, second, third = map(json.loads, trace.read_text().splitlines())
    assert (second["input_length"], second["return_in"]) == (224, 30)
    assert third["hash_ids"] == second["hash_ids"]
    assert third["hash_ids"][: len(first["hash_ids"])] == first["hash_ids"]
