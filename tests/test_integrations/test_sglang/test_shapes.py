"""Each shape of model gives the same logprobs after a round trip through Redis."""

import pytest

import kvstore

from .conftest import prompt, same, wait_for_hit

POOLS = {
    "full_attention": ["kv"],
    "latent_attention": ["kv"],
    "sliding_window": ["kv", "swa"],
    "mamba_hybrid": ["kv", "mamba"],
}
FAULTY = "support.sglang_linkers.Faulty"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("shape", POOLS)
def test_a_fresh_engine_on_another_service_computes_only_the_tail(
    shape, ranks, models, node, launch, redis
):
    model, here, there = models(shape), node(), node()
    flags = "--tp-size", ranks
    first = launch(model, *flags, service=here)
    second = launch(model, *flags, service=there, linker=FAULTY, fixed_weights=True)
    tokens = prompt(330)
    computed = first.__enter__().generate(tokens)
    assert computed.cached_tokens == 0
    wait_for_hit(here, tokens, 320)

    loaded = second.__enter__().generate(tokens)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)
    there.wait_for_no_pins()
    copies = 1 if shape == "latent_attention" else ranks
    namespaces = {key.split(b":")[2] for key in redis.first_parts()}
    assert len(namespaces) == copies * len(POOLS[shape])

    for pool in POOLS[shape]:
        second.forget_device_cache()
        second.generate(prompt(700, seed=1))  # Over what the last load left in the pools.
        second.forget_device_cache()
        broken = second.generate(tokens, rid=f"{pool}-left-out")
        assert broken.cached_tokens == 320
        assert not same(broken, computed)


@pytest.mark.parametrize("shape", POOLS)
def test_a_chat_loads_only_what_the_device_lacks_after_a_prefill_in_chunks(
    shape, models, node, launch
):
    model, here, there = models(shape), node(), node()
    first = launch(model, "--chunked-prefill-size", 128, service=here)
    second = launch(model, service=there, linker=FAULTY)
    tokens = prompt(650)
    computed = first.__enter__().generate(tokens)
    wait_for_hit(here, tokens, 640)
    second.__enter__().generate(tokens[:257], new_tokens=1)
    loaded = second.generate(tokens)
    assert loaded.meta_info["cached_tokens_details"]["device"] == 256
    assert loaded.cached_tokens == 640
    assert same(loaded, computed)


@pytest.mark.parametrize(("shape", "hit"), [("full_attention", 320), ("mamba_hybrid", 256)])
def test_ranks_agree_on_a_shorter_hit_when_one_has_lost_a_block(
    shape, hit, models, node, launch, redis
):
    model, here, there = models(shape), node(), node()
    flags = "--tp-size", 2
    first, second = launch(model, *flags, service=here), launch(model, *flags, service=there)
    tokens = prompt(650)
    first.__enter__().generate(tokens[:257], new_tokens=1)  # It leaves a state there.
    computed = first.generate(tokens)
    wait_for_hit(here, tokens, 640)
    namespace = here.status()["engines"][0]["namespace_ids"][-len(POOLS[shape])]
    lost = kvstore.block_keys(tokens, algo="sglang")[20]
    redis.lose(namespace, lost)
    loaded = second.__enter__().generate(tokens)
    assert loaded.cached_tokens == hit
    assert same(loaded, computed)
    there.wait_for_no_pins()


def test_the_state_at_the_end_of_a_shared_prefix_is_saved(models, node, launch):
    model, here, there = models("mamba_hybrid"), node(), node()
    first, second = launch(model, service=here), launch(model, service=there)
    chats = [prompt(260) + prompt(100, seed) for seed in (1, 2, 3)]
    first.__enter__().generate(chats[0])
    wait_for_hit(here, chats[0], 320)
    first.generate(chats[1])
    wait_for_hit(here, chats[2], 256)
    loaded = second.__enter__().generate(chats[2])
    assert loaded.cached_tokens == 256
    assert same(loaded, first.generate(chats[2]))


def test_two_ranks_and_one_share_with_store_tp_size(models, node, launch):
    here, there = node(), node()
    first = launch(models(), "--tp-size", 2, service=here, store_tp_size=2)
    second = launch(models(), service=there, store_tp_size=2)
    tokens = prompt(330)
    computed = first.__enter__().generate(tokens)
    wait_for_hit(here, tokens, 320)
    loaded = second.__enter__().generate(tokens)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)


def test_8_bit_lower_tiers_take_about_half_the_room(models, node, start):
    service, tokens = node(), prompt(330)
    settings = {"offload_dtype": "int8", "calculate_kv_scales": True, "fixed_weights": True}
    engine = start(models(), "--dtype", "bfloat16", service=service, **settings)
    computed = engine.generate(tokens, new_tokens=1)
    wait_for_hit(service, tokens, 320)
    lossless = 320 * 2 * 2 * 2 * 32 * 2
    assert service.status()["host"]["used_bytes"] < 0.6 * lossless
    engine.forget_device_cache()
    loaded = engine.generate(tokens, new_tokens=1)
    assert loaded.cached_tokens == 320
    assert loaded.logprobs == pytest.approx(computed.logprobs, abs=0.1)


def test_prompts_around_a_pages_end_leave_a_token_to_compute(models, node, start):
    service = node()
    engine = start(models(), service=service, fixed_weights=True)
    lengths = 1, 15, 16, 17, 32, 33
    computed = [engine.generate(prompt(length, length), new_tokens=1) for length in lengths]
    wait_for_hit(service, prompt(33, 33), 32)
    engine.forget_device_cache()
    loaded = [engine.generate(prompt(length, length), new_tokens=1) for length in lengths]
    assert [each.cached_tokens for each in loaded] == [0, 0, 0, 16, 16, 32]
    assert all(map(same, loaded, computed))
