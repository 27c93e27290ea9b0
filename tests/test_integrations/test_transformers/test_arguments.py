"""Every argument, setting and output of `generate`, with and without CachedModel."""

import copy
import inspect

import pytest
import torch
import transformers

from support.models import (
    GREEDY,
    GROUPED,
    LOGITS,
    PROMPT,
    SIZES,
    assert_same_logits,
    letter_tokenizer,
    make_model,
    pad_left,
)

FEW = LOGITS | {"max_new_tokens": 6, "output_scores": True}
NEW = make_model().generate(PROMPT, **GREEDY)[0, 70:].tolist()
UNUSED = min(set(range(1, 200)) - set(PROMPT[0].tolist()))
SAMPLE = {"do_sample": True}
TOKENIZER = letter_tokenizer()


def first_step_only(model, input_ids, **_):
    return model(input_ids).logits[0, -1]


CACHED = [
    *({"cache_implementation": name} for name in ("hybrid", "dynamic", "sliding_window")),
    {"cache_implementation": "static", "max_cache_len": 100, "disable_compile": True},
    {"use_cache": False},
    {"prefill_chunk_size": 4, "logits_to_keep": 2, "synced_gpus": False},
    {"max_new_tokens": None, "max_length": 74, "min_length": 73, "eos_token_id": NEW[1]},
    {"max_new_tokens": None},
    {"min_new_tokens": 3, "eos_token_id": [NEW[1], NEW[4]], "pad_token_id": UNUSED},
    {"max_time": 1e6, "bos_token_id": 1, "decoder_start_token_id": 1},
    {"stop_strings": [chr(NEW[2])], "tokenizer": TOKENIZER},
    SAMPLE | {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "top_h": 0.9},
    SAMPLE | {"typical_p": 0.9, "epsilon_cutoff": 1e-3, "eta_cutoff": 1e-3},
    SAMPLE | {"num_return_sequences": 3},
    SAMPLE | {"num_beams": 2},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5, "early_stopping": True},
    {"repetition_penalty": 2.0, "encoder_repetition_penalty": 1.5, "renormalize_logits": True},
    {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 2, "remove_invalid_values": True},
    {"bad_words_ids": [[NEW[0]]], "sequence_bias": [[[5], 3.0]]},
    {"suppress_tokens": [NEW[1]], "begin_suppress_tokens": [NEW[0]]},
    {"forced_bos_token_id": 1, "forced_eos_token_id": 2},
    {"exponential_decay_length_penalty": (1, 3.0), "eos_token_id": UNUSED},
    {"watermarking_config": transformers.WatermarkingConfig(bias=9.0)},
    {
        "guidance_scale": 2.0,
        "negative_prompt_ids": PROMPT[:, :5],
        "negative_prompt_attention_mask": torch.ones(1, 5),
    },
    {"prefix_allowed_tokens_fn": lambda _, tokens: [len(tokens), 7]},
    {"logits_processor": [lambda tokens, scores: scores.roll(tokens.shape[1], 1)]},
    {"generation_config": transformers.GenerationConfig(cache_implementation="static", top_k=3)},
    # The caller's criterion replaces the one of its type that the settings would make.
    {"max_time": 1e-9, "stopping_criteria": [transformers.MaxTimeCriteria(1e6)]},
    {
        "stop_strings": [chr(NEW[1])],
        "tokenizer": TOKENIZER,
        "stopping_criteria": [transformers.StopStringCriteria(TOKENIZER, [chr(NEW[3])])],
    },
]
SKIPPED = [
    {"output_hidden_states": True},
    {"output_attentions": True},
    {"is_causal": False},
    {"position_ids": torch.arange(0, 140, 2)[None]},
    {"inputs_embeds": torch.linspace(-9, 9, 70 * 64).sin().view(1, 70, 64)},
    {"logits_to_keep": torch.tensor([0])},
    {"cache": transformers.DynamicCache()},
    {"attention_mask": (torch.arange(70) > 3)[None]},
    {"attention_mask": (torch.arange(70) != 5)[None]},
    {"attention_mask": (torch.arange(70) < 60)[None]},
    {"attention_mask": torch.full((1, 70), 2)},
    {"pad_token_id": int(PROMPT[0, 30])},
    {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1},
    {"assistant_model": make_model(seed=1), "num_assistant_tokens": 2},
    {"is_assistant": True},
    {"custom_generate": first_step_only},
]
# These need a GPU, a download, a process group, or a model that was made for them.
SKIPPED_UNRUN = [
    *({"cache_implementation": name} for name in ("offloaded", "offloaded_static", "paged")),
    {"cache_implementation": "quantized", "cache_config": {"nbits": 4}},
    {"synced_gpus": True},
    {"token_healing": True},
    {"use_mtp": True},
    {"assistant_early_exit": 1},
    {"penalty_alpha": 0.5},
    {"dola_layers": "low"},
    {"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 1.0},
    {"force_words_ids": [[1]]},
    {"constraints": []},
    {"an_argument_of_the_future": False},
]


def names(options):
    return "+".join(options)


def generate(generator, *prompt, **options):
    torch.manual_seed(0)
    return generator.generate(*prompt, **copy.deepcopy(options))


def assert_same_output(output, expected):
    if isinstance(expected, torch.Tensor):
        return torch.testing.assert_close(output, expected)
    assert (type(output), output.keys()) == (type(expected), expected.keys())
    for name in expected.keys() - {"cache"}:
        torch.testing.assert_close(output[name], expected[name], atol=1e-3, rtol=1e-3)
    if isinstance(expected.cache, transformers.DynamicCache):
        held, wanted = (
            [(layer.keys, layer.values) for layer in each.cache.layers]
            for each in (output, expected)
        )
        torch.testing.assert_close(held, wanted, atol=1e-3, rtol=1e-3)


def test_no_argument_or_setting_is_left_out():
    """If a new transformers fails this, add its new names to a list above."""
    tried = {name for options in (FEW, *CACHED, *SKIPPED, *SKIPPED_UNRUN) for name in options}
    settings = {name for name in vars(transformers.GenerationConfig()) if name[0] != "_"}
    arguments = set(inspect.signature(transformers.GenerationMixin.generate).parameters)
    only_for_skipped_modes = {
        *("assistant_confidence_threshold", "assistant_ensemble_weight", "assistant_lookbehind"),
        *("num_assistant_tokens_schedule", "target_lookbehind", "speculation_type"),
        "continuous_batching_config",
    }
    no_effect = {"self", "inputs", "kwargs", "transformers_version", "compile_config", "low_memory"}
    assert (settings | arguments) - tried - only_for_skipped_modes - no_effect == {"streamer"}


@pytest.mark.parametrize("options", CACHED, ids=names)
def test_the_same_output_from_a_miss_and_from_a_hit(wrap, options):
    cached = wrap(model := make_model())
    expected = generate(model, PROMPT, **FEW | options)
    for hit in (0, 4):
        assert_same_output(generate(cached, PROMPT, **FEW | options), expected)
        assert cached.last_hit.num_blocks == hit


@pytest.mark.parametrize("options", SKIPPED, ids=names)
def test_a_call_that_stored_kv_could_change_neither_saves_nor_loads(wrap, caplog, options):
    cached = wrap(model := make_model())
    model.set_attn_implementation("eager")
    expected = generate(model, PROMPT, **FEW | options)
    for _ in range(2):
        assert_same_output(generate(cached, PROMPT, **FEW | options), expected)
        assert cached.last_hit.num_blocks == 0
        assert caplog.text.count(f"skips the KV cache: {cached.last_hit.detail}\n") == 1
        cached.generate(PROMPT[:, :40], max_new_tokens=1)
    cached.generate(PROMPT, max_new_tokens=1)
    assert cached.last_hit.num_blocks == 2


@pytest.mark.parametrize("options", SKIPPED_UNRUN, ids=names)
def test_other_ways_of_generating_are_left_to_the_model(wrap, monkeypatch, options):
    cached = wrap(model := make_model())
    monkeypatch.setattr(model, "generate", lambda _, **arguments: arguments)
    passed = cached.generate(PROMPT, **options)
    passed.pop("stopping_criteria", None)
    assert passed == options


@pytest.mark.parametrize("name", ["hybrid", "static"])
def test_a_cache_implementation_in_the_models_generation_config(wrap, name):
    model = make_model("gemma2")
    model.generation_config.cache_implementation = name
    cached, expected = wrap(model), model.generate(PROMPT, **FEW)
    for hit in (0, 4):
        assert_same_output(cached.generate(PROMPT, **FEW), expected)
        assert cached.last_hit.num_blocks == hit


@pytest.mark.parametrize("length", [5, 70])
def test_the_returned_cache_can_be_continued(wrap, length):
    cached = wrap(model := make_model("gemma2"))
    cached.generate(PROMPT, **FEW)
    firsts = [each.generate(PROMPT[:, :length], **FEW) for each in (cached, model)]
    assert_same_output(*firsts)
    output, expected = (
        each.generate(first.sequences, cache=first.cache, **FEW)
        for each, first in zip((cached, model), firsts, strict=True)
    )
    assert_same_output(output, expected)


@pytest.mark.parametrize(("eos", "hits"), [(None, [4, 2]), (0, [4, 4])])
def test_padding_is_found_without_a_mask_unless_it_is_the_end_token(wrap, eos, hits):
    model = make_model()
    model.generation_config.update(pad_token_id=0, eos_token_id=eos)
    tokens = PROMPT[0].clamp(min=1)
    batch = pad_left(tokens, tokens[5:42])["input_ids"]
    expected, static, pooled = model.generate(batch, **FEW), wrap(model, static={}), wrap(model)
    for cached in (static, static, pooled):
        assert_same_logits(cached.generate(batch, **FEW), expected)
    assert [hit.num_blocks for hit in static.last_hits] == hits
    assert pooled.finish_reasons == static.finish_reasons
    assert_same_logits(pooled.generate(batch[1:], **FEW), model.generate(batch[1:], **FEW))


def test_padding_for_a_model_without_position_ids_skips_the_cache(wrap):
    cached = wrap(model := make_model("bloom"), static={})
    batch = pad_left(PROMPT[0], PROMPT[0, 5:42]) | FEW
    assert_same_logits(cached.generate(**batch), model.generate(**batch))
    assert "no position_ids" in cached.last_hit.detail


def test_rows_are_padded_after_a_criterion_with_its_own_end_token(wrap):
    def stop_the_first_row(input_ids, scores, **_):
        return torch.tensor([True, False])

    stop_the_first_row.eos_token_id = 0
    options = FEW | {"stopping_criteria": [stop_the_first_row], "pad_token_id": UNUSED}
    model, batch = make_model(), PROMPT.repeat(2, 1)
    for cached in (wrap(model, static={}), wrap(model)):
        assert_same_logits(cached.generate(batch, **options), model.generate(batch, **options))
        assert cached.finish_reasons == ["stop", "length"]


def test_a_streamer_gets_the_whole_prompt_and_each_token(wrap):
    cached = wrap(model := make_model())
    streamed = []
    for generator in (model, cached, cached):
        streamer = transformers.TextIteratorStreamer(TOKENIZER)
        generator.generate(PROMPT, streamer=streamer, **GREEDY)
        streamed.append(list(streamer))
    assert streamed == [streamed[0]] * 3
    assert (len("".join(streamed[0])), cached.last_hit.num_blocks) == (90, 4)


def test_a_call_under_autocast_skips_the_cache(wrap):
    cached = wrap(model := make_model())
    with torch.autocast("cpu"):
        assert_same_logits(cached.generate(PROMPT, **FEW), model.generate(PROMPT, **FEW))
    cached.generate(PROMPT, **FEW)
    assert cached.last_hit.num_blocks == 0


def test_an_earlier_calls_image_does_not_shift_positions(wrap):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | GROUPED | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2},
    )
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    cached, expected = wrap(model), model.generate(PROMPT, **FEW)
    cached.generate(PROMPT, **FEW)
    model.model.rope_deltas = torch.tensor([[-12]])  # As a prompt with an image leaves it.
    assert_same_logits(cached.generate(PROMPT, **FEW), expected)
    assert cached.last_hit.num_blocks == 4
