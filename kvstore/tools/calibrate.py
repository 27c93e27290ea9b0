"""Measures a model's KV scales on sample text, and what they cost on text that was held back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from kvstore.core.dtypes import DTYPES
from kvstore.engine.scales import Scales
from kvstore.integrations.transformers.forward import feed, with_cache
from kvstore.integrations.transformers.identity import model_name
from kvstore_kernels.quantize import LEAST_SCALE, LIMITS, dequantize, quantize, row_scales

# Takes a layer's number and its new `[K or V, batch, head, token, dim]`. Returns what is cached.
Hook = Callable[[int, torch.Tensor], torch.Tensor]
Progress = Callable[[int, int], None]

_LEAST_TOKENS = 256
# Bounds the memory that logits take.
_MOST_HELD_BACK = 1024


@dataclass(frozen=True)
class Predictions:
    """For each position, the top token, and the loss on the token that really follows."""

    top: torch.Tensor
    loss: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor, following: list[int]) -> "Predictions":
        targets = torch.tensor(following, device=logits.device)
        loss = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
        return cls(logits.argmax(-1), loss)

    def beside(self, exact: "Predictions") -> dict[str, float]:
        return {
            "perplexity": self.loss.mean().exp().item(),
            "perplexity_change": (self.loss - exact.loss).mean().expm1().item(),
            "same_top_token": (self.top == exact.top).float().mean().item(),
        }


def split_text(
    tokenizer: Any, text: str, max_tokens: int, context: int
) -> tuple[list[list[int]], list[int]]:
    """Prompts to calibrate on, and one that is held back. Each starts as real prompts do."""
    ids = tokenizer(text.strip(), add_special_tokens=False, verbose=False)["input_ids"][:max_tokens]
    if len(ids) < _LEAST_TOKENS:
        raise ValueError(f"the text has {len(ids)} tokens, and at least {_LEAST_TOKENS} are needed")
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = context - len(start)
    used = ids[: -min(len(ids) // 5, _MOST_HELD_BACK, step)]
    prompts = [start + used[at : at + step] for at in range(0, len(used), step)]
    return prompts, start + ids[len(used) :]


@torch.no_grad()
def measure_scales(model: Any, prompts: list[list[int]], dtype: str, progress: Progress) -> Scales:
    """A scale for each head fits the largest value that it held."""
    largest: dict[int, torch.Tensor] = {}
    shapes = set()
    num_layers, total = len(DynamicCache(config=model.config).layers), sum(map(len, prompts))

    def record(done: int, layer: int, kv: torch.Tensor) -> torch.Tensor:
        seen = kv.abs().amax((1, 3, 4)).float().cpu()
        largest[layer] = torch.maximum(seen, largest.get(layer, seen))
        shapes.add((kv.shape[2], kv.shape[4]))
        progress(done + kv.shape[3] * layer // num_layers, total)
        return kv

    done = 0
    for prompt in prompts:
        feed(model, _hooked_cache(model, partial(record, done)), prompt, 0)
        progress(done := done + len(prompt), total)
    if len(shapes) != 1:
        problem = "heads that differ between layers" if shapes else "no attention layers"
        raise ValueError(f"{type(model).__name__} has {problem}, so it takes no scale file")
    ((heads, head_dim),) = shapes
    values = torch.ones(num_layers, 2, heads, 1)
    for layer, seen in largest.items():
        values[layer, ..., 0] = seen / LIMITS[getattr(torch, DTYPES[dtype][0])]
    identity = {
        "model": model_name(model),
        "num_layers": str(num_layers),
        "num_kv_heads": str(heads),
        "head_dim": str(head_dim),
    }
    absent = frozenset(range(num_layers)).difference(largest)
    return Scales(values.clamp_(min=LEAST_SCALE), dtype, identity, absent, "the model's KV")


@torch.no_grad()
def measure_quality(
    model: Any, prompt: list[int], scales: Scales, progress: Progress
) -> dict[str, dict[str, float]]:
    """Every position reads quantized KV alone, which is harder than a quantized prefix."""
    dtype = getattr(torch, DTYPES[scales.dtype][0])

    def round_trip(calibrated: bool, layer: int, kv: torch.Tensor) -> torch.Tensor:
        fixed = scales.values[layer, :, None, :, None].to(kv.device)
        used = fixed if calibrated else row_scales(kv, dtype)
        return dequantize(quantize(kv, used, dtype), used, kv.dtype)

    hooks: dict[str, Hook] = {
        "lossless": lambda _, kv: kv,
        "calibrated": partial(round_trip, True),
        "computed": partial(round_trip, False),
    }
    ids, results = torch.tensor([prompt[:-1]], device=model.device), {}
    for name, hook in hooks.items():
        cache = with_cache(model, _hooked_cache(model, hook))
        results[name] = Predictions.of(model(ids, **cache).logits[0], prompt[1:])
        progress(len(results), len(hooks))
    return {name: each.beside(results["lossless"]) for name, each in results.items()}


def _hooked_cache(model: Any, hook: Hook) -> Any:
    cache: Any = DynamicCache(config=model.config)
    plain = cache.update

    def update(key: torch.Tensor, value: torch.Tensor, layer: int, *more: Any, **named: Any) -> Any:
        if key.shape != value.shape:
            raise ValueError(
                f"K and V of {type(model).__name__} differ in shape: no file fits both"
            )
        return plain(*hook(layer, torch.stack([key, value])), layer, *more, **named)

    cache.update = update
    return cache
