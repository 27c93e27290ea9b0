"""Erasures and clears reach SGLang's own cache, and its requests are accounted for."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvstore
from support.servers import wait_until

from .conftest import found, prompt, same, wait_for_hit

TOKENS = prompt(330)


@pytest.mark.parametrize(("shape", "ranks"), [("full_attention", 2), ("mamba_hybrid", 1)])
def test_an_erasure_holds_while_the_tenant_has_a_request_running(shape, ranks, models, node, start):
    service, other = node(), node()
    engine = start(models(shape), "--tp-size", ranks, service=service)
    computed = engine.generate(TOKENS, cache_salt="gone")
    engine.generate(TOKENS, cache_salt="stays")
    wait_for_hit(service, TOKENS, 320, salt="stays")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(engine.generate, TOKENS, 600, cache_salt="gone")
        wait_until(lambda: service.status()["savings"]["prompt_tokens"]["device"])
        assert other.admin.erase(salt="gone")["unreached"] == []
        assert not running.done()
        # The running request has its pages locked, and yet they are not hit.
        start_only = engine.generate(TOKENS[:100], cache_salt="gone")
        assert start_only.cached_tokens == 0
        assert len(running.result().tokens) == 600
    assert found(service, TOKENS, salt="gone") < 100
    assert engine.generate(TOKENS, cache_salt="stays").cached_tokens == 320
    again = engine.generate(TOKENS, cache_salt="gone")
    assert again.cached_tokens < 100
    assert same(again, computed)
    wait_for_hit(service, TOKENS, 320, salt="gone")


def test_a_clear_holds_and_another_tenants_erasure_costs_nothing(models, node, start):
    service = node()
    engine = start(models(), service=service)
    engine.generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    assert service.admin.erase(salt="never seen")["nodes"][0]["device_blocks"] == 0
    cleared = service.admin.clear(None, ["device", "host", "remote"])
    assert (cleared["device_pools"], cleared["device_blocks"]) == (1, 20)
    assert engine.generate(TOKENS).cached_tokens == 0
    wait_for_hit(service, TOKENS, 320)


def test_prompt_tokens_are_counted_once_by_their_source(models, node, start):
    service = node()
    engine = start(models(), "--tp-size", 2, service=service, fixed_weights=True)
    engine.generate(TOKENS, cache_salt="s")
    engine.generate(TOKENS, cache_salt="s")
    wait_for_hit(service, TOKENS, 320, salt="s")
    for tiers in (["device"], ["device", "host"]):
        service.admin.clear(None, tiers)
        engine.generate(TOKENS, cache_salt="s")
        service.wait_for_no_pins()
    expected = {"device": 320, "host": 320, "disk": 0, "remote": 320, "computed": 360}
    wait_until(lambda: service.status()["savings"]["prompt_tokens"] == expected)
    assert service.status()["savings"]["saved_seconds"]["device"] > 0
    assert service.status()["tenants"][0]["id"] == kvstore.tenant_id("s")
