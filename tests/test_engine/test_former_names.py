"""Blocks that Redis holds under a namespace's earlier name."""

from dataclasses import replace

import pytest
import torch

import kvstore
from support.blocks import SPEC, fetch, leave_in_redis, tokens
from support.servers import wait_until

RENAMED = replace(SPEC, model="llama", revision="c0", model_names=["chat"])
FORMERLY = replace(RENAMED, formerly={"model": SPEC.model, "revision": SPEC.revision})


def test_they_hit_move_to_the_new_name_and_are_cleared_with_it(open_store, service, redis):
    old = open_store(service)
    leave_in_redis(old, service, keys := old.keys(tokens(6)))
    assert fetch(open_store(service, FORMERLY, read_former_names=False), keys).num_blocks == 0
    new = open_store(service, FORMERLY, "new")
    assert service.admin.lookup(tokens(8), model="chat").num_blocks == 6
    assert "All 6 blocks" in service.admin.explain(token_ids=tokens(6), engine="new")["findings"][0]
    assert fetch(new, keys).from_remote == 6
    wait_until(lambda: redis.client.exists(*(redis.key(new, key) for key in keys)) == 6)
    service.admin.clear(new.namespace, ["device", "host", "remote"])
    assert service.admin.lookup(tokens(6), engine="new").num_blocks == 0


def test_a_chain_may_alternate_between_the_names(open_store, service, redis):
    old, new = open_store(service), open_store(service, FORMERLY)
    keys = old.keys(tokens(6))
    for store, lost in ((old, keys[::2]), (new, keys[1::2])):
        leave_in_redis(store, service, keys)
        assert redis.client.delete(*(redis.key(store, key) for key in lost)) == 3
    assert fetch(new, keys).num_blocks == 6


def test_replicated_kv_needs_no_setting_and_finds_its_released_blocks(service, cleanup):
    groups = [kvstore.LayerGroup(layers=[0], sliding_window=20), kvstore.LayerGroup(layers=[1])]

    def ranks(size, name, **settings):
        config = kvstore.CacheConfig(service=service.address, **settings)
        spec = replace(SPEC, tp_replicated=True, tp_size=size, groups=groups)
        layers = list(torch.ones(2, 4, 16, 24))
        stores = (
            kvstore.TensorStore(replace(spec, tp_rank=n), config, name, layers=layers, layout="mla")
            for n in range(size)
        )
        return list(map(cleanup.enter_context, stores))

    def hit_after_a_save(writer, prompt, reader):
        for group in range(2):
            writer[0].save(writer[0].keys(prompt), range(4), group=group)
        assert writer[0].flush(20).dropped == 0
        service.admin.clear(None, ["host"])
        jobs = [store.prefetch(store.keys(prompt)) for store in reader]
        with jobs[0].result() as hit:
            return hit.num_blocks

    one, two, released = ranks(1, "a"), ranks(2, "b"), ranks(2, "c", legacy_names=True)
    assert released[0].namespace != two[0].namespace == one[0].namespace
    assert hit_after_a_save(two, tokens(4), one) == 4
    assert hit_after_a_save(released, tokens(4, 1), two) == 4


@pytest.mark.parametrize(
    "odd",
    [
        {"formerly": {"dtype": "float32"}},
        {"model_names": "chat"},
        {"formerly": "old"},
        {"formerly": {"model": 1}},
    ],
)
def test_a_spec_refuses_odd_names(odd):
    with pytest.raises(ValueError, match=next(iter(odd))):
        replace(SPEC, **odd)
