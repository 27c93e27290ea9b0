"""What PEFT adapters do to a model's KV. They are read off the model, without importing peft."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch

# The model's `state_dict` and each layer's scaling say all that these kinds do, unless one of the
# options below is set. Their namespaces therefore need nothing more.
_PLAIN_KINDS = (
    *("ADALORA", "ADAPTION_PROMPT", "BEFT", "BOFT", "C3A", "DELORA", "GLORA", "GRALORA", "HIRA"),
    *("IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "PVERA", "RANDLORA", "VERA"),
)
_OPTIONS_OUTSIDE_WEIGHTS = ("alora_invocation_tokens", "arrow_config", "trainable_token_indices")
# These treat each token by itself, so a prefix has the same KV whatever follows it. Others add
# virtual tokens (prompt tuning), pool over the prompt (Lily), or keep state (X-LoRA, Shadow).
_TOKENWISE_KINDS = (
    *_PLAIN_KINDS,
    *("ADAMSS", "DEFT", "FOURIERFT", "FROD", "HRA", "MISS", "OFT", "OSF", "PACA", "PEANUT"),
    *("PSOFT", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA"),
    *("VBLORA", "WAVEFT"),
)
_NOT_ABOUT_KV = ("base_model_name_or_path", "peft_version", "inference_mode", "auto_mapping")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_adapters(model: Any) -> None:
    for config in _active_configs(model):
        if (kind := _kind(config)) not in _TOKENWISE_KINDS:
            raise ValueError(
                f"with a {kind} adapter, a prefix's KV may depend on more than its tokens:"
                " call model.generate"
            )
        samples = getattr(config, "sample_at_inference", False)
        if any(samples.values()) if isinstance(samples, dict) else samples:
            raise ValueError("sample_at_inference makes the adapter's KV random: turn it off")


def invocations(model: Any) -> list[list[int]]:
    """The tokens that switch on each active activated LoRA (aLoRA)."""
    found = (getattr(each, "alora_invocation_tokens", None) for each in _active_configs(model))
    return [list(tokens) for tokens in found if tokens]


def invoked_at(input_ids: torch.Tensor, invocations: list[list[int]]) -> int | None:
    """The first position that an activated LoRA changes, in any row.

    It applies from its last invocation in the prompt. So the same tokens have the adapter's KV in
    one turn and the base model's in the next, and only the base model's may be stored.
    """
    starts = []
    for tokens in invocations:
        if len(tokens) <= input_ids.shape[1]:
            matches = (input_ids.unfold(1, len(tokens), 1) == input_ids.new_tensor(tokens)).all(2)
            starts += [int(row.nonzero()[-1]) for row in matches if row.any()]
    return min(starts, default=None)


def layer_switches(model: Any) -> list[str]:
    """Which adapters each layer applies, and how strongly. Namespaces depend on this format."""
    fields = ("_active_adapter", "_disable_adapters", "scaling")
    return [str([vars(layer).get(field) for field in fields]) for layer in _adapted_layers(model)]


def settings_outside_weights(model: Any) -> list[dict[str, Any]]:
    """What adapters use that is not in `state_dict`, such as seeds, indices and projections."""
    if all(map(_is_plain, _active_configs(model))):
        return []
    modules = [each for each in model.modules() if type(each).__module__.startswith("peft.")]
    configs = [_settings(config) for config in _active_configs(model)]
    return configs + [_settings(module) | module._buffers for module in modules]


def adapter_state(model: Any) -> object:
    """Cheap, and different once an adapter is switched, merged or swapped."""
    # Merging an adapter that is active anyway changes nothing.
    merged = [
        set(layer.merged_adapters or layer.active_adapters) ^ set(layer.active_adapters)
        for layer in _adapted_layers(model)
        if hasattr(layer, "merged_adapters")
    ]
    # Hot-swapping writes through `.data`, which torch does not count as a write.
    sums = [
        weight.detach().view(_INTEGERS[weight.element_size()]).sum(dtype=torch.int64)
        for layer in _adapted_layers(model)
        for name, weight in layer.named_parameters()
        if not name.startswith("base_layer.")
    ]
    checksums = torch.stack([each.to(model.device) for each in sums]).tolist() if sums else []
    return layer_switches(model), invocations(model), merged, checksums


def _adapted_layers(model: Any) -> Iterator[Any]:
    return (module for module in model.modules() if "base_layer" in module._modules)


def _active_configs(model: Any) -> list[Any]:
    configs = getattr(model, "peft_config", {})
    names: set[str] = set()
    for module in model.modules() if configs else ():
        active = vars(module).get("_active_adapter") or vars(module).get("active_adapter") or ()
        names.update([active] if isinstance(active, str) else active)
    return [config for name, config in configs.items() if name in names]


def _kind(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))


def _is_plain(config: Any) -> bool:
    has_option = any(getattr(config, name, None) for name in _OPTIONS_OUTSIDE_WEIGHTS)
    saves_projection = getattr(config, "save_projection", True)
    return _kind(config) in _PLAIN_KINDS and saves_projection and not has_option


def _settings(owner: object) -> dict[str, Any]:
    return {
        name: _settings(value) if is_dataclass(value) else value
        for name, value in vars(owner).items()
        if not name.startswith("_") and name not in _NOT_ABOUT_KV
    }
