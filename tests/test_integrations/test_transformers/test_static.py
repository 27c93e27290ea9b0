"""The static cache, in transformers' own `generate` and over the store."""

import pytest
import torch

import kvstore
from kvstore.engine.scales import Scales
from kvstore.integrations.transformers import CachedModel, StaticKVCache
from kvstore_kernels.mover import Mover
from support.models import (
    GREEDY,
    LOGITS,
    PROMPT,
    assert_same_logits,
    make_model,
    pad_left,
    record_steps,
)

SIZES = {"max_batch_size": 3, "max_cache_len": 128}
INT8 = {"kv_cache_dtype": "int8", "calculate_kv_scales": True}
ROWS = (PROMPT[0], PROMPT[0, 5:42], PROMPT[0, 9:10])
SHORT = LOGITS | {"max_new_tokens": 4}


def write_scales(path, scale, layers=3, **identity):
    Scales(torch.full((layers, 2, 2, 1), scale), "int8", identity).save(path)
    return {"kv_cache_dtype": "int8", "kv_scales": path}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "deepseek_v3", "mistral", "gemma3n_text"])
def test_a_padded_batch_from_redis_gives_the_same_logits(wrap, leave_in_redis, kind):
    model, batch = make_model(kind), pad_left(*ROWS)
    expected = model.generate(**batch, **LOGITS)
    alone = StaticKVCache(model, **SIZES)
    assert_same_logits(model.generate(**batch, cache=alone, **LOGITS), expected)
    assert_same_logits(leave_in_redis(wrap(model, static={}), **batch, **LOGITS), expected)

    # In another order and with other padding, each row has its own hit, with generated tokens.
    turns = [
        torch.cat([ROWS[at], expected.sequences[at, 70:][:n]])
        for at, n in ((2, 17), (0, 0), (1, 20))
    ]
    fresh, batch = wrap(model, static={}), pad_left(*turns)
    expected, steps = model.generate(**batch, **SHORT), record_steps(model)
    assert_same_logits(fresh.generate(**batch, **SHORT), expected)
    assert [hit.from_remote for hit in fresh.last_hits] == [1, 4, 3]
    assert sum(steps) == (2 + 6 + 9) + 3 * 3


def test_a_lossless_static_cache_and_the_pool_share_blocks(wrap, leave_in_redis):
    model = make_model()
    leave_in_redis(wrap(model, static={}), **pad_left(PROMPT[0, :40], PROMPT[0, 3:]))
    for reader, hit in ((wrap(model), 2), (wrap(model, static={}), 4)):
        output = leave_in_redis(reader, PROMPT, **SHORT)
        assert_same_logits(output, model.generate(PROMPT, **SHORT))
        assert reader.last_hit.from_remote == hit


@pytest.mark.parametrize(
    ("dtype", "held", "token_bytes", "error"),
    [
        ("int8", torch.int8, 16 + 4, 0.02),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, 16 + 4, 0.1),
        ("fp8_e5m2", torch.float8_e5m2, 16 + 4, 0.2),
        ("half", torch.float16, 32, 0.002),
    ],
)
def test_a_smaller_dtype_is_really_held_and_stored(
    wrap, leave_in_redis, loaded, monkeypatch, caplog, dtype, held, token_bytes, error
):
    model = make_model(initializer_range=0.1)
    model.config.name_or_path = "not-yet-logged"
    static = {"kv_cache_dtype": dtype, "calculate_kv_scales": held.itemsize == 1}
    cache = StaticKVCache(model, **SIZES | static)
    addresses = [layer.keys.data_ptr() for layer in cache.layers]
    cold = leave_in_redis(wrap(model, cache=cache), PROMPT, **SHORT)
    assert [layer.keys.data_ptr() for layer in cache.layers] == addresses
    assert {each.dtype for layer in cache.layers for each in (layer.keys, layer.values)} == {held}
    assert cache.nbytes == 3 * 128 * 12 * token_bytes
    assert caplog.text.count("lossy") == 1
    exact = model.generate(PROMPT, **SHORT).logits[0]
    assert 0 < (cold.logits[0] - exact).norm() < error * exact.norm()

    fresh = wrap(model, static=static)
    assert_same_logits(fresh.generate(PROMPT, **SHORT), cold, tolerance=error / 4)
    assert fresh.last_hit.from_remote == 4
    assert sum(loaded) == 64 * 12 * token_bytes
    blank = wrap(model, static=static)
    monkeypatch.setattr(Mover, "copy", lambda *_, **__: None)
    assert (blank.generate(PROMPT, **SHORT).logits[0] - exact).norm() > 0.5 * exact.norm()


