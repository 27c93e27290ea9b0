"""Latent attention, windows, recurrent state and shared KV, each through a real Redis."""

import pytest
import torch
import transformers

import kvstore
from kvstore.integrations.transformers import model, parts, staged
from kvstore_kernels.mover import Mover
from support.models import GREEDY, LOGITS, PROMPT, assert_same_logits, make_model, record_steps

# Elements in one layer's block of 16 tokens, or in its state.
KV, LATENT, INDEX = 16 * 2 * 2 * 16, 16 * (24 + 8), 16 * 12
MAMBA, MAMBA2, DELTA = 128 * (4 + 8), 144 * 4 + 128 * 8, 64 * 4 + 4 * 8 * 8
# What a hit of 4 blocks loads. A window of 24 tokens lies in 2 of them.
LOADED = {
    "deepseek_v2": 3 * 4 * LATENT,
    "deepseek_v3": 3 * 4 * LATENT,
    "deepseek_v32": 3 * 4 * (LATENT + INDEX),
    "mistral": 3 * 2 * KV,
    "gemma2": (2 + 4 + 2) * KV,
    "gemma3_text": (2 + 4 + 2) * KV,
    "gemma3n_text": (2 + 4) * KV,
    "mamba": 3 * MAMBA,
    "mamba2": 3 * MAMBA2,
    "bamba": 2 * MAMBA2 + 4 * KV,
    "jamba": 2 * MAMBA + 4 * KV,
    "qwen3_next": 2 * DELTA + 4 * KV,
    "falcon_h1": 3 * (MAMBA2 + 4 * KV),
}
SINGLE_STEPS = ("mamba", "jamba")
SHORT = LOGITS | {"max_new_tokens": 4}


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(staged, "_STAGED_TOKENS", 48)


