"""Generation ends cleanly when its cache is full. Each cache here holds 64 tokens."""

import pickle

import pytest
import torch

import kvstore
from kvstore.integrations.transformers import StaticKVCache
from support.models import GREEDY, PROMPT, letter_tokenizer, make_model, pad_left, record_steps

MODEL, START = make_model(), PROMPT[:, :50]
ALL = MODEL.generate(START, **GREEDY)[0].tolist()
# The final length that is asked for. The last token needs no KV, so one above still fits.
AROUND_THE_LIMIT = [(63, "length"), (64, "length"), (65, "length"), (66, "capacity")]


@pytest.fixture(params=["static", "pool", "example"])
def run(request, wrap, example_engine):
    """Gives the tokens and the finish reason."""
    model = make_model()
    if request.param == "example":
        engine = example_engine(model, num_blocks=4)
    else:
        cached = wrap(model, 4, {"max_cache_len": 64} if request.param == "static" else None)

    def run(prompt, new_tokens, stop=None):
        if request.param == "example":
            added = engine.add(prompt[0].tolist(), new_tokens, stop)
            engine.run()
            return added.tokens, added.finish_reason
        output = cached.generate(prompt, max_new_tokens=new_tokens, eos_token_id=stop)
        return output[0].tolist(), *cached.finish_reasons

    run.steps = record_steps(model)
    return run


def test_outputs_around_the_limit(run):
    for length, reason in [*AROUND_THE_LIMIT, (5000, "capacity")]:
        assert run(START, length - 50) == (ALL[: min(length, 65)], reason)
    # What was saved at the limit is whole.
    assert run(torch.tensor([ALL[:64]]), 2) == (ALL[:65], "capacity")
    for at in (55, 64):
        assert ALL[at] not in ALL[50:at]
        assert run(START, 20, stop=ALL[at]) == (ALL[: at + 1], "stop")


def test_prompts_around_the_limit(run):
    for length in (65, 66):
        with pytest.raises(kvstore.CapacityError, match=f"{length} tokens .* room for 64") as error:
            run(PROMPT[:, :length], 1)
    assert (run.steps, str(pickle.loads(pickle.dumps(error.value)))) == ([], str(error.value))
    for length in (63, 64):
        expected = MODEL.generate(PROMPT[:, :length], max_new_tokens=65 - length)[0].tolist()
        assert run(PROMPT[:, :length], 9) == (expected, "capacity")


def test_blocks_that_others_hold_are_not_room(wrap):
    cached = wrap(MODEL, blocks=6)
    with cached.store.allocate(2):
        assert cached.generate(START, **GREEDY)[0].tolist() == ALL[:65]
        assert cached.finish_reasons == ["capacity"]
    assert cached.generate(START, **GREEDY)[0].tolist() == ALL
    assert (cached.finish_reasons, cached.store.available_blocks) == (["length"], 6)


def test_each_row_of_a_batch_has_its_own_reason(wrap):
    cached = wrap(MODEL, static={"max_cache_len": 64})
    batch = pad_left(START[0], PROMPT[0, 7:30], PROMPT[0, 20:60])

    def stop_the_last_row(input_ids, scores, **_):
        return torch.tensor([False, False, input_ids.shape[1] == 53])

    options = GREEDY | {"eos_token_id": ALL[55], "stopping_criteria": [stop_the_last_row]}
    expected = MODEL.generate(**batch, **options)
    assert torch.equal(cached.generate(**batch, **options), expected[:, :65])
    assert cached.finish_reasons == ["stop", "capacity", "stop"]
    beams = cached.generate(START, num_beams=3, num_return_sequences=2, **GREEDY)
    assert (beams.shape, cached.finish_reasons) == ((2, 65), ["capacity"] * 2)


def test_a_stop_string_on_the_last_token_that_fits_is_a_stop(wrap):
    cached, tokenizer = wrap(MODEL, blocks=4), letter_tokenizer()
    output = cached.generate(START, stop_strings=[chr(ALL[64])], tokenizer=tokenizer, **GREEDY)
    assert (output[0].tolist(), cached.finish_reasons) == (ALL[:65], ["stop"])


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_static_cache_in_transformers_own_generate(kind):
    model = make_model(kind)
    expected = model.generate(START, **GREEDY)
    cache = StaticKVCache(model, max_batch_size=1, max_cache_len=64)
    options = {"cache": cache, "stopping_criteria": [cache.stop_when_full]}
    for length, _ in AROUND_THE_LIMIT:
        cache.reset()
        output = model.generate(START, max_new_tokens=length - 50, **options)
        assert torch.equal(output, expected[:, : min(length, 65)])
    # Without the criterion it refuses to go on, and keeps what it has.
    held = [layer.keys.clone() for layer in cache.layers]
    with pytest.raises(kvstore.CapacityError, match="65 tokens"):
        model.generate(output, cache=cache, **GREEDY)
    assert all(map(torch.equal, held, (layer.keys for layer in cache.layers)))
