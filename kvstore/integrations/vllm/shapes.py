"""vLLM's KV cache groups, read the same way from every release, and those that we refuse."""

from dataclasses import dataclass, replace
from typing import Any

from vllm import envs

from kvstore.core.errors import ConfigError

# Up to 0.33 a layer's spec says how its blocks are managed, and later its group's manager does.
# Subclasses are not served: they are there to change what a block holds.
_SERVED = {
    "AttentionSpec",
    "MLAAttentionSpec",
    "FullAttentionSpec",
    "FullAttentionManager",
    "SlidingWindowSpec",
    "SlidingWindowMLASpec",
    "SlidingWindowManager",
    "ChunkedLocalAttentionSpec",
    "ChunkedLocalAttentionManager",
    "MambaSpec",
    "MambaManager",
}


@dataclass(frozen=True)
class Shape:
    """`specs` has one pipeline stage's layers by name, so it may be empty."""

    specs: dict[str, Any]
    block_size: int
    window: int | None
    recurrent: bool

    @property
    def replicated(self) -> bool:
        """Whether every tensor-parallel rank holds the same bytes."""
        return all(
            spec.tp_replicated if self.recurrent else spec.max_tp_shards == 1
            for spec in self.specs.values()
        )

    def by_kind_of_page(self) -> list["Shape"]:
        """Its layers, in sets whose pages are alike."""
        kinds: dict[object, dict[str, Any]] = {}
        for name, spec in self.specs.items():
            kind = (
                None if self.recurrent else (spec.dtype, spec.num_heads, spec.real_page_size_bytes)
            )
            kinds.setdefault(kind, {})[name] = spec
        return [replace(self, specs=specs) for specs in kinds.values()]


def read_shapes(vllm_config: Any, kv_cache_config: Any) -> list[Shape]:
    """One for each of vLLM's groups. Raises ConfigError if a hit could be wrong."""
    shapes = list(map(_read_shape, kv_cache_config.kv_cache_groups))
    parallel, specs = vllm_config.parallel_config, [s for x in shapes for s in x.specs.values()]
    recurrent = any(shape.recurrent for shape in shapes)
    layers = vllm_config.compilation_config.static_forward_context.values()
    problems = {
        "it has no KV cache": not shapes,
        "its attention is not causal": (
            any(getattr(spec, "non_causal", False) for spec in specs)
            # From 0.35 on only the layer says so, and only a worker has the layers.
            or any(type(layer).__name__ == "PrefillPrefixLMAttention" for layer in layers)
            or not getattr(vllm_config.model_config.hf_text_config, "is_causal", True)
        ),
        "context parallelism splits its blocks across ranks": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        "each rank has a scheduler of its own": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        "under speculation, its early pipeline stages settle a recurrent state late": (
            recurrent and vllm_config.speculative_config and parallel.pipeline_parallel_size > 1
        ),
        "auxiliary outputs cut hits short, and a window or a state serves only its own end": (
            vllm_config.aux_output_config.enabled
            and (recurrent or any(shape.window for shape in shapes))
        ),
    }
    for problem, found in problems.items():
        if found:
            raise refusal(problem)
    return shapes


def why_uncacheable(vllm_config: Any) -> str | None:
    """Why a hit would change this engine's answers, so that vLLM keeps no prefix cache either."""
    model = vllm_config.model_config
    if model.pooler_config and not model.is_prefix_caching_supported:
        return "its pooling needs every token's hidden state, and a hit would skip some"
    if envs.VLLM_BATCH_INVARIANT and not vllm_config.cache_config.enable_prefix_caching:
        return "it is batch-invariant without prefix caching, and a hit could change its results"
    return None


def refusal(problem: str) -> ConfigError:
    return ConfigError(f"kvstore cannot serve this engine: {problem}")


def _read_shape(group: Any) -> Shape:
    if hasattr(group, "manager_config"):
        whole, specs = group, dict(group.kv_cache_specs)
        kind, rules = group.manager_cls.__name__, group.manager_config.params
    else:
        whole = group.kv_cache_spec
        specs = getattr(whole, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, whole)
        rules = getattr(whole, "first_spec", whole)
        kind = type(rules).__name__
    if others := {kind, *(type(spec).__name__ for spec in specs.values())} - _SERVED:
        raise refusal(f"it has layers of {' and '.join(sorted(others))}")
    if group.host_resident or not (group.enable_kv_transfer and whole.prefix_cacheable):
        raise refusal(f"it keeps a group of {kind} out of its prefix cache or off the device")
    window, recurrent = None, kind.startswith("Mamba")
    if kind.startswith("SlidingWindow"):
        window = rules.sliding_window + rules.extra_retained_tokens
    elif kind.startswith("ChunkedLocal"):  # A chunk never reaches back further than its length.
        window = rules.attention_chunk_size
    elif recurrent and not (
        getattr(rules, "enable_prefix_caching", False)
        or getattr(rules, "mamba_cache_mode", None) == "align"
    ):
        raise refusal(
            "it keeps no recurrent state at a block's end. Pass --enable-prefix-caching, which"
            " sets mamba_cache_mode to align"
        )
    return Shape(specs, whole.block_size, window, recurrent)