@pytest.mark.parametrize("kind", LOADED)
def test_a_prefix_from_redis_gives_the_same_logits_and_zeros_would_not(
    wrap, leave_in_redis, loaded, monkeypatch, kind
):
    plain = make_model(kind)
    expected = plain.generate(PROMPT, **LOGITS)
    assert_same_logits(leave_in_redis(wrap(plain), PROMPT, **LOGITS), expected)
    fresh = wrap(make_model(kind))
    steps = record_steps(fresh.model)
    assert_same_logits(leave_in_redis(fresh, PROMPT, **LOGITS), expected)
    assert fresh.last_hit.from_remote == 4
    assert sum(loaded) == 4 * LOADED[kind]
    assert (steps[0], sum(steps)) == (1 if kind in SINGLE_STEPS else 6, 6 + 19)

    # The next turn starts from a block of generated tokens, and passes another block's end.
    turn = torch.cat([expected.sequences, PROMPT[:, :19]], dim=1)
    assert_same_logits(fresh.generate(turn, **SHORT), plain.generate(turn, **SHORT))
    assert fresh.last_hit.from_remote == 5

    blank = wrap(plain)
    monkeypatch.setattr(Mover, "copy", lambda *_, **__: None)
    first = blank.generate(PROMPT, **LOGITS | {"max_new_tokens": 1}).logits[0]
    assert blank.last_hit.num_blocks == 4
    assert not torch.allclose(first, expected.logits[0], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", ["gemma3n_text", "deepseek_v32", "falcon_h1", "mamba"])
def test_short_prompts_beams_and_chunks(wrap, kind):
    cached, few = wrap(plain := make_model(kind)), GREEDY | {"max_new_tokens": 3}
    for length, options, hit in (
        (1, {}, 0),
        (15, {"prefill_chunk_size": 4}, 0),
        (16, {}, 0),
        (17, {}, 1),
        (40, {"num_beams": 2}, 1),
        (70, {"prefill_chunk_size": 7}, 2),
        (66, {"num_beams": 2}, 4),
    ):
        prompt, beams = PROMPT[:, :length], options.get("num_beams", 1)
        expected = plain.generate(prompt, num_beams=beams, **few)
        assert torch.equal(cached.generate(prompt, **few | options), expected)
        assert cached.last_hit.num_blocks == hit


@pytest.mark.parametrize(
    ("mode", "size", "hits"),
    [("align", 16, [0, 64]), ("all", 16, [48, 64]), ("all", 32, [32, 64]), ("none", 16, [0, 0])],
)
def test_a_hit_ends_where_a_state_was_saved(wrap, redis, mode, size, hits):
    plain = make_model("bamba")
    cached = wrap(plain, mamba_cache_mode=mode, mamba_block_size=size)
    cached.generate(PROMPT, **SHORT)
    for length, hit in zip((60, 70), hits, strict=True):
        prompt = PROMPT[:, :length]
        assert_same_logits(cached.generate(prompt, **SHORT), plain.generate(prompt, **SHORT))
        assert cached.last_hit.num_tokens == hit
    cached.store.flush()
    assert bool(redis.first_parts()) == (mode != "none")


def test_a_hit_gives_way_if_too_many_single_steps_would_follow(wrap, monkeypatch):
    monkeypatch.setattr(model, "_MOST_SINGLE_STEPS", 20)
    cached = wrap(plain := make_model("mamba"))
    cached.generate(PROMPT[:, :20], **SHORT)
    steps = record_steps(plain)
    output = cached.generate(PROMPT, **SHORT)
    assert (cached.last_hit.num_blocks, steps[0]) == (0, 64)
    assert_same_logits(output, plain.generate(PROMPT, **SHORT))


@pytest.mark.parametrize("kind", ["bamba", "jamba"])
def test_a_16_bit_hybrid_repeats_itself_exactly(wrap, kind):
    cached = wrap(make_model(kind).bfloat16())
    cold, steps = cached.generate(PROMPT, **SHORT), record_steps(cached.model)
    assert_same_logits(cached.generate(PROMPT, **SHORT), cold, tolerance=0)
    assert (cached.last_hit.from_host, steps[0]) == (4, 1 if kind in SINGLE_STEPS else 6)


def test_a_hybrid_with_compressed_lower_tiers_has_its_own_blocks(wrap):
    plain = make_model("falcon_h1", initializer_range=0.1).bfloat16()
    lossy = wrap(plain, config={"offload_dtype": "int8", "calculate_kv_scales": True})
    cold, warm = (lossy.generate(PROMPT, **SHORT).logits[0] for _ in range(2))
    assert lossy.last_hit.from_host == 4
    assert 0 < (warm - cold).norm() < 0.05 * cold.norm()
    exact = wrap(plain)
    exact.generate(PROMPT, **SHORT)
    assert exact.last_hit.num_blocks == 0


def test_a_cache_that_we_do_not_understand_is_refused(wrap, monkeypatch):
    for options in ({"mamba_cache_mode": "some"}, {"mamba_block_size": 24}):
        with pytest.raises(kvstore.ConfigError, match=next(iter(options))):
            wrap(make_model("mamba2"), **options)
    with pytest.raises(ValueError, match="not causal"):
        wrap(make_model("gemma3_text", use_bidirectional_attention=True))
    with pytest.raises(ValueError, match="transformers' own cache"):
        wrap(make_model("rwkv"))

    class RicherLayer(transformers.DynamicLayer):
        pass

    kinds = transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING
    monkeypatch.setitem(kinds, "full_attention", RicherLayer)
    with pytest.raises(ValueError, match="layer 1 of Gemma2ForCausalLM has a RicherLayer"):
        wrap(make_model("gemma2"))


def test_windows_are_refused_under_a_transformers_that_would_fail_on_them(wrap, monkeypatch):
    monkeypatch.setattr(parts, "_RELEASE", (5, 18))
    with pytest.raises(ValueError, match=r"sliding windows, which need transformers 5\.19"):
        wrap(make_model("gemma2"))
    plain = make_model()
    assert torch.equal(wrap(plain).generate(PROMPT, **GREEDY), plain.generate(PROMPT, **GREEDY))