def test_each_dtype_and_set_of_scales_has_its_own_blocks(wrap, tmp_path):
    model = make_model()
    choices = [
        INT8,
        write_scales(tmp_path / "a.safetensors", 0.1),
        write_scales(tmp_path / "b.safetensors", 0.2),
        INT8 | {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": torch.bfloat16},
        None,
    ]
    for static in choices:
        cached = wrap(model, static=static)
        for hit in (0, 4):
            cached.generate(PROMPT, max_new_tokens=1)
            assert cached.last_hit.num_blocks == hit


def test_calibrated_scales_are_used_and_outliers_saturate(tmp_path):
    model = make_model()
    cache = StaticKVCache(model, **SIZES | write_scales(tmp_path / "s.safetensors", 0.5))
    assert cache.nbytes == 3 * 128 * 12 * 16
    states = torch.tensor([1.1, 1e9, -1e9, 64.0]).repeat(1, 2, 1, 4)
    for held in cache.update(states, states, 0):
        assert held[0, 0, 0, :4].tolist() == [1.0, 63.5, -63.5, 63.5]
    half = StaticKVCache(model, **SIZES, kv_cache_dtype="float16")
    assert half.update(states, states, 0)[0].max() == 65504


@pytest.mark.parametrize("static", [{}, INT8 | {"kv_cache_dtype": "fp8"}])
def test_beams_of_a_padded_batch(wrap, static):
    model, static = make_model(), static | {"max_batch_size": 4}
    options = pad_left(*ROWS[:2]) | GREEDY | {"num_beams": 2, "max_new_tokens": 6}
    alone = {"cache": StaticKVCache(model, **SIZES | static)} if len(static) > 1 else {}
    expected, cached = model.generate(**options, **alone), wrap(model, static=static)
    for hits in ([0, 0], [4, 2]):
        assert torch.equal(cached.generate(**options), expected)
        assert [hit.num_blocks for hit in cached.last_hits] == hits


def test_a_private_service_has_room_for_the_whole_cache():
    model = make_model()
    cache = StaticKVCache(model, max_batch_size=1, max_cache_len=80, **INT8)
    with CachedModel(model, kvstore.CacheConfig(), cache=cache) as cached:
        for _ in range(2):
            cached.generate(PROMPT, max_new_tokens=1)
        assert cached.last_hit.from_host == 4


def test_bad_settings_and_batches_are_refused(wrap, tmp_path):
    model = make_model()
    for settings, message in (
        ({"max_cache_len": 0}, "max_cache_len must be"),
        ({"max_batch_size": True}, "max_batch_size must be"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "none of auto"),
        ({"kv_cache_dtype": torch.uint8}, "none of auto"),
        ({"kv_cache_dtype": "int8"}, "needs scales"),
        ({"calculate_kv_scales": True}, "scales are for"),
        (INT8 | {"kv_scales": tmp_path}, "of one kind"),
        (write_scales(tmp_path / "a.safetensors", 0.1, layers=4), "4 layers"),
        (write_scales(tmp_path / "b.safetensors", 0.1, model="org/other"), "org/other"),
    ):
        with pytest.raises(kvstore.ConfigError, match=message):
            StaticKVCache(model, **SIZES | settings)
    for kind in ("bamba", "deepseek_v32"):
        with pytest.raises(ValueError, match="recurrent state or an index"):
            StaticKVCache(make_model(kind), **SIZES)
    with pytest.raises(ValueError, match="for this model"):
        wrap(make_model(), cache=StaticKVCache(model, **SIZES))
    with pytest.raises(kvstore.ConfigError, match="cache_dtype is int8, but the KV is float32"):
        wrap(model, config={"cache_dtype": "int8"})
    with pytest.raises(ValueError, match="4 rows, with beams, but max_batch_size is 3"):
        wrap(model, static={}).generate(PROMPT, num_beams=4)
