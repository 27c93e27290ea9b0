"""PEFT adapters: the same result as without CachedModel, or a refusal at the start."""

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter

from kvstore.integrations.transformers import adapters
from kvstore.integrations.transformers.adapters import settings_outside_weights
from support.models import LOGITS, PROMPT, assert_same_logits, make_model, pad_left

FEW = LOGITS | {"max_new_tokens": 12}
TARGETS = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "k_proj", "v_proj"]}
INVOCATION = PROMPT[0, 36:39]


def adapt(config, kind="llama", seed=0):
    model = peft.get_peft_model(make_model(kind), config)
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:  # A new adapter changes nothing.
                weight.normal_(std=0.3)
    return model.eval()


def lora(**options):
    return peft.LoraConfig(**TARGETS | options)


def activated(kind="llama"):
    return adapt(lora(alora_invocation_tokens=INVOCATION.tolist()), kind)


def check(cached, prompt, **options):
    """Compares with the model's own output, and gives the hit in blocks."""
    expected = cached.model.generate(prompt, **FEW | options)
    assert_same_logits(cached.generate(prompt, **FEW | options), expected)
    return cached.last_hit.num_blocks


def test_an_activated_lora_reuses_only_what_precedes_its_last_invocation(wrap):
    cached = wrap(activated())
    second_turn = torch.cat([PROMPT[0], INVOCATION, PROMPT[0, :9]])[None]
    hits = [check(cached, prompt) for prompt in (PROMPT, second_turn, second_turn, PROMPT)]
    assert hits == [0, 2, 4, 2]
    assert check(cached, PROMPT[:, :35]) == 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"prefill_chunk_size": 8}), ("llama", {"use_cache": False}), ("bamba", {})],
)
def test_an_activated_lora_whose_prompt_runs_in_pieces(wrap, kind, options):
    cached = wrap(activated(kind))
    prompts = (PROMPT[:, :35], PROMPT, PROMPT[:, :35])
    assert [check(cached, prompt, **options) for prompt in prompts] == [0, 0, 2]


def test_an_activated_lora_in_a_batch_or_with_given_offsets(wrap):
    cached = wrap(activated(), static={})
    batch = pad_left(PROMPT[0], PROMPT[0, 5:60])
    for _ in range(2):
        check(cached, batch["input_ids"], attention_mask=batch["attention_mask"])
        check(cached, PROMPT[:, :35], alora_offsets=[30])
    assert check(cached, PROMPT) == 0


@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(use_dora=True),
        peft.VeraConfig(r=8, **TARGETS),
        peft.OFTConfig(**TARGETS),
        peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=4, adapter_layers=3),
    ],
    ids=["lora", "dora", "vera", "oft", "adaption prompt"],
)
def test_an_adapter_hits_only_its_own_blocks(wrap, config):
    assert [check(wrap(adapt(config, seed=seed)), PROMPT) for seed in (0, 0, 1)] == [0, 4, 0]


@pytest.mark.parametrize(
    "make_config",
    [
        lambda n: peft.VeraConfig(r=8, projection_prng_key=n, save_projection=False, **TARGETS),
        lambda n: peft.FourierFTConfig(n_frequency=50, random_loc_seed=n, **TARGETS),
        lambda n: peft.ShiraConfig(r=2, random_seed=n, **TARGETS),
        lambda n: lora(trainable_token_indices=[int(PROMPT[0, n])]),
    ],
    ids=["vera", "fourierft", "shira", "tokens"],
)
def test_settings_that_are_not_in_the_weights_keep_adapters_apart(wrap, make_config):
    assert [check(wrap(adapt(make_config(n))), PROMPT) for n in (1, 1, 2)] == [0, 4, 0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PREFIX_TUNING"),
        (peft.LilyConfig(**TARGETS), "LILY"),
        (peft.PveraConfig(r=8, sample_at_inference=True, **TARGETS), "random"),
    ],
)
def test_an_adapter_whose_kv_depends_on_more_than_the_prefix_is_refused(wrap, config, message):
    with pytest.raises(ValueError, match=message):
        wrap(adapt(config))


def test_a_plain_lora_adds_nothing_to_its_namespace_so_stored_blocks_still_hit():
    assert settings_outside_weights(adapt(lora(use_dora=True))) == []


@pytest.mark.parametrize(("kind", "blocks"), [("OFT", 4), ("activated", 0)])
def test_legacy_names_find_what_was_stored_without_those_settings(wrap, monkeypatch, kind, blocks):
    def hit(**config):
        model = adapt(peft.OFTConfig(**TARGETS)) if kind == "OFT" else activated()
        return check(wrap(model, config=config), PROMPT)

    with monkeypatch.context() as first_release:
        first_release.setattr(adapters, "settings_outside_weights", lambda _: [])
        hit(legacy_names=True)
    assert hit(legacy_names=True) == blocks
    assert blocks == 0 or hit() == 0


def test_an_adapter_added_after_eval_is_refused_for_its_dropout(wrap):
    model = adapt(lora())
    model.add_adapter("other", lora(lora_dropout=0.3))
    with pytest.raises(ValueError, match="eval"):
        wrap(model)


def test_choosing_adapters_for_one_call_skips_the_cache(wrap):
    cached = wrap(adapt(lora()))
    choices = ({"adapter_names": ["__base__"]}, {}, {"adapter_names": ["__base__"]}, {})
    assert [check(cached, PROMPT, **choice) for choice in choices] == [0, 0, 0, 4]


@pytest.mark.parametrize("change", ["hotswap", "merge another", "switch", "buffer"])
def test_a_change_between_calls_is_noticed(wrap, tmp_path, change):
    model = adapt(lora())
    model.add_adapter("other", lora(init_lora_weights=False))
    model.get_base_model().register_buffer("routing_bias", torch.zeros(2))
    cached = wrap(model.eval())
    check(cached, PROMPT)
    if change == "hotswap":
        adapt(lora(), seed=1).save_pretrained(tmp_path, save_embedding_layers=False)
        hotswap_adapter(model, tmp_path, "default", torch_device="cpu")
    elif change == "merge another":
        model.merge_adapter(["other"])
    elif change == "switch":
        model.set_adapter("other")
    else:
        model.routing_bias.add_(1)
    with pytest.raises(ValueError, match="weights or adapters have changed"):
        cached.generate(PROMPT, **FEW)
