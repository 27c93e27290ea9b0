"""Engines of different tensor-parallel sizes, sharing blocks under `store_tp_size`."""

from dataclasses import replace

import pytest
import torch

import kvstore
from kvstore.engine.scales import Scales
from support.blocks import SPEC, tokens, wipe

BLOCKS = 5


def whole_model(heads):
    """[layer, block, K or V, token, head, dim], with every value in its own place."""
    generator = torch.Generator().manual_seed(heads)
    return torch.randn(2, BLOCKS, 2, 16, heads, 32, generator=generator).half()


def specs(size, heads):
    own = max(heads // size, 1)
    each = replace(SPEC, num_kv_heads=own, total_kv_heads=heads, tp_size=size)
    return [replace(each, tp_rank=rank) for rank in range(size)]


def share_of(spec, heads):
    first = spec.tp_rank * heads // spec.tp_size
    return whole_model(heads)[..., first : first + spec.num_kv_heads, :]


@pytest.fixture
def ranks(open_store, service):
    def ranks(size, heads, **settings):
        name = f"tp{size}"
        return [open_store(service, spec, name, **settings) for spec in specs(size, heads)]

    return ranks


def commit(stores, heads):
    for store in stores:
        with store.allocate(BLOCKS) as lease:
            for layer, values in zip(store.layers, share_of(store.spec, heads), strict=True):
                layer[lease.block_ids] = values
            store.commit(store.keys(tokens(BLOCKS)), lease)
        assert store.flush(20).dropped == 0


def prefetch(stores):
    """What each rank then has."""
    for store in stores:
        wipe(store)
    jobs = [store.prefetch(store.keys(tokens(BLOCKS)), timeout=20) for store in stores]
    found = []
    for store, job in zip(stores, jobs, strict=True):
        with job.result() as lease:
            found.append(torch.stack([layer[lease.block_ids] for layer in store.layers]))
    return found


@pytest.mark.parametrize(
    ("heads", "stored", "writer", "reader"),
    [(8, 4, 1, 4), (8, 4, 4, 2), (8, 4, 2, 1), (6, 6, 2, 3), (2, 8, 4, 1), (2, 8, 1, 4)],
)
def test_what_one_size_saved_hits_on_another(ranks, service, redis, heads, stored, writer, reader):
    commit(ranks(writer, heads, store_tp_size=stored), heads)
    assert len(redis.client.keys("*:0")) == BLOCKS * min(heads, stored)
    service.admin.clear(None, ["host"])
    stores = ranks(reader, heads, store_tp_size=stored)
    for store, found in zip(stores, prefetch(stores), strict=True):
        assert torch.equal(found, share_of(store.spec, heads))


def test_an_engine_of_that_very_size_needs_no_setting(ranks):
    commit(ranks(2, 4), 4)
    assert torch.equal(prefetch(ranks(1, 4, store_tp_size=2))[0], whole_model(4))
    assert prefetch(ranks(4, 4))[0].numel() == 0


def test_a_hit_ends_where_any_shard_does_and_a_hint_brings_all(ranks, service, redis):
    (store,) = stores = ranks(1, 4, store_tp_size=4)
    commit(stores, 4)
    service.admin.clear(None, ["host"])
    last = service.admin.engines()[0].namespace_ids[-1]
    assert redis.client.delete(f"kvstore:v1:{last}:{{{store.keys(tokens(4))[3].hex()}}}:0")
    wipe(store)
    done = service.admin.prefetch(tokens(BLOCKS), engine="tp1", tier="device").result()
    assert (done.tier, done.num_blocks) == ("device", 3)
    with store.prefetch(store.keys(tokens(3))).result() as lease:
        assert torch.equal(store.layers[1][lease.block_ids], whole_model(4)[1, :3])


def test_a_chain_longer_than_the_arena_streams_through_it(open_store, start_service, redis):
    small = start_service(redis_url=redis.url, host_memory=6 * 8192)
    store = open_store(small, specs(1, 4)[0], store_tp_size=2)
    commit([store], 4)
    small.admin.clear(None, ["host"])
    assert torch.equal(prefetch([store])[0], whole_model(4))


@pytest.mark.parametrize("calibrated", [False, True])
def test_8_bit_shards_take_their_own_heads_scales(ranks, scratch, calibrated):
    largest = whole_model(4).float().abs().amax((1, 3, 5))[..., None]
    Scales(largest / 127, "int8", {}).save(scratch / "scales")
    scales = {"kv_scales": scratch / "scales"} if calibrated else {"calculate_kv_scales": True}
    settings = {"store_tp_size": 4, "offload_dtype": "int8"} | scales
    commit(ranks(2, 4, **settings), 4)
    error = (prefetch(ranks(1, 4, **settings))[0].float() - whole_model(4)).abs().amax((1, 3, 5))
    assert (error > 0).all()
    assert (error < 0.6 * largest[..., 0] / 127).all()


ORDERS = {
    "kv,token,head,dim": lambda pool: pool,
    "kv,head,token,dim": lambda pool: list(pool.transpose(2, 3).transpose(0, 1).contiguous()),
    "head,token,k and v": lambda pool: pool.permute(0, 3, 2, 1, 4).flatten(3).contiguous(),
}


@pytest.mark.parametrize("layout", ORDERS)
def test_tensor_stores_share_a_window_and_full_attention(service, cleanup, layout):
    config = kvstore.CacheConfig(service=service.address, store_tp_size=4)
    groups = [kvstore.LayerGroup(layers=[0], sliding_window=20), kvstore.LayerGroup(layers=[1])]

    def open_rank(spec, pools):
        layers = [ORDERS[layout](pool.contiguous()) for pool in pools]
        spec, name = replace(spec, groups=groups), f"tp{spec.tp_size}"
        store = kvstore.TensorStore(spec, config, name, layers=layers, layout=layout)
        return cleanup.enter_context(store), layers

    for spec in specs(2, 4):
        store, _ = open_rank(spec, share_of(spec, 4))
        for group in range(2):
            store.save(store.keys(tokens(BLOCKS)), range(BLOCKS), group=group)
        assert store.flush(20).dropped == 0
    store, layers = open_rank(specs(1, 4)[0], torch.zeros_like(whole_model(4)))
    with store.prefetch(store.keys(tokens(BLOCKS))).result() as hit:
        for group in range(2):
            store.load(hit, hit.positions(group), group=group).wait()
    expected = whole_model(4)
    expected[0, :3] = 0
    torch.testing.assert_close(layers, [ORDERS[layout](each) for each in expected], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("spec", "layout", "group", "message"),
    [
        ({"tp_size": 3}, "kv,token,head,dim", {}, "size, 3, does not divide it"),
        ({"tp_size": 1}, "flash", {}, "the layout 'flash'"),
        ({"tp_size": 1}, "kv,head,token,dim", {}, "is not blocks of kv,head,token,dim with head=6"),
        ({"tp_size": 1}, "kv,token,head,dim", {}, "6 KV heads cannot be shared out"),
        ({"total_kv_heads": 8}, "kv,token,head,dim", {}, "with 6 KV heads each do not hold 8"),
        ({"tp_size": 2}, "kv,token,head,dim", {"recurrent": True}, "a recurrent state"),
    ],
)
def test_what_cannot_be_cut_by_head_is_refused(spec, layout, group, message):
    groups = [kvstore.LayerGroup(layers=[0, 1], **group)]
    spec = replace(SPEC, num_kv_heads=6, groups=groups, **spec)
    config = kvstore.CacheConfig(store_tp_size=4)
    with pytest.raises(kvstore.ConfigError, match=f"store_tp_size 4 .*{message}"):
        kvstore.TensorStore(spec, config, "x", layers=list(whole_model(6)), layout=layout)
