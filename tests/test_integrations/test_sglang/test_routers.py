"""Routers and operators use the same calls as for vLLM."""

import json

import pytest

import kvstore

from .conftest import prompt, same, wait_for_hit

TOKENS = prompt(330)


def test_lookup_prefetch_pin_and_why_take_tokens(models, node, launch, redis):
    here, there = node(), node()
    first = launch(models(), service=here)
    second = launch(models(), "--served-model-name", "tiny", service=there, name="second")
    computed = first.__enter__().generate(TOKENS)
    wait_for_hit(here, TOKENS, 320)
    second.__enter__()

    with kvstore.Client(there.address) as router:
        found = router.lookup(TOKENS, model="tiny")
        assert (found.host_blocks, found.num_blocks) == (0, 20)
        hint = router.prefetch(TOKENS, engine="second", tier="device", timeout=10).result()
        assert (hint.num_tokens, hint.tier) == (320, "host")
        assert "takes no hints into its own cache" in hint.detail
        with pytest.raises(ValueError, match="only SGLang can make its keys"):
            router.lookup(TOKENS, engine="second", media=[("image", 0, 16)])
    given = "--engine", "second", "--tokens", json.dumps(TOKENS)
    assert there.cli("pin", *given).returncode == 0
    assert there.status()["host"]["pinned_bytes"] > 0
    assert "All 20 blocks are stored" in there.cli("why", *given).stdout

    redis.kill()
    loaded = second.generate(TOKENS)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)


def test_the_mode_turns_saves_and_loads_off(models, node, start):
    service = node()
    engine = start(models(), service=service, fixed_weights=True)
    engine.generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    assert service.cli("mode", "off").returncode == 0
    engine.forget_device_cache()
    assert engine.generate(TOKENS + prompt(99, seed=1)).cached_tokens == 0
    engine.forget_device_cache()
    assert service.status()["host"]["blocks"] == 20


def test_data_parallel_replicas_are_engines_of_their_own(models, node, start):
    service = node()
    engine = start(models(), "--dp-size", 2, service=service, name="e")
    assert sorted(each["name"] for each in service.status()["engines"]) == ["e_dp0", "e_dp1"]
    computed = engine.generate(TOKENS, routed_dp_rank=0)
    wait_for_hit(service, TOKENS, 320, engine="e_dp1")
    loaded = engine.generate(TOKENS, routed_dp_rank=1)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 32}, "block_size is for SGLang to decide: use --page-size"),
        ({"redis_uri": "redis://x"}, "did you mean 'redis_url'"),
    ],
)
def test_what_cannot_work_is_refused_at_start(settings, message, models, launch):
    engine = launch(models(), **settings | {"name": "e"})
    with pytest.raises(RuntimeError):
        engine.__enter__()
    assert message in engine.log
