"""One call to `generate`: the settings it will run with, and whether it can use stored KV."""

import inspect
from typing import Any

import torch
from transformers import GenerationMixin

from kvstore.integrations.transformers.forward import forward_parameters
from kvstore.integrations.transformers.parts import IS_CURRENT

# Arguments that `generate` keeps for itself. The rest are settings, or go to the model.
_GENERATE_ARGUMENTS = {
    *inspect.signature(GenerationMixin.generate).parameters,
    "tokenizer",
    "assistant_tokenizer",
    "trust_remote_code",
}
# The lists below name what is known to be safe, so that anything new skips the cache.
_SAFE_ARGUMENTS = (
    "generation_config",
    "attention_mask",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "tokenizer",
    "trust_remote_code",
)
# These feed the prompt once, and then one token at a time.
_STEPWISE_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# These hold exact KV on the model's device, so our cache can take their place.
_REPLACEABLE_CACHES = (None, "dynamic", "static", "sliding_window", "hybrid_chunked")


class Call:
    """`config` and the default mask come from transformers' own code, so they match `generate`'s.

    `generate` runs `copies` rows for each prompt, and `length` counts a prompt's padding.
    """

    def __init__(self, model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> None:
        if input_ids.dim() != 2:
            raise ValueError(f"input_ids must be [prompts, length], not {list(input_ids.shape)}")
        self._model, self.input_ids, self.arguments = model, input_ids, arguments
        self.length = input_ids.shape[1]
        settings = {k: v for k, v in arguments.items() if k not in _GENERATE_ARGUMENTS}
        # Called on the class, since a PEFT wrapper may have a generation config of its own.
        config, _ = GenerationMixin._prepare_generation_config(
            model, arguments.get("generation_config"), **settings
        )
        self.config: Any = config
        self.copies: int = max(self.config.num_beams, self.config.num_return_sequences)
        self.mask: Any = arguments.get("attention_mask")
        if self.mask is None:
            model._prepare_special_tokens(config, device=input_ids.device)
            self.mask = model._prepare_attention_mask_for_generation(input_ids, config, {})
        self._mode = self.config.get_generation_mode(arguments.get("assistant_model")).value

    @property
    def is_stepwise(self) -> bool:
        """Whether transformers' usual loop runs, which adds one token to each row at a time."""
        custom = self.arguments.get("custom_generate") is not None
        paged = self.config.cache_implementation == "paged"
        return self._mode in _STEPWISE_MODES and not custom and not paged

    @property
    def is_one_unpadded_prompt(self) -> bool:
        return len(self.input_ids) == 1 and bool(self.mask.all())

    @property
    def max_length(self) -> int:
        """Where `generate` itself would end, in tokens with the prompt."""
        if self.config.max_new_tokens is not None:
            return int(self.length + self.config.max_new_tokens)
        configs = (self.arguments.get("generation_config"), self._model.generation_config)
        if self.arguments.get("max_length") or any(each and each.max_length for each in configs):
            return int(self.config.max_length)
        # The default counts new tokens only.
        default = self.length + self.config.max_length
        return int(
            min(default, getattr(self._model.config, "max_position_embeddings", 0) or default)
        )

    def prompts(self) -> list[list[int]]:
        """Each row's tokens, without its padding."""
        rows = zip(self.input_ids.tolist(), self.mask.count_nonzero(1).tolist(), strict=True)
        return [row[-count:] for row, count in rows]

    def reason_to_skip(self) -> str | None:
        """Why this call could give another result, or save wrong KV, if it used the cache."""
        return self._unsafe_argument() or self._unsafe_setting() or self._unsafe_padding()

    def _unsafe_argument(self) -> str | None:
        for name, value in self.arguments.items():
            is_off = value is False and name in ("synced_gpus", "output_router_logits")
            counts_from_end = name == "logits_to_keep" and isinstance(value, int)
            is_safe = name in _SAFE_ARGUMENTS or hasattr(self.config, name)
            if not (value is None or is_safe or is_off or counts_from_end):
                return f"it passes {name}"
        return None

    def _unsafe_setting(self) -> str | None:
        config = self.config
        if self._mode not in _STEPWISE_MODES:
            return f"it uses {self._mode}"
        if config.cache_implementation not in _REPLACEABLE_CACHES:
            return f"cache_implementation is {config.cache_implementation}"
        unsafe = ["token_healing", "is_assistant"]
        if not IS_CURRENT:  # Its chunks would start at the first token, whatever the cache holds.
            unsafe.append("prefill_chunk_size")
        if config.return_dict_in_generate:
            # These outputs have an entry for every token of the prompt, which a hit would lack.
            unsafe += ["output_attentions", "output_hidden_states"]
        return next((f"it sets {name}" for name in unsafe if getattr(config, name)), None)

    def _unsafe_padding(self) -> str | None:
        mask = self.mask
        if not isinstance(mask, torch.Tensor) or mask.shape != self.input_ids.shape:
            return "attention_mask has another shape than input_ids"
        if not mask.numel() or not mask.any(1).all():
            return "a prompt is empty"
        if not torch.equal(mask, (mask.cumsum(1) > 0).to(mask.dtype)):
            return "a prompt has padding elsewhere than on the left"
        if not mask.all() and "position_ids" not in forward_parameters(self._model):
            return "a prompt is padded, and this model takes no position_ids"
        return None
