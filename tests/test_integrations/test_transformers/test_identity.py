"""Models whose KV differs have different names, and ordinary ones keep their released names."""

import pytest
import torch

from kvstore.integrations.transformers.identity import hash_model
from support.models import PROMPT, make_model


def rounded_rope():
    model = make_model("llama")
    model.model.rotary_emb.bfloat16().float()
    return make_model("llama"), model


def packed_weights():
    tuned = make_model("llama")
    tuned.model.layers[0].self_attn.k_proj.weight.data.neg_()
    quantize = torch.ao.quantization.quantize_dynamic
    return [quantize(model, {torch.nn.Linear}) for model in (make_model("llama"), tuned)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pair", [rounded_rope, packed_weights])
def test_state_outside_the_weights_keeps_models_apart(pair):
    one, other = pair()
    assert hash_model(one) != hash_model(other) == hash_model(pair()[1])
    assert hash_model(one, legacy=True) == hash_model(other, legacy=True)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "deepseek_v3", "mamba"])
def test_an_ordinary_model_keeps_its_released_name(kind):
    model = make_model(kind)
    assert hash_model(model) == hash_model(model, legacy=True)


def test_generate_takes_its_prompt_as_the_model_does(wrap):
    cached = wrap(model := make_model("llama"))
    model.generation_config.max_new_tokens = 3
    expected = model.generate(PROMPT)
    assert torch.equal(cached.generate(inputs=PROMPT), expected)
    assert torch.equal(cached.generate(PROMPT, model.generation_config), expected)
    assert cached.last_hit.num_blocks == 4
    embeds = model.get_input_embeddings()(PROMPT)
    assert torch.equal(cached.generate(inputs_embeds=embeds), expected[:, -3:])
