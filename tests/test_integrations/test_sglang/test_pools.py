"""SGLang's own hashes and pools, for what no engine can run on a CPU."""

from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

import kvstore
from kvstore.integrations.sglang.pools import attention_pool

from .conftest import prompt

SIZES = {"layer_num": 2, "device": "cpu", "enable_memory_saver": False}


@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize("salt", [None, "ü"])
@pytest.mark.parametrize("lora", [None, ("name", "/path")])
def test_our_keys_are_sglangs(page, salt, lora):
    tokens = [*prompt(200), 2**32 - 1] * 2
    extra_key = lora and LoRARef.deterministic_id(*lora)
    key = RadixKey(array("q", tokens), extra_key, cache_salt=salt).page_aligned(page)
    ours = kvstore.block_keys(tokens, page, "sglang", salt=salt, lora=lora)
    assert [each.hex() for each in ours] == get_storage_hash_str(key, None, page)


def heads(layout, dtype=torch.bfloat16, kind=memory_pool.MHATokenToKVPool):
    pool = kind(256, 64, dtype, 2, 32, v_head_dim=16, kv_cache_layout=layout, **SIZES)
    return pool, [*pool.k_buffer, *pool.v_buffer]


def latent_with_index():
    widths = {"qk_rope_head_dim": 64, "index_head_dim": 128, "kv_cache_dim": 576}
    pool = memory_pool.DSATokenToKVPool(
        256,
        64,
        512,
        torch.bfloat16,
        index_buf_size=256,
        skip_topk_layers=[False, True],
        **widths,
        **SIZES,
    )
    return pool, [*pool.kv_buffer, pool.index_k_with_scale_buffer[0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: heads("nhd"),
        lambda: heads("hnd"),
        lambda: heads("nhd", torch.float8_e4m3fn),
        latent_with_index,
    ],
    ids=["nhd", "hnd", "fp8", "dsa"],
)
def test_a_page_comes_back_whole_and_touches_no_other(make, service):
    pool, buffers = make()
    pages = [each.view(torch.uint8).view(5, -1) for each in buffers]
    for each in pages:
        each.random_()
    expected = [each.clone() for each in pages]
    for each in expected:
        each[3] = each[1]
    found = attention_pool("kv", pool, {0: 0, 1: 1}, 64)
    spec = kvstore.KVSpec(model="m", revision="1", num_layers=2, dtype="bfloat16")
    config = kvstore.CacheConfig(service=service.address, block_size=64)
    layers = list(found.layers.values())
    with kvstore.TensorStore(spec, config, layers=layers, layout=found.layout) as store:
        keys = store.keys(range(64))
        store.save(keys, [1]).wait()
        with store.prefetch(keys).result() as hit:
            store.load(hit, [3]).wait()
    assert all(map(torch.equal, pages, expected))


def test_a_pool_that_we_do_not_know_is_refused_by_name():
    with pytest.raises(kvstore.ConfigError, match="its KV cache is a SimpleNamespace"):
        attention_pool("kv", SimpleNamespace(), {0: 0}, 16)
    pool, _ = heads("nhd")
    pool.k_scale_buffer = [torch.ones(1)]
    with pytest.raises(kvstore.ConfigError, match="keeps scales beside the pages"):
        attention_pool("kv", pool, {0: 0}, 64)
