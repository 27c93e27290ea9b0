"""The bytes a token that `kvstore plan --model` finds, beside what transformers' cache holds."""

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from kvstore.tools.plan import shape
from support.models import make_model

NO_WINDOW = {"sliding_window": 1000}
MODELS = {
    "llama": {},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "jamba": {},
    "bamba": {},
    "falcon_h1": {},
    "qwen3_next": {},
    "gemma3_text": NO_WINDOW,
    "gemma3n_text": NO_WINDOW,
    "deepseek_v3": {},
    "deepseek_v32": {},
}


def cached_bytes(model, length):
    with torch.no_grad():
        cache = model(torch.zeros(1, length, dtype=torch.long), use_cache=True).cache
    held = tree_leaves([vars(layer) for layer in cache.layers])
    return sum(each.nbytes for each in held if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("kind", MODELS)
def test_a_token_takes_what_the_models_cache_grows_by(scratch, kind):
    model = make_model(kind, **MODELS[kind])
    model.config.save_pretrained(scratch)
    grown = cached_bytes(model, 32) - cached_bytes(model, 16)
    assert 16 * shape.from_model(str(scratch), "float32") == grown


@pytest.mark.parametrize(
    ("kind", "words"), [("mamba2", "no attention layers"), ("deepseek_v4", "give --layers")]
)
def test_a_cache_that_cannot_be_sized_is_refused(scratch, kind, words):
    transformers.AutoConfig.for_model(kind).save_pretrained(scratch)
    with pytest.raises(ValueError, match=words):
        shape.from_model(str(scratch), None)
