"""Erasures during a call, and what a call reports."""

import pytest

import kvstore
from support.models import GREEDY, PROMPT, make_model
from support.servers import wait_until


@pytest.mark.parametrize("kind", ["llama", "bamba"])
def test_a_call_that_an_erasure_overtakes_saves_nothing(wrap, service, kind):
    cached, salt, replies = wrap(make_model(kind)), f"leaves {kind}", []

    def erase(*_):
        hook.remove()
        replies.append(service.admin.erase(salt))

    hook = cached.model.register_forward_hook(erase)
    hits = []
    for _ in range(3):
        cached.generate(PROMPT, salt=salt, **GREEDY)
        cached.store.flush()
        hits.append(cached.last_hit.num_tokens)
    assert (hits, replies[0]["unreached"]) == ([0, 0, 64], [])

    def reported():
        tenants = {each["id"]: each["prompt_tokens"] for each in service.status()["tenants"]}
        counts = tenants.get(kvstore.tenant_id(salt), {})
        return sum(counts.values()) >= 3 * PROMPT.shape[1] and counts

    assert wait_until(reported)["computed"] == 3 * PROMPT.shape[1] - 64
