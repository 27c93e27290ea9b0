"""Small models of real architectures in a real engine, with a real Redis."""

import random

import pytest

from support.vllm_models import SmallEngine
from support.vllm_server import transfer_config

pytestmark = pytest.mark.timeout(600)

# With its CPU kernel for RoPE, vLLM's MLA disagrees with itself and with transformers.
PLAIN_ROPE = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


def one_block_a_step(tokens):
    """vLLM's CPU scan crashes on a step that passes a block's end."""
    return {"enable_prefix_caching": True, "max_num_batched_tokens": tokens}


# The engine's options, the layers stored in each group, and the blocks that a hit of 256 needs.
MODELS = {
    "deepseek_v2": (PLAIN_ROPE, [2], 16),
    "gemma3_text": ({"speculative_config": NGRAM, "max_num_batched_tokens": 100}, [1, 1, 1], 12),
    "gemma3n_text": ({"kv_sharing_fast_prefill": True}, [1, 1], 10),
    "mamba2": (one_block_a_step(32), [2], 1),
    "falcon_h1": (one_block_a_step(64), [2, 2], 5),
}


@pytest.mark.parametrize("kind", MODELS)
def test_logprobs_are_the_same_after_a_round_trip_through_redis(service, scratch, cleanup, kind):
    options, layers, needed_blocks = MODELS[kind]
    transfer = transfer_config(service=service.address, prefetch_timeout=60)
    engine = cleanup.enter_context(SmallEngine(kind, scratch / kind, transfer, **options))
    assert engine.stored_layers() == layers

    def from_redis(prompt, **options):
        service.wait_for_no_pins()
        service.admin.clear(None, ["host"])
        return engine.generate(prompt, **options)

    prompt = random.Random(0).choices(range(1000), k=266)
    tokens, logprobs, cached = engine.generate(prompt, 60)
    assert cached == 0
    same = pytest.approx(logprobs[:4], abs=1e-4)
    assert from_redis(prompt) == (tokens[:4], same, 256)
    assert service.status()["remote"]["hit_blocks"] == needed_blocks
    if kind != "deepseek_v2":  # On a CPU, vLLM turns its prefix cache off for latent attention.
        assert from_redis(prompt, hinted=True) == (tokens[:4], same, 256)
        assert engine.metric("vllm:external_prefix_cache_hits") == 256

    turn = prompt + tokens + prompt[:5]
    *answer, cached = engine.generate(turn, salt="computed")
    assert cached == 0
    assert from_redis(turn) == (answer[0], pytest.approx(answer[1], abs=1e-4), 320)
    if "speculative_config" in options:
        assert engine.metric("vllm:spec_decode_num_accepted_tokens")

    # The answer does depend on what is loaded, in every group.
    for group in range(len(layers)):
        _, wrong, cached = from_redis(prompt, unloaded_group=group)
        assert (cached, wrong == same) == (256, False)


@pytest.mark.parametrize("kind", ["deepseek_v2", "gemma3_text"])
def test_logprobs_are_close_after_a_round_trip_as_8_bit_codes(service, scratch, cleanup, kind):
    settings = {"offload_dtype": "int8", "calculate_kv_scales": True, "prefetch_timeout": 60}
    transfer = transfer_config(service=service.address, **settings)
    options = {"dtype": "bfloat16"} | (PLAIN_ROPE if kind == "deepseek_v2" else {})
    engine = cleanup.enter_context(SmallEngine(kind, scratch / kind, transfer, **options))
    prompt = random.Random(0).choices(range(1000), k=266)
    _, (exact,), _ = engine.generate(prompt, 1)
    service.admin.clear(None, ["host"])
    close = pytest.approx([exact], abs=0.1)
    assert engine.generate(prompt, 1)[1:] == (close, 256)
    assert engine.generate(prompt, 1, unloaded_group=-1)[1] != close
