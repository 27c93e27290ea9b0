"""What decides a model's KV besides its tokens: its name, weights, config and mode."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import xxhash

from kvstore.integrations.transformers import adapters

_NOT_ABOUT_KV = ("_name_or_path", "transformers_version", "_commit_hash", "use_cache")


def model_name(model: Any) -> str:
    name: str = model.config.name_or_path or type(model).__name__
    return os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name


def unsafe_mode(model: Any) -> str | None:
    # An adapter that is added after `eval()` comes in training mode.
    dropouts = (each for each in model.modules() if isinstance(each, torch.nn.Dropout))
    if model.training or any(each.training and each.p for each in dropouts):
        return "dropout would change the KV: call model.eval() first"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast would change the KV: load the model in that dtype instead"
    return None


def check_prefixes_are_reusable(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    rope = json.dumps(getattr(config, "rope_parameters", None), default=str)
    if '"dynamic"' in rope or '"longrope"' in rope:
        raise ValueError("this model's RoPE depends on the prompt's length, so prefixes differ")
    # Gemma 4's "vision" looks ahead only within an image.
    looks_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if looks_ahead or not getattr(config, "is_causal", True):
        raise ValueError("this model's attention is not causal, so prefixes differ")
    adapters.check_adapters(model)


def hash_model(model: Any, legacy: bool = False) -> str:
    config = {k: v for k, v in model.config.to_dict().items() if k not in _NOT_ABOUT_KV}
    digest = xxhash.xxh3_128(
        json.dumps([config, adapters.layer_switches(model)], sort_keys=True, default=str).encode()
    )
    # Some of what the first release stored for an activated LoRA is wrong, so it is never read.
    legacy = legacy and not adapters.invocations(model)
    settings = [*adapters.settings_outside_weights(model), *_unusual_state(model)]
    if settings and not legacy:
        digest.update(json.dumps(settings, skipkeys=True, default=_stable_form).encode())
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(_bytes(tensor))
    return digest.hexdigest()


def weights_state(model: Any) -> object:
    """Cheap, and different once a weight is replaced or written, or an adapter changes."""
    saved_buffers = [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
    versions = [
        (each.data_ptr(), 0 if each.is_inference() else each._version)
        for each in (*model.parameters(), *saved_buffers)
    ]
    return versions, adapters.adapter_state(model)


def _unusual_state(model: Any) -> Iterator[object]:
    """What changes the KV and is not a tensor of `state_dict`. Most models have none of it."""
    for name, value in model.state_dict().items():
        if isinstance(value, tuple):  # torch's quantized layers pack their weights so.
            yield name, value
    for name, module in model.named_modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            with suppress(TypeError, AttributeError):  # A vision tower's is not made from a config.
                # `model.to(dtype)` rounds the frequencies, and `from_pretrained(dtype=)` does not.
                for key, usual in type(module)(module.config).named_buffers():
                    ours = module.get_buffer(key)
                    if not torch.allclose(ours.cpu().float(), usual.cpu().float(), atol=0):
                        yield name, key, ours


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _stable_form(value: object) -> object:
    """For JSON, and the same in every process: no addresses, and no set's order."""
    if isinstance(value, torch.Tensor):
        return xxhash.xxh3_128_hexdigest(
            _bytes(value.dequantize() if value.is_quantized else value.to_dense())
        )
    return sorted(map(str, value)) if isinstance(value, set) else type(value).__name__
