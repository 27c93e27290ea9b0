"""Plain attention through a Store's pool, and the example engine."""

import pytest
import torch

from kvstore_kernels.mover import Mover
from support.models import GREEDY, LOGITS, PROMPT, assert_same_logits, make_model, record_steps


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gpt_neox"])
def test_a_prefix_from_redis_gives_the_same_logits_and_is_not_computed(wrap, leave_in_redis, kind):
    model = make_model(kind)
    leave_in_redis(wrap(model), PROMPT)
    fresh = wrap(make_model(kind))
    steps = record_steps(fresh.model)
    assert_same_logits(fresh.generate(PROMPT, **LOGITS), model.generate(PROMPT, **LOGITS))
    assert (fresh.last_hit.from_remote, steps[0]) == (4, 6)


def test_loading_zeros_would_be_noticed(wrap, leave_in_redis, monkeypatch):
    expected = leave_in_redis(wrap(make_model()), PROMPT)
    monkeypatch.setattr(Mover, "copy", lambda *_, **__: None)
    assert not torch.equal(wrap(make_model()).generate(PROMPT, **GREEDY), expected)


def test_the_next_turn_reuses_generated_tokens(wrap, leave_in_redis):
    model = make_model()
    turn = torch.cat([leave_in_redis(wrap(model), PROMPT), PROMPT[:, :9]], dim=1)
    fresh = wrap(model)
    assert torch.equal(fresh.generate(turn, **GREEDY), model.generate(turn, **GREEDY))
    assert fresh.last_hit.from_remote == 5


def test_a_hit_always_leaves_a_token_to_compute(wrap):
    cached = wrap(model := make_model())
    cached.generate(PROMPT, **GREEDY)
    for length, hit in ((1, 0), (15, 0), (16, 0), (17, 1), (32, 1)):
        prompt = PROMPT[:, :length]
        assert torch.equal(cached.generate(prompt, **GREEDY), model.generate(prompt, **GREEDY))
        assert cached.last_hit.num_blocks == hit


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 4}])
def test_beams_and_chunks(wrap, options):
    cached = wrap(model := make_model())
    expected = model.generate(PROMPT, **GREEDY | options)
    for hit in (0, 4):
        assert torch.equal(cached.generate(PROMPT, **GREEDY | options), expected)
        assert cached.last_hit.num_blocks == hit
    assert torch.equal(cached.generate(expected, **GREEDY), model.generate(expected, **GREEDY))


def test_other_weights_or_rope_under_the_same_name_miss(wrap, leave_in_redis):
    leave_in_redis(wrap(make_model()), PROMPT)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    for other in (make_model(seed=1), make_model(rope_parameters=rope)):
        cached = wrap(other)
        cached.generate(PROMPT, **GREEDY)
        assert cached.last_hit.num_blocks == 0
    with torch.no_grad():
        other.model.layers[0].self_attn.k_proj.weight.mul_(2)
    with pytest.raises(ValueError, match="weights or adapters have changed"):
        cached.generate(PROMPT, **GREEDY)


def test_what_cannot_be_served_rightly_is_refused(wrap):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for model, message in (
        (make_model(rope_parameters=dynamic), "RoPE"),
        (make_model().train(), "eval"),
    ):
        with pytest.raises(ValueError, match=message):
            wrap(model)


def test_the_example_engine_batches_and_reuses(service, example_engine):
    model = make_model()
    prompts = [
        PROMPT[0, :length].tolist() + tail for length, tail in ((70, []), (40, [1, 2]), (3, []))
    ]
    expected = [model.generate(torch.tensor([each]), **GREEDY)[0].tolist() for each in prompts]
    for reused in ([0, 0, 0], [64, 32, 0]):
        engine = example_engine(model, num_blocks=10)
        with engine.store:
            requests = [engine.add(prompt, new_tokens=20) for prompt in prompts]
            engine.run()
        assert [request.tokens for request in requests] == expected
        assert [request.reused for request in requests] == reused
        assert len(engine.free) == 10
        service.admin.clear(None, ["host"])
