"""Running a model over a cache, outside `generate`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def forward_parameters(model: Any) -> Mapping[str, object]:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(base.forward).parameters


def with_cache(model: Any, cache: Any) -> dict[str, Any]:
    """Models differ in what they call this argument."""
    name = "cache" if "cache" in forward_parameters(model) else "past_key_values"
    return {name: cache, "use_cache": True}


def forget_images(model: Any) -> None:
    """Qwen-VL and its kin shift positions by their last call's images, if the cache has tokens."""
    for module in model.modules():
        if "rope_deltas" in vars(module):
            module.rope_deltas = None


@torch.no_grad()
def feed(model: Any, cache: Any, token_ids: list[int], start: int) -> None:
    """Add one row of tokens to a cache that holds `start` of them."""
    taken, device = forward_parameters(model), model.device
    optional = {
        "position_ids": torch.arange(start, start + len(token_ids), device=device)[None],
        "logits_to_keep": 1,
    }
    given = {name: value for name, value in optional.items() if name in taken}
    model(torch.tensor([token_ids], device=device), **given, **with_cache(model, cache))
